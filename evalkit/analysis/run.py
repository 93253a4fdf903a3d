"""The types of a run's summary. They are its JSON, and what the Python API returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from ..load.stages import Stage
from .causes import Explanation
from .eval_result import Accuracy, Perplexity
from .json_struct import JsonStruct
from .load_names import load_name
from .metrics import METRICS
from .notebook_table import as_html
from .slo_result import SloResult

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
RecoveryStatus = Literal["held", "recovered", "in_a_pause", "never", "too_few", "no_slo", "unjudged"]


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
    clock: str | None = None  # "kernel" for the timestamps of packets, or "loop" for the times of reading them
    reply_models: dict[str, int] = {}  # how many replies name each model
    by_reply_model: list[Breakdown] = []  # if they name several
    finish_reasons: dict[str, int] = {}
    repetition: float | None = None  # the median number of times that a reply's end repeats itself
    explanation: Explanation | None = None
    queue_time: Statistics | None = None  # this and the next are the server's own, where its replies tell them
    prefill_time: Statistics | None = None
    stages: list[StageResult] = []  # `rate` and `throughput` are then means over all of them
    replicas: int = 1  # its URLs, or a prediction's `--replicas`
    perplexity: Perplexity | None = None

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
    def parts(self) -> "Sequence[Run | ClassResult]":
        """Its classes of traffic; or without classes, the run itself."""
        return [*self.by_class.values()] or [self]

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


# The metrics that a run has statistics of.
SUMMARIZED = [metric for metric in METRICS.values() if metric.name in Run.__struct_fields__]


def fraction_of_replies(runs: Sequence[Run], kind: Literal["empty", "looped"]) -> tuple[float, int]:
    """Return the fraction of the runs' successful replies that are of `kind`, and the number of those replies."""
    replies = max(1, sum(run.requests.ok for run in runs))
    return sum(getattr(run.requests, kind) for run in runs) / replies, replies


def server_of(run: "Run | RunRow") -> str:
    """Return a run's model and URL. A fidelity test stores this, to tell its sides apart."""
    where = ", as predicted" if run.kind == PREDICTION else f" at {run.url}" if run.url else ""
    return (run.model or "an unknown model") + where
