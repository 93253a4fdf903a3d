"""Scores the options that a reply chose. Where several may be right, they are found here; one is found in `letters`."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

from evalkit.plugin import Answer, Score, Scorer

from .letters import chosen, letters
from .run_on import CORRECTION, latest_markers, read_answer
from .words import affirmed, words

_MARKER = re.compile(
    rf"(?P<correction>{CORRECTION})|\\boxed|答案[是为為]?|正解は|答えは|故选"
    r"|(?i:\b(?<!wrong )(?<!incorrect )(?:answers?|(?:correct|right) (?:option|choice|letter|one|statement)s?)"
    r"(?:\(s\))?[*_ ]{0,4}(?:[\":=\n]|(?:is|are|(?:would|must|should) be)\b)|\bI (?:choose|pick|select)\b)"
)
_MARKUP = re.compile(r"\\text\w*|\\ |[*_`$\"'\[\]{}【】「」]|(?i:\b(?:both|only|options?|choices?)\b)|选项")
# Other ways to write a list: in several boxes, with numbered items, and with a longer word for "and".
_BETWEEN_BOXES = re.compile(r"\}(?:[\s$*]|\\[()]){0,9}(,? ?(?:and|or)|,)(?:[\s$*]|\\[()]){0,9}\\boxed\{")
_NUMBERING = re.compile(r"^ {0,8}\d\d?[.)] (?=[*(]*[A-Z](?:[*.):]|$))", re.MULTILINE)
_AND = re.compile(r"\b(?:as well as|(?:along|together) with|and also|plus)(?= [*(]*(?:option )?[A-Z]\b)")
_RANGE = re.compile(r"(?<![\w-])([A-Z])(?:[-–]| to | through )([A-Z])(?![\w-])")
_LINK = r"(?:[ ,;/|&+、和与及と()]|\band\b)"
_LIST = rf"[A-Z]+(?![a-z\d])(?>(?:{_LINK}+[A-Z]+(?![a-z\d])(?! (?:is|are) (?:not|wrong|incorrect))){{0,30}})"
_OPENING = re.compile(rf"[\s:(.]*(?P<list>{_LIST})(?P<hedge>\)?,? *(?:or\b|或))?")
_A_WORD = re.compile(r"[AI] (?!and|or|because|since|(?:\w+ )?(?:by|with|then) [A-Z]\b)[a-z]")
_ALONE = re.compile(rf"[\s:(]*{_LIST}\)?(?:[.!。]|,? (?:because|since)\b|[ \t]*(?:\n|$))")
# Letters of any case, and no words.
_BARE = re.compile(rf"[-\s:(]*[A-Za-z](?>(?:(?>(?:{_LINK}|\n-?)+)[A-Za-z])*)[).\s]*")
_CLOSING = re.compile(rf"(?:\n\n|(?i:\b(?:so|therefore|thus|hence|it is|they are)\b),? )\(?({_LIST})[).!\s]*\Z")
_PRAISED = re.compile(
    rf"(?<![A-Za-z])({_LIST})\)? ?(?:(?:is|are) (?:also |all |the )?(?:correct|right|true)|[都均]?正确)"
)
# A letter with its option's text, at the start of a line or after a comma.
_ITEM = re.compile(r"(?:^|[,;] |\band )[-•\s:]*\(?([A-Z])(?:[.):] | \((?![A-Z]\)))", re.MULTILINE)
_VERDICT = re.compile(
    r"\b(?:wrong|incorrect|false|not (?:correct|right|true))\b|^\W*(?:is )?not?\b|错误|✗|❌", re.IGNORECASE
)
_REJECTS = re.compile(rf"{_VERDICT.pattern}|\bnot?\b", re.IGNORECASE)
_REASON = re.compile(r"[.:;(–—，。]| - |\b(?:because|since|as|but|while|whereas|than|unlike|instead|which|is|are)\b")
_AFTER_THE_ITEMS = re.compile(r"\n\n(?![-•\s]*\(?[A-Z][.):])")
_REACH = 4000  # characters in which a list is sought

SEVERAL = "several"


def _listed(text: str, labels: Sequence[str]) -> set[str]:
    """Return the labels in a list such as "A, C" or "AC", or none if it has anything else, as a word in capitals."""
    runs = re.findall("[A-Z]+", text.replace("AND", " "))
    named = [label for run in runs for label in ([run] if run in labels else run)]
    return set(named) if set(named) <= set(labels) and len(set(named)) == len(named) else set()


def _with_plain_lists(text: str) -> str:
    def spanned(ends: re.Match[str]) -> str:
        return ", ".join(map(chr, range(ord(ends[1]), ord(ends[2]) + 1))) or ends[0]

    text = _BETWEEN_BOXES.sub(r" \1 ", unicodedata.normalize("NFKC", text))
    return _RANGE.sub(spanned, _AND.sub("and", _NUMBERING.sub("", text)))


def _items(text: str, texts: dict[str, str]) -> set[str] | None:
    """Return the options that a list of two or more items does not reject. A blank line may stand between them."""
    text = _AFTER_THE_ITEMS.split(text)[0]
    items = list(_ITEM.finditer(text))
    ends = [*(item.start() for item in items[1:]), len(text)]
    said: dict[str, str] = {}  # what it adds to each option's text
    for item, end in zip(items, ends, strict=True):
        if item[1] in texts:
            said[item[1]] = text[item.end() : end].replace(texts[item[1]], "")
    # In a review of every option any denial is a verdict. In a list of the chosen ones, it is part of a reason.
    rejects = _REJECTS if len(said) == len(texts) else _VERDICT
    return {label for label in said if not rejects.search(said[label])} if len(said) > 1 else None


def _names_more(rest: str, texts: dict[str, str], listed: set[str]) -> bool:
    """Whether the clause goes on to another option in words that are not understood, so that the list is not whole."""
    for option in filter(None, texts.values()):
        rest = rest.replace(option, "") if len(option) > 1 else rest
    others = set(re.findall(r"\b[A-HJ-Z]\b", _REASON.split(rest)[0])) & texts.keys()
    return bool(others - listed) and not _REJECTS.search(rest)


def _opening(text: str, options: Sequence[str]) -> set[str] | None:
    """Return the options with which a text opens, by letter or by their own words. It is empty for a hedge."""
    labels, paragraph = letters(len(options)), text.lstrip(": \n").partition("\n\n")[0]
    line, texts = paragraph.partition("\n")[0], dict(zip(labels, options, strict=True))
    if bare := _BARE.fullmatch(paragraph) or _BARE.fullmatch(line):
        return _listed(bare[0].upper(), labels) or None
    if _ITEM.match(paragraph) and (items := _items(text.lstrip(": \n"), texts)) is not None:
        return items
    if (opening := _OPENING.match(line)) and not _A_WORD.match(line):
        listed = _listed(opening["list"], labels)
        is_unclear = opening["hedge"] or (listed and _names_more(line[opening.end() :], texts, listed))
        return set() if is_unclear else listed or None
    spelled = {label: words(option) for label, option in texts.items()}
    named = affirmed(line, spelled)
    other_words = set(words(line)).difference(["and"], *(spelled[label] for label in named))
    return named if named and not other_words else None


def _chosen(options: Sequence[str], text: str, cut_off: bool) -> set[str] | None:
    text, labels = _with_plain_lists(text), letters(len(options))
    for marker in latest_markers(_MARKER, text):
        rest = _MARKUP.sub("", text[marker.end() : marker.end() + _REACH])
        if (not marker["correction"] or _ALONE.match(rest)) and (named := _opening(rest, options)) is not None:
            return named
    plain = _MARKUP.sub("", text)
    if praised := {label for match in _PRAISED.findall(plain[-_REACH:]) for label in _listed(match, labels)}:
        return None if cut_off else praised
    if not cut_off and (closing := _CLOSING.search(plain[-_REACH:])) and (named := _listed(closing[1], labels)):
        return named
    if (named := _opening(plain[:_REACH], options)) is not None:
        return named
    return {letter} if (letter := chosen(text, options, cut_off=cut_off)) else None


def all_chosen(text: str, options: Sequence[str], *, cut_off: bool = False) -> list[str]:
    """Return the letters that a reply last announces; else those that it calls right; else those that open it."""
    named = read_answer(text, cut_off, partial(_chosen, options)) or set()
    return [label for label in letters(len(options)) if label in named]


class Letter(Scorer):
    """The chosen option is the right one. A task's file that names it has its rows read as multiple choice."""

    version = 3

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        """`details` are the options' texts, in the order that they were asked.

        Where several may be right, they are under the key SEVERAL, and the reply must choose just the right ones.
        """
        if isinstance(details, dict):
            named = ", ".join(all_chosen(answer.text, details[SEVERAL], cut_off=answer.cut_off))
            return Score(named or None, named == reference)
        letter = chosen(answer.text, details, cut_off=answer.cut_off)
        return Score(letter, letter == reference)
