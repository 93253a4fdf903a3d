"""`--precision`: ends a run once its main metrics are known closely enough."""

from array import array
from math import inf, nan

from ...store.rows import RequestRow
from .base import RunView, StopReason, StopRule

_MARGIN = 0.9  # of several checks, one is likely to find a narrow interval by chance


class PreciseEnough(StopRule):
    def __init__(self, wanted: float, open_loop: bool, run: RunView) -> None:
        from ...analysis import precision  # with NumPy, which other runs need not wait for

        self._wanted, self._open_loop = wanted, open_loop
        self._columns = {name: array("d") for name in precision.COLUMNS}
        self._next_look = precision.next_look(0)

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status != "ok":
            return None
        for name, column in self._columns.items():
            column.append(nan if (value := getattr(row, name)) is None else value)
        if len(self._columns["latency"]) < self._next_look or self._look() > _MARGIN * self._wanted:
            return None
        return StopReason(f"it reached a precision of {self._wanted * 100:g}%", abort=False)

    def _look(self) -> float:
        """The widest relative half-width among the confidence intervals."""
        import numpy as np

        from ...analysis import precision

        self._next_look = precision.next_look(self._next_look)
        ok = {name: np.array(column) for name, column in self._columns.items()}
        return max(precision.reaches(ok, self._open_loop).values(), default=inf)
