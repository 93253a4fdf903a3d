"""Starts a server for an invocation, waits for it, and stops it."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ..errors import EvalkitError
from ..load import oneshot
from ..load.messages import Network
from ..load.pool import run_module
from ..plugin import Request, Server

_START_SECONDS = 1800.0  # a download may come first
_HEALTH_SECONDS = 5.0


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])


@contextmanager
def running(server: Server, network: Network, wait: float) -> Iterator[None]:
    """Keeps a server running while the context lasts. `wait` is `--wait`, or 0 for the default."""
    seconds = wait or _START_SECONDS
    deadline, network = time.monotonic() + seconds, msgspec.structs.replace(network, total_timeout=_HEALTH_SECONDS)
    command, environment = run_module("evalkit.load.guard", *server.command)
    health = Request(server.health_path, method="GET", framing="whole")
    # In a session of its own, so that Ctrl-C does not end it under the requests in flight.
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as guard,
    ):
        while oneshot.fetch(network, network.urls[0], health)[0].http_status != 200:
            ended = guard.poll() is not None
            if ended or time.monotonic() > deadline:
                log.seek(0)
                tail = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-12:])
                what = "did not start" if ended else f"was not ready in {seconds:g} s; --wait SECONDS allows longer"
                raise EvalkitError(f"The server for {server.model} {what}. Its log ends:\n{tail}")
            time.sleep(0.2)
        yield
