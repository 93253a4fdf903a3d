"""Watches the direct transport's sockets, and batches its work where that costs no accuracy.

Most of a chunk's cost is cold caches, not instructions. Under heavy load two things cut it, and both are
safe because the time of arrival is the kernel's:

- Chunks are read at once but parsed later, several of one stream together.
- A short nap lets chunks gather. It would spoil a stamp if one stream got two chunks within it, so there
  are naps only while nearly all gaps are far longer.
"""

import asyncio
import select
from collections import deque
from collections.abc import Callable
from time import perf_counter, sleep

_NAP = 0.0005
SAFE_GAP = 16 * _NAP
_HOLD = 0.4  # the longest that a chunk waits to be parsed
_SLICE = 0.001  # of parsing, between reads
_WINDOW = 0.1  # between decisions
_BUSY = 200  # reads in a window
_BATCH = 128


class Poller:
    def __init__(self) -> None:
        self.busy = False
        self.gaps = self.short_gaps = 0  # seen by the connections since the last decision
        self._napping = False
        self._reads, self._since = 0, perf_counter()
        self._readers: dict[int, Callable[[], None]] = {}
        self._held: deque[tuple[float, Callable[[], None]]] = deque()
        self._epoll = select.epoll()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._epoll.fileno(), self._poll)

    def add(self, descriptor: int, read: Callable[[], None]) -> None:
        self._readers[descriptor] = read
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        del self._readers[descriptor]
        if not self._epoll.closed:
            self._epoll.unregister(descriptor)

    def close(self) -> None:
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def later(self, now: float, parse: Callable[[], None]) -> None:
        if not self._held:
            self._loop.call_later(_HOLD, self._parse_held)
        self._held.append((now + _HOLD, parse))

    def _parse_held(self) -> None:
        held, now = self._held, perf_counter()
        while held and held[0][0] <= now + 0.02 and perf_counter() < now + _SLICE:
            held.popleft()[1]()
        if held:
            self._loop.call_later(max(0, held[0][0] - now - 0.01), self._parse_held)

    def _poll(self) -> None:
        ready, readers = self._epoll.poll(0, _BATCH), self._readers
        for descriptor, _ in ready:
            if read := readers.get(descriptor):
                read()
        self._reads += len(ready)
        if (elapsed := perf_counter() - self._since) > _WINDOW:
            self.busy = self._reads / elapsed > _BUSY / _WINDOW
            self._napping = self.busy and (self.short_gaps < self.gaps / 10 if self.gaps else self._napping)
            self._reads = self.gaps = self.short_gaps = 0
            self._since += elapsed
        if self._napping and len(ready) < _BATCH // 4:
            sleep(_NAP)
