"""Ends a run once its answer is known: its metrics are precise enough, or it can no longer meet the SLO.

This module imports NumPy, so it is imported only where a run needs it.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from ...analysis import intervals
from ...analysis.attainment import OneRow, meets
from ...analysis.slo import Slo, allowed_misses
from ...store.rows import CUT_SHORT, RequestRow
from .base import RunView, StopReason, StopRule

_MARGIN = 0.9  # of several checks, one is likely to find a narrow interval by chance


class PreciseEnough(StopRule):
    """Ends a run once its main metrics are known as closely as `--precision` asks."""

    def __init__(self, wanted: float, open_loop: bool, run: RunView) -> None:
        self._wanted, self._open_loop = wanted, open_loop
        self._columns = {name: array("d") for name in intervals.PRECISION_COLUMNS}
        self._next_look = intervals.next_look(0)

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status != "ok":
            return None
        for name, column in self._columns.items():
            column.append(math.nan if (value := getattr(row, name)) is None else value)
        if len(self._columns["latency"]) < self._next_look or self._look() > _MARGIN * self._wanted:
            return None
        return StopReason(f"it reached a precision of {self._wanted * 100:g}%", abort=False)

    def _look(self) -> float:
        """Return the widest relative half-width among the confidence intervals."""
        self._next_look = intervals.next_look(self._next_look)
        ok = {name: np.array(column) for name, column in self._columns.items()}
        return max(intervals.relative_half_widths(ok, self._open_loop).values(), default=math.inf)


class SloEarlyStop(StopRule):
    """Ends a search's probe once it has missed the SLO too often to pass."""

    def __init__(
        self, slos: Sequence[Slo], required: float, run: RunView, traffic_class: str | None = None, fraction: float = 1
    ) -> None:
        """With a `traffic_class`, it counts only that one's requests, which are at most `fraction` of all."""
        self._run, self._required, self._class, self._fraction = run, required, traffic_class, fraction
        self._per_request = [slo for slo in slos if not slo.statistic]
        self._ended = self._missed = 0
        # An SLO on a percentile fails once too many requests are over its limit, so those are counted.
        self._over_limit = {slo: 0 for slo in slos if slo.percentile and slo.metric != "itl"}

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status in CUT_SHORT or self._class not in (None, row.traffic_class):
            return None
        values = OneRow(row)
        self._ended += 1
        self._missed += not meets(values, self._per_request)
        if (planned := self._run.planned_requests) and self._class:
            planned = math.ceil(planned * self._fraction) + 1
        # With only a duration, the total may be unknown: give up if even ten times as many requests could not pass.
        total = planned or 10 * max(self._ended, 30)
        lost = self._missed > allowed_misses(total, self._required)
        for slo in self._over_limit:
            assert slo.percentile
            self._over_limit[slo] += values[slo.metric] > slo.limit
            # A percentile is interpolated, so it takes one more miss to be sure.
            lost |= self._over_limit[slo] > allowed_misses(total, slo.percentile / 100) + 1
        whose = f" of {self._class}" if self._class else ""
        return StopReason(f"ended early: too many requests had missed the SLO{whose}", abort=False) if lost else None
