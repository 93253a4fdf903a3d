"""Starts the worker processes, on this machine or on a Ray cluster, and exchanges messages with them."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from ..errors import EvalkitError, need
from .messages import Crashed, Order, Ping, Ready, Report, Unpacker, pack

LaunchWorker = Callable[[socket.socket], Callable[[], None]]
# A worker announces a request before it sends it, but across a network the request may arrive and the notice not.
_NODE_LOST = "its process or its node {} was lost, and a request that it sent after its last report has no row"


def run_module(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment for a child that imports what this process does."""
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return [sys.executable, "-P", "-m", module, *arguments], {**os.environ, "PYTHONPATH": path}


def _launch_process(channel: socket.socket) -> Callable[[], None]:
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

    def __init__(self, index: int, launch_remote: LaunchWorker | None) -> None:
        self.index, self._is_remote = index, launch_remote is not None
        self.host = ""
        self.reader: str | None = None
        self.clock_offset = self.clock_error = 0.0
        self.alive = True
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            with suppress(OSError):  # macOS may refuse this much, where Linux gives what it can
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        self._unpacker = Unpacker(Report)
        self._lock = threading.Lock()
        self._stop = (launch_remote or _launch_process)(theirs)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *orders: Order) -> None:
        with self._lock, suppress(OSError):  # `receive` reports a worker's death
            self._socket.sendall(b"".join(map(pack, orders)))

    def receive(self) -> list[Report]:
        """Return the reports that have come, without waiting. The last report of a dead worker is `Crashed`."""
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
                return [*reports, Crashed(_NODE_LOST.format(self.host) if self._is_remote else "its process ended")]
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
    """A command's workers. They are started on first use, and serve all its runs."""

    def __init__(self, launch_remote: LaunchWorker | None) -> None:
        """Without `launch_remote`, they run on this machine."""
        self._launch_remote = launch_remote
        self._links: list[Link] = []

    def start(self, count: int) -> None:
        self._links += [Link(index, self._launch_remote) for index in range(len(self._links), count)]

    def take(self, count: int) -> list[Link]:
        """Return this many workers, with their clocks compared if they are on other machines."""
        self.start(count)
        if self._launch_remote:
            for link in self._links[:count]:
                link.compare_clocks()
        return self._links[:count]

    def close(self) -> None:
        for link in self._links:
            link.close()


def poll(links: Sequence[Link], timeout: float) -> list[tuple[Link, Report]]:
    """Return the reports of any of these workers, after waiting up to `timeout` seconds for one."""
    poller = select.poll()
    alive = {link.fileno(): link for link in links if link.alive}
    for descriptor in alive:
        poller.register(descriptor, select.POLLIN)
    return [(alive[fd], report) for fd, _ in poller.poll(timeout * 1000) for report in alive[fd].receive()]


class WorkerHost:
    """A Ray actor that hosts one worker. That gets a process of its own, away from Ray's threads, and ends with it."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        _launch_process(theirs)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def read(self) -> bytes:
        return self._socket.recv(2**22)


@contextmanager
def ray_cluster(address: str, urls: Sequence[str]) -> Iterator[LaunchWorker]:
    """Join the cluster, and yield what starts a worker on it. `urls` are those that the workers will load."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = need("ray", "ray")
    joins = not ray.is_initialized()
    if joins:
        _check_reachable(address)
        try:
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
            raise EvalkitError(
                f"Cannot join Ray at {address}: {error}\nRun evalkit on one of the cluster's nodes, or give --ray "
                "ray://HOST:10001, which needs ray[client] here and on the head node."
            ) from error
    host = ray.remote(num_cpus=1, max_concurrency=2, scheduling_strategy="SPREAD")(WorkerHost)

    def launch(channel: socket.socket) -> Callable[[], None]:
        actor = host.remote()

        def pump(read: Callable[[], bytes], write: Callable[[bytes], Any]) -> None:
            with suppress(OSError, ray.exceptions.RayError):
                while data := read():
                    write(data)
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)  # the pool reads this as the worker's death

        outward = (lambda: channel.recv(2**22), lambda data: ray.get(actor.write.remote(data)))
        inward = (lambda: ray.get(actor.read.remote()), channel.sendall)
        threads = [threading.Thread(target=pump, args=ends, daemon=True) for ends in (outward, inward)]
        for thread in threads:
            thread.start()

        def stop() -> None:
            ray.kill(actor)
            for thread in threads:
                thread.join(5)
            channel.close()

        return stop

    try:
        _refuse_loopback(urls, ray.nodes())
        yield launch
    finally:
        if joins:
            ray.shutdown()


def _is_loopback(url: str) -> bool:
    with suppress(OSError, ValueError):
        addresses = [ip_address(entry[4][0]) for entry in socket.getaddrinfo(urlsplit(url).hostname, None)]
        unmapped = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
        return all(address.is_loopback or address.is_unspecified for address in unmapped)
    return False


def _is_this_machine(node: dict[str, Any]) -> bool:
    """Return whether a node has our name, and an address of ours. Machines made from one image may share a name."""
    address = node["NodeManagerAddress"]
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as holder:
        holder.bind((address, 0))
        return bool(node["NodeManagerHostname"] == socket.gethostname())
    return False


def _refuse_loopback(urls: Sequence[str], nodes: Sequence[dict[str, Any]]) -> None:
    """Reject a URL that means another server on each node. The probe, which is sent from here, would not notice."""
    remote = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU") and not _is_this_machine(node)]
    if remote and (loopback := next(filter(_is_loopback, urls), None)):
        raise EvalkitError(
            f"{urlsplit(loopback).hostname} is a loopback address, so a worker on the Ray node "
            f"{remote[0]['NodeManagerHostname']} would send its load to that node itself. Give a --url that every "
            "node can reach, or leave out --ray."
        )


def _check_reachable(address: str) -> None:
    """Fail quickly if nothing listens there, since Ray itself would retry for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
        except OSError as error:
            raise EvalkitError(f"No Ray cluster answers at {address}. Start one with `ray start --head`.") from error
