"""Finds whole expressions in prose, so that no number is lifted out of one, and gives their values."""

import re
from fractions import Fraction

from . import amounts, latex
from .amounts import AMOUNT, CURRENCY, DIGITS, SCALE_WORD, SCALES
from .words import BRACED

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
    # A scale joins its number inside the markup, which stays so that its marks still pair up.
    rf"(?<=[\d}}]) ?((?:[*_`$]|</[a-z]{{1,6}}>){{1,6}})({SCALES})": r"\2\1",
    r"(?<=[万萬亿億])[*$]{1,6}(?=\d)": "",
    r"(?<![<\w])<(-?\$?\d[\d.,/]{0,30}(?: [a-z]{1,20})?)>": r"\1",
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
    r"(?:根[号號]|ルート) ?(?=[\d(])": "√",
    r"(?<![\d.])(\d{1,9}) ?分[之の] ?(\d{1,9})(?!\.?\d)": r"\\frac{\2}{\1}",
    r"(?<![\d./])(\d{1,9})(?: and | ?[又と] ?)(?=\d\d?/\d\d?(?!\d)|\\frac\{\d+\}\{\d+\}|[¼-¾⅐-⅞])": r"\1 ",
    r"正[负負]|プラスマイナス": "±",
    r"(?:\bnegative |(?:[负負]|零下|マイナス) ?)(?=[\d$√]|\\frac)": "-",
    r"(?<=[\d)]) ?[的の] ?(-?\d{1,9}) ?(?:次[方幂冪]|乗)(?!根)": r"^{\1}",
    r"<sup>(-?\d{1,9})</sup>": r"^{\1}",
}
_REPLACEMENTS = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS.items()]

_MATHS = r"(?:[-\d .,+*/^×÷·$π√{}]|\\[a-z]+)"
_BRACKETED = rf"\((?=[^()]*[\dπ(])(?>(?:{_MATHS}|\((?>(?:{_MATHS}|\((?>{_MATHS}*)\))*)\))+)\)"
_FUNCTION = (
    rf"\\(?:frac|binom){BRACED} ?{BRACED}|\\sqrt(?:\[\d+\])? ?(?:{BRACED}|{DIGITS})|√ ?(?:{DIGITS}|{_BRACKETED})"
    rf"|(?:\\|\b(?=\w+\())(?:log|ln|exp|sin|cos|tan)(?:_(?:\d+|{BRACED}))? ?(?:{_BRACKETED}|{BRACED}|{DIGITS}°?)"
    r"|π|\\pi(?![a-z])"
)
_POWERS = rf"(?>(?: ?\^ ?(?:{BRACED}|{_BRACKETED}|-?{DIGITS}))*)"
_FACTOR = (
    rf"(?:(?:{CURRENCY} ?-?)?(?<![\d.^])(?<!\^[{{-])(?<!\^\{{-){AMOUNT}|(?:{_FUNCTION})(?: {SCALE_WORD})?|{_BRACKETED})"
)
_PRODUCT = rf"{_FACTOR}{_POWERS}(?>(?:(?: ?(?:{_FUNCTION})|{_BRACKETED}){_POWERS})*)"
_OPERATOR = r"(?: ?(?:[-+*/×÷·±]|\\(?:times|cdot|div|pm)) ?|[:–])"
# A dash after a word is a hyphen, except in the scripts that put no space before a sign.
_SIGN = r"(?<![^\W\u3040-\u9fff])(?<![)%])[-–]"
EXPRESSION = re.compile(rf"(?:{_SIGN})?{_PRODUCT}(?>(?:{_OPERATOR}-?{_PRODUCT})*)")

