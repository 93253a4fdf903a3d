"""Reports runs to trackers. Only numbers, charts and redacted settings leave here."""

import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.run import PERCENTILES, Run, Statistics
from ..config.stored import has_role
from ..errors import EvalkitError
from ..load.pool import run_module
from ..load.record import Record
from ..plugin import Tracker, registry
from ..report.progress import LiveWindow
from ..report.terminal import Terminal
from ..store.rows import NOT_OVER_TIME, RequestRow, ServerSampleRow, series_name
from ..store.store import Store

if TYPE_CHECKING:  # with NumPy, which the first request need not wait for
    from ..results.runs import Runs

# All that a tracker inherits, besides its own variables: what it takes to run, and to reach its service.
_PASSED = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "NETRC", "PYTHONPATH", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED_PREFIXES = ("LC_", "SSL_CERT_", "XDG_", "LD_LIBRARY_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")

PATIENCE = 60.0  # seconds that each tracker gets to start, and to finish
_STATS = ("count", "mean", "min", *(f"p{p}" for p in PERCENTILES), "max")
_LOAD = ("concurrency", "rate", "input_tokens", "output_tokens")

_EVERY = 1.0  # seconds between two points of a live series, at least
_THINNING = 600  # points are at least the elapsed time over this apart, so that a long run has few


class _TrackerError(Exception):
    """A tracker failed, or did not answer."""


class _TrackerProcess:
    """The main process's end of a tracker."""

    def __init__(self, name: str, tracker: Tracker, given: Mapping[str, Any]) -> None:
        """Start the process, and in it the tracker, with the `given` arguments."""
        self.name = name
        self._orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        options = {key: value for key, value in tracker.changed().items() if not tracker.declared()[key].secret}
        self.send("start", {"address": registry.address(type(tracker)), "options": options, **given})
        command, inherited = run_module("evalkit.tracking.host")
        prefixes = (*_PASSED_PREFIXES, *tracker.variable_prefixes)
        environment = {k: v for k, v in inherited.items() if k in _PASSED or k.upper().startswith(prefixes)}
        # With no repository in sight, a library cannot record a remote's URL, which may hold a token.
        environment |= {**tracker.environment(), "GIT_DIR": os.devnull}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        for pump in (self._write, self._read):
            threading.Thread(target=pump, daemon=True).start()

    def send(self, method: str, given: Mapping[str, Any]) -> None:
        self._orders.put(json.dumps([method, given]).encode() + b"\n")

    def result(self, method: str, seconds: float) -> Any:
        """Wait for the answer to `method`, and return it. Any error on the way there is raised only then."""
        errors, deadline = [], time.monotonic() + seconds
        while True:
            try:
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                answer = {"error": f"it did not answer in {seconds:g} s"}
            errors += [answer["error"]] if "error" in answer else []
            if answer.get("method", method) == method:
                if errors:
                    raise _TrackerError(errors[0])
                return answer["result"]

    def close(self) -> None:
        self._orders.put(b"")
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while order := self._orders.get():
                pipe.write(order)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for line in pipe:
                self._answers.put(json.loads(line))
        self._answers.put({"error": "its process ended"})


class LiveSeries:
    """The sink that publishes a point of the run's throughput, latencies and server metrics every second or so."""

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


class Trackers(AbstractContextManager["Trackers"]):
    """The trackers of one invocation, which is one run in each."""

    def __init__(self, trackers: Mapping[str, Tracker], store: Store, terminal: Terminal) -> None:
        self._trackers, self._store, self._terminal = trackers, store, terminal
        self._processes: list[_TrackerProcess] = []

    def __exit__(self, *_: object) -> None:
        while self._processes:
            self._processes.pop().close()

    def start(self, name: str, config: Mapping[str, Any]) -> None:
        """Start each tracker, and raise if one is missing or misconfigured."""
        if not self._trackers:
            return
        sent = self._terminal.redactor.values({k: v for k, v in config.items() if not has_role(k, "private")})
        folder = str(self._store.path.resolve().parent if self._store.path else Path.cwd())
        given = {"name": self._terminal.redactor.text(name), "config": sent, "folder": folder}
        for label, tracker in self._trackers.items():
            self._processes.append(_TrackerProcess(label, tracker, given))
        for process in self._processes:
            try:
                process.result("start", PATIENCE)
            except _TrackerError as error:
                raise EvalkitError(f"--visualizer {process.name} cannot start: {self._shown(error)}") from None

    @property
    def started(self) -> bool:
        return bool(self._processes)

    def live_series(self, run_id: int) -> LiveSeries | None:
        return LiveSeries(run_id, lambda values: self._send("live", values=values)) if self.started else None

    def _send(self, method: str, **given: Any) -> None:
        for process in self._processes:
            process.send(method, given)

    def add(self, run: Run) -> None:
        """Send a run's summary."""
        from ..analysis import summary  # here and below, so that the first request does not wait for NumPy

        values = {m.metric if m.stat == "value" else f"{m.metric}.{m.stat}": m.value for m in summary.flatten(run)}
        values |= {name: value for name in _LOAD if (value := getattr(run, name)) is not None}
        self._send("summary", values={"run_id": run.id, **values}, load="rate" if run.rate else "concurrency")

    def replay(self, run: Run) -> None:
        """Send a stored run, with its series worked out from its rows."""
        from ..results.summaries import data_of

        windows = data_of(self._store, run.id).windows
        for row in windows.rows() if windows else ():
            measured = {name: value for name, value in row.items() if value is not None and name != "time"}
            self._send("live", values={"run_id": run.id, **measured})
        self.add(run)

    def finish(self, runs: "Runs") -> bool:
        """Send the table and the charts, and return whether every tracker took it all."""
        if not self._processes:
            return True
        table: list[list[Any]] = [["run_id", *_LOAD[:2], "metric", *_STATS]]
        for run in runs:
            for metric in run.__struct_fields__:
                if isinstance(values := getattr(run, metric), Statistics):
                    table.append([run.id, run.concurrency, run.rate, metric, *(getattr(values, s) for s in _STATS)])
        taken = True
        with tempfile.TemporaryDirectory() as folder:
            drawn = self._draw(runs, Path(folder)) if runs else {}
            self._send("finish", table=table, figures=drawn)
            for process in self._processes:
                try:
                    self._terminal.status(f"Sent to {process.name}: {process.result('finish', PATIENCE) or 'done'}")
                except _TrackerError as error:
                    taken = False
                    fix = f"`evalkit export --visualizer {process.name}` sends the stored runs again."
                    self._terminal.message(f"{process.name} failed: {self._shown(error)}\n{fix}")
        return taken

    def _draw(self, runs: "Runs", folder: Path) -> dict[str, str]:
        from ..report import charts
        from ..results.summaries import data_of

        stored = [data_of(self._store, run.id) for run in runs]
        drawn = {
            "distributions": charts.distributions(stored),
            "requests": charts.requests(stored[-1]),
            "over_time": charts.over_time(stored[-1]),
        }
        for shown in runs.presentation().charts:
            drawn["ranking" if shown.name == "pareto" else shown.name] = getattr(charts, shown.name)(shown.subject)
        for name, chart in drawn.items():
            chart.savefig(folder / f"{name}.png", dpi=110)
        return {name: str(folder / f"{name}.png") for name in drawn}

    def _shown(self, error: _TrackerError) -> str:
        return self._terminal.redactor.complaint(str(error), 400)
