"""Whether the difference between sets of runs is real. These types are its JSON, and what the Python API returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...load.stages import Stage
from ..json_struct import JsonStruct
from ..load_names import load_name
from ..verdict import Verdict

NEGLIGIBLE_DROP = 0.02  # of a score


class Criteria(NamedTuple):
    """What a comparison is judged by, as the options of the same names give it."""

    threshold: float = 0.05
    metrics: Sequence[str] = ()  # without any, the usual ones are gated
    strict: bool = True
    max_drop: float = NEGLIGIBLE_DROP
    fail_on_regression: bool = False


class Change(JsonStruct, frozen=True):
    """One metric on both sides, with the interval of its change."""

    baseline: float | None
    candidate: float | None
    change: float | None = None  # relative; for the fraction of failures and the score, a difference
    low: float | None = None
    high: float | None = None
    verdict: str | None = None
    note: str | None = None  # why there is no verdict, or what would settle it
    within_drift: bool = False  # it is beyond chance and the threshold, but a drift or a restart could explain it


class Flip(JsonStruct, frozen=True):
    """A question whose score changed. A text is None if it was not stored."""

    sample_id: str
    change: str  # worse or better
    question: str | None
    reference: str | None
    baseline: str | None  # its reply
    candidate: str | None
    explanation: str | None  # of the candidate's score


class Paired(JsonStruct, frozen=True):
    """Two sets of scores, over the samples that both have. Changes are differences, or relative for a perplexity."""

    samples: int
    baseline: float
    candidate: float
    change: float
    low: float
    high: float
    p_value: float
    verdict: str
    lost: list[str]  # the ids of the samples whose score fell
    gained: list[str]
    unanswered: int  # of the lost, those whose request failed
    identical: float | None  # the fraction of outputs, among the samples that both sides answered
    flips: list[Flip] = []  # the first of the lost and of the gained
    is_perplexity: bool = False  # then `baseline` and `candidate` are perplexities, and a rise is a loss


class ScoresAtLoad(JsonStruct, frozen=True):
    """An eval's scores at one load, paired with those at its lightest."""

    concurrency: int | None
    rate: float | None
    baseline_runs: list[int]
    candidate_runs: list[int]
    accuracy: Paired
    rate_unit: str = "requests"
    task: str | None = None  # where the command had several

    @property
    def name(self) -> str:
        return load_name(self) + (f" on {self.task}" if self.task else "")


class UnderLoad(JsonStruct, frozen=True):
    """An eval's scores at each load, compared with those at its lightest."""

    verdict: str
    message: str
    levels: list[ScoresAtLoad]


class LoadChanges(JsonStruct, frozen=True):
    """The change in each metric at one load, for one task or class of traffic."""

    concurrency: int | None
    rate: float | None
    input_tokens: int | None
    output_tokens: int | None
    basis: str
    baseline_runs: list[int]
    candidate_runs: list[int]
    metrics: dict[str, Change]
    accuracy: Paired | None
    rate_unit: str
    requests: int = 0  # of the side that has fewer
    traffic_class: str | None = None  # None is all the requests
    task: str | None = None  # where a side has several
    covers_drift: bool = False  # whether its intervals do
    stages: list[str] = []  # as `--stages` takes them

    @property
    def rate_stages(self) -> tuple[Stage, ...]:
        return tuple(map(Stage.parse, self.stages))

    @property
    def name(self) -> str:
        named = {"task": self.task, "class": self.traffic_class}
        return ", ".join([load_name(self), *(f"{kind} {name}" for kind, name in named.items() if name)])

    @property
    def place(self) -> str:
        """Its name with its lengths, which tells it from every other load of a comparison."""
        return self.name + (f", {self.input_tokens} in and {self.output_tokens} out" if self.input_tokens else "")


class Comparison(Verdict, frozen=True, kw_only=True):
    """The verdict on a candidate against a baseline, with the changes that it rests on."""

    more_needed: int | None = None  # requests or samples on each side, that would settle an inconclusive one
    baseline: str = "baseline"  # the names of the two sides
    candidate: str = "candidate"
    strict: bool = False
    max_drop: float = NEGLIGIBLE_DROP
    levels: list[LoadChanges]
    threshold: float
    confidence: float
    gated: list[str]
    tails: list[str] = []  # those of them that need not be shown to be within the threshold
    regressions: list[str]
    settings: dict[str, dict[str, Any]]
    warnings: list[str]
    blockers: list[str]  # why a gate cannot pass, even without a regression

    def gated_changes(self) -> list[tuple[LoadChanges, str, Change]]:
        """Return each gated metric at each load. One that neither side has, as without streaming, is left out."""
        return [(load, name, load.metrics[name]) for load in self.levels for name in self.gated if name in load.metrics]