# What shows that an expression is only a part of something, such as algebra or a formula in words.
_JOINS = r"(?:[+×÷^]|\\(?:times|cdot|div|pm)\b)"
_GOES_ON = re.compile(
    rf" ?(?:[a-z%]+ )?(?:{_JOINS} ?[\w($\\]|\* [\d$(])|\*[\w(]| ?[-/] ?[xyn]\b|[xyzni]\b|\.?\\(?:overline|bar|dot)"
    rf"| {SCALE_WORD}|[的の]\w{{0,3}}(?:[平立次]方|[阶階]乘|乗)|(?:[个個年天]|小时|時間)半(?![圆径])"
)
_WENT_BEFORE = re.compile(
    rf"(?:[\w%)}}] ?(?:{_JOINS}|/)|[\w%] \*|(?:\b[a-z]|\^\{{?\d+\}}?) ?-|\b(?:plus|minus|divided by)"
    r"|[<>≤≥≠±]=?(?<![->]>)|(?<!百)分[之の]|\\(?:overline|bar|dot)\{?) ?$"
)
_RANGE = re.compile(rf"({AMOUNT})-{CURRENCY}?({AMOUNT})")


def tidied(text: str) -> str:
    """Return the text with one spelling for each thing, and without the LaTeX that is only for looks."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text.translate(_ASCII))
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text


def is_a_part(match: re.Match[str]) -> bool:
    """Return whether a match of EXPRESSION is only a part of a larger formula."""
    before = match.string[max(0, match.start() - 20) : match.start()]
    is_tag = re.search(r"<[\w/]+> ?$", before)
    return bool(_GOES_ON.match(match.string, match.end()) or (_WENT_BEFORE.search(before) and not is_tag))


def _is_a_point(text: str) -> bool:
    """Return whether it is such as (3,4) or [0,1], whose comma would pass for a decimal one."""
    return bool(re.fullmatch(r"[(\[] ?-?\d+,(?!\d{3}\b)\d+ ?[)\]]", text))


def _is_range_or_date(text: str) -> bool:
    if re.search(r"\d[:–]|^\d+([-/])\d+\1\d+$", text):  # a time and a ratio too
        return True
    ends = _RANGE.fullmatch(re.sub(f"^{CURRENCY}", "", text))
    return bool(ends and (amounts.value(ends[1]) or 0) < (amounts.value(ends[2]) or 0))


def value_in_prose(match: re.Match[str]) -> Fraction | None:
    """Return the value of a match of EXPRESSION. None for a range, a date or a part of a larger formula."""
    with_neighbours = match.string[max(0, match.start() - 1) : match.end() + 1]
    if is_a_part(match) or _is_range_or_date(match[0]) or _is_a_point(with_neighbours):
        return None
    return value(match[0], percent=match.string.startswith("%", match.end()))


def value(text: str, *, percent: bool = False) -> Fraction | None:
    """Return an expression's value. `percent` says that % follows: a unit after one number, but not in a product."""
    bare = re.sub(f"{CURRENCY} ?", "", text).strip()
    if _is_a_point(bare):
        return None
    if re.fullmatch(r"\([^()]*\)", bare):
        bare = bare[1:-1].strip()
    unsigned = bare.lstrip("-–")
    if amounts.SIMPLE.fullmatch(unsigned):
        number = amounts.value(unsigned)
        return number and number * (-1) ** (len(bare) - len(unsigned))
    if re.search("[:%]", bare) or (percent and re.search(r"[*×·]|\\times|\\cdot", bare) and not bare.endswith("100")):
        return None
    return latex.value(_as_latex(bare))


def _as_latex(text: str) -> str:
    text = re.sub(rf"√ ?({DIGITS}|{_BRACKETED})", r"\\sqrt{\1}", text)
    text = re.sub(rf"\^ ?({_BRACKETED}|-{DIGITS})", r"^{\1}", text)
    text = re.sub(r"(?<![\\a-z])(log|ln|exp|sin|cos|tan)(?![a-z])", r"\\\1", text)
    text = re.sub(rf"(\\log_(?:\d++|{BRACED})) ?({DIGITS})", r"\1(\2)", text)
    if re.search(r"\\(?:sin|cos|tan)", text):
        text = re.sub(rf"({DIGITS})°", r"(\1 \\cdot \\frac{\\pi}{180})", text)
    for sign, command in (("[*×·]", "cdot"), ("÷", "div"), ("π", "pi"), ("±", "pm")):
        text = re.sub(sign, rf" \\{command} ", text)
    return text.replace("°", "").strip()
