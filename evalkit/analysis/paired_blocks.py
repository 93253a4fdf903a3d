"""The two runs of `evalkit ab`, which had the same requests block by block. Drift cancels in each pair of blocks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .rows import Rows
from .run_data import RunData
from .sides import AMOUNTS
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


def pairs_of(one: RunData, other: RunData) -> list[Pair]:
    """A block is a sitting of its run. A pair is left out if the time ran out in it."""
    sides = one.rows.measured, other.rows.measured
    sittings = [side["sitting"] for side in sides]
    pairs = [
        (sides[0].where(sittings[0] == block), sides[1].where(sittings[1] == block))
        for block in np.intersect1d(sittings[0], sittings[1])
    ]
    return [pair for pair in pairs if len(pair[0].arrivals) == len(pair[1].arrivals)]


def log_ratios(pairs: list[Pair], name: str) -> Floats:
    """A metric's change in each pair. For a high percentile, pairs are joined until they have enough samples."""
    metric, _, stat = name.partition(".")
    if metric == "throughput":
        found = [[_throughput(block, AMOUNTS[stat]) for block in pair] for pair in pairs]
    else:
        found = _statistics(pairs, metric, None if stat == "mean" else int(stat[1:]))
    before, after = np.array(found, float).reshape(-1, 2).T
    usable = (before > 0) & (after > 0)
    ratios: Floats = np.log(after[usable] / before[usable])
    return ratios


def _throughput(block: Rows, column: str | None) -> float:
    work = block.ok[column].sum() if column else len(block.ok)
    return float(work / block.span) if block.span else 0.0


def _statistics(pairs: list[Pair], metric: str, percentile: int | None) -> list[list[float]]:
    needed = 1 if percentile in (None, 50) else 100 * _BEYOND / min(percentile or 0, 100 - (percentile or 0))
    found, held = [], [np.empty(0), np.empty(0)]
    for pair in pairs:
        held = [np.append(own, block.ok.values(metric).array()) for own, block in zip(held, pair, strict=True)]
        if min(map(len, held)) >= needed:
            found.append([float(own.mean() if percentile is None else np.percentile(own, percentile)) for own in held])
            held = [np.empty(0), np.empty(0)]
    return found
