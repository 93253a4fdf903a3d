"""A metric over a series of commands, and where lasting changes in it began.

A change lasts if it passes Student's t-test, corrected for every position, window, metric and load that was tried.
"""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import fmean

import numpy as np

from ...errors import EvalkitError
from .. import intervals
from ..grouping import grouped
from ..json_struct import JsonStruct
from ..metrics import metric_of
from ..run import Run
from ..values import Floats
from .gate import FAILURES, SCORES, task_and_load, unmeasured
from .sides import value_of

LASTING = 3  # commands on each side of a change
_USUAL = ("ttft.p50", "tpot.p50", "latency.p50", "throughput.output_tokens", FAILURES, *SCORES)
_WINDOWS = (4, 8, 16, 32)  # how many commands on each side are compared
_FALSE_ALARMS = 0.05  # for a whole history
_SPIKE = 5  # standard deviations
_LEAST_POINTS = 0.01  # the least change that matters in a score, a perplexity or the failures


class Point(JsonStruct, frozen=True):
    """One command at one load. Its values are the means of its repeats."""

    runs: list[int]
    started_at: float
    tags: dict[str, str]
    server_version: str | None
    workload_hash: str | None
    values: dict[str, float | None]


class Shift(JsonStruct, frozen=True):
    """A lasting change in one metric."""

    metric: str
    run: int  # the first that has it
    started_at: float
    tags: dict[str, str]
    before: float
    after: float
    change: float  # relative; for the fraction of failures and the score, a difference
    verdict: str  # worse or better
    note: str | None  # what else changed with that run


class Series(JsonStruct, frozen=True):
    """The commands at one load, with their lasting changes."""

    load: str
    metrics: list[str]
    points: list[Point]
    changes: list[Shift]


class History(JsonStruct, frozen=True):
    """A repeated benchmark over time."""

    name: str
    series: list[Series]
    left_out: list[int]  # runs that are unfinished, or had no request succeed


def history(name: str, runs: Sequence[Run], metrics: Sequence[str], threshold: float) -> History:
    """Return the history of runs, which are in order of time. Each load is a series of its own."""
    usable = [run for run in runs if run.status == "complete" and run.requests.ok]
    if not usable:
        raise EvalkitError(f"No run of {name} is complete and has a request that succeeded.")
    by_lengths = any(len({(r.input_tokens, r.output_tokens) for r in group}) > 1 for group in _by_command(usable))
    # Tags that differ within one command tell its servers apart.
    tags = [(run.tags, command[0].tags) for command in _by_command(runs) for run in command]
    telling_tags = {tag for of_run, of_first in tags for tag in of_run if of_run[tag] != of_first.get(tag)}

    def series_name(run: Run) -> str:
        lengths = f", {run.input_tokens} tokens in and {run.output_tokens} out" if by_lengths else ""
        side = "".join(f", {tag} {value}" for tag, value in run.tags.items() if tag in telling_tags)
        return task_and_load(run) + lengths + side

    loads = grouped(usable, series_name)
    series = [_series(load, group, metrics or _USUAL, threshold, len(loads)) for load, group in loads.items()]
    used = {run.id for run in usable}
    return History(name, series, [run.id for run in runs if run.id not in used])


def _by_command(runs: Sequence[Run]) -> list[list[Run]]:
    return [list(group) for _, group in groupby(runs, key=lambda run: run.invocation_id)]


def _measured(runs: Sequence[Run], metric: str) -> list[float]:
    values = (value_of(run, metric) for run in runs if not unmeasured(run, metric))
    return [value for value in values if value is not None]


def _point(runs: Sequence[Run], metrics: Sequence[str]) -> Point:
    last = runs[-1]
    runs = [run for run in runs if run.step == last.step]  # a search may have tried the load again
    known = {metric: _measured(runs, metric) for metric in metrics}
    values = {metric: fmean(measured) if measured else None for metric, measured in known.items()}
    ids = [run.id for run in runs]
    return Point(ids, runs[0].started_at, last.tags, last.versions.get("server"), last.workload_hash, values)


