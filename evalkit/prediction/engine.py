"""The engine model in simulated time: a clock that jumps from timer to timer, and an engine that runs on it."""

import heapq
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from evalkit_server.engine_model import Profile, Scheduler, Sequence, Step

from ..analysis.values import Floats

_LEAST_DELAY = 0.0005  # seconds, so that a slot's next request misses the step that begins as its last one ends
Speed = Callable[[float], float]  # the factor on the length of a step that begins at a time


@dataclass(slots=True)
class Timer:
    """A call that waits for its time."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def cancel(self) -> None:
        self.function, self.arguments = tuple, ()


class Clock:
    """An event loop that never waits. Its times are seconds from 0."""

    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()

    def call_later(self, delay: float, function: Callable[..., object], *arguments: Any) -> Timer:
        heapq.heappush(self._timers, (self.now + delay, next(self._order), timer := Timer(function, arguments)))
        return timer

    def call_soon(self, function: Callable[[], object]) -> Timer:
        return self.call_later(0.0, function)

    @property
    def quiet_seconds(self) -> float:
        """How long it is until the next timer."""
        return self._timers[0][0] - self.now if self._timers else math.inf

    def run(self, is_over: Callable[[], bool] = bool) -> None:
        """Call the timers in order, until none is left or the condition holds."""
        while self._timers and not is_over():
            self.now, _, timer = heapq.heappop(self._timers)
            timer.function(*timer.arguments)


@dataclass(eq=False, slots=True)
class Stream:
    """One request in an engine."""

    sequence: Sequence
    on_end: Callable[[], None]
    queued_at: float | None = None
    queue_time: float | None = None
    # For each stretch between preemptions: its first token's time, and the indices of the steps that gave the others.
    firsts: list[float] = field(default_factory=list)
    bounds: list[int] = field(default_factory=list)


class SimulatedEngine:
    """One server. It keeps the end of each step, and works out a request's tokens from those only when asked."""

    def __init__(self, profile: Profile, clock: Clock, speed: Speed | None = None) -> None:
        self.most_sequences = self.most_tokens = 0  # at once
        self._profile, self._clock, self._speed = profile, clock, speed
        self._scheduler = Scheduler(profile)
        self._streams: dict[Sequence, Stream] = {}
        self._step_ends = array("d")
        self._is_stepping = False

    def send(self, sequence: Sequence, on_end: Callable[[], None]) -> Stream:
        """Send it a request now."""
        stream = self._streams[sequence] = Stream(sequence, on_end)
        delay = max(_LEAST_DELAY, self._profile.delay_seconds(sequence.prompt_tokens))
        self._clock.call_later(delay, self._queue, stream)
        return stream

    def cancel(self, stream: Stream) -> None:
        if self._streams.pop(stream.sequence, None):
            self._pause(stream)
            self._scheduler.cancel(stream.sequence)

    def event_times(self, stream: Stream) -> Floats:
        """Return when each of a stream's chunks has arrived so far."""
        ends, parts = self._step_ends, array("d")
        bounds = [*stream.bounds, len(ends)]
        for first, begin, end in zip(stream.firsts, bounds[::2], bounds[1::2], strict=False):
            parts.append(first)
            parts += ends[begin:end]
        tokens: Floats = np.frombuffer(parts)
        if (size := self._profile.tokens_per_chunk) == 1:
            return tokens
        has_a_rest = len(tokens) == stream.sequence.output_tokens and (len(tokens) - 1) % size
        return np.append(tokens[::size], tokens[-1:] if has_a_rest else [])

    def _queue(self, stream: Stream) -> None:
        if stream.sequence in self._streams:
            stream.queued_at = self._clock.now
            self._scheduler.add(stream.sequence)
            if not self._is_stepping:
                self._begin_step()

    def _begin_step(self) -> None:
        scheduler, now = self._scheduler, self._clock.now
        self._is_stepping = not scheduler.is_idle
        if not self._is_stepping:
            return
        factor, begins = self._speed(now) if self._speed else 1.0, now
        # Nothing can arrive before the next timer, so the steps up to that need no timers of their own.
        if ends := scheduler.coast(self._clock.quiet_seconds / factor):
            self._step_ends.extend([now + factor * end for end in ends])
            begins = self._step_ends[-1]
        step = scheduler.step()
        for sequence in step.admitted:
            if (stream := self._streams[sequence]).queue_time is None:
                stream.queue_time = begins - (stream.queued_at or 0.0)
        for sequence in step.preempted:
            self._pause(self._streams[sequence])
        self.most_sequences = max(self.most_sequences, len(scheduler.running) + len(step.finished))
        self.most_tokens = max(self.most_tokens, scheduler.used_tokens)
        self._clock.call_later(begins - now + factor * step.seconds, self._end_step, step)

    def _end_step(self, step: Step) -> None:
        if step.decodes:
            self._step_ends.append(self._clock.now)
        for sequence in step.started:
            if stream := self._streams.get(sequence):
                stream.firsts.append(self._clock.now)
                stream.bounds.append(len(self._step_ends))
        for sequence in step.finished:
            if stream := self._streams.pop(sequence, None):
                self._pause(stream)
                stream.on_end()
        self._begin_step()

    def _pause(self, stream: Stream) -> None:
        if len(stream.bounds) % 2:
            stream.bounds.append(len(self._step_ends))
