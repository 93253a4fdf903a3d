"""`--precision`: how far a run's main metrics could be off by chance."""

import math
from typing import Protocol

import numpy as np

from . import intervals
from .intervals import Spread
from .run import Interval, Precision, Run
from .sides import value_of
from .values import Floats, Values

_LEAST_REQUESTS, _LEAST_FOR_EACH_SLOT = 50, 10  # with fewer, an interval is often narrow by luck


class Columns(Protocol):
    def __getitem__(self, name: str, /) -> Floats: ...


def reaches(ok: Columns, in_flight: int, open_loop: bool) -> dict[str, float]:
    """How far each interval reaches above its value, as a fraction. An open loop's throughput is only its rate."""
    count = len(ok["latency"])
    if count < max(_LEAST_REQUESTS, _LEAST_FOR_EACH_SLOT * in_flight):
        return {}
    starts = intervals.block_starts(count, in_flight)
    spreads: dict[str, Spread | None] = {}
    for metric in ("ttft", "tpot", "latency"):
        if (ok[metric] > 0).any():
            blocks = [Values.of(block[~np.isnan(block)]) for block in np.split(ok[metric], starts[1:])]
            spreads[f"{metric}.p50"] = intervals.of_percentile(blocks, 0.5)
    if not open_loop and (ok["completion_tokens"] > 0).any():
        tokens, seconds = (
            np.add.reduceat(np.nan_to_num(ok[name]), starts) for name in ("completion_tokens", "latency")
        )
        spreads["throughput.output_tokens"] = intervals.of_ratio(tokens, seconds)
    return {name: math.expm1(intervals.half_width(spread, 0.95)) for name, spread in spreads.items() if spread}


def precision_of(run: Run, ok: Columns, target: float) -> Precision:
    found = reaches(ok, run.peak_in_flight, run.rate is not None)
    bounds = {
        name: Interval(value, value / (1 + reach), value * (1 + reach))
        for name, reach in found.items()
        if (value := value_of(run, name))
    }
    widest = max(found.values(), default=None)
    return Precision(target, widest, widest is not None and widest <= target, bounds)
