"""The two runs of `evalkit ab`, which had the same requests block by block. Drift cancels in each pair of blocks."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .rows import Rows
from .run import Throughput
from .run_data import RunData
from .summary.throughput import overall_throughput, steady_throughput
from .values import Floats

SIDE_TAG = "side"
AB_KEY = "interleaved"  # in the stored config of each run of an `ab`; runs with the same value have paired blocks
_BEYOND = 2  # samples on each side of a percentile, in a group of blocks

Pair = tuple[Rows, Rows]


def ab_id(config: Mapping[str, Any] | None) -> str | None:
    """The id that the runs of one `ab` command share. None for a run of any other command."""
    return (config or {}).get(AB_KEY)


def options_in(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """A stored config without the id of its `ab`, which is not an option."""
    return {name: value for name, value in (config or {}).items() if name != AB_KEY}


def are_interleaved(one: RunData, other: RunData) -> bool:
    """Whether they are the two sides of one `ab` command."""
    return ab_id(one.config) is not None and ab_id(one.config) == ab_id(other.config)


class Blocks:
    """The pairs of blocks of two runs. Each block is a sitting. A pair is left out if the time ran out in it."""

    def __init__(self, one: RunData, other: RunData) -> None:
        self._open_loop, sittings = one.run.rate is not None, (one.rows["sitting"], other.rows["sitting"])
        pairs = [
            (one.rows.where(sittings[0] == block), other.rows.where(sittings[1] == block))
            for block in np.intersect1d(*sittings)
        ]
        self.pairs = [pair for pair in pairs if 0 < len(pair[0].measured.arrivals) == len(pair[1].measured.arrivals)]

    def log_ratios(self, name: str) -> Floats:
        """Return a metric's change in each pair. For a high percentile, pairs are joined to have enough samples."""
        metric, _, stat = name.partition(".")
        if metric == "throughput":
            found = [[getattr(rates, stat) or 0.0 for rates in pair] for pair in self._throughputs]
        else:
            found = _statistics(self.pairs, metric, None if stat == "mean" else int(stat[1:]))
        before, after = np.array(found, float).reshape(-1, 2).T
        usable = (before > 0) & (after > 0)
        ratios: Floats = np.log(after[usable] / before[usable])
        return ratios

    @cached_property
    def _throughputs(self) -> list[list[Throughput]]:
        """The steady ones. If a block has none, both of its pair count their filling and draining."""
        found = []
        for pair in self.pairs:
            steady = list(filter(None, (steady_throughput(block, self._open_loop) for block in pair)))
            found.append(steady if len(steady) == 2 else [overall_throughput(block) for block in pair])
        return found


def _statistics(pairs: list[Pair], metric: str, percentile: int | None) -> list[list[float]]:
    needed = 1 if percentile in (None, 50) else 100 * _BEYOND / min(percentile or 0, 100 - (percentile or 0))
    found, held = [], [np.empty(0), np.empty(0)]
    for pair in pairs:
        held = [np.append(own, block.ok.values(metric).array()) for own, block in zip(held, pair, strict=True)]
        if min(map(len, held)) >= needed:
            found.append([float(own.mean() if percentile is None else np.percentile(own, percentile)) for own in held])
            held = [np.empty(0), np.empty(0)]
    return found
