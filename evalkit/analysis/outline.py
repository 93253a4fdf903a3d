"""A run's outline: what shows it at any scale, and finds any part of it, without all of its rows.

Reading a million requests takes many seconds, so a large run's outline is stored with its summary.
"""

import zlib
from typing import Any, NamedTuple

import msgspec
import numpy as np

from .explanation.gaps import Server
from .explanation.stretches import cores_of
from .explanation.waits import ExplainedSpike
from .listing import OF_A_REQUEST, Query, began, listing
from .rows import Rows
from .run_data import RunData
from .timeline import Axis, Windows, windows_at
from .values import Floats

_MOST_REQUESTS, _MOST_GAPS = 10_000, 2_000_000  # that can be read while a user waits
_BLOCK = 250  # requests
_FINER, _MOST_LEVELS, _MOST_SHOWN = 8, 2, 400  # each level has so many times the windows of the one before


def _is_much(requests: float, gaps: float) -> bool:
    return requests > _MOST_REQUESTS or gaps > _MOST_GAPS


def is_large(rows: Rows) -> bool:
    """Return whether a run has too many rows to read while a user waits."""
    return _is_much(len(rows), int(rows.gap_counts().sum()))


class Core(NamedTuple):
    """The requests that one stretch of the run's explanation is about: a replica's, from one `seq` to another."""

    replica: int
    first: int
    last: int
    begin: float
    end: float


class Outline(NamedTuple):
    """A run's outline. Times are Unix times."""

    axis: Axis
    levels: list[Windows]  # of the whole run, each finer than the one before
    blocks: Floats  # for each few requests: the first and last `seq`, when they began and ended, and their gaps
    cores: list[Core]
    server: Server
    is_played_back: bool
    slowest: dict[str, list[int]]  # their `seq`, by each metric
    spikes: list[ExplainedSpike]
    first_due: float  # of the measured requests, in seconds into the run; stages count from there
    whole_until: float | None  # of a run that is running or was killed: from then on, it lacks requests

    def _blocks(self, begin: float, end: float) -> Floats:
        return self.blocks[(self.blocks[:, 2] <= end) & (self.blocks[:, 3] >= begin)]

    def seqs(self, begin: float, end: float) -> list[int]:
        """Return the requests that were under way between two moments, and a few more."""
        return [seq for first, last, *_ in self._blocks(begin, end) for seq in range(int(first), int(last) + 1)]

    def is_readable(self, begin: float, end: float) -> bool:
        """Return whether those are few enough to read, or hardly more than were under way at once."""
        blocks, at_once = self._blocks(begin, end), self._blocks((begin + end) / 2, (begin + end) / 2)
        return len(blocks) <= 2 * len(at_once) or not _is_much(len(blocks) * _BLOCK, blocks[:, 4].sum())

    def windows(self, begin: float, end: float) -> tuple[Axis, Windows]:
        """Return the finest windows that it has, and a chart can hold, between two moments of the run in seconds."""
        fitting = [level for level in self.levels if (end - begin) / level.width <= _MOST_SHOWN]
        level = fitting[-1] if fitting else self.levels[0]
        axis = self.axis._replace(width=level.width)
        places = axis.between(begin, end)
        return axis, level.part(slice(places.start, places.stop))

    def packed(self) -> bytes:
        """Return it as it is stored: zlib over MessagePack, with each array as its bytes."""
        return zlib.compress(msgspec.msgpack.encode(self, enc_hook=_packed), 1)

    @classmethod
    def unpacked(cls, packed: bytes) -> "Outline":
        """Return a stored outline."""
        axis, levels, blocks, *rest = msgspec.msgpack.decode(zlib.decompress(packed), ext_hook=_unpacked)
        typed = msgspec.convert(
            rest, tuple[list[Core], Server, bool, dict[str, list[int]], list[ExplainedSpike], float, float | None]
        )
        return cls(Axis(*axis), [Windows(**level) for level in levels], blocks.reshape(-1, 5), *typed)


def _packed(value: Any) -> Any:
    return msgspec.msgpack.Ext(0, value.astype("<f8").tobytes()) if isinstance(value, np.ndarray) else value.item()


def _unpacked(_: int, data: memoryview) -> Floats:
    return np.frombuffer(bytes(data), "<f8")


def _levels(data: RunData, axis: Axis) -> list[Windows]:
    """Return ever finer windows, until a view that the finest cannot fill has few enough requests to read."""
    assert data.windows
    levels, requests, gaps = [data.windows], len(data.rows), int(data.rows.gap_counts().sum())
    for fraction in (_FINER**-level for level in range(1, _MOST_LEVELS + 1)):
        finer = axis.zoomed(axis.span * fraction)
        if _is_much(requests * fraction, gaps * fraction) and finer.width < levels[-1].width:
            levels.append(windows_at(data.rows, data.samples, finer, range(finer.windows)))
    return levels


def _whole_until(data: RunData, axis: Axis) -> float | None:
    """Return when the first request that is not stored was sent, at the earliest. One is stored only as it ends."""
    if not data.run.warns("only_ended"):
        return None
    rows = data.rows
    stored = int((rows["seq"] == np.arange(len(rows))).sum())
    return float(np.fmax.reduce(rows["start_time"][:stored], initial=axis.origin)) - axis.origin


def outline_of(data: RunData) -> Outline | None:
    """Return a run's outline, or None if nothing was sent."""
    if not (axis := Axis.of(rows := data.rows)):
        return None
    seq, replicas, starts = rows["seq"], np.nan_to_num(rows["replica"]), rows["start_time"]
    begins, ends = began(rows, from_due=True), np.fmax(starts, rows["end_time"])
    at = np.arange(0, len(rows), _BLOCK)
    blocks = [seq[at], np.fmax.reduceat(seq, at), np.fmin.reduceat(begins, at), np.fmax.reduceat(ends, at)]
    cores = [
        Core(int(replicas[core[0]]), int(seq[core[0]]), int(seq[core[-1]]), starts[core].min(), ends[core].max())
        for _, core in cores_of(data.subject)
    ]
    return Outline(
        axis,
        _levels(data, axis),
        np.column_stack([*blocks, np.add.reduceat(rows.gap_counts(), at)]),
        cores,
        data.subject.server,
        rows.is_played_back,
        {metric: listing(rows, Query(metric)).seqs for metric in OF_A_REQUEST},
        data.explained_spikes,
        float(min(rows.measured.arrivals.known("due_time"), default=axis.origin) - axis.origin),
        _whole_until(data, axis),
    )
