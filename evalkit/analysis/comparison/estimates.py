"""One metric's change between two sides, with its interval and its verdict.

The interval's `basis` is the pairs of blocks of `ab`; or the spread between repeats or commands; or else a block
bootstrap within each run, which does not cover drift.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from statistics import fmean

import numpy as np

from ...plugin import PER_TOKEN
from .. import intervals
from ..metrics import metric_of
from ..run import Interval
from ..run_data import RunData
from . import Change, Paired, gate
from .sides import Blocks, Side, samples_needed

_BEYOND = 5  # samples on each side of a percentile, for a verdict
_LEAST_PAIRS = 6  # of `ab`'s blocks, for a verdict
MOST_TIMES, MOST_REPEATS = 10, 10  # advice to measure more than this would be no advice
_LEAST_COMMANDS = 3  # of a baseline, for its spread to stand for that of a lone candidate


def times_to_settle(half: float, room: float, repeats: int | None, confidence: float) -> float:
    """Return how many times the data would narrow an interval from `half` to `room`. Repeats also lower its t."""
    times = 1.2 * (half / max(room, 1e-9)) ** 2
    if not repeats or repeats < 2:
        return times

    def t(count: int) -> float:
        return intervals.t_quantile((1 + confidence) / 2, 2 * count - 2)

    counts = (count for count in range(repeats + 1, 50) if count >= repeats * times * (t(count) / t(repeats)) ** 2)
    return next(counts, max(50, repeats * times * (t(50) / t(repeats)) ** 2)) / repeats


def _have_the_same_arrivals(one: RunData, other: RunData) -> bool:
    """Return whether two open loops had one schedule, as the same repeat of the same command does."""
    before, after = (np.diff(data.rows.measured.arrivals["due_time"]) for data in (one, other))
    is_random = one.run.rate and len(before) == len(after) > 0 and before.std() > 1e-4
    return bool(is_random and np.allclose(before, after, atol=1e-4))


class Estimator:
    """Estimates each metric's change between the runs of two sides at one load."""

    def __init__(
        self, baseline: Sequence[RunData], candidate: Sequence[RunData], threshold: float, confidence: float
    ) -> None:
        one, other, as_many = baseline[0], candidate[0], len(baseline) == len(candidate)
        same_schedule = one.same_workload(other) and one.run.requests.sent == other.run.requests.sent
        self._share_arrivals = as_many and all(map(_have_the_same_arrivals, baseline, candidate))
        in_flight = max(data.run.peak_in_flight for data in (*baseline, *candidate)) if self._share_arrivals else None
        self._sides = Side(baseline, same_schedule, in_flight), Side(candidate, same_schedule, in_flight)
        self._threshold, self._confidence = threshold, confidence
        self._by_command = len({stored.run.invocation_id for stored in baseline}) >= _LEAST_COMMANDS
        if len(baseline) == len(candidate) == 1 and one.interleaved and one.interleaved == other.interleaved:
            self.basis = "paired"
        elif self._by_command or min(len(baseline), len(candidate)) > 1:
            self.basis = "between_runs"
        else:
            self.basis = "within_run"
        self.covers_drift = self.basis == "paired" or self._by_command

    @cached_property
    def _pairs(self) -> Blocks:
        return Blocks(*(side.runs[0] for side in self._sides))

    def timed(self, name: str) -> Change | None:
        """Return the change in a time or a throughput, or None if neither side has it."""
        change = self._estimated(name)
        doubts = (gate.unmeasured(stored.run, name) for side in self._sides for stored in side.runs)
        if not (doubt := next(filter(None, doubts), None)):
            return change
        if change and change.verdict == "worse" and name.startswith(("ttft", "time_to_answer")):
            return change  # users do wait that much longer, whatever held the output back
        return Change(change.baseline, change.candidate, note=doubt) if change else Change(None, None, note=doubt)

    def _estimated(self, name: str) -> Change | None:
        metric, _, stat = name.partition(".")
        each = [side.values(name, self._by_command) for side in self._sides]
        if self.basis == "paired" and metric == "throughput":
            each = self._throughputs_alike(each)
        before, after = (fmean(values) if values else None for values in each)
        if before is None and after is None:
            return None
        if not before or after is None:
            return Change(before, after, note="one side has no value for it, or the baseline is zero")
        ratio, needed = after / before, math.ceil(samples_needed(stat, _BEYOND)) if stat[0] == "p" else _BEYOND
        if min(side.samples(metric) for side in self._sides) < needed:
            return Change(before, after, ratio - 1, note=f"a verdict needs {needed} samples in each run")
        if isinstance(interval := self._interval(name, each, ratio), str):
            return Change(before, after, ratio - 1, note=interval)
        # The change shown is that of the two values shown. A paired interval is widened to hold it if need be.
        return self._judged(name, before, after, min(interval.low, ratio - 1), max(interval.high, ratio - 1))

    def _interval(self, name: str, each: list[list[float]], ratio: float) -> Interval | str:
        """Return the interval of a metric's change, or why there is none. `each` has the values of each side."""
        if self.basis == "paired":
            ratios = self._pairs.log_ratios(name)
            half = intervals.half_width_at_any_time(ratios, self._confidence)
            if half is None or len(ratios) < _LEAST_PAIRS:
                return "there are too few blocks for a verdict"
            return intervals.of_change(math.exp(ratios.mean()), half)
        if self.basis == "between_runs":
            spread = intervals.between_runs(each[0], each[1], self._share_arrivals and not self._by_command)
        elif name.startswith("throughput") and not all(side.runs[0].run.duration for side in self._sides):
            return "an interval needs the requests' start times"
        else:
            one, other = (side.resampled(name) for side in self._sides)
            spread = intervals.within_runs(one, other, self._share_arrivals)
        if spread is None:
            return "too many of its values are zero for an interval"
        return intervals.of_change(ratio, intervals.half_width(spread, self._confidence))

    def _throughputs_alike(self, each: list[list[float]]) -> list[list[float]]:
        """Return both sides' throughputs with their filling and draining, if only one had a steady stretch."""
        runs = [side.runs[0].run for side in self._sides]
        are_timed = all(run.duration and run.throughput.requests for run in runs)
        if all(run.steady_throughput for run in runs) or not are_timed:
            return each
        factors = (run.requests.ok / (run.duration or 1) / (run.throughput.requests or 1) for run in runs)
        return [[value * factor for value in values] for values, factor in zip(each, factors, strict=True)]

    def _judged(self, name: str, before: float, after: float, low: float, high: float) -> Change:
        change, limit = after / before - 1, gate.limit_of(name, before, self._threshold)
        if abs(change) > limit and (low > 0 or high < 0):
            if not self.covers_drift and 1 / gate.DRIFT <= after / before <= gate.DRIFT:
                note = "a drift or a restart could explain it; `evalkit ab` cancels those"
                return Change(before, after, change, low, high, "inconclusive", note, within_drift=True)
            is_worse = (change > 0) == (metric_of(name).better == "lower")
            return Change(before, after, change, low, high, "worse" if is_worse else "better")
        if -limit <= low and high <= limit:
            return Change(before, after, change, low, high, "same")
        half = math.log((1 + high) / (1 + low)) / 2
        return Change(before, after, change, low, high, "inconclusive", self._advice(change, half, limit))

    def _advice(self, change: float, half: float, limit: float) -> str:
        # The interval must clear zero or the limit.
        room = abs(math.log1p(max(change, -0.99))) if abs(change) > limit else limit - abs(change)
        repeats = min(len(side.runs) for side in self._sides) if self.basis == "between_runs" else None
        times = math.ceil(times_to_settle(half, room, repeats, self._confidence))
        if times > MOST_TIMES and half > limit:
            return f"the {'runs' if repeats else 'requests'} vary too much; use a quieter machine, or raise --threshold"
        if times > MOST_TIMES:
            return "it lies too near the threshold for more samples to settle; change --threshold"
        return f"about {max(2, times)} times the {'repeats' if repeats else 'requests'} would settle it"

    def failures(self) -> Change:
        """Return the change in failures, with Newcombe's interval: a difference, as the baseline is often zero.

        To be the same, its interval must be within the threshold in points, and it within a tenth of that.
        """
        threshold, confidence = self._threshold, self._confidence
        if self.basis == "paired":  # the looks share the chance of error, since 1/2 + 1/6 + 1/12 + ... is 1
            looks = max(1, len(self._pairs.pairs))
            confidence = 1 - (1 - confidence) / (looks * (looks + 1))
        one, other = (side.failures(self.basis == "between_runs", confidence) for side in self._sides)
        if one is None or other is None:
            return Change(one.value if one else None, other.value if other else None, note="one side has no requests")
        change = other.value - one.value
        low = change - math.hypot(other.value - other.low, one.high - one.value)
        high = change + math.hypot(other.high - other.value, one.value - one.low)
        is_small = -threshold <= low and high <= threshold and abs(change) <= threshold / 10
        measured = partial(Change, one.value, other.value, change, low, high)
        if abs(change) > threshold * one.value and (low > 0 or high < 0):
            return measured("worse" if change > 0 else "better")
        if is_small or not (one.value or other.value):
            return measured("same")
        times = math.ceil(max(2, 1.2 * max(-low, high) / max(threshold, 0.01)))
        return measured("inconclusive", f"about {times} times the requests would settle it")


