"""The main process's end of a tracker."""

import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..load.pool import run_module
from ..plugin import Tracker, registry

# All that a tracker inherits, besides its own variables: what it takes to run, and to reach its service.
_PASSED = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "NETRC", "PYTHONPATH", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED_PREFIXES = ("LC_", "SSL_CERT_", "XDG_", "LD_LIBRARY_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class TrackerError(Exception):
    pass


class Child:
    def __init__(self, name: str, tracker: Tracker) -> None:
        self.name, self._tracker = name, tracker
        command, inherited = run_module("evalkit.tracking.host")
        prefixes = (*_PASSED_PREFIXES, *tracker.variable_prefixes)
        environment = {k: v for k, v in inherited.items() if k in _PASSED or k.upper().startswith(prefixes)}
        # With no repository in sight, a library cannot record a remote's URL, which may hold a token.
        environment |= {**tracker.environment(), "GIT_DIR": os.devnull}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        self._orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        for pump in (self._write, self._read):
            threading.Thread(target=pump, daemon=True).start()

    def start(self, **given: Any) -> None:
        tracker = self._tracker
        options = {name: value for name, value in tracker.changed().items() if not tracker.declared()[name].secret}
        self.send("start", {"address": registry.address(type(tracker)), "options": options, **given})

    def send(self, method: str, given: Mapping[str, Any]) -> None:
        self._orders.put(json.dumps([method, given]).encode() + b"\n")

    def result(self, method: str, seconds: float) -> Any:
        """Waits for `method`. Raises the first error on the way there, but only once it has been reached."""
        errors, deadline = [], time.monotonic() + seconds
        while True:
            try:
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                answer = {"error": f"it did not answer in {seconds:g} s"}
            errors += [answer["error"]] if "error" in answer else []
            if answer.get("method", method) == method:
                if errors:
                    raise TrackerError(errors[0])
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
