"""Sends the main process live statistics of a worker's requests in flight. Nothing stored comes from these."""

import math
from collections.abc import Callable
from itertools import islice
from operator import sub

from .exchange import Exchange
from .messages import Pulse

_EVERY = 0.25
_ROUND = 1.0  # seconds in which every request is visited, a few at a time, so that sending is not delayed
_MAX_GAPS = 500  # in one pulse


class Pulses:
    def __init__(self, tell: Callable[[Pulse], None]) -> None:
        self._tell = tell
        # The number of events counted for each choice, with the least recently visited request first.
        self._seen: dict[Exchange, dict[int, int]] = {}
        self._ttfts: list[float] = []
        self._gaps: list[float] = []
        self._events = 0
        self._told = self._visited = 0.0

    def began(self, exchange: Exchange) -> None:
        self._seen[exchange] = {}

    def ended(self, exchange: Exchange) -> None:
        self._take(exchange, self._seen.pop(exchange))

    def beat(self, now: float) -> None:
        due = math.ceil(len(self._seen) * max(0.0, now - self._visited) / _ROUND)
        self._visited = now
        for exchange in list(islice(self._seen, due)):
            exchange.events()  # which may end it
            if (seen := self._seen.pop(exchange, None)) is not None:
                self._seen[exchange] = seen
                self._take(exchange, seen)
        if now - self._told >= _EVERY:
            gaps = self._gaps[:: len(self._gaps) // _MAX_GAPS + 1]
            longest = max(self._gaps, default=None)
            self._tell(Pulse(now - self._told, len(self._seen), self._events, self._ttfts, gaps, longest))
            self._ttfts, self._gaps, self._events, self._told = [], [], 0, now

    def _take(self, exchange: Exchange, seen: dict[int, int]) -> None:
        if not exchange.record.streamed:
            return
        for choice, times in exchange.reply.output_times().items():
            if len(times) > (before := seen.get(choice, 0)):
                if not seen:
                    self._ttfts.append(times[0])
                new = times[max(0, before - 1) :]
                self._gaps += map(sub, new[1:], new)
                self._events += len(times) - before
                seen[choice] = len(times)
