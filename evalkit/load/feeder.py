"""Builds requests ahead of the workers, in a thread of the main process, through a bounded buffer."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from typing import Generic, TypeVar

from ..plugin import Request
from .level import Level, share_of
from .messages import Job, Started
from .pool import Link

P = TypeVar("P")
_AHEAD = 256  # requests waiting at each worker, at least
_AHEAD_SECONDS = 2  # of an open loop's schedule
_AHEAD_BYTES = 256 * 2**20
_PRIME_SECONDS = 10  # after the first wave is built, the longest wait for a full buffer


@dataclass
class Pending(Generic[P]):
    """A request that has been handed to a worker, and has no record yet."""

    prompt: P
    request: Request
    replica: int
    worker: int
    started: Started | None = None


class Feeder(Generic[P]):
    def __init__(
        self,
        level: Level,
        seed: int,
        prompts: Iterator[P],
        build: Callable[[P, int], Request],
        replicas: int,
        links: Sequence[Link],
    ) -> None:
        self.pending: dict[int, Pending[P]] = {}
        self.error: Exception | None = None
        self._level, self._prompts, self._build, self._replicas, self._links = level, prompts, build, replicas, links
        self._schedule = level.schedule(seed)
        self._weights = [share_of(level.parallel or len(links), i, len(links)) for i in range(len(links))]
        self._first_wave = math.ceil(level.rate) if level.rate else level.parallel or 1
        self._room = self._first_wave * (_AHEAD_SECONDS if level.rate else 1) + max(
            _AHEAD * len(links), self._first_wave
        )
        self._rounds = [count(index) for index in range(len(links))]
        self._held = [0] * len(links)
        self._waiting = self._bytes = self._measured = self._seq = 0
        self._idle = self._ended = self._stopped = False
        self._change = threading.Condition()
        self._began = perf_counter()
        self._thread = threading.Thread(target=self._run, name="evalkit-feeder", daemon=True)
        self._thread.start()

    @property
    def primed(self) -> bool:
        return self._idle or (self._seq >= self._first_wave and perf_counter() - self._began > _PRIME_SECONDS)

    @property
    def finished(self) -> bool:
        with self._change:
            return not self.pending and (self._ended or self._has_enough())

    def started(self, notice: Started) -> None:
        with self._change:
            pending = self.pending[notice.seq]
            pending.started = notice
            self._waiting -= 1
            self._bytes -= len(pending.request.body)
            if notice.warmup and self._level.rate is None and notice.seq >= self._level.warmup:
                self._measured -= 1  # a closed loop's ramp took it, so one more is needed
            self._change.notify()

    def started_dues(self) -> list[float]:
        """When each request in flight was due."""
        with self._change:
            return [pending.started.due for pending in self.pending.values() if pending.started]

    def take(self, seq: int) -> Pending[P]:
        with self._change:
            pending = self.pending.pop(seq)
            self._held[pending.worker] -= 1
            return pending

    def stop(self, wait: bool) -> None:
        with self._change:
            self._stopped = True
            self._change.notify()
        if wait:
            self._thread.join()

    def _has_enough(self) -> bool:
        return self._level.number is not None and self._measured >= self._level.number

    def _may_build(self) -> bool:
        full = self._waiting >= self._room or (self._bytes > _AHEAD_BYTES and self._waiting >= self._first_wave)
        return not (full or self._has_enough())

    def _run(self) -> None:
        if sys.platform == "linux":  # where a thread has a priority of its own
            with suppress(OSError):
                os.nice(10)
        try:
            for due, warmup in self._schedule:
                with self._change:
                    while not (self._stopped or self._may_build()):
                        self._idle = True
                        self._change.wait()
                    if self._stopped:
                        return
                self._hand_over(due, warmup)
        except Exception as error:
            self.error = error
        finally:
            self._idle = self._ended = True

    def _hand_over(self, due: float | None, warmup: bool) -> None:
        prompt = next(self._prompts)
        seq, worker = self._seq, min(range(len(self._links)), key=lambda i: self._held[i] / self._weights[i])
        # Each worker goes round the replicas by itself, or two of each would pair off.
        replica = next(self._rounds[worker]) % self._replicas
        request = self._build(prompt, replica)
        with self._change:
            self.pending[seq] = Pending(prompt, request, replica, worker)
            self._held[worker] += 1
            self._seq += 1
            self._waiting += 1
            self._measured += not warmup
            self._bytes += len(request.body)
        self._links[worker].send(Job(seq, request, replica, warmup, due))
