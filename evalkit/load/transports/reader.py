"""The direct transport's socket readers, and the clock that dates their reads. `python_reader.py` is the fallback."""

import asyncio
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from operator import sub
from time import perf_counter, time
from typing import Protocol

# For each read: its bytes, the kernel's wall-clock timestamp or 0, and when it was read.
Reads = tuple[list[bytes], list[float], list[float]]

_SLICE = 0.002  # seconds of parsing, after which any requests that are due are sent
_CLOSED = 1  # as `_reader.c` reports a socket that was closed and did not break
_USUAL_LAG = 0.02  # seconds; a longer one may mean that the wall clock was set


class Owner(Protocol):
    """The connection that a socket belongs to, which a reader calls when there is something to do."""

    def catch_up(self) -> None:
        """Take and parse what has been read."""

    def hung_up(self, clean: bool) -> None: ...


class Reader(Protocol):
    """Reads sockets as soon as they have data, and keeps each read with its timestamp until the owner takes it."""

    name: str

    def add(self, sock: socket.socket, owner: Owner, encrypted: bool) -> None: ...

    def remove(self, sock: socket.socket) -> None: ...

    def take(self, sock: socket.socket) -> Reads: ...

    def stalls(self) -> list[tuple[float, float]] | None:
        """Return the start and length of each stall since the last call, or None if it has no thread of its own."""

    def close(self) -> None: ...


def best_reader() -> Reader:
    """Return the native reader if it is built, or else the Python one. It must be called in a running event loop."""
    with suppress(ImportError):
        return NativeReader()
    from .python_reader import PythonReader

    return PythonReader()


class NativeReader:
    """Python's half of the native reader: hands each socket that `_reader.c` reports to its owner."""

    name = "native"

    def __init__(self) -> None:
        from . import _reader  # an ImportError if it is not built, which it is only on Linux

        self._reader = _reader.Reader()
        self._owners: dict[int, Owner] = {}
        self._waiting: deque[tuple[Owner, int]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._reader.fileno(), self._collect)

    def add(self, sock: socket.socket, owner: Owner, encrypted: bool) -> None:
        self._reader.add(sock.fileno(), encrypted)
        self._owners[sock.fileno()] = owner

    def remove(self, sock: socket.socket) -> None:
        self._reader.remove(sock.fileno())
        del self._owners[sock.fileno()]

    def take(self, sock: socket.socket) -> Reads:
        return self._reader.take(sock.fileno())

    def stalls(self) -> list[tuple[float, float]]:
        return self._reader.stalls()

    def close(self) -> None:
        self._loop.remove_reader(self._reader.fileno())
        self._reader.close()

    def _collect(self) -> None:
        was_idle = not self._waiting
        # By owner, since a descriptor may be closed and used again before its turn.
        self._waiting.extend((self._owners[descriptor], ending) for descriptor, ending in self._reader.ready())
        if was_idle:
            self._serve_waiting()

    def _serve_waiting(self) -> None:
        until = perf_counter() + _SLICE
        try:
            while self._waiting and perf_counter() < until:
                owner, ending = self._waiting.popleft()
                if ending:
                    owner.hung_up(clean=ending == _CLOSED)
                else:
                    owner.catch_up()
        finally:
            if self._waiting:
                self._loop.call_soon(self._serve_waiting)


def _wall_minus_monotonic() -> float:
    """Return the clocks' offset by the best of a few tries, since the process may be paused between readings."""
    tries = [(perf_counter(), time(), perf_counter()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda t: t[2] - t[0])
    return wall - (before + after) / 2


class KernelClock:
    """Converts the kernel's receive timestamps, which are wall-clock times, to the monotonic clock."""

    def __init__(self) -> None:
        self._offset = self._earlier = _wall_minus_monotonic()

    def follow(self) -> None:
        """Update the offset if the wall clock has been adjusted."""
        if abs(time() - perf_counter() - self._offset) <= 1e-4:
            return
        if abs((offset := _wall_minus_monotonic()) - self._offset) > 1e-4:
            self._earlier, self._offset = self._offset, offset

    def arrivals(self, stamps: Sequence[float], read_at: Sequence[float]) -> tuple[list[float], float]:
        """Return each read's arrival time, and the longest that any waited to be read: -1 without timestamps."""
        if not any(stamps):
            return list(read_at), -1.0
        offset = self._offset
        times = [stamp - offset for stamp in stamps]
        lags = list(map(sub, read_at, times))
        if min(lags) >= 0 and (longest := max(lags)) < _USUAL_LAG:
            return times, longest
        self.follow()
        times = [self._across_adjustment(stamp, at) if stamp else at for stamp, at in zip(stamps, read_at, strict=True)]
        return times, max(map(sub, read_at, times)) if all(stamps) else -1.0

    def _across_adjustment(self, stamp: float, read_at: float) -> float:
        """Return the arrival time of a packet that was stamped either before or after the wall clock was set."""
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
