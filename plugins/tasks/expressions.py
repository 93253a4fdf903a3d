"""Finds whole expressions in prose, so that no number is lifted out of one, and gives their values."""

import re
from fractions import Fraction

from . import amounts, latex
from .amounts import AMOUNT, CURRENCY, DIGITS, SCALE_WORD

_ASCII = str.maketrans("０１２３４５６７８９．＋－＊／＝％＄￥−⋅∗⁄", "0123456789.+-*/=%$¥-·*/")
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Other ways to write the same thing, in the order in which they are replaced.
_SPELLINGS = {
    r"\^\s*(?:\\circ|\{\\circ\})|\\degree\b": "°",
    r"\\(?:text[a-z]*|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}": r" \1 ",
    r"\\([%$])": r"\1",
    r"\\(?:left|right|displaystyle)\b": "",
    r"\\[][()]|\\[ ;:]|\\q?quad\b|\\[,!](?!\d{3})|(?<=\d)~(?=[A-Za-z ])": " ",
    r"(?<=\S)[ \t]{2,}": " ",
    r"(?<=[A-Za-z]) \^": "^",
    r"\\[dtc](frac|binom)": r"\\\1",
    r"\\frac ?(\d)": r"\\frac{\1}",
    r"(\\frac\{[^{}]{0,40}\}) ?(\d)": r"\1{\2}",
    r"(?<=\d)(?: [xX] |[xX]| times | multiplied by )(?=[\d$])": " × ",
    r"(?<=\d) divided by (?=\d)": " ÷ ",
    r"(?<=\d) plus (?=[\d$])": " + ",
    r"(?<=\d) minus (?=[\d$])": " - ",
    r"(?<=[\d)])(?:\*\*| \*\* | to the power of )(?=\d)": "^",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?:\bthe )?\bsquare root of (?=\d)|(?<![\\a-z])sqrt(?=\()": "√",
    r"(?<=\d)([ *]*)pi\b": r"\1π",
    r"\bnegative (?=[\d$])": "-",
}
_REPLACEMENTS = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS.items()]

_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_MATHS = r"(?:[-\d .,+*/^×÷·$π√{}]|\\[a-z]+)"
_BRACKETED = rf"\((?=[^()]*[\dπ(])(?:{_MATHS}|\((?:{_MATHS}|\({_MATHS}*+\))*+\))++\)"
_FUNCTION = (
    rf"\\(?:frac|binom){_BRACED} ?{_BRACED}|\\sqrt(?:\[\d+\])? ?(?:{_BRACED}|{DIGITS})|√ ?(?:{DIGITS}|{_BRACKETED})"
    rf"|(?:\\|\b(?=\w+\())(?:log|ln|exp|sin|cos|tan)(?:_(?:\d+|{_BRACED}))? ?(?:{_BRACKETED}|{_BRACED}|{DIGITS}°?)"
    r"|π|\\pi(?![a-z])"
)
_POWERS = rf"(?: ?\^ ?(?:{_BRACED}|{_BRACKETED}|-?{DIGITS}))*+"
_FACTOR = (
    rf"(?:(?:{CURRENCY} ?-?)?(?<![\d.^])(?<!\^[{{-])(?<!\^\{{-){AMOUNT}|(?:{_FUNCTION})(?: {SCALE_WORD})?|{_BRACKETED})"
)
_PRODUCT = rf"{_FACTOR}{_POWERS}(?:(?: ?(?:{_FUNCTION})|{_BRACKETED}){_POWERS})*+"
_OPERATOR = r"(?: ?(?:[-+*/×÷·±]|\\(?:times|cdot|div|pm)) ?|[:–])"
EXPRESSION = re.compile(rf"(?:(?<![\w)%])[-–])?{_PRODUCT}(?:{_OPERATOR}-?{_PRODUCT})*+")

# What shows that an expression is only a part of something: of algebra, a range, or a quantity in two units.
_JOINS = r"(?:[+×÷^]|\\(?:times|cdot|div|pm)\b)"
_GOES_ON = re.compile(
    rf" ?(?:[a-z%]+ )?(?:{_JOINS} ?[\w($\\]|\* [\d$(])|\*[\w(]| ?[-/] ?[xyn]\b|[xyzni]\b|\.?\\(?:overline|bar|dot)"
    rf"| {SCALE_WORD}| to \$?\d| (?:hours?|feet|foot),? (?:and )?\d+ (?:minutes?|inch)"
)
_WENT_BEFORE = re.compile(
    rf"(?:[\w%)}}] ?(?:{_JOINS}|/)|[\w%] \*|(?:\b[a-z]|\^\{{?\d+\}}?) ?-|\b(?:plus|minus|divided by)"
    r"|\d to|[<>≤≥≠]=?(?<![->]>)"
    r"|\d (?:hours?|feet|foot),?(?: and)?|\\(?:overline|bar|dot)\{?) ?$"
)
_RANGE = re.compile(rf"({AMOUNT})-{CURRENCY}?({AMOUNT})")


def tidied(text: str) -> str:
    """With one spelling for each thing, and without the LaTeX that is only for looks."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text.translate(_ASCII))
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text


def is_a_part(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - 20) : match.start()]
    is_tag = re.search(r"<[\w/]+> ?$", before)
    return bool(_GOES_ON.match(match.string, match.end()) or (_WENT_BEFORE.search(before) and not is_tag))


def _is_range_or_date(text: str) -> bool:
    if re.search(r"\d[:–]|^\d+([-/])\d+\1\d+$", text):  # a time and a ratio too
        return True
    ends = _RANGE.fullmatch(re.sub(f"^{CURRENCY}", "", text))
    return bool(ends and (amounts.value(ends[1]) or 0) < (amounts.value(ends[2]) or 0))


def value_in_prose(match: re.Match[str]) -> Fraction | None:
    """Of a match of EXPRESSION."""
    if is_a_part(match) or _is_range_or_date(match[0]):
        return None
    return value(match[0], percent=match.string.startswith("%", match.end()))


def value(text: str, *, percent: bool = False) -> Fraction | None:
    """`percent` says that a per cent sign follows. That is a unit after one number, but not inside a product."""
    bare = re.sub(f"{CURRENCY} ?", "", text).strip()
    if re.fullmatch(r"\([^()]*\)", bare):
        bare = bare[1:-1].strip()
    unsigned = bare.lstrip("-–")
    if amounts.is_simple(unsigned):
        number = amounts.value(unsigned)
        return number and number * (-1) ** (len(bare) - len(unsigned))
    if re.search("[:%]", bare) or (percent and re.search(r"[*×·]|\\times|\\cdot", bare) and not bare.endswith("100")):
        return None
    return latex.value(_as_latex(bare))


def _as_latex(text: str) -> str:
    text = re.sub(rf"√ ?({DIGITS}|{_BRACKETED})", r"\\sqrt{\1}", text)
    text = re.sub(rf"\^ ?({_BRACKETED}|-{DIGITS})", r"^{\1}", text)
    text = re.sub(r"(?<![\\a-z])(log|ln|exp|sin|cos|tan)(?![a-z])", r"\\\1", text)
    text = re.sub(rf"(\\log_(?:\d++|{_BRACED})) ?({DIGITS})", r"\1(\2)", text)
    if re.search(r"\\(?:sin|cos|tan)", text):
        text = re.sub(rf"({DIGITS})°", r"(\1 \\cdot \\frac{\\pi}{180})", text)
    for sign, command in (("[*×·]", "cdot"), ("÷", "div"), ("π", "pi"), ("±", "pm")):
        text = re.sub(sign, rf" \\{command} ", text)
    return text.replace("°", "").strip()
