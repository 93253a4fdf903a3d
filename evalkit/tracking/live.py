"""The sink that sends trackers a run's metrics while it goes on."""

import time
from collections.abc import Callable, Mapping

from ..load.record import Record
from ..report.tally import Tally
from ..store.rows import RequestRow

_EVERY = 1.0
_RARER = 600  # points are at least this part of the run so far apart, so that a long run has few


class LiveSeries:
    def __init__(self, run_id: int, publish: Callable[[Mapping[str, float]], None]) -> None:
        self._run_id, self._publish, self._tally = run_id, publish, Tally()
        self._began = self._published = time.time()
        self._tokens_then = 0

    def add(self, row: RequestRow, record: Record) -> None:
        self._tally.add(row)

    def tick(self) -> None:
        now, tally = time.time(), self._tally
        if now - self._published < max(_EVERY, (now - self._began) / _RARER):
            return
        values = {
            "run_id": self._run_id,
            "seconds": now - self._began,
            "requests.ended": tally.ended,
            "requests.failed": tally.failed,
            "throughput.output_tokens": (tally.tokens - self._tokens_then) / (now - self._published),
        }
        if tally.recent_ttft is not None:
            values["ttft.p50"] = tally.recent_ttft
        self._publish(values)
        self._published, self._tokens_then = now, tally.tokens

    def close(self) -> None:
        pass
