"""Whether the requests that have ended so far meet their SLOs. The verdict itself comes from the stored rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..analysis.attainment import OneRow, meets
from ..analysis.slo import Slo, allowed_misses
from ..store.rows import CUT_SHORT, RequestRow
from .slo_verdict import attainment


class LiveSlo:
    """Counts how the requests of a run that is going on fare against their SLOs."""

    def __init__(self, slos: Sequence[Slo], required: float, traffic_class: str | None = None) -> None:
        self._for_each = [slo for slo in slos if not slo.statistic]
        self._of_statistics = [slo for slo in slos if slo.statistic]
        self._required, self._class = required, traffic_class
        self._ended = self._met = 0
        self._counts: Counter[Slo] = Counter()
        self._totals = dict.fromkeys(self._of_statistics, 0.0)  # for a percentile, how many were over its limit

    def add(self, row: RequestRow) -> None:
        if row.warmup or row.status in CUT_SHORT or self._class not in (None, row.traffic_class):
            return
        columns = OneRow(row)
        self._ended += 1
        self._met += bool(meets(columns, self._for_each))
        for slo in self._of_statistics if row.status == "ok" else ():
            if slo.metric == "itl":
                values = np.frombuffer(b"" if row.buffered else row.inter_token_latencies or b"", "<f4")
            else:
                values = np.array([columns[slo.metric]])
            values = values[~np.isnan(values)]
            self._counts[slo] += len(values)
            self._totals[slo] += float((values > slo.limit).sum() if slo.percentile else values.sum())

    def problems(self) -> list[str] | None:
        """Return the ways in which the SLOs are missed so far, or None until a request has ended."""
        if not self._ended:
            return None
        problems = []
        if self._ended - self._met > allowed_misses(self._ended, self._required):
            what = f"met {', '.join(map(str, self._for_each))}" if self._for_each else "succeeded"
            problems.append(f"{attainment(self._met / self._ended)}% {what}")
        for slo, total in self._totals.items():
            if not self._counts[slo]:
                problems.append(f"{slo} is not measured")
            elif total > self._counts[slo] * (1 - slo.percentile / 100 if slo.percentile else slo.limit):
                problems.append(f"{slo} is missed")
        return [f"in {self._class}, {problem}" for problem in problems] if self._class else problems
