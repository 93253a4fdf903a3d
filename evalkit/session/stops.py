"""When a run ends before its time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis import targets
from ..slo import Slo

_STREAK, _STREAK_SECONDS = 5, 1.0
_SHARE_NEEDS = 100  # requests, before a share of an open-ended run is believed


class Failures:
    """Aborts a run whose server is gone, or that has passed `--max-errors`."""

    def __init__(self, limit: float | None, number: int | None) -> None:
        self._limit, self._number = limit, number
        self._ended = self._failed = 0
        self._streak: list[Mapping[str, Any]] = []
        self.streak_began = math.inf

    def add(self, row: Mapping[str, Any]) -> None:
        if row["status"] == "cancelled":
            return
        if row["error_kind"] == "connect":
            self._streak = [*self._streak[-_STREAK:], row]
            self.streak_began = min(self.streak_began, row["end_time"])
        else:
            self._streak, self.streak_began = [], math.inf
        if not row["warmup"]:
            self._ended += 1
            self._failed += row["status"] == "failed"

    def server_gone(self, final: bool) -> str | None:
        if len(self._streak) >= _STREAK and (
            final or self._streak[-1]["end_time"] - self.streak_began >= _STREAK_SECONDS
        ):
            return f"the server is gone ({self._streak[-1]['error']})"
        return None

    def too_many(self, final: bool) -> str | None:
        limit = self._limit
        if limit is None:
            return None
        if 0 < limit < 1:
            limit *= self._ended if final else self._number or max(self._ended, _SHARE_NEEDS)
        if self._failed > limit + 1e-6:
            return f"{self._failed:,} of {self._ended:,} requests failed, which passes --max-errors"
        return None


class Hopeless:
    """Ends a search's probe once it has missed too often to pass."""

    def __init__(self, slos: Sequence[Slo], required: float, number: int | None) -> None:
        self._number, self._ended = number, 0
        # A percentile is missed in the same way as a limit for each request, by its own fraction of them.
        self._rules = [([slo for slo in slos if not slo.statistic], required)]
        self._rules += [([slo], slo.percentile / 100) for slo in slos if slo.percentile and slo.metric != "itl"]
        self._missed = [0] * len(self._rules)

    def add(self, row: Mapping[str, Any]) -> bool:
        if not row["warmup"] and row["status"] != "cancelled":
            values = {name: math.nan if value is None else value for name, value in row.items()}
            self._ended += 1
            self._missed[0] += not targets.meets(values, self._rules[0][0])
            for index, ([slo], _) in enumerate(self._rules[1:], 1):
                self._missed[index] += values[slo.metric] > slo.limit
        # With only a duration, the total may be unknown: give up when ten times the requests would not do.
        total = self._number or 10 * max(self._ended, 30)
        # A percentile is interpolated, so it takes one more miss to be sure.
        return any(
            missed > targets.allowed_misses(total, required) + bool(index)
            for index, (missed, (_, required)) in enumerate(zip(self._missed, self._rules, strict=True))
        )
