"""`--precision`: ends a run once its main metrics are known closely enough."""

from array import array
from math import nan

from ...store.rows import RequestRow
from .base import RunView, StopReason, StopRule

_COLUMNS = ("start_time", "end_time", "ttft", "tpot", "latency", "completion_tokens")
_GROWTH = 1.15  # between two looks
_MARGIN = 0.9  # the requests in flight are still to come, and an interval is itself an estimate


class PreciseEnough(StopRule):
    def __init__(self, target: float, open_loop: bool, run: RunView) -> None:
        self._target, self._open_loop = target, open_loop
        self._columns = {name: array("d") for name in _COLUMNS}
        self._next_look = 50.0

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status != "ok":
            return None
        for name, column in self._columns.items():
            column.append(nan if (value := getattr(row, name)) is None else value)
        if (count := len(self._columns["latency"])) < self._next_look:
            return None
        self._next_look = count * _GROWTH
        if self._widest() > _MARGIN * self._target:
            return None
        return StopReason(f"it reached a precision of {self._target * 100:g}%", abort=False)

    def _widest(self) -> float:
        import numpy as np

        from ...analysis import intervals, precision

        order = np.argsort(self._columns["start_time"])
        ok = {name: np.array(column)[order] for name, column in self._columns.items()}
        in_flight = intervals.most_at_once(ok["start_time"], ok["end_time"])
        return max(precision.reaches(ok, in_flight, self._open_loop).values(), default=np.inf)
