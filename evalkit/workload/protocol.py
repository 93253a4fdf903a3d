"""`Workload`: the requests of a step, whether from a dataset, a trace or an eval's samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..load.feeder import Prompt
from .token_counter import TokenCounter


class WorkloadFacts(NamedTuple):
    """What is stored about the workload with each run."""

    name: str
    shape_seed: int
    text_seed: int
    template_tokens: int | None
    input_tokens: int | None  # if every prompt has this length
    output_tokens: int | None  # if every reply has this cap
    samples: int | None = None
    options: Mapping[str, Any] = {}  # the options that distinguish this workload from the others in a sweep
    # For each traffic class: its `slo`, and if it has them, its `slo_attainment` and its `fraction` of the arrivals.
    classes: Mapping[str, dict[str, Any]] = {}
    sources: Sequence[str] = ()  # a hash for each file or prompt that would give the same text to another command


class Workload(Protocol):
    @property
    def counter(self) -> TokenCounter: ...

    @property
    def class_counters(self) -> Mapping[str, TokenCounter]:
        """The token counters of the traffic classes that have their own."""

    @property
    def has_conversations(self) -> bool:
        """Whether multi-turn conversations were asked for. A dataset may yield them even if not."""

    def first(self) -> Prompt:
        """The first prompt, without using it up. Calling this finds bad input before any load is sent."""

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        """The prompts of one run. `run_index` is how many runs came before it in the invocation."""

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        """Take back prompts that were built and not sent, for the next run to use."""

    def facts(self) -> WorkloadFacts: ...

    def identity(self, *, format_1: bool) -> dict[str, Any]:
        """The input to the workload's hash. Stored runs are matched by that hash, so the keys must not change."""
