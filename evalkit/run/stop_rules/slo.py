"""Ends a search's probe once it has missed the SLO too often to pass."""

import math
from collections.abc import Sequence

from ...analysis.attainment import OneRow, meets
from ...analysis.slo import Slo, allowed_misses
from ...store.rows import CUT_SHORT, RequestRow
from .base import MakeStopRule, RunView, StopReason, StopRule


class SloEarlyStop(StopRule):
    def __init__(self, slos: Sequence[Slo], required: float, most_requests: int | None, run: RunView) -> None:
        """`most_requests` is about as many as a timed run can send, if that is known."""
        self._total, self._required = run.planned_requests or most_requests, required
        self._for_each = [slo for slo in slos if not slo.statistic]
        self._ended = self._missed = 0
        # A percentile is missed in the same way as a limit for each request, by its own fraction of them.
        self._beyond = {slo: 0 for slo in slos if slo.percentile and slo.metric != "itl"}

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status in CUT_SHORT:
            return None
        values = OneRow(row)
        self._ended += 1
        self._missed += not meets(values, self._for_each)
        # With only a duration, the total may be unknown: give up when ten times the requests would not do.
        total = self._total or 10 * max(self._ended, 30)
        lost = self._missed > allowed_misses(total, self._required)
        for slo in self._beyond:
            assert slo.percentile
            self._beyond[slo] += values[slo.metric] > slo.limit
            # A percentile is interpolated, so it takes one more miss to be sure.
            lost |= self._beyond[slo] > allowed_misses(total, slo.percentile / 100) + 1
        return StopReason("ended early: too many requests had missed the SLO", abort=False) if lost else None


class OfOneClass(StopRule):
    """Shows a rule only the requests of one class, which has at most `fraction` of the planned ones."""

    def __init__(self, name: str, fraction: float, make: MakeStopRule, run: RunView) -> None:
        self._name, self._run = name, run
        self.planned_requests = run.planned_requests and math.ceil(run.planned_requests * fraction) + 1
        self._rule = make(self)

    def has_in_flight(self, due_before: float) -> bool:
        return self._run.has_in_flight(due_before)

    def observe(self, row: RequestRow) -> StopReason | None:
        reason = self._rule.observe(row) if row.traffic_class == self._name else None
        return reason and reason._replace(text=f"{reason.text} of {self._name}")
