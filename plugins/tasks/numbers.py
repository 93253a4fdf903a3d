"""Finds the final number in a reply, however it is written."""

import re
from fractions import Fraction

from evalkit.plugin import Answer, Score

_GROUP = r"(?:,|\{,\}|,?\\[,!]|[ \u00a0\u2009\u202f])"
_DIGITS = rf"\d{{1,3}}(?:(?:,\d\d)*{_GROUP}\d{{3}})+(?!\d)|\d+"
_DECIMAL_COMMA = r"(?<!,)\d+,\d\d?(?!,?\d)"
_PLAIN = rf"(?:{_DECIMAL_COMMA}|(?:{_DIGITS})(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,2}}\b)?"
_CURRENCY = r"(?:\\?[$€£¥₹] ?)"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)%])[-−–])?{_CURRENCY}?(?P<inner>(?<=[$€£¥₹])-)?"
    rf"(?:\\[dt]?frac\{{(?P<over>-?\d+)\}}\{{(?P<under>\d+)\}}|(?<![\d.])(?P<top>{_PLAIN})(?:/(?P<bottom>\d+))?)"
)
_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)|(?P<hashes>(?<!#)####)|(?:(?<![\w ])|(?<=[.!?\d] ))(?-i:A):"
    r"|\banswer(?:[*_ ]{0,4}[:：=]| is\b)|答案[是为:：]",
    re.IGNORECASE,
)
_LEADING = r"[\s*_:`(\[{$\\]*"
_GOES_ON = re.compile(r"\s*[+*×÷^]\s*[\w(]|\s*[-x/]\s*\d")
_UNFINISHED = re.compile(r"(?:[-+/=×(]|\s\*|<<[^>]*)\s*$")
_UNIT = re.compile(r"(?!\s*(?:k|thousand|[mb]illion)\b)(?:[%°$€£¥₹ /]|[^\W\d])*\.?", re.IGNORECASE)
_LONGEST = 60  # characters; a model that loops writes digits without end
_REACH = 300  # characters after a marker


def _value(match: re.Match[str]) -> Fraction | None:
    top, bottom = match["top"] or match["over"], match["bottom"] or match["under"] or "1"
    top = top.replace(",", ".") if re.fullmatch(_DECIMAL_COMMA, top) else re.sub(_GROUP, "", top)
    if len(top) + len(bottom) > _LONGEST or not int(bottom):
        return None
    return Fraction(top) / int(bottom) * (-1 if match["minus"] or match["inner"] else 1)


def _boxed(text: str) -> str:
    depth = 1
    for at, letter in enumerate(text):
        if not (depth := depth + (letter == "{") - (letter == "}")):
            return text[:at]
    return ""


def _after(marker: re.Match[str]) -> re.Match[str] | None:
    """The number that a marker announces. A Markdown heading, or a sum that is left undone, is none."""
    rest = marker.string[marker.end() : marker.end() + _REACH]
    line = _boxed(rest) if marker["box"] else re.sub(r"^[\s*_:]*(?:(?:\\\[|\$\$)\s*)?", "", rest).partition("\n")[0]
    line = line.rpartition("=")[2]
    if not (numbers := list(_NUMBER.finditer(line))):
        return None
    first = numbers[0]
    if re.fullmatch(_LEADING, line[: first.start()]):
        heading = marker["hashes"] and re.match(r"[.):]\**\s+\S", line[first.end() :])
        return None if heading or _GOES_ON.match(line, first.end()) else first
    if marker["hashes"]:
        return None
    bold = [number for number in numbers if line.count("**", 0, number.start()) % 2]
    return (bold or numbers)[-1]


def final_number(text: str, *, cut_off: bool = False) -> Fraction | None:
    """After the last marker that has one. Failing that the last number, unless the working is unfinished."""
    markers = list(_MARKER.finditer(text))
    for marker in reversed(markers[-100:]):
        if found := _after(marker):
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
