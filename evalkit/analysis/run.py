"""The types of a run's summary. They are its JSON, and what the Python API returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import msgspec

from ..load.stages import Stage
from .metrics import METRICS
from .notebook_table import as_html
from .slo import Slo

if TYPE_CHECKING:
    from ..store.rows import RunRow

PERCENTILES = (10, 25, 50, 66, 75, 80, 90, 95, 98, 99)
# Why a run passes no SLO, whatever its timings are. Each key is also the code of the warning that has the cure.
NOT_THE_MODELS = {"replayed": "a cache gave replies in the model's place", "other_model": "another model answered"}
FLATTERED = NOT_THE_MODELS | {
    "prompt_truncated": "the server cut the prompts short",
    "cache_hits": "the server's cache held more of the prompts than the workload allows",
}
BLOCKERS = FLATTERED | {
    "not_built_up": "the run is too short to show a backlog",
    "level_not_reached": "the run never reached its concurrency",
}
PREDICTION = "prediction"  # the kind of a run that was simulated from a profile, and is never stored
MOST_FAILURES = 0.01  # the fraction of its requests that may fail in a run without an SLO
CAUSES = ("queue", "prefill", "other_prefill", "batch", "preemption", "stall", "client", "unexplained")
SloCause = Literal["no_requests", "attainment", "statistic", "queue_growing", "unmeasured", "inapplicable"]
RecoveryStatus = Literal["held", "recovered", "in_a_pause", "never", "too_few", "no_slo", "unjudged"]
_MOST_NAMED_STAGES = 6


class JsonStruct(msgspec.Struct, frozen=True, kw_only=True):
    """A result whose fields are the keys of its JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return it as the plain dicts, lists and numbers of its JSON."""
        result: dict[str, Any] = msgspec.to_builtins(self)
        return result


class Statistics(JsonStruct, frozen=True):
    """The distribution of one metric over the successful requests. Times are in seconds."""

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


class Counts(JsonStruct, frozen=True):
    """How many measured requests there were, by outcome."""

    sent: int
    ok: int
    failed: int
    cancelled: int
    abandoned: int = 0  # their users left
    empty: int = 0  # of the ok ones, those whose reply held nothing
    replayed: int = 0  # a cache answered for the model; they are not among the ok ones
    filtered: int = 0  # of the ok ones, those that a content filter ended
    looped: int = 0  # of the ok ones, those that end in one token or phrase, repeated


class Throughput(JsonStruct, frozen=True):
    """The work done each second. A rate is None if it is unknown, or does not apply."""

    requests: float | None
    input_tokens: float | None
    output_tokens: float | None
    inputs: float | None  # texts embedded or ranked
    audio_seconds: float | None


class Breakdown(JsonStruct, frozen=True):
    """The metrics of part of a run's requests: those of one turn, model or label."""

    name: str
    requests: Counts
    throughput: Throughput  # its part of the run's
    ttft: Statistics | None
    tpot: Statistics | None
    latency: Statistics | None
    prompt_tokens: Statistics | None
    completion_tokens: Statistics | None
    cached_tokens: Statistics | None


class PrefixCache(JsonStruct, frozen=True):
    """How much of the prompts a cache could hold and did hold, as fractions of the prompt tokens."""

    allowed: float  # sent before, in a shared prefix or an earlier turn; the chat template's opening comes on top
    cached: float | None  # by the server's usage, or else by its metrics
    claimed: float | None = None  # what the server gave as `cached`, if that cannot be true


class Conversations(JsonStruct, frozen=True):
    """The number and the length of a run's conversations."""

    started: int
    turns: float  # the mean that they were to have
    build_up: float  # the seconds in which nine in ten are over, without queueing
    duration: Statistics | None = None  # of those that ran to their end, from when they were due, with their pauses
    ended: int | None = None  # how many those are; None in a run that is too old to tell


class Resume(JsonStruct, frozen=True):
    """One occasion on which a run was taken up again."""

    started_at: float
    url: str
    adapted: dict[str, str | None]


class ToolCalls(JsonStruct, frozen=True):
    """The tool calls in a run's successful replies."""

    replies: int  # that called a tool
    calls: int
    valid: int  # calls whose arguments are a JSON object


