"""Tells when a number is not the answer's value, but a bound, as in "at least 15", or half of a range or hedge."""

import re
from functools import lru_cache
from itertools import pairwise

from . import expressions

_MARKUP = r"(?:[\s*_`$€£¥({]|\\boxed|\\text\w*|\}|about|approximately)*"
_BEFORE = re.compile(
    r"(?:\b(?:(?P<limit>at (?:least|most)|no (?:more|less|fewer) than)|upwards of"
    r"|(?:more|less|fewer|greater|larger|smaller|higher|lower) than(?: or equal to)?"
    r"|exceeds?|mindestens|höchstens|al menos|au moins)"
    r"|(?:^|[:#{]|\b(?:is|are|was|were|be|just|well))[\s*]*(?:over|under|above|below|(?P<up_to>up to))"
    rf"|[≥≤]|\\[gl]eq?|至少[是有要为]?|至多|(?<!不)[大小多少]于|超过|少なくとも){_MARKUP}$",
    re.IGNORECASE,
)
_AFTER = re.compile(
    r"[*_`$%}]*(?:(?: [a-z]+)? (?:or (?:more|less|fewer|greater|higher|lower|above|below|over|under)\b"
    r"|(?:at (?:least|most)|and (?:up|above|over))(?:\W*$|[.,]))|\+(?:[.*]|$)|\w?(?:以上|以下|未満))",
    re.IGNORECASE,
)
_NEED_OR_ROOM = re.compile(
    r"\b(?:need(?:s|ed)?|require[sd]?|necessary|must|should|ha(?:s|ve|d) to|can|allowed|minimum|maximum|legal)\b",
    re.IGNORECASE,
)
# What comes before a bound that stands alone, or that only says what there is.
_DESCRIBES = re.compile(
    r"(?:^|[:：#{=,]|\b(?:is|are|was|were|be|has|have|had|so|thus|therefore|hence|probably|maybe|think|say)|['’]s)\W*$",
    re.IGNORECASE,
)
_SENTENCE_BREAK = re.compile(r"[.!?;] |\n")
_REACH = 60

_PAIR_REACH = 100  # characters on each side in which the other expression is sought
_PAIR_MARKUP = re.compile(r"[*_`$]|\\boxed ?\{|\}")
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


def _states_the_limit(before: str, after: str) -> bool:
    """Return whether the sentence around an inclusive bound says what is needed or what fits, which is one value."""
    before, after = _SENTENCE_BREAK.split(before)[-1], _SENTENCE_BREAK.split(after)[0]
    if re.search(r"(?i)\banswer (?:\w+ )?(?:is|be)\W*$", before):
        return False
    is_after_a_verb = before.isascii() and not _DESCRIBES.search(re.sub(f"{_MARKUP}$", "", before))
    return bool(_NEED_OR_ROOM.search(f"{before} {after}") or is_after_a_verb)


def is_a_bound(text: str, start: int, end: int) -> bool:
    """Return whether the words around the number from `start` to `end` make it a bound."""
    return _is_a_bound_between(text[max(0, start - _REACH) : start], text[end : end + _REACH])


@lru_cache(maxsize=1024)  # a reply that loops has the same words around thousands of numbers
def _is_a_bound_between(before: str, after: str) -> bool:
    if words := _BEFORE.search(before):
        lead = before[: words.start("up_to" if words["up_to"] else 0)]
        return not ((words["limit"] or words["up_to"]) and _states_the_limit(lead, after))
    return bool(_AFTER.match(after)) and not _states_the_limit(before, after)


def is_one_of_two(text: str, start: int, end: int) -> bool:
    """Return whether the text from `start` to `end` is joined to the expression before it, or to the one after it."""
    nearby = expressions.EXPRESSION.finditer(text, max(0, start - _PAIR_REACH), end + _PAIR_REACH)
    for first, second in pairwise(nearby):
        begins_inside, ends_inside = start <= first.start() < end, start < second.end() <= end
        if begins_inside != ends_inside and _are_joined(first, second):
            return True
    return False


def _bare(text: str) -> str:
    return _PAIR_MARKUP.sub("", text).strip(" ")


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
    return one is not None and (one == other or (percent and one * 100 == other))
