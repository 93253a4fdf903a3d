"""Finds the option that a reply chose."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count, islice, product
from string import ascii_uppercase

from .words import places, words

_ASIAN_ANSWER = (
    "答案|正解|正答|解答|答え|정답|答(?=:)"
    "|(?:正[确確]|最佳|最合[适適]|正しい|適切な)的?(?:选项|選項|選択肢|一[项項]|の|もの|(?=[是为為]))"
)
_OPEN = r"(?:[\s*_`$(\[{:\"'“【「『、…]|\.\.\.|选项|選項|選択肢|\\text\w*|\\[(\[]|(?i:option|choice|letter|is|be)\b)*"
_MARKER = re.compile(
    r"\\boxed|(?i:\b(?<!wrong )(?<!incorrect )(?<!tempting )(?:answer|(?:correct|best|right) (?:option|choice|one))\b"
    r"[*_ ]{0,4}(?:(?:to|for) [^\n.]{1,80}? )?(?:[\":：=>\n-]|is\b|(?:would|must|should) be\b)"
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b)"
    rf"|(?<!错误)(?<!錯誤)(?<!错误的)(?<!不)(?:{_ASIAN_ANSWER})[】\]」*]*\s*(?:应该|應該|应当|應當|应|應|就)?(?:[是为為は은는]|选择?|選擇?)?"
    r"|(?<![不别別勿])(?<!不能)(?<!不应)(?<!不應)(?:选择?|選擇?)(?![项項択択肢择擇])"
)
_ANNOUNCED = re.compile(rf"{_OPEN}([A-Z]{{1,3}}(?![A-Za-z\d'’])|[a-z](?=[.)\]}}*]*[ \t]*(?:\n|$)|\)))")
_PRAISED = re.compile(r"\b([A-Z]{1,3})[)*]* is (?:the )?(?:correct|right|best|answer)\b")
_PRAISED_IN_ASIA = re.compile(
    r"(?<![A-Za-z])([A-Z])[)】」*]*\s*(?:选项|選項|项|項)?(?:(?:才?是|为|為)?最?(?:正[确確]|[对對]的)|(?:が|は)(?:正解|正しい|正答)(?!では|じゃ)|を選び)"
)
_LEADING = re.compile(r"[\s*_`(\[\"']*([A-Za-z]{1,3})(?:[*_`\"']*[ \t]*(?:\n|$)|[*_]*[.):\]](?![A-Za-z]))")
_ALONE = re.compile(
    r"(?<![A-Za-z\d'’°.-])(?<!not )(?<!n't )([A-Z]{1,3})(?![A-Za-z\d'’+#-])(?!\)? is (?:wrong|incorrect|not))"
    r"(?<!不是.)(?<!不选.)(?<!不選.)(?!\)?(?:选项|選項)?(?:不对|不對|不正[确確]|是?[错錯]|は(?:誤り|間違|不正解)|ではな|ではあり))"
)
_HEDGE = re.compile(r"[)*]*(?:\s*[,/]\s*|,? (?:or|and) )[(*]*([A-Z])\b(?!['’]| (?!or\b|and\b)[a-z])")
_HEDGE_IN_ASIA = re.compile(
    r"[)】」*]*\s*(?:[、和与與及或とかや]|或者|或是|还是|または)\s*[(【「*]*([A-Z])(?![A-Za-z])"
)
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
    text, labels = unicodedata.normalize("NFKC", text), letters(len(options))
    spelled = {label: words(option) for label, option in zip(labels, options, strict=True)}

    def by_text(said: str) -> str | None:
        return _one({label for label in labels if spelled[label] and spelled[label] == words(said)})

    for marker in reversed(list(_MARKER.finditer(text))[-100:]):
        rest = text[marker.end() : marker.end() + 300]
        letter, quoted = _ANNOUNCED.match(rest), by_text(rest.strip().partition("\n")[0])
        if quoted and len(spelled[quoted]) > 1:  # it may open with "A"
            return quoted
        if letter and letter[1].upper() in labels and not _PRONOUN.match(rest, letter.start(1)):
            other = _HEDGE.match(rest, letter.end()) or _HEDGE_IN_ASIA.match(rest, letter.end())
            return None if other and other[1] in labels else letter[1].upper()
        if quoted:
            return quoted
    if found := _one({*_PRAISED.findall(text), *_PRAISED_IN_ASIA.findall(text)} & {*labels}):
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
