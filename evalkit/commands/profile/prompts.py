"""The prompts of one of a profile's loads."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from ...load.conversation import PlannedTurns
from ...load.feeder import Prompt
from ...plugin import Turn
from ...workload.base import Workload, WorkloadFacts
from ...workload.random_text import TextMaker
from .streams import Shape


class ShapedWorkload(Workload):
    """Random prompts of listed lengths. They all open with the same `shared` tokens."""

    def __init__(self, pattern: Workload, shapes: Sequence[Shape], shared: int = 0) -> None:
        """`pattern` is a workload of random text that has been fitted to the server."""
        self.counter, self._facts, self._shapes, self._shared = pattern.counter, pattern.facts(), shapes, shared

    def first(self) -> Prompt:
        return next(self.prompts(0))

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        maker = TextMaker(self.counter, Random(f"{self._facts.text_seed} {run_index}"))
        opening = maker.words(self._shared, key="opening")
        for index, (tokens, output) in enumerate(self._shapes):
            turn = Turn(maker.prompt(tokens, opening), output, tokens, self._shared * (index > 0))
            yield Prompt(PlannedTurns([turn]))

    def facts(self) -> WorkloadFacts:
        prompt, output = (set(lengths) for lengths in zip(*self._shapes, strict=True))
        fixed = (lengths.pop() if len(lengths) == 1 else None for lengths in (prompt, output))
        return self._facts._replace(input_tokens=next(fixed), output_tokens=next(fixed), options={})

    def identity(self) -> dict[str, Any]:
        return {"dataset": "profile", "shapes": self._shapes, "shared": self._shared}
