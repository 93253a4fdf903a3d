"""Starts the worker processes, and exchanges messages with them from the main process."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

from ..errors import EvalkitError
from .messages import Crashed, Order, Ping, Ready, Report, Unpacker, pack

Launch = Callable[[socket.socket], Callable[[], None]]


def run_module(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a child that imports what this process does."""
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return [sys.executable, "-P", "-m", module, *arguments], {**os.environ, "PYTHONPATH": path}


def launch_process(channel: socket.socket) -> Callable[[], None]:
    """Start a worker on its end of a socket pair, and return what stops it."""
    command, environment = run_module("evalkit.load.worker")
    # The worker inherits this mask. Ctrl-C reaches the whole process group, and only the parent should handle it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        with channel:
            process = subprocess.Popen(command, stdin=channel.fileno(), stdout=2, env=environment)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop() -> None:
        process.kill()
        process.wait()

    return stop


class Link:
    """The connection to one worker. `clock_offset` is its clock minus ours, known to within `clock_error`."""

    def __init__(self, index: int, launch: Launch) -> None:
        self.index = index
        self.host = ""
        self.reader: str | None = None
        self.clock_offset = self.clock_error = 0.0
        self.alive = True
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        self._unpacker = Unpacker(Report)
        self._lock = threading.Lock()
        self._stop = launch(theirs)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *orders: Order) -> None:
        with self._lock, suppress(OSError):  # `receive` reports a worker's death
            self._socket.sendall(b"".join(map(pack, orders)))

    def receive(self) -> list[Report]:
        """What has come so far, without waiting. The last report of a dead worker is `Crashed`."""
        reports: list[Report] = []
        for _ in range(64):
            try:
                data = self._socket.recv(2**18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self.alive = False
                return [*reports, Crashed("its process ended")]
            reports += self._unpacker.feed(data)
        return reports

    def compare_clocks(self) -> None:
        """Measure the worker's clock offset, from the ping with the shortest round trip."""
        self.clock_error = float("inf")
        for _ in range(12):
            before = perf_counter()
            self.send(Ping())
            while not (reports := self.receive()):
                if not select.select([self], [], [], 120)[0]:
                    raise EvalkitError(
                        f"Worker {self.index} did not answer in 120 s. Check that the cluster has a free CPU."
                    )
            half = (perf_counter() - before) / 2
            if not isinstance(reports[0], Ready):
                raise EvalkitError(f"Worker {self.index} did not start. Is evalkit installed on every node?")
            if half < self.clock_error:
                self.clock_offset, self.clock_error = reports[0].clock - (before + half), half

    def close(self) -> None:
        self.alive = False
        self._stop()
        self._socket.close()


class Pool:
    """Workers are started on first use, and serve every run of a command."""

    def __init__(self, launch: Launch = launch_process, *, remote: bool = False) -> None:
        self._launch, self._remote = launch, remote
        self._links: list[Link] = []

    def start(self, count: int) -> None:
        self._links += [Link(index, self._launch) for index in range(len(self._links), count)]

    def take(self, count: int) -> list[Link]:
        self.start(count)
        if self._remote:
            for link in self._links[:count]:
                link.compare_clocks()
        return self._links[:count]

    def close(self) -> None:
        for link in self._links:
            link.close()


def poll(links: Sequence[Link], timeout: float) -> list[tuple[Link, Report]]:
    poller = select.poll()
    alive = {link.fileno(): link for link in links if link.alive}
    for descriptor in alive:
        poller.register(descriptor, select.POLLIN)
    return [(alive[fd], report) for fd, _ in poller.poll(timeout * 1000) for report in alive[fd].receive()]
