"""One written number without its sign: with separators, as a fraction, or with a word of scale."""

import re
import unicodedata
from fractions import Fraction

LONGEST = 60  # characters; a model that loops writes digits without end
CURRENCY = "[$€£¥₹]"

_SEPARATOR = r"(?:,|\{,\}|,?\\[,!]|[ \u00a0\u2009\u202f])"
_GROUPED = rf"(?!0)\d{{1,3}}(?:(?:,\d\d)*{_SEPARATOR}\d{{3}})+(?!\d)"
# Three digits after a comma are thousands, unless a zero or dotted thousands come before it.
_DECIMAL_COMMA = r"(?<!,)(?:(?:0|\d{1,3}(?:\.\d{3})+),\d++|\d+,(?:\d\d?|\d{4,}+))(?!,?\d)"
_DOTTED = r"\d{1,3}(?:\.\d{3}){2,}(?!\d)"
DIGITS = rf"(?:{_DECIMAL_COMMA}|{_DOTTED}|(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE](?:-\d{{1,3}}|\+?\d\d?)\b)?"
_PART = r"[¼-¾⅐-⅞]|\\frac\{\d+\}\{\d+\}"
_MIXED = rf"\d+(?: ?(?:{_PART})| \d\d?/\d\d?(?![\dA-Za-z_])| and a half\b)|[¼-¾⅐-⅞]"

_WORDS = {
    "hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12,
    "k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9,
}  # fmt: skip
_LARGE = {"万": 4, "萬": 4, "만": 4, "亿": 8, "億": 8, "억": 8}
_SMALL = {"十": 1, "百": 2, "千": 3, "천": 3}
SCALE_WORD = r"(?i:hundred|thousand|lakh|crore|[mb]illion|trillion|[mb]n)s?\b"
_SCALE = rf"(?: ?{SCALE_WORD})+|[kK]\b|[MB]\b"
_ASIAN_SCALE = rf"(?!千[米克瓦卡焦帕赫字]|百分)[{''.join(_LARGE | _SMALL)}]"  # 千米 is a kilometre
_ASIAN = rf"(?:{DIGITS} ?(?:{_ASIAN_SCALE})+)+\d*"
SCALES = rf"(?: ?{SCALE_WORD})+| ?{_ASIAN_SCALE}(?:\d|{_ASIAN_SCALE})*"  # all that scales the number before it
# Only money has a small m for a million; elsewhere it is a metre.
_MONEY = rf"(?<={CURRENCY}){DIGITS}[mb]\b(?!\$)"
AMOUNT = rf"(?>{_ASIAN}|{_MONEY}|(?:{_MIXED}|{DIGITS})(?:{_SCALE})?)"

# One amount, or one fraction of digits.
SIMPLE = re.compile(
    rf"(?P<asian>{_ASIAN})|(?:(?P<mixed>{_MIXED}|{_PART})|(?P<top>{DIGITS})(?:/(?P<bottom>\d+))?)"
    rf"(?P<scale>{_SCALE}|[mb])?"
)


def _digits(text: str) -> Fraction:
    if re.match(_DECIMAL_COMMA, text) or re.match(_DOTTED, text):
        return Fraction(text.replace(".", "").replace(",", "."))
    return Fraction(re.sub(_SEPARATOR, "", text))


def _mixed(text: str) -> Fraction:
    numbers = [int(digits) for digits in re.findall("[0-9]+", text)]
    if text.endswith("half"):
        return numbers[0] + Fraction(1, 2)
    if unicodedata.category(text[-1]) == "No":
        return sum(numbers) + Fraction(unicodedata.numeric(text[-1])).limit_denominator(10)
    return sum(numbers[:-2]) + Fraction(*numbers[-2:])


def _asian(text: str) -> Fraction | None:
    """Return the value of such as 1亿2千万. Chinese and Japanese read the 5 of 3万5 differently, so that has none."""
    if re.search(r"[^\d十]\d$", text):
        return None
    total = group = pending = Fraction(0)
    for piece in re.findall(rf"{DIGITS}|\S", text):
        if piece in _SMALL:
            group, pending = group + pending * 10 ** _SMALL[piece], Fraction(0)
        elif piece in _LARGE and not (group or pending):  # as in 万亿
            total *= 10 ** _LARGE[piece]
        elif piece in _LARGE:
            total, group, pending = total + (group + pending) * 10 ** _LARGE[piece], Fraction(0), Fraction(0)
        else:
            pending = _digits(piece)
    return total + group + pending


def value(text: str) -> Fraction | None:
    """Return the value of one written amount, or None if the text is anything else."""
    if len(text) > LONGEST or not (match := SIMPLE.fullmatch(text)):
        return None
    if match["asian"]:
        return _asian(text)
    try:
        number = _mixed(match["mixed"]) if match["mixed"] else _digits(match["top"]) / int(match["bottom"] or 1)
    except ZeroDivisionError:
        return None
    words = re.findall(rf"{SCALE_WORD}|\w", (match["scale"] or "").lower())
    return number * Fraction(10) ** sum(_WORDS[word.removesuffix("s")] for word in words)
