"""Python's half of the native reader: hands each socket that `_reader.c` reports to its owner."""

import asyncio
import socket
from collections import deque
from time import perf_counter

from . import _reader
from .reader import Owner, Reads

_SLICE = 0.002  # seconds of parsing, after which any requests that are due are sent
_CLOSED = 1


class NativeReader:
    name = "native"

    def __init__(self) -> None:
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
            self._hand_over()

    def _hand_over(self) -> None:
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
                self._loop.call_soon(self._hand_over)