def _series(load: str, runs: Sequence[Run], wanted: Sequence[str], threshold: float, loads: int) -> Series:
    metrics = [metric for metric in wanted if _measured(runs, metric)]
    points = [_point(command, metrics) for command in _by_command(runs)]
    chance = _FALSE_ALARMS / max(1, loads * len(metrics))
    changes = [shift for metric in metrics for shift in _shifts(points, metric, threshold, chance)]
    return Series(load, metrics, points, sorted(changes, key=lambda shift: shift.started_at))


def _shifts(points: Sequence[Point], metric: str, threshold: float, chance: float) -> list[Shift]:
    in_points = metric_of(metric).is_fraction
    points = [p for p in points if (value := p.values[metric]) is not None and (in_points or value > 0)]
    values = np.array([point.values[metric] for point in points], float)
    least = _LEAST_POINTS if in_points or metric in SCORES else math.log1p(threshold)
    starts = change_points(values if in_points else np.log(values), least, chance)
    levels = [float(np.median(part)) for part in np.split(values, starts)] if starts else []
    rising_is_worse = metric_of(metric).better == "lower"
    shifts = []
    for start, (before, after) in zip(starts, pairwise(levels), strict=True):
        first, change = points[start], after - before if in_points else after / before - 1
        verdict = "worse" if (after > before) == rising_is_worse else "better"
        note = _beside(points[start - 1], first)
        shifts.append(Shift(metric, first.runs[0], first.started_at, first.tags, before, after, change, verdict, note))
    return shifts


def _beside(last: Point, first: Point) -> str | None:
    if last.workload_hash != first.workload_hash:
        return "The workload changed there too, so it may not be the server."
    if last.server_version and first.server_version and last.server_version != first.server_version:
        return f"The server went from {last.server_version} to {first.server_version}."
    return None


def change_points(values: Floats, least: float, chance: float) -> list[int]:
    """Return where each new level begins. It differs from the last by `least`, and by more than chance."""
    if len(values) < 2 * LASTING:
        return []
    places = np.flatnonzero(~_spikes(values))
    tests = len(_WINDOWS) * max(1, len(places) - 2 * LASTING + 1)
    return [int(places[start]) for start in _split(values[places], least, chance / tests)]


def _spikes(values: Floats) -> np.ndarray:
    """Mark lone values that are far from both neighbours. They would hide a real change in their noise."""
    steps = np.diff(values)
    far = _SPIKE * 1.05 * float(np.median(np.abs(steps)))  # the median step is 0.95 standard deviations
    lone = (steps[:-1] * steps[1:] < 0) & (np.minimum(np.abs(steps[:-1]), np.abs(steps[1:])) > far)
    return np.concatenate([[False], lone, [False]])


def _split(values: Floats, least: float, chance: float) -> list[int]:
    """Take the clearest change, and then look on either side of it."""
    starts = range(LASTING, len(values) - LASTING + 1)
    clearness = {start: max(_clearness(values, start, size, least, chance) for size in _WINDOWS) for start in starts}
    best = max(clearness, key=clearness.__getitem__, default=0)
    if not best or clearness[best] < 1:
        return []
    later = [best + start for start in _split(values[best:], least, chance)]
    return [*_split(values[:best], least, chance), best, *later]


def _clearness(values: Floats, start: int, size: int, least: float, chance: float) -> float:
    """Return Student's t between the values before and from `start`, over the t that chance could give."""
    before, after = values[max(0, start - size) : start], values[start : start + size]
    old, new = float(np.median(before)), float(np.median(after))
    beyond_half = np.sign(new - old) * (values[start - 1 : start + LASTING] - (old + new) / 2) > 0
    if abs(new - old) <= least or beyond_half[0] or not beyond_half[1:].all():
        return 0.0
    error, freedom = intervals.pooled(before, after)
    return float(abs(after.mean() - before.mean()) / max(error, 1e-12) / intervals.t_quantile(1 - chance / 2, freedom))
