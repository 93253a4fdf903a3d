"""Tells how a reply ended: what its finish reason means, and whether it had fallen into a loop."""

import re
from bisect import bisect_left
from functools import lru_cache
from typing import Literal

from .record import Choice

Ending = Literal["failed", "filtered", "length", "normal", "unknown"]

# The first that fits is taken, so `content_filter_error` is a failure and `stop_on_max_tokens` a cap.
_WORDS: dict[Ending, str] = {
    "failed": r"errors?|errored|fail\w*|abort\w*|cancel\w*|interrupt\w*|disconnect\w*|time ?out|timed out|exception"
    r"|insufficient|overload\w*|unavailable|exhausted|rate limit\w*|malformed|crash\w*|oom|out of memory",
    "filtered": r"filter\w*|safety|recitation|block\w*|prohibited|spii|sensitive|guardrails?|moderat\w*|refusal|policy",
    "length": r"length|max \w* ?tokens|tokens? limit|context window",
    "normal": r"stop\w*|eos|eot|eog|end|ended|tool calls?|tool use|function call|completed?|finished|done|pause turn",
}

LOOP = 3  # so many repeats are a loop, if they are half of the reply
_MANY = 32  # so many repeats are a loop, however little of the reply they are
_SHORTEST, _LONGEST = 8, 8000  # the characters that are looked at
_MOST_TRIES = 32


@lru_cache(maxsize=1024)
def ending_of(reason: str) -> Ending:
    """Return the kind of a finish reason. Vendors keep making up new ones, so each is read by its words."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", reason[:200])).lower()
    return next((kind for kind, pattern in _WORDS.items() if re.search(rf"\b(?:{pattern})\b", words)), "unknown")


def all_output(choice: Choice) -> str:
    """Return all that the model wrote."""
    return choice.reasoning + choice.text + "".join(call["arguments"] for call in choice.tool_calls)


def used_its_cap(tokens: int | None, reasoning: int | None, cap: int | None) -> bool:
    """Return whether a reply reached its cap. Some servers count reasoning against the cap, and some beside it."""
    return bool(tokens and cap and (tokens in (cap, cap + 1) or tokens - (reasoning or 0) == cap))


def repetition(choice: Choice) -> float | None:
    """Return how many times a reply's end repeats one token, phrase or paragraph. None if it is too short to tell.

    It is 1 unless the repeats are half of the reply, or very many.
    """
    text = all_output(choice)
    if len(text) < _SHORTEST:
        return None
    # Its last characters are left out, since a model may close a loop with a full stop.
    backwards = text[-_LONGEST : len(text) - min(_SHORTEST, len(text) // 16)][::-1]
    last, period = backwards[: min(16, len(backwards) // 4)], 0
    for _ in range(_MOST_TRIES):
        if not 0 < (period := backwards.find(last, period + 1)) <= len(backwards) / LOOP:
            break
        length = period + _common_length(backwards, backwards[period:])
        if length >= max(LOOP * period, len(backwards) / 2) or length >= _MANY * period:
            return round(length / period, 1)
    return 1.0


def _common_length(one: str, other: str) -> int:
    return bisect_left(range(len(other)), True, key=lambda size: not one.startswith(other[: size + 1]))


def is_loop(choice: Choice) -> bool:
    """Return whether a reply ends in a loop. A long table or list is regular too, so only exact repeats count."""
    return (repetition(choice) or 0) >= LOOP
