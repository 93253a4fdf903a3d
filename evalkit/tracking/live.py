"""The sink that sends trackers a run's windows while it goes on."""

import time
from collections.abc import Callable, Mapping

from ..load.record import Record
from ..report.progress import LiveWindow
from ..store.rows import NOT_OVER_TIME, RequestRow, ServerSampleRow, series_name

_EVERY = 1.0
_THINNING = 600  # points are at least the elapsed time over this apart, so that a long run has few


class LiveSeries:
    """Publishes a point of the run's throughput, latencies and server metrics every second or so."""

    def __init__(self, run_id: int, publish: Callable[[Mapping[str, float]], None]) -> None:
        self.window = LiveWindow()
        self._run_id, self._publish = run_id, publish
        self._began = self._published = time.time()
        self._samples: dict[str, ServerSampleRow] = {}  # the latest of each metric; the scraper's thread sets them
        self._published_samples: dict[str, ServerSampleRow] = {}

    def add(self, row: RequestRow, record: Record) -> None:
        self.window.add_row(row)

    def add_sample(self, sample: ServerSampleRow) -> None:
        if sample.metric not in NOT_OVER_TIME:
            self._samples[sample.metric] = sample

    def tick(self) -> None:
        now, window = time.time(), self.window
        if now - self._published < max(_EVERY, (now - self._began) / _THINNING):
            return
        totals = {"requests.ended": window.ended, "requests.failed": window.failed}
        values = window.values(self._published) | totals | self._server_values()
        self._publish({"run_id": self._run_id, "seconds": now - self._began, **values})
        self._published = now

    def _server_values(self) -> dict[str, float]:
        """Return the server's metrics that were sampled since the last point, with counters as rates."""
        values, latest = {}, self._samples.copy()
        for metric, sample in latest.items():
            before, name = self._published_samples.get(metric), series_name(metric, sample.kind)
            if sample.kind != "counter" and sample is not before:
                values[name] = sample.value
            elif before and sample.time > before.time:
                values[name] = (sample.value - before.value) / (sample.time - before.time)
        self._published_samples = latest
        return values

    def close(self) -> None:
        pass
