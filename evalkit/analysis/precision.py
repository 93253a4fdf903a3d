"""`--precision`: how far a run's main metrics could be off by chance."""

import math
from typing import Protocol

import numpy as np

from . import intervals
from .intervals import Resampled
from .run import Interval, Precision, Run
from .sides import value_of
from .values import Floats, Values

COLUMNS = ("start_time", "end_time", "ttft", "tpot", "latency", "completion_tokens")
_GROWTH = 1.2
_LEAST_REQUESTS, _LEAST_FOR_EACH_SLOT = 50, 10  # with fewer, an interval is often narrow by luck


class Columns(Protocol):
    def __getitem__(self, name: str, /) -> Floats: ...


def next_look(count: int) -> int:
    """Intervals are taken at these numbers of requests."""
    return max(_LEAST_REQUESTS, math.ceil(count * _GROWTH))


def _at_the_last_look(ok: Columns) -> dict[str, Floats]:
    """An interval is itself an estimate. The few requests that end after a run is told to stop must not change it."""
    count = 0
    while next_look(count) <= len(ok["end_time"]):
        count = next_look(count)
    first = np.argsort(ok["end_time"], kind="stable")[:count]
    return {name: ok[name][first] for name in COLUMNS}


def reaches(every: Columns, open_loop: bool) -> dict[str, float]:
    """How far each interval reaches above its value, as a fraction. An open loop's throughput is only its rate."""
    ok = _at_the_last_look(every)
    count, in_flight = len(ok["latency"]), intervals.most_at_once(ok["start_time"], ok["end_time"])
    if count < max(_LEAST_REQUESTS, _LEAST_FOR_EACH_SLOT * in_flight):
        return {}
    starts = intervals.block_starts(count, in_flight)
    resampled: dict[str, Resampled] = {}
    for metric in ("ttft", "tpot", "latency"):
        if (ok[metric] > 0).any():
            blocks = [Values.of(block[~np.isnan(block)]) for block in np.split(ok[metric], starts[1:])]
            resampled[f"{metric}.p50"] = intervals.of_percentile(blocks, 0.5)
    if not open_loop and (ok["completion_tokens"] > 0).any():
        tokens, seconds = (
            np.add.reduceat(np.nan_to_num(ok[name]), starts) for name in ("completion_tokens", "latency")
        )
        resampled["throughput.output_tokens"] = intervals.of_ratio(tokens, seconds)
    spreads = {name: intervals.spread_of(own) for name, own in resampled.items()}
    return {name: math.expm1(intervals.half_width(spread, 0.95)) for name, spread in spreads.items() if spread}


def precision_of(run: Run, ok: Columns, requested: float) -> Precision:
    found = reaches(ok, run.rate is not None)
    bounds = {
        name: Interval(value, value / (1 + reach), value * (1 + reach))
        for name, reach in found.items()
        if (value := value_of(run, name))
    }
    widest = max(found.values(), default=None)
    return Precision(requested, widest, widest is not None and widest <= requested, bounds)
