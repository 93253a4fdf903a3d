"""The socket reader in Python, for systems other than Linux, and where the native one is not built.

A socket's next packet overwrites its timestamp, and without timestamps a read's own time counts. So reading comes
first, and parsing is done in short slices between reads.

Most of a chunk's cost is cold CPU caches, not instructions. Under heavy load, two things reduce it:

- Chunks are read at once but parsed later, several of one stream together.

- A short sleep (a "nap") lets chunks accumulate. A timestamp would be lost if one stream got two chunks within it, so
it lasts a small fraction of even the shorter gaps. It can delay a send by as much, which `send_delay` shows.
Without timestamps there is no nap.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter, sleep
from typing import Any

from .reader import Owner, Reads

_NAP_FRACTION = 0.1  # of the 10th percentile of the gaps between a stream's chunks
_SHORTEST_NAP, _LONGEST_NAP = 0.0003, 0.001
_HOLD = 0.6  # the longest that a chunk waits to be parsed
_SLICE = 0.001  # seconds of parsing between reads
_WINDOW = 0.1  # seconds between updates of the nap's length
_BUSY = 200  # reads in one window that count as heavy load
_FULL_ROUND = 64  # reads in one turn of the loop, after which more are likely to be waiting
_MAX_HELD = 3 * 32  # 32 reads, each of which is three entries of `_Inbox.held`
_SMALL_READ, _BIG_READ = 470, 2**16  # the first fits Python's own allocator, and most chunks
_TIMESPEC = struct.Struct("ll")
_NO_STAMP = _TIMESPEC.pack(0, 0)


class _Inbox:
    """A socket, with what has been read from it and not yet parsed."""

    __slots__ = ("held", "hung_up", "last_stamp", "parse", "receive", "size", "socket")

    def __init__(self, sock: socket.socket, parse: Callable[[], None], hung_up: Callable[[bool], None]) -> None:
        self.socket, self.parse, self.hung_up = sock, parse, hung_up
        self.receive = sock.recvmsg
        self.held: list[Any] = []  # each read's bytes, its packed stamp, and when it was read
        self.last_stamp = 0.0
        self.size = _SMALL_READ


class PythonReader:
    """The `Reader` that leaves it to the event loop to watch its sockets."""

    name = "python"

    def __init__(self) -> None:
        self._busy = False
        self._gaps: list[float] = []  # since the last decision
        self._nap = 0.0
        self._reads, self._since = 0, perf_counter()
        self._inboxes: dict[int, _Inbox] = {}
        self._held: deque[tuple[float, Callable[[], None]]] = deque()
        self._urgent: deque[Callable[[], None]] = deque()
        self._resuming = False
        self._round = 0  # reads in this turn of the loop
        self._loop = asyncio.get_running_loop()

    def add(self, sock: socket.socket, owner: Owner, encrypted: bool) -> None:
        inbox = self._inboxes[sock.fileno()] = _Inbox(sock, owner.catch_up, owner.hung_up)
        self._loop.add_reader(sock.fileno(), self._read, inbox)

    def remove(self, sock: socket.socket) -> None:
        del self._inboxes[sock.fileno()]
        self._loop.remove_reader(sock.fileno())

    def take(self, sock: socket.socket) -> Reads:
        inbox = self._inboxes[sock.fileno()]
        held, inbox.held = inbox.held, []
        stamps = [seconds + nanoseconds * 1e-9 for seconds, nanoseconds in _TIMESPEC.iter_unpack(b"".join(held[1::3]))]
        if stamps:  # a sample of the time between two reads of one stream
            self._gaps.append(stamps[1] - stamps[0] if len(stamps) > 1 else stamps[0] - inbox.last_stamp)
            inbox.last_stamp = stamps[-1]
        return held[::3], stamps, held[2::3]

    def stalls(self) -> None:
        return None

    def close(self) -> None:
        for descriptor in self._inboxes:
            self._loop.remove_reader(descriptor)

    def _parse_later(self, inbox: _Inbox) -> None:
        if not self._held:
            self._loop.call_later(_HOLD, self._parse_held)
        self._held.append((perf_counter() + _HOLD, inbox.parse))

    def _parse_held(self) -> None:
        held, now = self._held, perf_counter()
        while held and held[0][0] <= now + 0.02 and perf_counter() < now + _SLICE:
            held.popleft()[1]()
        if held:
            self._loop.call_later(max(0, held[0][0] - now - 0.01), self._parse_held)

    def _parse_urgent(self) -> None:
        self._resuming = False
        until = perf_counter() + _SLICE
        while self._urgent and perf_counter() < until:
            self._urgent.popleft()()
        if self._urgent:
            self._resume_soon()

    def _resume_soon(self) -> None:
        if not self._resuming:
            self._resuming = True
            self._loop.call_soon(self._parse_urgent)

    def _read(self, inbox: _Inbox) -> None:
        """The hot path: for most chunks, one system call and one append."""
        if not self._round:
            self._loop.call_soon(self._end_round)
        self._round += 1
        try:
            data, control, _, _ = inbox.receive(inbox.size, 32)
        except BlockingIOError:
            return None
        except OSError:
            return self._hang_up(inbox, clean=False)
        if not data:
            return self._hang_up(inbox, clean=True)
        held = inbox.held
        held += data, control[0][2] if control else _NO_STAMP, perf_counter()
        # A chunk that ends in a blank line is an event, with more of the reply to come.
        can_wait = self._busy and len(held) < _MAX_HELD and data[-4:] == b"\n\n\r\n"
        if len(held) == 3 and (can_wait := can_wait and not data.startswith(b"HTTP/")):
            self._parse_later(inbox)
        if not can_wait:
            self._urgent.append(inbox.parse)
        if len(data) == inbox.size:
            inbox.size = _BIG_READ
        return None

    def _hang_up(self, inbox: _Inbox, clean: bool) -> None:
        self._loop.remove_reader(inbox.socket.fileno())
        self._urgent.append(partial(inbox.hung_up, clean))

    def _end_round(self) -> None:
        reads, self._round = self._round, 0
        if self._urgent:
            self._resume_soon()  # after another look at the sockets
        self._reads += reads
        if (elapsed := perf_counter() - self._since) > _WINDOW:
            self._decide(elapsed)
        if self._nap > _SHORTEST_NAP and reads < _FULL_ROUND and not self._urgent:
            sleep(self._nap)

    def _decide(self, elapsed: float) -> None:
        self._busy = self._reads / elapsed > _BUSY / _WINDOW
        if not self._busy:
            self._nap = 0.0
        elif sample := sorted(self._gaps):
            self._nap = min(_LONGEST_NAP, _NAP_FRACTION * sample[len(sample) // 10])
        self._gaps.clear()
        self._reads, self._since = 0, self._since + elapsed
