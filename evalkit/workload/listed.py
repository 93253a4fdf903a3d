"""A list of single requests as a workload."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..load.conversation import PlannedTurns
from ..load.feeder import Prompt
from ..plugin import Turn
from .protocol import WorkloadFacts
from .token_counter import TokenCounter


class ListedWorkload:
    """Every run sends each turn once, in order."""

    has_conversations = False
    class_counters: Mapping[str, TokenCounter] = {}

    def __init__(self, name: str, turns: Sequence[Turn], counter: TokenCounter) -> None:
        self._name, self.turns, self.counter = name, turns, counter

    def first(self) -> Prompt:
        return next(self.prompts(0))

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        return (Prompt(PlannedTurns([turn])) for turn in self.turns)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        """The next run starts again."""

    def facts(self) -> WorkloadFacts:
        return WorkloadFacts(self._name, 0, 0, self.counter.overhead, None, None)

    def identity(self, *, format_1: bool) -> dict[str, Any]:
        asked = repr([(turn.id, turn.max_tokens) for turn in self.turns])
        return {"dataset": self._name, "turns": hashlib.sha256(asked.encode()).hexdigest()}
