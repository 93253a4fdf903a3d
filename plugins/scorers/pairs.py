"""Tells when two expressions belong together, as a range or a hedge does, so that neither is an answer alone."""

import re
from itertools import pairwise

from . import expressions

_REACH = 100  # characters on each side in which the other expression is sought
_MARKUP = re.compile(r"[*_`$]|\\boxed ?\{|\}")
_COUNTER = "[%个個元円人天日岁歳]?"  # a unit that may stand inside a range
_RANGE = re.compile(rf"{_COUNTER} ?(?:to|到|至|から|[~～〜])")
_AND = re.compile(rf"(?:[a-z]+ |{_COUNTER} ?)(?:and|[和与與と])")
_FRACTION_OF = re.compile(r"(?:%|percent) ?of|%?[的の]|分[之の]")
_OR = re.compile(
    r"(?P<unit>%|[^\W\d]{0,20}?)[ ,，、(]{0,3}"
    r"(?:\bor\b(?: maybe| possibly| perhaps)?|或[者是]?|[还還]是|または|か)(?: ?[a-z] ?=)?"
)
# Each unit, and the smaller ones that continue it.
_UNITS = {
    "years?|年": "month|[个個ヶか]月",
    "hours?|hrs?|h|个?小时|時間": "min|sec|分|$",
    "minutes?|mins?|分钟?": "sec|秒",
    "feet|foot|ft": r"inch|in\b(?! \w)|$",
    "pounds?|lbs?": "ounce|oz|pence",
    "dollars?|euros?|": r"cents?\b",
    "元|块": "角|毛",
    "米": "厘米|分米",
}


def is_one_of_two(text: str, start: int, end: int) -> bool:
    """Whether what lies between `start` and `end` is joined to the expression before it, or to the one after it."""
    nearby = expressions.EXPRESSION.finditer(text, max(0, start - _REACH), end + _REACH)
    for first, second in pairwise(nearby):
        begins_inside, ends_inside = start <= first.start() < end, start < second.end() <= end
        if begins_inside != ends_inside and _are_joined(first, second):
            return True
    return False


def _bare(text: str) -> str:
    return _MARKUP.sub("", text).strip(" ")


def _are_joined(first: re.Match[str], second: re.Match[str]) -> bool:
    text = first.string
    before = _bare(text[max(0, first.start() - 25) : first.start()]).lower()
    link = _bare(text[first.end() : second.start()])
    after = _bare(text[second.end() : second.end() + 25])
    if _RANGE.fullmatch(link) or _FRACTION_OF.fullmatch(link):
        return True
    if _AND.fullmatch(link) and (before.endswith("between") or re.match(f"{_COUNTER}(?:之[间間]|の間)", after)):
        return True
    if link == "of":
        return bool(re.search("/|frac", first[0]))  # 1/2 of 50 is a product, but 18 of 30 is a count
    if link == "," and before.endswith(("(", "[")) and after.startswith((")", "]")):
        return True
    if hedge := _OR.fullmatch(link):
        # With another unit, as in "120 minutes or 2 hours", the second only restates the first.
        return after.startswith(hedge["unit"]) and not _are_equal(first[0], second[0], percent=after.startswith("%"))
    return any(
        re.fullmatch(f"(?:{unit}),? ?(?:and|零)?", link) and re.match(smaller, after)
        for unit, smaller in _UNITS.items()
    )


def _are_equal(first: str, second: str, *, percent: bool) -> bool:
    one, other = expressions.value(first), expressions.value(second)
    if one is None or other is None:
        return False
    return one == other or (percent and one * 100 == other)
