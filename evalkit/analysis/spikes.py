"""The stretches of a run in which waits or errors stood far above its usual ones, and what moved with them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..store.rows import StallRow
from .values import Floats
from .windows import Windows

_TIMES_THE_USUAL = 3
_LEAST_RISE = 0.2  # of a wait in seconds, and of errors as a fraction of the requests that ended
_LEAST_ERRORS = 3
_LEAST_CALM_WINDOWS = 4
_LEAST_MOVE = 1.5  # as a factor
_COMPANIONS = ("in_flight", "throughput.output_tokens", "prompt_tokens.mean")


class Move(NamedTuple):
    name: str
    usual: float
    reached: float


class Spike(NamedTuple):
    start: float  # in seconds from the first request
    end: float
    waits: list[Move]  # each from its usual p99 to its longest
    errors: int
    moved: list[Move]
    client_stalled: float  # for how many of its seconds
    lasted: bool  # to the run's end


class _Episode(NamedTuple):
    first: int
    last: int
    wait: Move | None  # None for errors


def _limit(usual: float) -> float:
    return max(_TIMES_THE_USUAL * usual, usual + _LEAST_RISE)


def _long_stretch(values: Floats) -> tuple[int, int] | None:
    """A spike over half the run or more. It would raise the median, so it is compared with what came before it."""
    for first in range(_LEAST_CALM_WINDOWS, len(values) // 2 + 1):
        is_high = values[first:] > _limit(float(np.percentile(values[:first], 75)))
        last = first + int(np.flatnonzero(is_high).max(initial=0))
        is_sudden = is_high[0] and values[first + 1] > _limit(float(values[first - 2]))
        if is_sudden and is_high.sum() >= max(len(values) / 2, 0.9 * (last - first)):
            return first, last
    return None


def _stretches(values: Floats) -> Iterator[tuple[int, int]]:
    """Each stands out from three quarters of the other windows too, so that a heavy tail is not a row of spikes."""
    known = np.flatnonzero(~np.isnan(values))
    if not len(known):
        return
    if long := _long_stretch(values[known]):
        yield int(known[long[0]]), int(known[long[1]])
        return
    high = np.flatnonzero(values[known] > _limit(float(np.median(values[known]))))
    for part in np.split(high, np.flatnonzero(np.diff(high) > 1) + 1) if len(high) else ():
        others = np.delete(values[known], part)
        if len(others) >= _LEAST_CALM_WINDOWS and values[known[part]].max() > _limit(float(np.percentile(others, 75))):
            yield int(known[part[0]]), int(known[part[-1]])


def _episodes(windows: Windows) -> Iterator[_Episode]:
    series = windows.series
    # A long reply is no spike, so latency counts only where nothing finer is known.
    for metric in [own for own in ("ttft", "itl") if not np.isnan(windows.tails[own]).all()] or ["latency"]:
        for first, last in _stretches(windows.tails[metric]):
            longest = series[f"{metric}.max"][first : last + 1]
            reach = first + int(np.nanmax(np.arange(len(longest)) + longest / windows.width))
            usual = np.nanmedian(np.delete(series[f"{metric}.p99"], slice(first, last + 1)))
            wait = Move(metric, float(usual), float(np.nanmax(longest)))
            yield _Episode(first, min(reach, len(windows.starts) - 1), wait)
    with np.errstate(invalid="ignore"):
        failing = series["errors"] / (series["errors"] + series["throughput.requests"] * windows.width)
    for first, last in _stretches(failing):
        if series["errors"][first : last + 1].sum() >= _LEAST_ERRORS:
            yield _Episode(first, last, None)


def _moved(name: str, values: Floats, first: int, last: int) -> Move | None:
    """The first window and the last are left out of the usual, since the load fills and drains there."""
    calm = np.concatenate([values[1:first], values[last + 2 : -1]])
    during = values[max(first, 1) : min(last + 1, len(values) - 1)]
    calm, during = calm[~np.isnan(calm)], during[~np.isnan(during)]
    if len(calm) < _LEAST_CALM_WINDOWS or not len(during):
        return None
    low, usual, high = np.percentile(calm, [5, 50, 95]).tolist()
    if during.min() * _LEAST_MOVE < low:
        return Move(name, usual, float(during.min()))
    if during.max() > high * _LEAST_MOVE:
        return Move(name, usual, float(during.max()))
    return None


def _stalled(stalls: Sequence[StallRow], begin: float, end: float) -> float:
    """Of the worker that was held up longest."""
    totals: dict[int, float] = {}
    for stall in stalls:
        overlap = min(end, stall.time + stall.seconds) - max(begin, stall.time)
        totals[stall.worker] = totals.get(stall.worker, 0.0) + max(0.0, overlap)
    return max(totals.values(), default=0.0)


def _spike(windows: Windows, stalls: Sequence[StallRow], episodes: Sequence[_Episode]) -> Spike:
    first, last = episodes[0].first, max(episode.last for episode in episodes)
    start, end = float(windows.starts[first]), float(windows.starts[last] + windows.width)
    waits = sorted((episode.wait for episode in episodes if episode.wait), key=lambda wait: wait.reached)
    companions = {name: windows.series[name] for name in _COMPANIONS} | windows.server
    moved = [move for name, values in companions.items() if (move := _moved(name, values, first, last))]
    errors = int(windows.series["errors"][first : last + 2].sum())
    stalled = _stalled(stalls, windows.origin + start, windows.origin + end)
    longest = list({wait.name: wait for wait in waits}.values())
    later = np.concatenate([windows.tails[wait.name][last + 1 :] for wait in longest] or [windows.starts[last + 1 :]])
    lasted = bool(np.isnan(later).all()) and last - first >= _LEAST_CALM_WINDOWS
    return Spike(start, end, longest, errors, moved, stalled, lasted)


def spikes(windows: Windows, stalls: Sequence[StallRow] = ()) -> list[Spike]:
    """In the order of time. Episodes that touch one another are one spike."""
    groups: list[list[_Episode]] = []
    reach = -math.inf
    for episode in sorted(_episodes(windows), key=lambda own: own.first):
        if episode.first > reach + 1:
            groups.append([])
        groups[-1].append(episode)
        reach = max(reach, episode.last)
    return [_spike(windows, stalls, group) for group in groups]
