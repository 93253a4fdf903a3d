"""Builds requests ahead of the workers, in a thread of the main process, through a bounded buffer."""

import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from time import perf_counter
from typing import Generic, Protocol, TypeVar

from ..plugin import Api, Request, Target, Turn
from ..record import Record
from . import dialogue
from .level import Level, share_of
from .messages import Job, Started
from .pool import Link


class _Prompt(Protocol):
    @property
    def turns(self) -> Sequence[Turn]: ...


P = TypeVar("P", bound=_Prompt)
_AHEAD = 256  # requests waiting at each worker, at least
_AHEAD_SECONDS = 2  # of an open loop's schedule
_AHEAD_BYTES = 256 * 2**20
_PRIME_SECONDS = 10  # after the first wave is built, the longest wait for a full buffer


@dataclass
class Pending(Generic[P]):
    """A job that has been handed to a worker, and has not had its last record."""

    prompt: P
    turn: Turn  # with `request`, what is in flight or is to be sent next
    request: Request
    replica: int
    worker: int
    warmup: bool
    first_seq: int
    seq: int | None = None  # of its latest request; None until it has begun
    started: Started | None = None  # while one is in flight


class Feeder(Generic[P]):
    def __init__(
        self,
        level: Level,
        seed: int,
        prompts: Iterator[P],
        api: Api,
        targets: Sequence[Target],
        links: Sequence[Link],
    ) -> None:
        self.pending: dict[int, Pending[P]] = {}
        self.error: Exception | None = None
        self.has_conversations = False
        self._level, self._prompts, self._api, self._targets, self._links = level, prompts, api, targets, links
        self._schedule = level.schedule(seed)
        self._weights = [share_of(level.parallel or len(links), i, len(links)) for i in range(len(links))]
        self._first_wave = math.ceil(level.peak_rate) if level.peak_rate else level.parallel or 1
        self._room = self._first_wave * (_AHEAD_SECONDS if level.rate else 1) + max(
            _AHEAD * len(links), self._first_wave
        )
        self._rounds = [count(index) for index in range(len(links))]
        self._held = [0] * len(links)
        self._waiting = self._bytes = self._measured = self._jobs = self._seq = 0
        self._idle = self._ended = self._stopped = False
        self._change = threading.Condition()
        self._began = perf_counter()
        self._thread = threading.Thread(target=self._run, name="evalkit-feeder", daemon=True)
        self._thread.start()

    @property
    def primed(self) -> bool:
        return self._idle or (self._jobs >= self._first_wave and perf_counter() - self._began > _PRIME_SECONDS)

    @property
    def finished(self) -> bool:
        with self._change:
            return not self.pending and (self._ended or self._has_enough())

    def started(self, notice: Started) -> None:
        with self._change:
            pending = self.pending[notice.job]
            if pending.seq is None:
                self._waiting -= 1
                self._bytes -= len(pending.request.body)
                if notice.warmup and not pending.warmup:
                    self._measured -= 1  # a closed loop's ramp took it, so one more is needed
                self._change.notify()
            pending.started = notice
            pending.seq = self._reserve(1) if notice.attempt else pending.first_seq + notice.turn

    def started_dues(self) -> list[float]:
        """When each request in flight was due."""
        with self._change:
            return [pending.started.due for pending in self.pending.values() if pending.started]

    def take(self, record: Record) -> Pending[P]:
        """What was sent for this record."""
        pending = self.pending[record.job]
        if record.last:
            with self._change:
                self._held[pending.worker] -= 1
                return self.pending.pop(record.job)
        sent, pending.started = replace(pending), None
        if not record.failure:  # as the worker has just done
            following = pending.prompt.turns[record.turn + 1]
            pending.turn = dialogue.continued(sent.turn, record, following)
            pending.request = dialogue.request_for(self._api, pending.turn, self._targets[pending.replica])
        return sent

    def _reserve(self, count: int) -> int:
        self._seq += count
        return self._seq - count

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
        job, worker = self._jobs, min(range(len(self._links)), key=lambda i: self._held[i] / self._weights[i])
        # Each worker goes round the replicas by itself, or two of each would pair off.
        replica = next(self._rounds[worker]) % len(self._targets)
        # A warm-up ends at its first reply, or it would run on unmeasured beside the measured requests.
        turns = prompt.turns[:1] if warmup and not self._level.build_up else prompt.turns
        target = self._targets[replica]
        request = dialogue.request_for(self._api, turns[0], target)
        with self._change:
            self.pending[job] = Pending(prompt, turns[0], request, replica, worker, warmup, self._reserve(len(turns)))
            self.has_conversations |= len(turns) > 1
            self._held[worker] += 1
            self._jobs += 1
            self._waiting += 1
            self._measured += not warmup
            self._bytes += len(request.body)
        self._links[worker].send(Job(job, request, replica, warmup, due, dialogue.script(turns, target)))
