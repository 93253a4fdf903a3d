"""The engine's thread: sequences join and leave between steps, and a failure ends only its own."""

import logging
import threading
from collections import deque
from collections.abc import Sequence as Many
from typing import NamedTuple, Protocol

import torch

from ..generation import RequestError
from .blocks import BlockManager
from .sequence import Sequence

log = logging.getLogger("evalkit_server")


class Work(NamedTuple):
    """A sequence, and how many more of its tokens a step computes."""

    sequence: Sequence
    size: int


class Stepper(Protocol):
    def step(self, batch: Many[Work]) -> None: ...


class Scheduler:
    def __init__(self, stepper: Stepper, blocks: BlockManager, slots: int, chunk: int, max_queue: int) -> None:
        self.running: list[Sequence] = []  # the oldest first
        self.waiting: deque[Sequence] = deque()
        self.blocks, self.slots, self.preemptions = blocks, slots, 0
        self._stepper, self._chunk, self._max_queue = stepper, chunk, max_queue
        self._closed = False
        self._change = threading.Condition()  # it also guards the blocks
        self._thread = threading.Thread(target=self._run, name="evalkit-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: Many[Sequence], *, limited: bool = True) -> None:
        with self._change:
            if self._closed:
                raise RequestError("The engine is closed.", 503)
            held = len(self.waiting) + sum(not sequence.done for sequence in self.running)
            if limited and held and held + len(sequences) > self.slots + self._max_queue:
                raise RequestError("The queue is full. Try again later, or raise --max-queue.", 429)
            self.waiting += sequences
            self._change.notify()

    def cancel(self, sequences: Many[Sequence]) -> None:
        with self._change:
            for sequence in sequences:
                if not sequence.done and not sequence.blocks:
                    self.waiting.remove(sequence)
                sequence.done = True

    def reset_prefix_cache(self) -> None:
        with self._change:
            self.blocks.reset_prefix_cache()

    def close(self) -> None:
        with self._change:
            self._closed = True
            for sequence in (*self.running, *self.waiting):
                sequence.fail(RequestError("The engine is closed.", 503))
            self._change.notify()
        self._thread.join()

    def _run(self) -> None:
        with torch.inference_mode():
            while batch := self._next_batch():
                self._step(batch)

    def _next_batch(self) -> list[Work]:
        """Waits until there is work. An empty batch means that the engine is closed."""
        with self._change:
            for sequence in self.running:
                self.blocks.publish(sequence)
                if sequence.done:
                    self.blocks.release(sequence)
            self.running = [sequence for sequence in self.running if sequence.blocks]
            self._change.wait_for(lambda: self._closed or self.running or self.waiting)
            if self._closed:
                return []
            self._grow()
            return self._plan()

    def _grow(self) -> None:
        """When blocks run out, the newest sequence is preempted. It is recomputed when there is room."""
        index = 0
        while index < len(self.running):
            if self.blocks.grow(self.running[index]):
                index += 1
            else:
                self.blocks.release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
                self.preemptions += 1

    def _plan(self) -> list[Work]:
        """A token for each sequence that is generating, and a chunk of the prompts, in their order of arrival."""
        batch = [Work(sequence, 1) for sequence in self.running if sequence.generating]
        reading = deque(sequence for sequence in self.running if not sequence.generating)
        room = self._chunk
        # A sequence is admitted only when its turn comes, so that it finds all that was cached by then.
        while room and (sequence := reading.popleft() if reading else self._admit()):
            batch.append(Work(sequence, min(room, len(sequence.ids) - sequence.computed)))
            room -= batch[-1].size
        return batch

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self.slots:
            return None
        # Without a block to spare for each of the others, the newcomer would soon be preempted.
        if not self.blocks.admit(self.waiting[0], headroom=len(self.running)):
            return None
        sequence = self.waiting.popleft()
        self.running.append(sequence)
        if sequence.cached_tokens is None:  # what it finds again after a preemption is its own work
            sequence.cached_tokens = sequence.computed
        return sequence

    def _step(self, batch: Many[Work]) -> None:
        """If a step fails, its halves are tried apart, down to the sequence that fails alone."""
        if not (batch := [work for work in batch if not work.sequence.done]):
            return
        try:
            return self._stepper.step(batch)
        except Exception as error:
            # The error itself is dropped here, and with it the tensors that its frames hold.
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        if len(batch) == 1:
            log.error("A request failed: %s", reason)
            batch[0].sequence.fail(RequestError(f"Generation failed: {reason}", 500))
        else:
            self._step(batch[: len(batch) // 2])
            self._step(batch[len(batch) // 2 :])
