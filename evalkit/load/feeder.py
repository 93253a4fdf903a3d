"""Builds requests ahead of the workers, in a thread of the main process, through a bounded buffer."""

import math
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from ..plugin import Api, Markers, Request, Target, Turn
from ..system import system
from .conversation import NextTurn, Overrides, PlannedTurns, request_for
from .messages import Job, Started
from .record import Record
from .schedule import Arrival, Pause, Schedule, part_of
from .threads import give_way, in_background

_AHEAD = 256  # the minimum number of requests to queue at each worker
_REFILL = 64  # requests go to workers in batches of this size, which takes far less CPU than one by one
_FLUSH_SECONDS = 0.01  # the longest between two batches, unless one request takes longer to build
_AHEAD_SECONDS = 2  # how much of an open loop's schedule is built ahead
_AHEAD_BYTES = 256 * 2**20
_SMALL_BYTES = 4 * 2**20  # always allowed, so that most runs never read the system's free memory
_FREE_FOR_A_BYTE = 16  # in a small container; a request is held as its prompt, its body and the worker's copy
_PRIME_SECONDS = 10  # after the first wave is built, the longest wait for a full buffer


class Prompt(NamedTuple):
    """One conversation, ready to be sent."""

    script: PlannedTurns
    reused: bool = False  # it has been sent before, just as it is
    origin: Any = None  # what the workload needs to put it back if it is not sent
    overrides: Overrides | None = None
    markers: Markers | None = None  # to look for in its replies
    # Makes a copy that is new to the server's cache. Unmeasured requests send those, and use up none of a user's file.
    renewed: Callable[[Sequence[Turn]], Sequence[Turn]] | None = None
    is_copy: bool = False
    is_repeat: bool = False  # its data has started again, whether or not a mark has made it new
    most_tokens: int | None = None  # how far the output cap of its one turn may grow

    @property
    def turns(self) -> Sequence[Turn]:
        return self.script.planned


@dataclass
class Pending:
    """A job that has been handed to a worker, and has not had its last record."""

    prompt: Prompt
    turn: NextTurn  # the latest turn that has started, or else the first; the same goes for `request`
    request: Request
    replica: int
    worker: int
    warmup: bool
    seqs: range  # the sequence numbers reserved for its planned turns
    size: int  # the bytes that it takes up in the buffer
    seq: int | None = None  # of its latest request; None until it has begun
    started: Started | None = None  # while one is in flight
    sub_agents: dict[int, "Pending"] = field(default_factory=dict)  # those with a request in flight


class Taker(Protocol):
    """A worker, as the feeder sees it."""

    def send(self, *jobs: Job) -> None: ...


