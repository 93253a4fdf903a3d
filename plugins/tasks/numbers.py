"""Finds the final number in a reply, however it is written."""

import re
from fractions import Fraction

from evalkit.plugin import Answer, Score

_GROUP = r"(?:,|\{,\}|,?\\[,!]|[ \u00a0\u2009\u202f])"
_DIGITS = rf"\d{{1,3}}(?:(?:,\d\d)*{_GROUP}\d{{3}})+(?!\d)|\d+"
_DECIMAL_COMMA = r"(?<!,)\d+,\d\d?(?!,?\d)"
_PLAIN = rf"(?:{_DECIMAL_COMMA}|(?:{_DIGITS})(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,2}}\b)?"
_CURRENCY = r"(?:\\?[$€£¥₹] ?)"
_FRACTION = r"\\[dt]?frac\{(?P<over>-?\d+)\}\{(?P<under>\d+)\}|(?<=\d )(?P<part>\d\d?)/(?P<parts>\d\d?)\b"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)%])[-−–])?{_CURRENCY}?(?P<inner>(?<=[$€£¥₹])-)?(?<![\d.^])(?<!\^\{{)"
    rf"(?:(?:(?P<whole>\d+) ?)?(?:{_FRACTION})|(?P<top>{_PLAIN})(?:/(?P<bottom>\d+))?)"
)
_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)|(?P<hashes>(?<!#)####)|(?P<stated>\banswer is\b|答案[是为])"
    r"|(?:(?<![\w ])|(?<=[.!?\d] ))(?-i:A):|\banswer[*_ \"]{0,4}[:：=>]|答案[:：]",
    re.IGNORECASE,
)
_SPACING = re.compile(r"[\s*_:]*(?:(?:\\\[|\$\$)\s*)?")
_LEADING = re.compile(r"(?:[\s*_`\"(\[{$\\≈~]|text\w*+|about|approximately|exactly|[a-z] ?=)*", re.IGNORECASE)
_CLAUSE_ENDS = re.compile(r"[,;.] | \([A-Za-z]| since | because ")
_GOES_ON = re.compile(r"\s*(?:[+*×÷^]|\\times|\\cdot)\s*[\w($]|\s*[-x/]\s*[\d$]")
_UNFINISHED = re.compile(r"(?:(?<![-=])[-=]|[+/×(]|\s\*|<<[^>]*)\s*$")
_UNIT = re.compile(r"(?!\s*(?:k|thousand|[mb]illion)\b)(?:[%°$€£¥₹ /]|[^\W\d])*\.?", re.IGNORECASE)
_LONGEST = 60  # characters; a model that loops writes digits without end
_REACH = 300  # characters after a marker


def _value(match: re.Match[str]) -> Fraction | None:
    top = match["top"] or match["over"] or match["part"]
    top = top.replace(",", ".") if re.fullmatch(_DECIMAL_COMMA, top) else re.sub(_GROUP, "", top)
    bottom = match["bottom"] or match["under"] or match["parts"] or "1"
    if len(match[0]) > _LONGEST or not int(bottom):
        return None
    return (int(match["whole"] or 0) + Fraction(top) / int(bottom)) * (-1 if match["minus"] or match["inner"] else 1)


def _boxed(text: str) -> str:
    depth = 1
    for at, letter in enumerate(text):
        if not (depth := depth + (letter == "{") - (letter == "}")):
            return text[:at]
    return ""


def _result(text: str) -> re.Match[str] | None:
    """Of a sum. None if it is left undone."""
    return _NUMBER.search(text, text.rfind("=")) if "=" in text else None


def _announced(marker: re.Match[str], cut_off: bool) -> re.Match[str] | None:
    """The number that a marker gives. One that only opens the working, as a heading or "A:" may, gives none."""
    rest = marker.string[marker.end() : marker.end() + _REACH]
    if marker["box"]:
        return _result(inside := _boxed(rest)) or _NUMBER.search(inside)
    spacing = _SPACING.match(rest)[0]  # type: ignore[index]
    line = rest.removeprefix(spacing).partition("\n")[0]
    if not (numbers := list(_NUMBER.finditer(line))):
        return None
    first, tail = numbers[0], line[numbers[0].end() :]
    is_last = not (cut_off or re.compile(r"\d").search(marker.string, marker.end() + len(spacing) + len(line)))
    if not _LEADING.fullmatch(line, 0, first.start()):  # a sentence
        if marker["hashes"] or marker["stated"] or not is_last:
            return None
        bold = [number for number in numbers if line.count("**", 0, number.start()) % 2]
        money = [number for number in numbers if re.search(_CURRENCY, number[0])]
        return bold[-1] if bold else _result(line) or (money if len(money) == 1 else numbers)[-1]
    if (marker["hashes"] or "\n" in spacing) and re.match(r"[.):]\**\s+\S", tail):  # an item of a list
        return None
    clause = _CLAUSE_ENDS.split(tail)[0]
    if _GOES_ON.match(tail) or "=" in clause:
        return _result(clause) if is_last or marker["hashes"] or marker["stated"] else None
    brief = len(clause.split()) <= 3 and not re.search(r"\d", clause)
    return first if brief or is_last or marker["hashes"] or marker["stated"] else None


def final_number(text: str, *, cut_off: bool = False) -> Fraction | None:
    """After the last marker that gives one. Failing that the last number, unless the working is unfinished."""
    markers = list(_MARKER.finditer(text))
    for marker in reversed(markers[-100:]):
        if found := _announced(marker, cut_off):
            return _value(found)
    ending = text[-2000:]
    if cut_off or _UNFINISHED.search(ending) or not (numbers := list(_NUMBER.finditer(ending))):
        return None
    return None if _GOES_ON.match(ending, numbers[-1].end()) else _value(numbers[-1])


def lone_number(text: str) -> Fraction | None:
    """For a reference: a number, with a unit at most. A spreadsheet's (4) or 4- may mean -4, and is none."""
    found = _NUMBER.match(text := text.strip())
    return _value(found) if found and _UNIT.fullmatch(text, found.end()) else None


def written(number: Fraction) -> str:
    if number.denominator == 1:
        return str(number.numerator)
    decimal = repr(float(number))
    return decimal if Fraction(decimal) == number else str(number)


def score_number(answer: Answer, references: list[str]) -> Score:
    if (found := final_number(answer.text, cut_off=answer.cut_off)) is None:
        return Score(None, 0)
    return Score(written(found), found in map(lone_number, references))
