"""The figures of a run. These types are the JSON, and what the Python API returns."""

import html
from collections.abc import Sequence
from typing import Any

import msgspec

PERCENTILES = (10, 25, 50, 66, 75, 80, 90, 95, 98, 99)


class _Figures(msgspec.Struct, frozen=True, kw_only=True):
    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = msgspec.to_builtins(self)
        return result


class Statistics(_Figures, frozen=True):
    count: int
    mean: float
    min: float
    max: float
    p10: float
    p25: float
    p50: float
    p66: float
    p75: float
    p80: float
    p90: float
    p95: float
    p98: float
    p99: float


class Counts(_Figures, frozen=True):
    sent: int
    ok: int
    failed: int
    cancelled: int


class Throughput(_Figures, frozen=True):
    requests: float | None
    input_tokens: float | None
    output_tokens: float | None
    inputs: float | None  # texts embedded or ranked
    audio_seconds: float | None


class Group(_Figures, frozen=True):
    """The requests of one turn, model or label."""

    name: str
    requests: Counts
    throughput: Throughput  # its part of the run's
    ttft: Statistics | None
    tpot: Statistics | None
    latency: Statistics | None
    prompt_tokens: Statistics | None
    completion_tokens: Statistics | None
    cached_tokens: Statistics | None


class PrefixCache(_Figures, frozen=True):
    """Shares of the prompt tokens."""

    allowed: float  # sent before, in a shared prefix or an earlier turn; the chat template's opening comes on top
    cached: float | None  # by the server's usage, or else by its metrics


class Conversations(_Figures, frozen=True):
    started: int
    turns: float  # the mean that they were to have
    build_up: float  # the seconds in which nine in ten are over, without queueing


class Resume(_Figures, frozen=True):
    started_at: float
    url: str
    adapted: dict[str, str | None]


class ToolCalls(_Figures, frozen=True):
    replies: int  # that called a tool
    calls: int
    valid: int  # calls whose arguments are a JSON object


class Subset(_Figures, frozen=True):
    name: str
    correct: int
    total: int
    unanswered: int
    score: float
    low: float
    high: float


class Accuracy(_Figures, frozen=True):
    """Counts are of samples, not of attempts."""

    metric: str | None
    correct: int
    total: int
    unanswered: int  # the request failed; in the total, with a score of 0
    no_answer: int  # the reply held none
    cut_off: int
    missing: int  # not asked yet, and not in the total
    score: float | None
    low: float | None
    high: float | None
    error_rate: float | None  # 1 - score
    by_subset: list[Subset]


class FailureGroup(_Figures, frozen=True):
    kind: str
    count: int
    example: str


class RunWarning(_Figures, frozen=True):
    code: str
    message: str


class SloResult(_Figures, frozen=True):
    targets: list[str]
    required: float
    attainment: float | None
    met: int
    judged: int
    statistics_missed: list[str]
    queue_growing: bool
    passed: bool
    confidence: float | None  # that the true share is at least `required`
    error: str | None
    measured: dict[str, float | None]  # the value of each SLO's statistic
    unmeasured: list[str]  # the SLOs on a metric that too many requests hid


class Run(_Figures, frozen=True):
    id: int
    invocation_id: int
    step: int
    repeat: int
    name: str | None
    tags: dict[str, str]
    kind: str
    status: str
    stop_reason: str | None
    started_at: float
    api: str | None
    url: str | None
    model: str | None
    dataset: str | None
    workload_hash: str | None
    concurrency: int | None
    rate: float | None
    input_tokens: int | None
    output_tokens: int | None
    duration: float | None
    requests: Counts
    warmup_requests: int
    unsent_requests: int  # they fell due, and the duration ended before a slot was free
    achieved_rate: float | None
    peak_in_flight: int
    throughput: Throughput
    steady_throughput: Throughput | None
    goodput: float | None
    slo: SloResult | None
    accuracy: Accuracy | None
    ttft: Statistics | None
    time_to_answer: Statistics | None
    itl: Statistics | None
    tpot: Statistics | None
    latency: Statistics | None
    send_delay: Statistics | None
    prompt_tokens: Statistics | None
    completion_tokens: Statistics | None
    cached_tokens: Statistics | None
    reasoning_tokens: Statistics | None
    real_time_factor: Statistics | None  # latency over the audio's length
    prefix_cache: PrefixCache | None
    tool_calls: ToolCalls | None
    by_turn: list[Group]
    by_model: list[Group]
    by_label: list[Group]
    peak_gpu_memory: int | None
    tokens_per_chunk: float | None
    server_metrics: dict[str, dict[str, float | None]]  # a counter's increase, or a gauge's mean and max
    failures: list[FailureGroup]
    warnings: list[RunWarning]
    rate_unit: str  # what `rate` and `achieved_rate` count: requests or conversations
    request_rate: float | None  # requests written a second, whatever the unit
    conversations: Conversations | None
    adapted: dict[str, str | None]  # fields that the server refused, each with the name that was sent instead
    resumes: list[Resume]

    def __repr__(self) -> str:
        counts = f"{self.requests.ok} of {self.requests.sent} ok"
        return f"<Run {self.id}: {load_name(self)}, {self.status}, {counts}>"

    def _repr_html_(self) -> str:
        return as_html([self])

    @property
    def generates(self) -> bool:
        return self.throughput.inputs is None

    def warns(self, code: str) -> bool:
        return any(warning.code == code for warning in self.warnings)