class Subset(JsonStruct, frozen=True):
    """The score of some of an eval's samples, with its 95% interval."""

    name: str
    correct: int
    total: int
    unanswered: int
    score: float
    low: float
    high: float


class Mean(JsonStruct, frozen=True):
    """A mean score, with its 95% interval."""

    score: float
    low: float
    high: float


class Sampling(JsonStruct, frozen=True):
    """What several replies to each question tell, in an eval with `--samples`."""

    questions: int
    samples: int  # of each
    pass_at: dict[str, Mean]  # by k
    majority: Mean | None  # None if the answers were not stored


class Accuracy(JsonStruct, frozen=True):
    """An eval's score, with its 95% interval. Its counts are of samples, not of attempts."""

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
    by_variant: list[Subset] = []
    other_scores: dict[str, Mean] = {}
    sampling: Sampling | None = None
    judge: str | None = None  # its model and its rubric's hash
    unscored: int = 0  # the judge gave no verdict that could be read; not in the total
    unjudged: int = 0  # still waiting for the judge; not in the total
    timed_out: int = 0  # scoring took too long; in the total, with a score of 0
    # Set if the cut-off, failed and timed-out samples could move the score by more than its interval does.
    range: tuple[float, float] | None = None
    by_reply_model: list[Subset] = []


class FailureGroup(JsonStruct, frozen=True):
    """The requests that failed with one error."""

    kind: str
    count: int
    example: str
    http_status: int | None = None


class RunWarning(JsonStruct, frozen=True):
    """A reason to doubt a run's results, with the evidence and the fix."""

    code: str
    message: str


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


class Isolation(JsonStruct, frozen=True):
    """What `--isolation` found in the replies, the warm-up's included."""

    result: str  # pass, fail, or skipped if no reply repeated any marker
    replies: int
    own: int  # that repeated their own marker
    foreign: int  # that held another request's
    first_foreign: int | None  # its `seq`


class Interval(JsonStruct, frozen=True):
    """A measured value, and the range in which chance leaves the true one."""

    value: float
    low: float
    high: float


class Precision(JsonStruct, frozen=True):
    """How closely a run with `--precision` has measured its main metrics, at 95%."""

    requested: float  # the value of `--precision`, as a fraction
    widest: float | None  # the furthest that any interval reaches from its value, as a fraction; None for too few
    reached: bool
    intervals: dict[str, Interval]


class Gpu(JsonStruct, frozen=True):
    """The power and memory of all the GPUs on the DCGM pages together."""

    count: int
    watts: float | None
    joules_per_token: float | None  # for each output token, idle power included
    memory: int | None  # bytes, at the peak
    note: str | None  # a reason to doubt the power


class Speculation(JsonStruct, frozen=True):
    """How speculative decoding did, by the server's replies or its metrics."""

    acceptance: float | None  # the fraction of drafted tokens
    tokens_per_step: float | None  # with the one that the model adds to each draft


class Limit(JsonStruct, frozen=True):
    """The limit that made requests queue: the most sequences at once, or the tokens of the KV cache."""

    kind: Literal["sequences", "kv_cache"]
    value: int


class SlowWaits(JsonStruct, frozen=True):
    """A run's slow TTFTs, or its slow gaps, with the evidence for their first cause."""

    count: int
    total: int  # slow or not
    slos: list[str]  # that they are beyond; none if they are the slowest 5%
    mean: float
    cause: str  # that made them slow
    with_it: int  # how many of them it took at least a quarter of
    p99_without_it: float | None = None
    prompt_tokens: int | None = None  # uncached: their own if the cause is `prefill`, else the longest in their way
    streaming: int | None = None  # how many requests typically were, as they ended
    by_small_chunks: bool = False  # most of their time went to the many steps in which prompts were read


class Holder(JsonStruct, frozen=True):
    """A part of a run that holds most of its slow TTFTs or gaps."""

    wait: str  # ttft or itl
    column: str  # replica, traffic_class, or prompt_tokens
    value: str | int  # of prompt_tokens, the fewest
    of_slow: float  # the fraction of the slow ones' time that it has
    of_all: float


