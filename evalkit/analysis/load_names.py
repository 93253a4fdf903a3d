"""Loads, and lists of runs, in words."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from ..load.stages import Stage

_MOST_NAMED_STAGES = _MOST_NAMED_RUNS = 6


def rate_unit(conversations: bool) -> str:
    """Return what a request rate counts, given whether the workload has conversations."""
    return "conversations" if conversations else "requests"


def describe_load(concurrency: int | None, rate: float | None, unit: str, stages: Sequence[Stage] = ()) -> str:
    """Return a load in words, such as `concurrency 8`, `5 requests/s` or `stages 60s:5 20s:15`."""
    if rate is None:
        return f"concurrency {concurrency or 'unknown'}"
    text = f"{rate:g} {unit}/s"
    if len(stages) > _MOST_NAMED_STAGES:
        seconds, peak = sum(stage.seconds for stage in stages), max(stage.rate for stage in stages)
        text = f"{len(stages)} stages in {seconds:g} s of up to {peak:g} and on average {text}"
    elif stages:
        text = f"stages {' '.join(map(str, stages))}{'' if unit == 'requests' else f' of {unit}'}"
    return f"{text} with concurrency up to {concurrency}" if concurrency else text


class _HasLoad(Protocol):
    @property
    def concurrency(self) -> int | None: ...
    @property
    def rate(self) -> float | None: ...
    @property
    def rate_unit(self) -> str: ...


def load_name(of: _HasLoad) -> str:
    """Return the load of a run, or of a part of a result, in words."""
    return describe_load(of.concurrency, of.rate, of.rate_unit, getattr(of, "rate_stages", ()))


def id_list(ids: Iterable[int], most: int = _MOST_NAMED_RUNS) -> str:
    """Return the ids of runs. More than `most` are shortened, as in `1-40, 43, 45 and 12 more`."""
    if len(ids := list(ids)) <= most:
        return ", ".join(map(str, ids))
    ranges: list[list[int]] = []
    for run_id in sorted(ids):
        if not ranges or run_id > ranges[-1][-1] + 1:
            ranges.append([])
        ranges[-1].append(run_id)
    named = ", ".join(f"{part[0]}-{part[-1]}" if part[1:] else str(part[0]) for part in ranges[:most])
    others = sum(map(len, ranges[most:]))
    return f"{named} and {others:,} more" if others else named
