"""A simulated backend that batches: the engine model, run on the wall clock."""

import asyncio
from time import monotonic

from .engine_model import Profile, Scheduler, Sequence, Step
from .generation import Load
from .simulator import SimulatedModel, SimulatedRequest


class BatchingSimulator(SimulatedModel):
    """A simulated backend whose tokens come as the engine model's steps end."""

    def __init__(self, profile: Profile, max_queue: int, context: int, failure_rate: float = 0.0) -> None:
        context = min(context, profile.kv_tokens or context)
        super().__init__(profile.max_sequences, max_queue, context, failure_rate, profile.tokens_per_chunk)
        self._scheduler = Scheduler(profile)
        self._cache = self._scheduler.cache
        self._sequences: dict[SimulatedRequest, Sequence] = {}
        self._requests: dict[Sequence, SimulatedRequest] = {}
        self._decoding: dict[Sequence, None] = {}
        self._is_stepping = False

    def load(self) -> Load:
        scheduler, kv_tokens = self._scheduler, self._scheduler.profile.kv_tokens
        usage = scheduler.held_tokens / kv_tokens if kv_tokens else len(scheduler.running) / self._slots
        return Load(len(scheduler.running), len(scheduler.waiting), usage, preemptions=scheduler.preemptions)

    def _is_full(self) -> bool:
        return len(self._requests) >= self._slots + self._max_queue

    def _start(self, request: SimulatedRequest) -> None:
        assert request.sampling.max_tokens
        sequence = Sequence(request.prompt_tokens, request.sampling.max_tokens, request.keys)
        self._sequences[request], self._requests[sequence] = sequence, request
        self._scheduler.add(sequence)
        if not self._is_stepping:
            self._begin_step(monotonic())

    def _release(self, request: SimulatedRequest) -> None:
        if sequence := self._sequences.pop(request, None):
            del self._requests[sequence]
            self._decoding.pop(sequence, None)
            if request.made < sequence.output_tokens:
                self._scheduler.cancel(sequence)

    def _begin_step(self, at: float) -> None:
        """Each step follows the last one's due time, so that the lateness of timers does not add up."""
        self._is_stepping = not self._scheduler.is_idle
        if self._is_stepping:
            step = self._scheduler.step()
            for sequence in step.admitted:
                times = self._requests[sequence].times
                times.scheduled = times.scheduled or max(at, times.queued)  # `at` is past when a timer ran late
            due = at + step.seconds
            asyncio.get_running_loop().call_later(due - monotonic(), self._end_step, step, due)

    def _end_step(self, step: Step, due: float) -> None:
        for sequence in step.preempted:
            self._decoding.pop(sequence, None)
        self._decoding |= dict.fromkeys(sequence for sequence in step.started if sequence in self._requests)
        for sequence in list(self._decoding):
            self._emit_token(self._requests[sequence], sequence.cached_tokens or 0)
        self._begin_step(due)