class Explanation(JsonStruct, frozen=True):
    """Why a run's slow requests were slow. docs/explain.md has the method."""

    ttft: dict[str, float]  # each cause's fraction of the slow TTFTs' time; empty if the rows have none
    itl: dict[str, float]  # the same of the slow gaps
    limit: Limit | None
    limited_replica: int | None  # set if only one of several stood at the limit
    slow: dict[str, SlowWaits]  # by ttft and itl, the one that matters more first
    holders: list[Holder]
    stalls: list[float]  # the seconds of the longest
    queue_time: float | None  # a request's mean wait to be admitted, for any reason
    source: Literal["server_times", "server_metrics", "inference"]  # of queue and prefill times
    unseen: list[str]  # what the rows cannot show


class ClassResult(Breakdown, frozen=True):
    """The metrics of one class of traffic, with its SLO result."""

    itl: Statistics | None
    goodput: float | None
    slo: SloResult | None
    prefix_cache: PrefixCache | None
    conversations: Conversations | None


class StageResult(JsonStruct, frozen=True):
    """One stage of `--stages`. Its counts, times and SLO are those of the requests that fell due in it."""

    start: float  # seconds after the first stage began
    seconds: float
    rate: float
    complete: bool  # if the run was cut short before that, it has no `throughput` or `slo`
    requests: Counts
    unsent_requests: int
    throughput: Throughput | None  # what was delivered within it, whenever that was asked for
    ttft: Statistics | None
    tpot: Statistics | None
    latency: Statistics | None
    send_delay: Statistics | None
    slo: SloResult | None
    recovery: float | None  # of a surge: the seconds from its end until the SLO held again
    recovery_status: RecoveryStatus | None  # None if it is no surge


class Run(JsonStruct, frozen=True):
    """The summary of one run: its settings, metrics and warnings. docs/metrics.md defines the fields."""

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
    steady_throughput: Throughput | None  # `throughput` again, or None if the run had no steady stretch
    goodput: float | None
    slo: SloResult | None
    accuracy: Accuracy | None
    ttft: Statistics | None
    time_to_answer: Statistics | None
    itl: Statistics | None
    max_itl: Statistics | None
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
    by_turn: list[Breakdown]
    by_model: list[Breakdown]
    by_label: list[Breakdown]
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
    by_class: dict[str, ClassResult] = {}
    cooldown_requests: int = 0
    blockers: list[str] = []  # keys of `BLOCKERS`
    speed: float | None = None  # of a trace
    precision: Precision | None = None
    isolation: Isolation | None = None
    gpu: Gpu | None = None
    speculation: Speculation | None = None
    versions: dict[str, Any] = {}  # of evalkit and Python; and the server's, with its `engine`, if it tells
    machine: dict[str, Any] = {}  # that sent the load
    reply_models: dict[str, int] = {}  # how many replies name each model
    by_reply_model: list[Breakdown] = []  # if they name several
    finish_reasons: dict[str, int] = {}
    repetition: float | None = None  # the median number of times that a reply's end repeats itself
    explanation: Explanation | None = None
    queue_time: Statistics | None = None  # this and the next are the server's own, where its replies tell them
    prefill_time: Statistics | None = None
    stages: list[StageResult] = []  # `rate` and `throughput` are then means over all of them
    replicas: int = 1  # its URLs, or a prediction's `--replicas`

    def __repr__(self) -> str:
        counts = f"{self.requests.ok} of {self.requests.sent} ok"
        return f"<Run {self.id}: {load_name(self)}, {self.status}, {counts}>"

    def _repr_html_(self) -> str:
        return as_html([self])

    @property
    def passed(self) -> bool:
        """Whether the server bore this load: the run is complete, has no blockers, and met its SLOs.

        Without an SLO, at most 1% of its requests may have failed.
        """
        if self.status != "complete" or not self.throughput.requests or self.blockers:
            return False
        return self.slo.passed if self.slo else self.requests.failed <= MOST_FAILURES * self.requests.sent

    @property
    def slo_results(self) -> dict[str, SloResult]:
        """The SLO result of each class of traffic; or without classes, the run's own under an empty name."""
        by_class = {name: part.slo for name, part in self.by_class.items() if part.slo}
        return by_class or ({"": self.slo} if self.slo else {})

    @property
    def cause_of_miss(self) -> str | None:
        """What took most of the time of the waits that missed its SLO; None if it met that, or mostly failed."""
        waits = next(iter(self.explanation.slow.values()), None) if self.explanation else None
        if not (self.slo and self.slo.missed) or self.requests.failed > (self.slo.judged - self.slo.met) / 2:
            return None
        if waits and (waits.slos or self.slo.queue_growing):
            return waits.cause
        return "unexplained" if self.explanation and "decoding" in self.explanation.unseen else None

    @property
    def rate_stages(self) -> tuple[Stage, ...]:
        """The time and the rate of each of its stages."""
        return tuple(Stage(stage.seconds, stage.rate) for stage in self.stages)

    @property
    def is_predicted(self) -> bool:
        """Whether it was simulated from a profile, and not measured."""
        return self.kind == PREDICTION

    @property
    def generates(self) -> bool:
        """Whether its requests generate tokens, as those for embeddings or ranking do not."""
        return self.throughput.inputs is None

    @property
    def flattered_by(self) -> list[str]:
        """The codes of the blockers that made it look better than its server is. No longer run would cure those."""
        return [code for code in self.blockers if code in FLATTERED]

    def mean_server_time(self, stage: Literal["queue", "prefill"]) -> float | None:
        """Return the mean seconds that the server says a stage took: by its replies, or else by its histogram."""
        if times := self.queue_time if stage == "queue" else self.prefill_time:
            return times.mean
        seconds, requests = (self.server_metrics.get(f"{stage}_{part}", {}) for part in ("seconds", "requests"))
        total, count = seconds.get("increase"), requests.get("increase")
        return total / count if total is not None and count else None

    def warns(self, code: str) -> bool:
        """Return whether it has the warning with this code."""
        return any(warning.code == code for warning in self.warnings)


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


