"""The values of a metric. A run's gaps may not fit in memory, so these can be read a chunk at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Chunks = Callable[[], Iterable[NDArray[Any]]]
_MOST_AT_ONCE = 2_000_000  # values that are sorted in memory
_LOW_BITS = 12  # of a float32, which the second count of too many values tells apart


def _keys(chunk: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Return whole numbers that are in the same order as the floats."""
    bits = chunk.view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | np.uint32(2**31))


def _floats(keys: NDArray[np.uint32]) -> Floats:
    return np.where(keys >> 31, keys ^ np.uint32(2**31), ~keys).view(np.float32).astype(float)


def weighted_quantile(values: Floats, weights: Floats, fraction: float) -> float:
    """Return the least value at or below which that fraction of the weight lies."""
    order = np.argsort(values)
    so_far = weights[order].cumsum()
    return float(values[order][np.searchsorted(so_far, fraction * so_far[-1])])


class Values:
    """A metric's values, read in chunks. Unless they are `in_memory`, the chunks are of float32."""

    def __init__(self, count: int, chunks: Chunks, *, in_memory: bool = False) -> None:
        self._count, self.chunks, self._in_memory = count, chunks, in_memory
        self._fits = in_memory or count <= _MOST_AT_ONCE

    @classmethod
    def of(cls, array: Floats) -> "Values":
        return cls(len(array), lambda: [array], in_memory=True)

    @classmethod
    def joined(cls, parts: Sequence["Values"]) -> "Values":
        return cls(
            sum(map(len, parts)),
            lambda: (chunk for part in parts for chunk in part.chunks()),
            in_memory=all(part._in_memory for part in parts),
        )

    def __len__(self) -> int:
        return self._count

    def array(self) -> Floats:
        return np.concatenate([np.empty(0), *self.chunks()])

    def total(self) -> float:
        return float(sum(chunk.sum(dtype=float) for chunk in self.chunks()))

    def mean(self) -> float:
        return self.total() / self._count

    def counts_up_to(self, limits: Floats) -> Floats:
        """Return, for each limit, how many values are at or below it."""
        counts = np.zeros(len(limits))
        for chunk in self.chunks():
            counts += np.searchsorted(np.sort(chunk), limits, side="right")
        return counts

    def percentiles(self, percents: Sequence[float] | Floats) -> Floats:
        """Return exact percentiles, interpolated as NumPy's are."""
        if self._fits:
            return np.percentile(self.array(), percents)
        places = np.array(percents) / 100 * (self._count - 1)
        ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(int)
        below, above = np.split(self.at_ranks(ranks), 2)
        interpolated: Floats = below + (above - below) * (places % 1)
        return interpolated

    def at_ranks(self, ranks: NDArray[np.int_]) -> Floats:
        """Return the values that would stand at these places if they were sorted.

        Too many to sort are counted twice: by their high bits, and then by their low bits where a rank falls.
        """
        if self._fits:
            return np.sort(self.array())[ranks]
        bins, width = 2 ** (32 - _LOW_BITS), 2**_LOW_BITS
        coarse = np.zeros(bins, int)
        for chunk in self.chunks():
            coarse += np.bincount(_keys(chunk) >> _LOW_BITS, minlength=bins)
        ends = coarse.cumsum()
        high = np.searchsorted(ends, ranks, side="right")
        wanted = np.unique(high)
        places = np.full(bins, -1, np.int32)
        places[wanted] = np.arange(len(wanted))
        fine = np.zeros((len(wanted), width), np.uint32)
        for chunk in self.chunks():
            keys = _keys(chunk)
            place = places[keys >> _LOW_BITS]
            cells, counts = np.unique(place[place >= 0] * width + keys[place >= 0] % width, return_counts=True)
            fine.flat[cells] += counts.astype(np.uint32)
        within = ranks - (ends - coarse)[high]
        low = [np.searchsorted(fine[places[b]].cumsum(), rank, "right") for b, rank in zip(high, within, strict=True)]
        return _floats((high * width + low).astype(np.uint32))
