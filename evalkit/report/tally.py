"""A running count of a run's measured requests, for what is shown while it goes on."""

from collections import deque
from statistics import median

from ..store.rows import RequestRow


class Tally:
    def __init__(self) -> None:
        self.ended = self.failed = self.tokens = 0
        self._recent: deque[float] = deque(maxlen=200)

    def add(self, row: RequestRow) -> None:
        if row.warmup:
            return
        self.ended += 1
        self.failed += row.status == "failed"
        if row.status == "ok":
            self.tokens += row.completion_tokens or 0
            if row.ttft is not None:
                self._recent.append(row.ttft)

    @property
    def recent_ttft(self) -> float | None:
        """The median."""
        return median(self._recent) if self._recent else None
