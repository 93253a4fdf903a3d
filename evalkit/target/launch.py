"""Starts a server, waits for it, and stops it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import SystemRandom
from urllib.parse import urlsplit

from ..errors import EvalkitError
from ..load import oneshot
from ..load.messages import Network
from ..load.pool import run_module
from ..plugin import Request

_START_SECONDS = 1800.0  # a download may come first
_HEALTH_SECONDS = 5.0
_LOG_LINES, _LOG_BYTES = 40, 8000
# Below those that the system hands out, any of which a connection may take while the server starts.
_QUIET_PORTS, _PORT_TRIES = range(20_000, 30_000), 100


class NotStartedError(EvalkitError):
    """A server that evalkit launched did not become ready."""


def is_listening(port: int) -> bool:
    """Return whether anything accepts connections at this port of the loopback address."""
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    """Return a port of the loopback address that nothing uses at this moment."""
    for port in SystemRandom().sample(_QUIET_PORTS, _PORT_TRIES):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise EvalkitError(f"None of {_PORT_TRIES} ports that were tried on 127.0.0.1 is free. Name one with --port.")


def _status(network: Network, url: str, path: str) -> int | None:
    request = Request(path, method="GET")
    record, _ = oneshot.fetch(network, url, request, total_timeout=_HEALTH_SECONDS, connect_timeout=_HEALTH_SECONDS)
    return record.http_status


@dataclass(repr=False)  # its command and its environment may hold secrets
class Process:
    """A server's command. Without a `health_path`, it is ready once /health gives any answer but a server's error."""

    command: Sequence[str]
    environment: Mapping[str, str] | None = None
    health_path: str | None = None
    name: str = "The server"
    log: str = ""  # the last lines of its output, once it has stopped

    @contextmanager
    def started(self, network: Network, wait: float, has_models: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Keep it running while the context lasts. `wait` is `--wait`, or 0 for the default."""
        for url in () if self.health_path else network.urls:
            if _status(network, url, "/health"):  # that one would be measured in its place
                raise NotStartedError(f"Another server answers at port {urlsplit(url).port}. Stop it first.")
        # A user's command finds `evalkit` and its Python even if their environment is not activated.
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        command, environment = run_module("evalkit.target.guard", *self.command)
        with tempfile.TemporaryFile() as log:
            # In a session of its own, so that Ctrl-C does not end it under the requests in flight.
            guard = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
            )
            try:
                assert guard.stdin
                guard.stdin.write(json.dumps(dict(self.environment or {**os.environ, "PATH": path})).encode() + b"\n")
                guard.stdin.flush()
                self._wait_until_ready(guard, network, wait or _START_SECONDS, has_models)
                yield
            finally:
                guard.communicate()  # it closes the pipe, and waits
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
                self.log = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:])

    def _is_ready(self, network: Network, url: str) -> bool:
        status = _status(network, url, self.health_path or "/health")
        return status == 200 if self.health_path else status is not None and status < 500

    def _wait_until_ready(
        self, guard: "subprocess.Popen[bytes]", network: Network, seconds: float, has_models: Callable[[], bool]
    ) -> None:
        began = time.monotonic()
        while not ((answers := all(self._is_ready(network, url) for url in network.urls)) and has_models()):
            if (status := guard.poll()) is not None:
                hint = "" if status else " The command must stay in the foreground."
                raise NotStartedError(f"{self.name} did not start: it ended with status {status}.{hint}")
            if (waited := time.monotonic() - began) > seconds:
                lack = "listed no model" if answers else "was not ready"
                raise NotStartedError(f"{self.name} {lack} in {seconds:g} s; --wait SECONDS allows longer.")
            time.sleep(min(0.2, 0.02 + waited / 10))  # a quick start is noticed quickly
