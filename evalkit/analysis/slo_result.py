"""The types that say whether a run met its SLOs, and which is the highest load that does."""

from typing import Literal, Self

import msgspec

from .json_struct import JsonStruct
from .metrics import METRICS
from .slo import Slo

SloCause = Literal["no_requests", "attainment", "statistic", "queue_growing", "unmeasured", "inapplicable"]


class SloOutcome(JsonStruct, frozen=True):
    """What a run measured against one of its SLOs."""

    slo: Slo
    value: float | None  # of its statistic, if it limits one
    misses: int | None  # if it limits each request, how many successful ones were beyond it
    unmeasured: bool  # too many requests hid its metric
    inapplicable: bool  # no request has its metric, as none has a TTFT without streaming
    traffic_class: str | None = None  # set in the result of a mix of classes

    @property
    def name(self) -> str:
        """The SLO as `--slo` takes it, after its class if it has one."""
        return f"{self.traffic_class}: {self.slo}" if self.traffic_class else str(self.slo)

    @property
    def is_missed_from_due(self) -> bool:
        """Whether some requests missed it, by a wait that includes their delay before sending."""
        return bool(self.misses) and METRICS[self.slo.metric].from_due

    @property
    def statistic_missed(self) -> bool:
        """Whether it limits a statistic that is unknown or beyond the limit."""
        return bool(self.slo.statistic) and not (self.value is not None and self.value <= self.slo.limit)


class SloResult(JsonStruct, frozen=True):
    """Whether a run, or one class of its traffic, met its SLOs, and why."""

    passed: bool  # it has neither `causes` nor `blockers`
    missed: bool  # it has `causes`
    causes: list[SloCause]  # why it fails on what was measured
    blockers: list[str]  # the run's
    required: float
    attainment: float | None
    met: int
    judged: int
    confidence: float | None  # that the true fraction is at least `required`
    by_slo: list[SloOutcome]
    # The rest repeat `causes` and `by_slo`, by each SLO's name.
    targets: list[str]
    queue_growing: bool
    measured: dict[str, float | None]
    statistics_missed: list[str]
    unmeasured: list[str]
    misses: dict[str, int]
    error: str | None

    @property
    def outcome(self) -> Literal["pass", "fail", "inconclusive"]:
        """The result in a word. It is inconclusive if it cannot be judged, or has only blockers against it."""
        return "pass" if self.passed else "fail" if self.missed and not self.error else "inconclusive"


class Search(JsonStruct, frozen=True):
    """The answer of a search for the highest load that meets the SLOs."""

    variable: str
    best: int | float | None
    best_run: int | None
    confirmed: bool
    confidence: float | None
    limit: str | None  # what stops a higher load: server, client or max_level
    message: str
    rate_unit: str | None = None
    request_rate: float | None = None  # at `best`, in a search on rate or speed
    limited_by: list[str] = []  # the classes of traffic that failed at the next load
    cause: str | None = None  # of the misses at that load

    def without_answer(self, message: str) -> Self:
        """Return it with no answer. The `message` says why."""
        nothing = dict.fromkeys(["best", "best_run", "confidence", "limit", "request_rate", "cause"])
        return msgspec.structs.replace(self, **nothing, confirmed=False, limited_by=[], message=message)

    def if_finished(self) -> Self:
        """Return it, but with no answer unless it ended. Short probes pass at loads that a longer run would fail."""
        is_unfinished = self.limit is None and self.best is not None
        return self.without_answer("The search stopped before it had an answer.") if is_unfinished else self
