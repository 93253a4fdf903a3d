"""`Workload`: what a step asks of a server, whether it is a dataset, a trace or an eval's samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..load.feeder import Prompt
from .token_counter import TokenCounter


class WorkloadFacts(NamedTuple):
    """What a run's row says of its workload."""

    name: str
    shape_seed: int
    text_seed: int
    template_tokens: int | None
    input_tokens: int | None  # if every prompt has this length
    output_tokens: int | None  # if every reply has this cap
    samples: int | None = None
    options: Mapping[str, Any] = {}  # those that choose this workload among an invocation's
    # By name: a class's `slo`, and if it has them its `slo_attainment` and its `fraction` of the arrivals.
    classes: Mapping[str, dict[str, Any]] = {}


class Workload(Protocol):
    @property
    def counter(self) -> TokenCounter: ...

    @property
    def class_counters(self) -> Mapping[str, TokenCounter]:
        """For the classes of traffic that have their own."""

    @property
    def has_conversations(self) -> bool:
        """Whether it was asked to have them. It may also turn out to."""

    @property
    def usual_events(self) -> int:
        """About how many events a reply has. A closed loop starts its requests over that many."""

    def first(self) -> Prompt:
        """Finds bad input before any load is sent."""

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        """The prompts of one run. `run_index` is how many runs came before it in the invocation."""

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        """Prompts that were built and not sent, which the next run may take."""

    def facts(self) -> WorkloadFacts: ...

    def identity(self, *, format_1: bool) -> dict[str, Any]:
        """What its hash is made of. Stored runs are matched by that, so the keys stay as they are."""
