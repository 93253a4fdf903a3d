"""The stop rules of every run, which abort one whose requests keep failing."""

import math
from functools import partial

from ...config.load import LoadSettings
from ...load.retries import is_rate_limit
from ...store.rows import CUT_SHORT, RequestRow
from .base import MakeStopRule, RunView, StopReason, StopRule

_STREAK, _STREAK_SECONDS = 5, 1.0  # so many failures to connect in a row, over so long, are no mere hiccup
_LONGEST_RATE_LIMIT = 120.0  # seconds; a limit that is counted by the minute has let something through by then
_QUOTING_REFUSALS = 3  # a single 400 may only quote a prompt that is about credit
_MIN_TOTAL = 100  # in a run of unknown size, a fraction is taken of at least this many requests


class ServerGone(StopRule):
    """Stops a run after a streak of failures to connect."""

    def __init__(self, run: RunView) -> None:
        self._run = run
        self._refused, self._since, self._error = 0, math.inf, ""  # of the latest streak of failures to connect

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.status in CUT_SHORT:
            return None
        if row.error_kind != "connect":
            self._refused, self._since = 0, math.inf
            return None
        assert row.end_time is not None
        self._refused, self._since, self._error = self._refused + 1, min(self._since, row.end_time), row.error or ""
        return self.conclude() if row.end_time - self._since >= _STREAK_SECONDS else None

    def conclude(self) -> StopReason | None:
        # A server that has held a stream all through the streak is alive, and merely refuses new connections.
        if self._refused < _STREAK or self._run.has_in_flight(due_before=self._since + 0.05):
            return None
        return StopReason(f"the server is gone ({self._error})")


class QuotaSpent(StopRule):
    """Stops a run whose every further request would be refused."""

    def __init__(self, run: RunView) -> None:
        self._limited_since: float | None = None  # when the first of the latest 429s in a row was given up
        self._spent = 0  # refusals in a row that speak of the quota

    def observe(self, row: RequestRow) -> StopReason | None:
        self._spent = self._spent + 1 if row.error_kind == "quota" else 0
        if self._spent >= (_QUOTING_REFUSALS if row.http_status == 400 else 1):
            return StopReason(f"the account's quota is spent ({(row.error or '')[:300]})")
        if not is_rate_limit(row.http_status, row.error or "") or row.end_time is None:
            self._limited_since = None
            return None
        self._limited_since = self._limited_since or row.end_time
        if row.end_time - self._limited_since < _LONGEST_RATE_LIMIT:
            return None
        return StopReason(f"the server has refused every request for minutes ({(row.error or '')[:300]})")


class TooManyErrors(StopRule):
    """Stops a run that has more failures than `--max-errors` allows."""

    def __init__(self, limit: float | None, run: RunView) -> None:
        """`limit` is a count, or a fraction if it lies between 0 and 1."""
        self._limit, self._run = limit, run
        self._ended = self._failed = 0

    def observe(self, row: RequestRow) -> StopReason | None:
        if row.warmup or row.status in CUT_SHORT:
            return None
        self._ended += 1
        self._failed += row.status == "failed"
        return self._judge(self._run.planned_requests or max(self._ended, _MIN_TOTAL))

    def conclude(self) -> StopReason | None:
        return self._judge(self._ended)

    def _judge(self, total: int) -> StopReason | None:
        if self._limit is None:
            return None
        allowed = self._limit * total if 0 < self._limit < 1 else self._limit
        if self._failed <= allowed + 1e-6:
            return None
        return StopReason(f"{self._failed:,} of {self._ended:,} requests failed, which exceeds --max-errors")


def usual_stop_rules(settings: LoadSettings) -> tuple[MakeStopRule, ...]:
    """Return the stop rules of every run. A planner may add to them."""
    return (
        ServerGone,
        QuotaSpent,
        partial(TooManyErrors, settings.error_limit),
    )
