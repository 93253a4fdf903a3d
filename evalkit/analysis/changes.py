"""The types of a comparison. They are its JSON, and what the Python API returns."""

from typing import Any

from .run import JsonStruct


class Change(JsonStruct, frozen=True):
    baseline: float | None
    candidate: float | None
    change: float | None = None  # relative; for the fraction of failures and the score, a difference
    low: float | None = None
    high: float | None = None
    verdict: str | None = None
    note: str | None = None  # why there is no verdict, or what would settle it


class Paired(JsonStruct, frozen=True):
    """Two sets of scores, over the samples that both have. Changes are differences."""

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


class LoadLevel(JsonStruct, frozen=True):
    concurrency: int | None
    rate: float | None
    baseline_runs: list[int]
    candidate_runs: list[int]
    accuracy: Paired
    rate_unit: str = "requests"


class UnderLoad(JsonStruct, frozen=True):
    """An eval's scores at each load, compared with those at its lightest."""

    verdict: str
    message: str
    levels: list[LoadLevel]


class LevelChanges(JsonStruct, frozen=True):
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


class Comparison(JsonStruct, frozen=True):
    levels: list[LevelChanges]
    threshold: float
    confidence: float
    gated: list[str]
    regressions: list[str]
    settings: dict[str, dict[str, Any]]
    warnings: list[str]
    blockers: list[str]  # why a gate cannot pass, even without a regression

    def gated_verdicts(self) -> list[str | None]:
        return [
            level.metrics[name].verdict if name in level.metrics else None
            for level in self.levels
            for name in self.gated
        ]