class Feeder:
    """Turns a schedule and a supply of prompts into jobs, and remembers each job until its last record.

    It builds them in a thread once it is told to `start`. In simulated time, call `fill` instead.
    """

    def __init__(
        self, schedule: Schedule, prompts: Iterator[Prompt], api: Api, targets: Sequence[Target], links: Sequence[Taker]
    ) -> None:
        self.pending: dict[int, Pending] = {}
        self.has_conversations = False
        self._schedule, self._prompts, self._api, self._targets, self._links = schedule, prompts, api, targets, links
        self._load = load = schedule.load
        self._origin: float | None = None  # the run's zero, once it has begun
        self._weights = [part_of(load.concurrency or len(links), i, len(links)) for i in range(len(links))]
        self._first_wave = math.ceil(load.peak_rate) if load.peak_rate else load.concurrency or 1
        spare = max(_AHEAD * len(links), self._first_wave)
        self._capacity = self._first_wave * (_AHEAD_SECONDS if load.rate else 1) + spare
        self._rounds = [count(index) for index in range(len(links))]
        self._copied: deque[Prompt] = deque()  # the originals, which are still to be measured
        self._held = [0] * len(links)  # each worker's jobs that have not ended
        self._waiting = self._bytes = self._measured = self._jobs = self._seq = 0
        self._idle = self._ended = self._stopped = False
        self._change = threading.Condition()
        self._began = perf_counter()
        self._building: Future[None] = Future()
        self._arrivals = iter(schedule)

    def start(self) -> None:
        self._building = in_background(self._build_all, "feeder")

    def fill(self, ahead: int) -> float | None:
        """Build jobs until this many wait. If the schedule pauses first, return when to call again."""
        return self._build(lambda: self._waiting < ahead and not self._has_enough())

    @property
    def error(self) -> BaseException | None:
        """What ended its thread, such as a bad row."""
        return self._building.exception() if self._building.done() else None

    @property
    def primed(self) -> bool:
        """Whether enough requests are built for the run to begin."""
        return self._idle or (self._jobs >= self._first_wave and perf_counter() - self._began > _PRIME_SECONDS)

    @property
    def finished(self) -> bool:
        """Whether every job has ended, and no more will come."""
        with self._change:
            return not self.pending and (self._ended or self._has_enough())

    def go(self, origin: float) -> None:
        with self._change:
            self._origin = origin
            self._change.notify()

    def started(self, notice: Started) -> None:
        """Note that a worker has begun a request, and give it its sequence number."""
        if filling := self._schedule.filling:
            filling.started(notice)
        with self._change:
            pending = self.pending[notice.job]
            if pending.seq is None:
                self._waiting -= 1
                self._bytes -= pending.size
                if notice.warmup and not pending.warmup:
                    self._measured -= 1  # the ramp-up turned it into a warm-up, so one more is needed
                if self._waiting <= self._capacity - _REFILL:
                    self._change.notify()
            if notice.agent:
                pending.sub_agents[notice.agent] = replace(pending, sub_agents={})
                pending = pending.sub_agents[notice.agent]
            pending.started = notice
            planned = not notice.attempt and notice.turn < len(pending.seqs)
            pending.seq = pending.seqs[notice.turn] if planned else self._reserve(1)[0]
            if notice.sent:
                pending.turn, pending.request = pickle.loads(notice.sent)

    def has_in_flight(self, due_before: float) -> bool:
        with self._change:
            return any(notice.due < due_before for notice in self.in_flight())

    def in_flight(self) -> list[Started]:
        agents = (agent for pending in self.pending.values() for agent in (pending, *pending.sub_agents.values()))
        return [agent.started for agent in agents if agent.started]

    def unsent(self) -> list[Prompt]:
        """Return the prompts that were drawn and never sent."""
        built = (pending.prompt for pending in self.pending.values() if pending.seq is None)
        return [*(prompt for prompt in built if not prompt.is_copy), *self._copied]

    def take(self, record: Record) -> Pending:
        """Return what was sent for a record, and forget its job if the record is the last."""
        if filling := self._schedule.filling:
            filling.ended(record)
        with self._change:
            pending = self.pending[record.job]
            pending.started = None
            if record.last:
                self._held[pending.worker] -= 1
                del self.pending[record.job]
            return pending.sub_agents.pop(record.agent) if record.agent else pending

    def _reserve(self, turns: int) -> range:
        self._seq += turns
        return range(self._seq - turns, self._seq)

    def stop(self, wait: bool) -> None:
        with self._change:
            self._stopped = True
            self._change.notify()
        if wait:
            self._building.exception()  # which waits for the thread

    def _has_enough(self) -> bool:
        """Return whether a closed loop with a ramp has its number. Any other schedule ends by itself."""
        load = self._load
        return bool(load.ramp_up and not load.rate and load.number and self._measured >= load.number)

    @cached_property
    def _most_bytes(self) -> int:
        return min(_AHEAD_BYTES, system.free_memory() // _FREE_FOR_A_BYTE)

    def _may_build(self) -> bool:
        is_large = self._bytes > _SMALL_BYTES and self._bytes > self._most_bytes
        full = self._waiting >= self._capacity or (is_large and self._waiting >= self._first_wave)
        return not (full or self._stopped or self._has_enough())

    def _build_all(self) -> None:
        give_way()
        while not (self._ended or self._stopped):
            until = self._build(self._may_build, _FLUSH_SECONDS)
            with self._change:
                self._idle |= self._ended or until is not None or not self._may_build()
                if until is None:
                    self._change.wait_for(lambda: self._stopped or self._ended or self._may_build())
                else:
                    self._change.wait_for(lambda: self._stopped or self._origin is not None)
                    self._change.wait_for(lambda: self._stopped, (self._origin or 0.0) + until - perf_counter())

    def _build(self, is_wanted: Callable[[], bool], seconds: float = math.inf) -> float | None:
        """Build one batch of jobs, and send each worker its part. If the schedule pauses, return until when."""
        batches: list[list[Job]] = [[] for _ in self._links]
        until, end = None, perf_counter() + seconds
        while until is None and not self._ended and is_wanted() and perf_counter() < end:
            if (arrival := next(self._arrivals, None)) is None:
                self._ended = True
            elif isinstance(arrival, Pause):
                until = arrival.until
            else:
                worker = min(range(len(batches)), key=lambda i: self._held[i] / self._weights[i])
                batches[worker].append(self._job(arrival, worker))
        for link, jobs in zip(self._links, batches, strict=True):
            if jobs:
                link.send(*jobs)
        return until

    def _next_prompt(self, warmup: bool) -> Prompt:
        if self._copied and not warmup:
            return self._copied.popleft()
        prompt = next(self._prompts)
        if not (warmup and prompt.renewed):
            return prompt
        self._copied.append(prompt)
        return prompt._replace(script=PlannedTurns(prompt.renewed(prompt.turns)), is_copy=True)

    def _job(self, arrival: Arrival, worker: int) -> Job:
        due, warmup, deadline = arrival
        job, prompt = self._jobs, self._next_prompt(warmup)
        # Each worker has its own round robin. With a shared one, two workers would each get only one of two replicas.
        replica = next(self._rounds[worker]) % len(self._targets)
        # Unless whole conversations build the load up, a warm-up ends at its first reply.
        continues = prompt.script.may_continue and (not warmup or bool(self._load.build_up or self._load.fills))
        opening, target = prompt.turns[0], self._targets[replica]
        request = request_for(self._api, opening, target, prompt.overrides)
        # The API's options may have set another cap, or it may take none.
        most_tokens = prompt.most_tokens if request.max_tokens == opening.max_tokens else None
        script = pickle.dumps((prompt.script, target, prompt.overrides)) if continues or most_tokens else None
        size, turn = len(request.body) + len(script or b""), NextTurn(opening, opening)
        with self._change:
            seqs = self._reserve(len(prompt.turns) if continues else 1)
            self.pending[job] = Pending(prompt, turn, request, replica, worker, warmup, seqs, size)
            self.has_conversations |= continues
            self._held[worker] += 1
            self._jobs += 1
            self._waiting += 1
            self._measured += not warmup
            self._bytes += size
        return Job(job, request, replica, warmup, due, script, opening.abandon_after, deadline, most_tokens)
