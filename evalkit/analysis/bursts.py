"""Events that arrive together: a step of speculative decoding, or what something on the way had held back."""

from collections.abc import Sequence
from statistics import median

from ..load.record import TOGETHER

_INSTANT = 0.025  # a reply that is over this soon has hidden nothing that matters
MOST_IN_A_STEP = 8
_MOST_IN_A_LONG_STEP = 17  # a usual draft of 16 tokens, on a server that sends an event for each and tells no counts
_MOST_IN_A_COPIED_STEP, _SINGLE_TOKENS = 65, 4  # a draft from the prompt, which single tokens must first have matched
_STEPS_SEEN = 0.75  # the fraction of a server's steps that must have come apart


def burst_end(times: Sequence[float], start: int) -> int:
    """The first event after `start` that did not arrive with it."""
    end = start + 1
    while end < len(times) and times[end] - times[end - 1] < TOGETHER:
        end += 1
    return end


def is_buffered(gaps: Sequence[float], latency: float, accepted: int = 0) -> bool:
    """Return whether a reply's events came all at once, or mostly in bursts that no step of decoding explains.

    `accepted` is the number of drafted tokens that the server says it kept. Each came with the token before it.
    """
    if not gaps or latency < _INSTANT or min(gaps) >= TOGETHER:
        return False
    sizes = [1]
    for gap in gaps:
        if gap < TOGETHER:
            sizes[-1] += 1
        else:
            sizes.append(1)
    if len(sizes) == 1:
        return True
    # A model's first step gives one token. A buffer holds that one back like the rest.
    if sizes[0] > MOST_IN_A_STEP and sizes[0] * median(gap for gap in gaps if gap >= TOGETHER) >= _INSTANT:
        return True
    if sizes[0] == 1 and len(sizes) >= _STEPS_SEEN * (sum(sizes) - accepted):
        return False
    most = MOST_IN_A_STEP
    if sizes[0] == 1:  # and the more single tokens come through, the less likely is a buffer
        most = _MOST_IN_A_COPIED_STEP if sizes.count(1) >= _SINGLE_TOKENS else _MOST_IN_A_LONG_STEP
    return sum(size for size in sizes if size > most) >= sum(sizes) / 2


def is_one_lump(tokens: int, latency: float) -> bool:
    """Whether a reply of a single event is too long to have been a single step."""
    return tokens > MOST_IN_A_STEP and latency >= _INSTANT
