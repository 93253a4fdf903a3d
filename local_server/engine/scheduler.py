"""The engine's thread: sequences join and leave between steps, and a failure ends only its own."""

import threading
from collections import deque
from collections.abc import Sequence as Many
from time import monotonic

import torch

from ..generation import RequestError
from .blocks import BlockManager
from .sequence import Sequence
from .steppers import Batcher, OneAtATime, Work

Stepper = Batcher | OneAtATime  # one step may still be running when the next is planned


class Scheduler:
    """Decides what each step computes, and runs the steps in a thread of its own."""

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
            while not self._closed:
                if not self._stepper.launches_first:
                    self._stepper.finish()
                if batch := self._next_batch():
                    self._launch(batch)
                else:
                    self._stepper.finish()

    def _next_batch(self) -> list[Work]:
        """Wait for work, and return the next step's. It is empty if it depends on how the running step ends."""
        with self._change:
            for sequence in self.running:
                self.blocks.publish(sequence)
                if sequence.done:
                    self.blocks.release(sequence)
            self.running = [sequence for sequence in self.running if sequence.blocks]
            self._change.wait_for(lambda: self._closed or self.running or self.waiting)
            return self._plan() if not self._closed and self._grow() else []

    def _grow(self) -> bool:
        """Give each sequence room for its next token. Return False if that must wait for the running step.

        When blocks run out, the newest sequence is preempted. It is recomputed when there is room.
        """
        for sequence in list(self.running):
            while sequence.blocks and not self.blocks.grow(sequence):
                if any(other.launched > other.computed for other in self.running):
                    return False
                self.blocks.release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
                self.preemptions += 1
        return True

    def _plan(self) -> list[Work]:
        """Return a token for each sequence that is generating, and a chunk of the prompts, oldest first."""
        batch: list[Work] = []
        reading: deque[Sequence] = deque()
        for sequence in self.running:
            if sequence.launched < max(sequence.prompt_length, len(sequence.ids) - 1):
                reading.append(sequence)
            elif sequence.launched < sequence.most_computed:
                batch.append((sequence, 1))
        room = self._chunk
        # A sequence is admitted only when its turn comes, so that it finds all that was cached by then.
        while room and (reader := reading.popleft() if reading else self._admit()):
            size = min(room, len(reader.ids) - reader.launched)
            batch.append((reader, size))
            room -= size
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
            sequence.cached_tokens, sequence.times.scheduled = sequence.computed, monotonic()
        return sequence

    def _launch(self, batch: Many[Work]) -> None:
        """Launch a step. If that fails, its halves are tried apart, down to the sequence that fails alone."""
        if not (batch := [work for work in batch if not work[0].done]):
            return
        try:
            return self._stepper.launch(batch)
        except Exception as error:
            self._stepper.finish()
            if len(batch) == 1:
                return batch[0][0].abort(error)
        # Here the error has been dropped, and with it the tensors that its frames held.
        self._launch(batch[: len(batch) // 2])
        self._launch(batch[len(batch) // 2 :])