class Search(_Figures, frozen=True):
    variable: str
    best: int | float | None
    best_run: int | None
    confirmed: bool
    confidence: float | None
    limit: str | None  # what stops a higher level: server, client or max_level
    message: str
    rate_unit: str | None = None
    request_rate: float | None = None  # at `best`, in a search on rate


class Change(_Figures, frozen=True):
    baseline: float | None
    candidate: float | None
    change: float | None = None  # relative; for the share of failures and the score, a difference
    low: float | None = None
    high: float | None = None
    verdict: str | None = None
    note: str | None = None  # why there is no verdict, or what would settle it


class Paired(_Figures, frozen=True):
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
    identical: float | None  # the share of outputs, among the samples that both sides answered


class LoadLevel(_Figures, frozen=True):
    concurrency: int | None
    rate: float | None
    baseline_runs: list[int]
    candidate_runs: list[int]
    accuracy: Paired
    rate_unit: str = "requests"


class UnderLoad(_Figures, frozen=True):
    """Each level of an eval against its lightest."""

    verdict: str
    message: str
    levels: list[LoadLevel]


class LevelChanges(_Figures, frozen=True):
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


class Comparison(_Figures, frozen=True):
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


def rate_unit(conversations: bool) -> str:
    return "conversations" if conversations else "requests"


def level_name(concurrency: int | None, rate: float | None, unit: str) -> str:
    streams = "1 stream" if concurrency == 1 else f"{concurrency or 'unknown'} streams"
    if rate is None:
        return streams
    return f"{rate:g} {unit}/s capped at {streams}" if concurrency else f"{rate:g} {unit}/s"


def load_name(of: Run | LoadLevel | LevelChanges) -> str:
    return level_name(of.concurrency, of.rate, of.rate_unit)


def as_html(runs: Sequence[Run]) -> str:
    """How a notebook shows runs: a row for each."""
    times = [(metric, stat) for metric in ("ttft", "tpot", "latency") for stat in ("p50", "p99")]
    rows: list[list[Any]] = [["run", "name", "status", "concurrency", "rate", "ok", "failed", "output tokens/s"]]
    scored = any(run.accuracy for run in runs)
    rows[0] += [*(f"{metric}.{stat} (ms)" for metric, stat in times), *["score (%)"] * scored, "warnings"]
    for run in runs:
        rate = run.rate and f"{run.rate:g} {run.rate_unit}/s"
        row = [run.id, run.name, run.status, run.concurrency, rate, run.requests.ok, run.requests.failed]
        figures = [run.throughput.output_tokens]
        figures += [getattr(getattr(run, m), stat) * 1e3 if getattr(run, m) else None for m, stat in times]
        score = run.accuracy.score if run.accuracy else None
        figures += [score and score * 100] * scored
        rows.append(
            [*row, *(None if v is None else f"{v:,.1f}" for v in figures), ", ".join(w.code for w in run.warnings)]
        )
    cells = (
        "".join(f"<{tag}>{html.escape('' if cell is None else str(cell))}</{tag}>" for cell in row)
        for index, row in enumerate(rows)
        for tag in ["td" if index else "th"]
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"
