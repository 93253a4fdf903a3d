"""`Workload`, which supplies the requests of a step, and the two simplest kinds."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..analysis.slo import Slo
from ..config.load import LoadSettings
from ..load.conversation import PlannedTurns
from ..load.feeder import Prompt
from ..plugin import Turn
from .token_counter import TokenCounter


class WorkloadFacts(NamedTuple):
    """What is stored about the workload with each run."""

    name: str
    shape_seed: int
    text_seed: int
    template_tokens: int | None
    input_tokens: int | None  # if one length was asked of every prompt
    output_tokens: int | None  # if every reply has this cap
    samples: int | None = None
    options: Mapping[str, Any] = {}  # the options that distinguish this workload from the others in a sweep
    # For each traffic class: its `slo`, and if it has them, its `slo_attainment` and its `fraction` of the arrivals.
    classes: Mapping[str, dict[str, Any]] = {}
    sources: Sequence[str] = ()  # a hash for each file or prompt that would give the same text to another command

    def judged_classes(self, settings: LoadSettings) -> dict[str, dict[str, Any]]:
        """Return each class with its SLOs, as `runs.classes` stores them. The run's SLOs apply to every class."""
        judged = {}
        for name, spec in self.classes.items():
            slos = dict.fromkeys(str(Slo.parse(text)) for text in [*settings.slo_texts, *spec["slo"]])
            judged[name] = {"slo_attainment": settings.slo_attainment, **spec, "slo": list(slos)}
        return judged


class Workload(Protocol):
    """The requests of a step, whether from a dataset, a trace or an eval's samples."""

    counter: TokenCounter
    class_counters: Mapping[str, TokenCounter] = {}  # of the traffic classes that have one to themselves
    has_conversations: bool = False  # they were asked for; a dataset may yield them even if not

    def first(self) -> Prompt:
        """Return the first prompt, without using it up. Calling this finds bad input before any load is sent."""

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        """Yield the prompts of one run. `run_index` is how many runs came before it in the invocation."""

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        """Take back prompts that were built and not sent, unless each run starts from the first."""
        return

    def facts(self) -> WorkloadFacts: ...

    def identity(self) -> dict[str, Any]:
        """Return the input to the workload's hash. Stored runs are matched by it, so the keys must not change."""


class ListedWorkload(Workload):
    """A list of single requests, which every run sends once, in order."""

    def __init__(self, name: str, turns: Sequence[Turn], counter: TokenCounter) -> None:
        self._name, self.turns, self.counter = name, turns, counter

    def first(self) -> Prompt:
        return next(self.prompts(0))

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        return (Prompt(PlannedTurns([turn])) for turn in self.turns)

    def facts(self) -> WorkloadFacts:
        return WorkloadFacts(self._name, 0, 0, self.counter.overhead, None, None)

    def identity(self) -> dict[str, Any]:
        asked = repr([(turn.id, turn.max_tokens) for turn in self.turns])
        return {"dataset": self._name, "turns": hashlib.sha256(asked.encode()).hexdigest()}


class OneSupply(Workload):
    """Another workload, with the prompts of just one of its runs. A subclass says how its own runs share them."""

    def __init__(self, workload: Workload, run_index: int) -> None:
        self._workload, self._supply = workload, workload.prompts(run_index)
        self.counter, self.class_counters = workload.counter, workload.class_counters
        self.has_conversations = workload.has_conversations

    def first(self) -> Prompt:
        return self._workload.first()

    def facts(self) -> WorkloadFacts:
        return self._workload.facts()

    def identity(self) -> dict[str, Any]:
        return self._workload.identity()


class InBlocks(OneSupply):
    """A workload whose steps share one supply of prompts, as if they were one run."""

    def __init__(self, workload: Workload, run_index: int) -> None:
        super().__init__(workload, run_index)
        self._unsent, self.block = deque[Prompt](), 0

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        while True:
            yield self._unsent.popleft() if self._unsent else next(self._supply)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        self._unsent.extendleft(reversed(unsent))

    def facts(self) -> WorkloadFacts:
        facts = super().facts()
        return facts._replace(shape_seed=facts.shape_seed + self.block)  # so each block has other arrivals
