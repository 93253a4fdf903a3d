"""The engine's thread: sequences join and leave between steps, and a failure ends only its own."""

import logging
import threading
from collections import deque
from collections.abc import Sequence as Many
from typing import Protocol

import torch

from ..generation import RequestError
from .sequence import Sequence

log = logging.getLogger("evalkit_server")


class Stepper(Protocol):
    @property
    def slots(self) -> int: ...

    def step(self, running: Many[Sequence]) -> None: ...

    def release(self, sequence: Sequence) -> None: ...


class Scheduler:
    def __init__(self, stepper: Stepper, max_queue: int) -> None:
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.stepper, self._max_queue = stepper, max_queue
        self._closed = False
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="evalkit-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: Many[Sequence], *, limited: bool = True) -> None:
        with self._change:
            if self._closed:
                raise RequestError("The engine is closed.", 503)
            held = len(self.waiting) + sum(not sequence.done for sequence in self.running)
            if limited and held and held + len(sequences) > self.stepper.slots + self._max_queue:
                raise RequestError("The queue is full. Try again later, or raise --max-queue.", 429)
            self.waiting += sequences
            self._change.notify()

    def cancel(self, sequences: Many[Sequence]) -> None:
        with self._change:
            for sequence in sequences:
                if not sequence.done and sequence.slot < 0:
                    self.waiting.remove(sequence)
                sequence.done = True

    def close(self) -> None:
        with self._change:
            self._closed = True
            for sequence in (*self.running, *self.waiting):
                self._fail(sequence, RequestError("The engine is closed.", 503))
            self._change.notify()
        self._thread.join()

    def _run(self) -> None:
        with torch.inference_mode():
            while self._admit():
                self._step(self.running)
                for sequence in self.running:
                    if sequence.done:
                        self._release(sequence)

    def _admit(self) -> bool:
        with self._change:
            self.running = [sequence for sequence in self.running if sequence.slot >= 0]
            self._change.wait_for(lambda: self._closed or self.running or self.waiting)
            if self.waiting:
                # The lowest slots first, since attention reads every slot up to the highest in use.
                for slot in sorted(set(range(self.stepper.slots)) - {s.slot for s in self.running})[
                    : len(self.waiting)
                ]:
                    self.waiting[0].slot = slot
                    self.running.append(self.waiting.popleft())
            return not self._closed

    def _release(self, sequence: Sequence) -> None:
        try:
            self.stepper.release(sequence)
        except Exception:
            log.exception("A slot could not be wiped")
        sequence.slot = -1

    def _step(self, batch: Many[Sequence]) -> None:
        """If a step fails, its halves are tried apart, down to the sequence that fails alone."""
        if not (batch := [sequence for sequence in batch if not sequence.done]):
            return
        try:
            return self.stepper.step(batch)
        except Exception as error:
            # The error itself is dropped here, and with it the tensors that its frames hold.
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        if len(batch) == 1:
            log.error("A request failed: %s", reason)
            self._fail(batch[0], RequestError(f"Generation failed: {reason}", 500))
        else:
            self._step(batch[: len(batch) // 2])
            self._step(batch[len(batch) // 2 :])

    @staticmethod
    def _fail(sequence: Sequence, error: RequestError) -> None:
        if not sequence.done:
            sequence.done = True
            sequence.deliver(error)