# The metrics that a run has statistics of.
SUMMARIZED = [metric for metric in METRICS.values() if metric.name in Run.__struct_fields__]


def fraction_of_replies(runs: Sequence[Run], kind: Literal["empty", "looped"]) -> tuple[float, int]:
    """Return the fraction of the runs' successful replies that are of `kind`, and the number of those replies."""
    replies = max(1, sum(run.requests.ok for run in runs))
    return sum(getattr(run.requests, kind) for run in runs) / replies, replies


def server_of(run: "Run | RunRow") -> str:
    """Return a run's model and URL. A fidelity test stores this, to tell its sides apart."""
    return f"{run.model}, as predicted" if run.kind == PREDICTION else f"{run.model} at {run.url}"


def rate_unit(conversations: bool) -> str:
    """Return what a request rate counts, given whether the workload has conversations."""
    return "conversations" if conversations else "requests"


def describe_load(concurrency: int | None, rate: float | None, unit: str, stages: Sequence[Stage] = ()) -> str:
    """Return a load in words, such as `concurrency 8`, `5 requests/s` or `stages 60s:5 20s:15`."""
    if rate is None:
        return f"concurrency {concurrency or 'unknown'}"
    text = f"{rate:g} {unit}/s"
    if len(stages) > _MOST_NAMED_STAGES:
        seconds, peak = sum(stage.seconds for stage in stages), max(stage.rate for stage in stages)
        text = f"{len(stages)} stages in {seconds:g} s of up to {peak:g} and on average {text}"
    elif stages:
        text = f"stages {' '.join(map(str, stages))}{'' if unit == 'requests' else f' of {unit}'}"
    return f"{text} with concurrency up to {concurrency}" if concurrency else text


class _HasLoad(Protocol):
    @property
    def concurrency(self) -> int | None: ...
    @property
    def rate(self) -> float | None: ...
    @property
    def rate_unit(self) -> str: ...


def load_name(of: _HasLoad) -> str:
    """Return the load of a run, or of a part of a result, in words."""
    return describe_load(of.concurrency, of.rate, of.rate_unit, getattr(of, "rate_stages", ()))
