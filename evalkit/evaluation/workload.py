"""An eval's samples as a step's workload."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..config.workload import Lengths
from ..load.conversation import PlannedTurns
from ..load.feeder import Prompt
from ..load.room import MOST_TOKENS
from ..plugin import Turn
from ..workload.base import WorkloadFacts
from ..workload.token_counter import TokenCounter, fitted_cap
from .samples import SampleSet


class EvalWorkload:
    """A run asks each sample once, except those that are `done`."""

    has_conversations = False
    class_counters: Mapping[str, TokenCounter] = {}

    def __init__(self, sample_set: SampleSet, lengths: Lengths, done: Collection[str] = ()) -> None:
        self.sample_set, self.lengths, self._inputs = sample_set, lengths, sample_set.inputs
        self.asked = [key for key in sample_set.samples if key not in done]  # by job
        self.counter = self._inputs.counter

    def first(self) -> Prompt:
        prompt = next(self._prompts(asked_before=False))
        self._inputs.require_file_used()
        if prompt.turns[0].allowed_token_ids and self.lengths.max_output not in (None, 1):
            self._inputs.note("--constrain asks for one token, whatever the output cap.")
        return prompt

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        self.sample_set.asked_in.add(run_index)
        return self._prompts(asked_before=run_index > min(self.sample_set.asked_in))

    def _prompts(self, *, asked_before: bool) -> Iterator[Prompt]:
        finish = self._inputs.finisher(self.lengths)
        for turn in map(self.sample_set.with_media, self.asked):
            script, most_tokens = PlannedTurns(finish((turn,))), self._most_tokens(turn)
            yield Prompt(script, reused=asked_before or turn.draw > 0, most_tokens=most_tokens)

    def _most_tokens(self, turn: Turn) -> int | None:
        """Return how far a question's output cap may grow. Only the default one does."""
        if self.lengths.max_output or turn.max_tokens:
            return None
        context = self._inputs.context_length
        return fitted_cap(MOST_TOKENS, [turn], self.counter, context) if context else MOST_TOKENS

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        """Does nothing, since every run starts from the first sample."""

    def facts(self) -> WorkloadFacts:
        has_other_caps = next(iter(self.sample_set.turns.values())).max_tokens is not None
        facts = self._inputs.facts(self.lengths, fixed=False, has_other_caps=has_other_caps)
        return facts._replace(samples=len(self.sample_set.samples))

    def identity(self) -> dict[str, Any]:
        return self._inputs.identity(self.lengths) | {"dataset": self.sample_set.fingerprint}
