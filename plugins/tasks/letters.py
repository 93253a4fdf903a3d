"""Finds the option that a reply chose."""

import re
from collections.abc import Sequence
from itertools import count, islice, product
from string import ascii_uppercase

from .words import places, words

_OPEN = r"(?:[\s*_`$(\[{:：\"'“]|\\text\w*|\\[(\[]|(?i:option|choice|letter|is|be)\b)*"
_MARKER = re.compile(
    r"\\boxed|(?i:\b(?<!wrong )(?<!incorrect )(?<!tempting )(?:answer|(?:correct|best|right) (?:option|choice|one))\b"
    r"[*_ ]{0,4}(?:(?:to|for) [^\n.]{1,80}? )?(?:[\":：=>\n-]|is\b|(?:would|must|should) be\b)"
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b)|答案[是为]?|(?<!不)选(?!项)"
)
_ANNOUNCED = re.compile(rf"{_OPEN}([A-Z]{{1,3}}(?![A-Za-z\d'’])|[a-z](?=[.)\]}}*]*[ \t]*(?:\n|$)|\)))")
_PRAISED = re.compile(r"\b([A-Z]{1,3})[)*]* is (?:the )?(?:correct|right|best|answer)\b")
_LEADING = re.compile(r"[\s*_`(\[\"']*([A-Za-z]{1,3})(?:[*_`\"']*[ \t]*(?:\n|$)|[*_]*[.):\]](?![A-Za-z]))")
_ALONE = re.compile(
    r"(?<![A-Za-z\d'’°.-])(?<!not )(?<!n't )([A-Z]{1,3})(?![A-Za-z\d'’+#-])(?!\)? is (?:wrong|incorrect|not))"
)
_HEDGE = re.compile(r"[)*]*(?:\s*[,/]\s*|,? (?:or|and) )[(*]*([A-Z])\b(?!['’]| (?!or\b|and\b)[a-z])")
_PRONOUN = re.compile(r"I (?!is\b|because\b|since\b|as\b|and\b|or\b)[a-z]")
# "A" is an article only where a sentence begins.
_A_WORD = re.compile(rf"{_PRONOUN.pattern}|(?<![a-z,] )A (?!(?:is|and|or|because|since|as|seems|fits|would)\b)[a-z]")


def letters(number: int) -> list[str]:
    """A to Z, then AA and on."""
    every = ("".join(parts) for size in count(1) for parts in product(ascii_uppercase, repeat=size))
    return list(islice(every, number))


def _one(found: set[str]) -> str | None:
    return found.pop() if len(found) == 1 else None


def chosen(text: str, options: Sequence[str], *, cut_off: bool = False) -> str | None:
    """The last answer that is announced; else a letter that opens the reply; else the only option that it names."""
    labels = letters(len(options))
    spelled = {label: words(option) for label, option in zip(labels, options, strict=True)}

    def by_text(said: str) -> str | None:
        return _one({label for label in labels if spelled[label] and spelled[label] == words(said)})

    for marker in reversed(list(_MARKER.finditer(text))[-100:]):
        rest = text[marker.end() : marker.end() + 300]
        letter, quoted = _ANNOUNCED.match(rest), by_text(rest.strip().partition("\n")[0])
        if quoted and len(spelled[quoted]) > 1:  # it may open with "A"
            return quoted
        if letter and letter[1].upper() in labels and not _PRONOUN.match(rest, letter.start(1)):
            other = _HEDGE.match(rest, letter.end())
            return None if other and other[1] in labels else letter[1].upper()
        if quoted:
            return quoted
    if found := _one({match[1] for match in _PRAISED.finditer(text)} & {*labels}):
        return found
    opening = [match and match[1].upper() for match in map(_LEADING.match, filter(str.strip, text.splitlines()))]
    if opening and opening[0] in labels and not (opening[1:] and opening[1] in labels):  # or it lists the options
        return opening[0]
    if cut_off:
        return None
    if found := by_text(text):
        return found
    said = words(text)
    for option in options:  # a letter within an option, as in "vitamin C", is no choice
        text = re.sub(re.escape(option), " ", text, flags=re.IGNORECASE) if " " in option else text
    named = {match[1] for match in _ALONE.finditer(text) if not _A_WORD.match(text, match.start(1))} & {*labels}
    return _one(named or {label for label in labels if places(spelled[label], said)})
