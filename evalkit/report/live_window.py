"""The last few seconds of a run that is going on, under the names of a stored run's windows."""

import time
from collections import deque
from collections.abc import Sequence

from ..load.messages import Pulse
from ..store.rows import RequestRow


def _percentiles(metric: str, values: Sequence[float]) -> dict[str, float]:
    ordered = sorted(values)
    places = {"p50": 0.5, "p99": 0.99, "max": 1.0} if ordered else {}
    return {f"{metric}.{stat}": ordered[round(place * (len(ordered) - 1))] for stat, place in places.items()}


class LiveWindow:
    def __init__(self) -> None:
        self.ended = self.failed = 0  # of the measured requests, since the run began
        self._began = time.time()
        self._pulses: deque[tuple[float, int, Pulse]] = deque()  # the receive loop appends to it
        self._rows: deque[tuple[float, str, float | None, int]] = deque()
        self._in_flight: dict[int, int] = {}
        self._tokens = self._events = 0

    @property
    def knows_tokens(self) -> bool:
        """Until a request has ended, an event is taken for one token."""
        return bool(self._events or self.ended)

    def add_pulse(self, worker: int, pulse: Pulse) -> None:
        self._pulses.append((time.time(), worker, pulse))

    def add_row(self, row: RequestRow) -> None:
        if not row.warmup:
            self.ended += 1
            self.failed += row.status == "failed"
        work = (row.completion_tokens or row.inputs or 0) if row.status == "ok" else 0
        if work and row.output_events:  # the pulses have had its events
            self._tokens, self._events, work = self._tokens + work, self._events + row.output_events, 0
        self._rows.append((time.time(), row.status, row.latency, work))

    def values(self, since: float) -> dict[str, float]:
        """It forgets what came before `since`."""
        for entries in (self._pulses, self._rows):
            while entries and entries[0][0] < since:
                entries.popleft()
        by_worker: dict[int, list[Pulse]] = {}
        for _, worker, pulse in self._pulses.copy():
            by_worker.setdefault(worker, []).append(pulse)
            self._in_flight[worker] = pulse.in_flight
        pulses = [pulse for own in by_worker.values() for pulse in own]
        events = sum(sum(p.events for p in own) / sum(p.seconds for p in own) for own in by_worker.values())
        seconds = max(time.time() - max(since, self._began), 1e-3)
        unstreamed = sum(work for *_, work in self._rows) / seconds
        found = {
            "in_flight": sum(self._in_flight.values()),
            "throughput.output_tokens": events * (self._tokens / self._events if self._events else 1) + unstreamed,
            "throughput.requests": sum(status == "ok" for _, status, *_ in self._rows) / seconds,
            "errors": sum(status == "failed" for _, status, *_ in self._rows),
            **_percentiles("ttft", [ttft for pulse in pulses for ttft in pulse.ttfts]),
            **_percentiles("itl", [gap for pulse in pulses for gap in pulse.gaps]),
            **_percentiles("latency", [latency for _, _, latency, _ in self._rows if latency is not None]),
        }
        if "itl.max" in found:  # the gaps are a sample, and the longest is exact
            found["itl.max"] = max(pulse.longest_gap or 0.0 for pulse in pulses)
        return found
