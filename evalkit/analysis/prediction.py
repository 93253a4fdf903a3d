"""What a prediction adds to its simulated runs: their ranges, and where they go beyond the profile."""

from .json_struct import JsonStruct
from .run import Interval, Run

# The metrics that get a range, each with its label, its unit and the factor to that.
RANGED = {
    "throughput.requests": ("Requests", "/s", 1.0),
    "throughput.output_tokens": ("Output", "tok/s", 1.0),
    "ttft.p50": ("TTFT p50", "ms", 1e3),
    "ttft.p99": ("TTFT p99", "ms", 1e3),
    "tpot.p50": ("TPOT p50", "ms", 1e3),
    "latency.p50": ("Latency p50", "ms", 1e3),
    "recovery": ("Recovery", "s", 1.0),
}


class PredictedRun(JsonStruct, frozen=True):
    """One load's predicted metrics. `low` and `high` are the value itself if the profile's error is unknown."""

    step: int
    repeat: int
    metrics: dict[str, Interval]
    beyond: list[str]  # what the profile never saw, in words; the ranges are then twice as wide
    may_not_recover: bool = False  # from a surge, at the slow end of the range


class PredictedCapacity(JsonStruct, frozen=True):
    """One search's predicted answer. 0 means that no load passes."""

    input_tokens: int | None
    output_tokens: int | None
    best: Interval


class Prediction(JsonStruct, frozen=True):
    """What was predicted, from which profile, and how far to trust it."""

    profile: str
    model: str | None
    replicas: int
    error: float | None  # the fraction by which the ranges let the server be slower or faster than the model
    runs: list[PredictedRun]  # of a search, only those of its answers
    capacities: list[PredictedCapacity]
    assumptions: list[str]


def ranged_values(run: Run) -> dict[str, float]:
    """Return those of a run's metrics that get a range. Of several surges, it is the slowest recovery."""
    values = {}
    for name in RANGED:
        metric, _, stat = name.partition(".")
        if (value := getattr(getattr(run, metric, None), stat, None)) is not None:
            values[name] = value
    recoveries = [stage.recovery for stage in run.stages if stage.recovery_status]
    if recoveries and None not in recoveries:
        values["recovery"] = max(filter(None, recoveries), default=0.0)
    return values
