"""The limit that made requests queue, from what was streaming while they did."""

from typing import Literal, NamedTuple

import numpy as np

from ..rows import Mask
from ..values import Floats
from .activity import IDLE, Activity
from .gaps import LONG, Engine

_MOMENTS = 2000
_LEAST_HELD, _LEAST_STEPS = 2, 10
_LEAST_HELD_BY_THE_CACHE = 4
_MOSTLY, _STEADIER = 0.7, 0.85
_OVERCOUNT, _OVERCOUNT_WITHOUT_GAPS = 1.1, 1.4


class Queueing(NamedTuple):
    """A limit, and for how many seconds it was seen to hold requests back."""

    kind: Literal["sequences", "kv_cache"]
    value: float
    seconds: float
    is_ambiguous: bool = False  # the other kind would look the same


def _moments(engine: Engine, activity: Activity, is_held: Mask) -> tuple[Floats, float]:
    """Return moments, spread evenly, at which a request waited although no prompt was read; and the time they cover."""
    streams = engine.streams
    # A request takes a step or two to be noticed.
    since = np.sort(streams.sent[is_held] + engine.lone_cost.fixed + LONG * streams.step)
    middles = (activity.begins + activity.ends) / 2
    waiting = np.searchsorted(since, middles) - np.searchsorted(np.sort(streams.first[is_held]), activity.ends, "right")
    seconds = np.where(waiting > 0, activity.amounts[IDLE], 0)
    so_far = seconds.cumsum()
    points = (np.arange(_MOMENTS) + 0.5) / _MOMENTS * so_far[-1]
    spans = np.searchsorted(so_far, points)
    return activity.ends[spans] - (so_far[spans] - points), float(so_far[-1])


def find_limit(engine: Engine, activity: Activity, is_held: Mask) -> Queueing | None:
    """Return the limit that the engine stood at while requests were held, or None if it stood at none."""
    streams, occupancy, server = engine.streams, engine.occupancy, engine.server
    if server.has_unseen_sequences:
        return None
    has_lengths = not np.isnan(streams.rows["prompt_tokens"][streams.answered]).any()
    peak = float(occupancy.at(occupancy.lasting(streams.spread))[1].max(initial=0))
    if has_lengths and len(engine.pauses) >= _LEAST_HELD:  # an engine preempts when its cache is full
        paused = streams.gaps[engine.pauses]
        held = occupancy.at(streams.gap_ends[engine.pauses] - paused - streams.spread)[1]
        if (held * _OVERCOUNT >= peak).mean() >= _MOSTLY:
            return Queueing("kv_cache", float(np.percentile(held, 75)), float(paused.sum()))
    if is_held.sum() < _LEAST_HELD or not len(activity.ends):
        return None
    moments, seconds = _moments(engine, activity, is_held)
    if seconds < _LEAST_STEPS * streams.step:
        return None
    counts, tokens = occupancy.at(moments)
    order = np.flatnonzero(is_held)[np.argsort(streams.first[is_held])]
    next_prompts = streams.context[order[np.searchsorted(streams.first[order], moments).clip(max=len(order) - 1)]]
    # The cache held what was streaming, and had no room for the next prompt.
    too_many = float(np.percentile(tokens + next_prompts, 5))
    # Without gaps, a preempted request seems to stream on, and to hold its tokens.
    is_bounded = peak <= too_many * (_OVERCOUNT if streams.shows_steps else _OVERCOUNT_WITHOUT_GAPS)
    is_bounded &= has_lengths
    cache = Queueing("kv_cache", min(too_many, (too_many + peak) / 2), seconds)
    if is_bounded and max(len(engine.pauses), server.preemptions or 0) >= _LEAST_HELD:
        return cache
    if (counts >= streams.most_streaming).mean() >= _MOSTLY:
        slots = Queueing("sequences", streams.most_streaming, seconds)
        if not is_bounded or peak > too_many or server.cache_usage is None:
            return slots._replace(is_ambiguous=is_bounded and peak <= too_many)
        has_room = server.cache_usage * (1 + 1 / streams.most_streaming) < 1
        return slots if has_room else cache._replace(value=min(peak / server.cache_usage, too_many))
    # With no limit, the tokens vary at least as much as the number of streams does.
    is_steadier = tokens.std() * counts.mean() < _STEADIER * counts.std() * tokens.mean()
    return cache if is_bounded and is_steadier and is_held.sum() >= _LEAST_HELD_BY_THE_CACHE else None
