"""Runs the workers on a Ray cluster. Each actor hosts one, and Ray carries its messages."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import EvalkitError, need
from .pool import Launch, launch_process


class WorkerHost:
    """The worker gets a process of its own, away from Ray's threads, and ends with the actor."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        launch_process(theirs)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def read(self) -> bytes:
        return self._socket.recv(2**22)


@contextmanager
def cluster(address: str) -> Iterator[Launch]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = need("ray", "ray")
    ours = not ray.is_initialized()
    if ours:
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
        yield launch
    finally:
        if ours:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail quickly if nothing listens there, since Ray itself would retry for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
        except OSError as error:
            raise EvalkitError(f"No Ray cluster answers at {address}. Start one with `ray start --head`.") from error
