"""The workloads for the two sides of `ab`, which must not get cache hits from each other's prompts."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..load.feeder import Prompt
from . import cache_marks
from .protocol import Workload, WorkloadFacts
from .shaping import Turns


class Twin(NamedTuple):
    """One side of `ab`. Random prompts get their own text, of the same lengths. Other prompts start with a mark."""

    side: int
    text_seed: int

    def marked(self, turns: Turns) -> Turns:
        """Add this side's mark. It differs between commands too, or an older server would have a warmer cache."""
        return cache_marks.marked(turns, 1000 * (self.side + 1) + self.text_seed % 1000)


class InBlocks:
    """A workload whose steps share one supply of prompts, as if they were one run."""

    def __init__(self, workload: Workload, run_index: int) -> None:
        self._workload, self._supply, self._unsent = workload, workload.prompts(run_index), deque[Prompt]()
        self.counter, self.class_counters = workload.counter, workload.class_counters
        self.has_conversations = workload.has_conversations
        self.block = 0

    def first(self) -> Prompt:
        return self._workload.first()

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        while True:
            yield self._unsent.popleft() if self._unsent else next(self._supply)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        self._unsent.extendleft(reversed(unsent))

    def facts(self) -> WorkloadFacts:
        """Each block has arrivals of its own."""
        facts = self._workload.facts()
        return facts._replace(shape_seed=facts.shape_seed + self.block)

    def identity(self, *, format_1: bool) -> dict[str, Any]:
        return self._workload.identity(format_1=format_1)