def scored(pair: Paired | None, runs: Sequence[RunData], confidence: float) -> Change:
    """Return the change in an eval's score, with a note instead of a verdict where it can have none."""
    if pair is None:
        metrics = dict.fromkeys(row.metric for stored in runs for row in stored.scores[:1])
        if len(metrics) > 1:
            why = f"the two sides are scored by different metrics ({' and '.join(metrics)}); --rescore one of them"
            why += ", or if only one had --likelihood, run it again" * ("normalised accuracy" in metrics)
            return Change(None, None, note=why)
        if PER_TOKEN in metrics:
            return Change(None, None, note="the two sides must have the same text, tokenizer and --window")
        return Change(None, None, note="the two sides have no answered sample in common")
    unfinished = [  # a window that failed is left out of a perplexity, where a failed question would score 0
        stored.run.id
        for stored in runs
        if (of := stored.run.accuracy) and (of.missing or of.unjudged or (pair.is_perplexity and of.unanswered))
    ]
    measured = partial(Change, pair.baseline, pair.candidate, pair.change)
    if unfinished and pair.verdict != "worse":
        return measured(note=f"run {unfinished[0]} is unfinished; --resume it")
    # With fewer samples, the test could not be significant even if every one of them were lost.
    if pair.lost and pair.samples < (needed := math.floor(1 - math.log2(1 - confidence)) + 1):
        unit = "windows; give more text, or a smaller --window" if pair.is_perplexity else "samples"
        return measured(note=f"a verdict needs {needed} {unit}")
    note = "more samples would settle it" if pair.verdict == "inconclusive" else None
    return measured(pair.low, pair.high, pair.verdict, note)
