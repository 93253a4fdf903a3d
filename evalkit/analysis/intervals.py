"""How far a figure could be off by chance, from blocks of requests or from repeated runs."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .rows import Floats

_RESAMPLES = 400
_LEAST_BLOCKS, _MOST_BLOCKS = 4, 200
_GRID = 1000


class Spread(NamedTuple):
    """The standard error of a figure's logarithm, and its degrees of freedom."""

    error: float
    freedom: float


@functools.lru_cache(maxsize=256)
def t_quantile(chance: float, freedom: float) -> float:
    """Student's t, above the median. With t = √freedom tan θ, its density goes as cos θ to a power."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(2 * chance - 1, np.append(0, mass / mass[-1]), edges))


def block_starts(count: int, in_flight: int) -> list[int]:
    """Neighbours in time are alike, and requests in flight together more so. A block holds both kinds."""
    length = max(math.ceil(1.5 * count ** (1 / 3)), in_flight)
    blocks = min(count, max(_LEAST_BLOCKS, min(count // length, _MOST_BLOCKS)))
    return [count * index // blocks for index in range(blocks)]


@functools.lru_cache(maxsize=8)
def _draws(blocks: int) -> Floats:
    """How often each block is in each resample. Seeded, so that a comparison always gives one answer."""
    return np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _RESAMPLES).astype(float)


def _spread(resampled: Floats, blocks: int) -> Spread | None:
    if blocks < 2 or not (resampled > 0).all():
        return None
    return Spread(float(np.log(resampled).std()) * math.sqrt(blocks / (blocks - 1)), blocks - 1)


def of_ratio(tops: Floats, bottoms: Floats) -> Spread | None:
    """For a sum over a sum, given the two for each block."""
    draws = _draws(len(tops))
    with np.errstate(divide="ignore", invalid="ignore"):
        return _spread(draws @ tops / (draws @ bottoms), len(tops))


def of_percentile(blocks: Sequence[Floats], share: float) -> Spread | None:
    """Each block is counted once against a grid of values, so that resampling costs the same for any size."""
    blocks = [block for block in blocks if len(block)]
    pooled, reach = np.sort(np.concatenate(blocks)), 2 * min(share, 1 - share)
    places = np.linspace(max(0, share - reach), min(1, share + reach), _GRID) * (len(pooled) - 1)
    grid = np.unique(pooled[places.round().astype(int)])
    below = np.array([np.searchsorted(np.sort(block), grid, side="right") for block in blocks], float)
    draws = _draws(len(blocks))
    short = draws @ below < share * (draws @ np.array([len(block) for block in blocks], float))[:, None]
    return _spread(grid[np.minimum(short.sum(1), len(grid) - 1)], len(blocks))


def of_runs(values: Sequence[float]) -> Spread | None:
    if min(values) <= 0:
        return None
    return Spread(float(np.log(values).std(ddof=1)) / math.sqrt(len(values)), len(values) - 1)


def change(ratio: float, one: Spread, other: Spread, confidence: float) -> tuple[float, float]:
    """The interval of a relative change, by Welch's method."""
    variance = one.error**2 + other.error**2
    if variance < 1e-24:
        return ratio - 1, ratio - 1
    freedom = variance**2 / sum(side.error**4 / side.freedom for side in (one, other))
    half = min(t_quantile((1 + confidence) / 2, round(freedom, 1)) * math.sqrt(variance), 20)
    return ratio * math.exp(-half) - 1, ratio * math.exp(half) - 1


def share_bounds(hits: Floats, totals: Floats, confidence: float) -> tuple[float, float, float]:
    """A share and Wilson's interval for it, given counts by block. Hits that come in bursts count for less."""
    count, blocks = float(totals.sum()), len(totals)
    share = float(hits.sum()) / count
    if 0 < share < 1 and blocks > 1:
        seen = float(((hits - share * totals) ** 2).sum()) * blocks / (blocks - 1)
        count /= max(1.0, seen / (count * share * (1 - share)))
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    half = z * math.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    low, high = ((share + z * z / count / 2 + side * half) / (1 + z * z / count) for side in (-1, 1))
    return share, low, high
