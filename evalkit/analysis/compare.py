"""Is the difference between two sets of runs real? docs/results.md gives the method."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import EvalkitError, suggest
from . import gate, intervals
from .accuracy import Scores, paired
from .changes import Change, Comparison, LevelChanges, Paired
from .gate import FAILURES, SCORE
from .intervals import Spread
from .metrics import metric_of
from .rows import Rows
from .run import PERCENTILES, SUMMARIZED
from .run_data import RunData
from .values import Floats

GATED = ("ttft.p50", "tpot.p50", "latency.p50", "throughput.output_tokens", FAILURES)
_GATED_WITHOUT_OUTPUT = ("latency.p50", "throughput.requests", FAILURES)
_SHOWN = (
    *("ttft.p50", "ttft.p90", "ttft.p99", "tpot.p50", "tpot.p90", "tpot.p99", "itl.p50", "itl.p99"),
    *("latency.p50", "latency.p90", "latency.p99", "throughput.requests", "throughput.output_tokens", FAILURES),
)
_AMOUNTS = {"requests": None, "input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
KNOWN = (
    *(
        f"{metric.name}.{stat}"
        for metric in SUMMARIZED
        if metric.better
        for stat in ("mean", *(f"p{p}" for p in PERCENTILES))
    ),
    *(f"throughput.{name}" for name in _AMOUNTS),
    FAILURES,
    SCORE,
)
_BEYOND = 5  # samples on each side of a percentile, for a verdict
_FALSE_ALARMS = 0.05  # for all the gated metrics together


class _Side:
    """The runs at one load, on one side of a comparison."""

    def __init__(self, runs: Sequence[RunData], same_schedule: bool) -> None:
        self.runs, self._same_schedule = runs, same_schedule

    @cached_property
    def blocks(self) -> list[Rows]:
        """The requests that were not cancelled, in blocks for resampling."""
        found = []
        for stored in self.runs:
            ended = stored.rows.measured.where(stored.rows.measured["status"] != "cancelled")
            if len(ended):
                found += ended.split(intervals.block_starts(len(ended), stored.run.peak_in_flight))
        return found

    def values(self, name: str) -> list[float]:
        metric, _, stat = name.partition(".")
        found = [getattr(getattr(stored.run, metric), stat, None) for stored in self.runs]
        return [value for value in found if value is not None]

    def samples(self, metric: str) -> int:
        return min(getattr(getattr(stored.run, metric), "count", stored.run.requests.sent) for stored in self.runs)

    def spread(self, name: str, between_runs: bool) -> Spread | None:
        metric, _, stat = name.partition(".")
        if between_runs:
            return intervals.of_runs(values) if len(values := self.values(name)) > 1 else None
        if metric == "throughput":
            return intervals.of_ratio(*self._work_and_time(_AMOUNTS[stat]))
        blocks = [block.ok.values(metric) for block in self.blocks]
        if stat == "mean":
            return intervals.of_ratio(np.array([b.total() for b in blocks]), np.array([float(len(b)) for b in blocks]))
        return intervals.of_percentile(blocks, int(stat[1:]) / 100)

    def _work_and_time(self, column: str | None) -> tuple[Floats, Floats]:
        work = np.array([block.ok[column].sum() if column else len(block.ok) for block in self.blocks], float)
        if self.runs[0].run.rate is None:  # a closed loop's time is its requests' own, over the concurrency
            return work, np.array([np.nansum(block["end_time"] - block["start_time"]) for block in self.blocks])
        behind = np.array([np.median(block["end_time"] - block["due_time"]) for block in self.blocks])
        if self._same_schedule and not np.isnan(behind).any():
            # The luck of the arrivals is the same on both sides. What is left is how far the server falls behind.
            due = np.array([len(block) for block in self.blocks]) / self.runs[0].run.rate
            return work, np.maximum(due + np.diff(behind, prepend=behind[0]), due / 10)
        ends = [np.sort(block["end_time"]) for block in self.blocks]
        return work, np.array([np.ptp(end) * len(end) / max(1, len(end) - 1) for end in ends])

    def failures(self, between_runs: bool, confidence: float) -> tuple[float, float, float] | None:
        groups = [stored.rows.measured for stored in self.runs] if between_runs else self.blocks
        if not groups:
            return None
        failed, ok = (np.array([(g["status"] == kind).sum() for g in groups], float) for kind in ("failed", "ok"))
        return intervals.fraction_bounds(failed, failed + ok, confidence) if (failed + ok).sum() else None


def _advice(change: float, half: float, threshold: float, between_runs: bool) -> str:
    # The interval narrows with the square root of the samples, and must clear zero or the threshold.
    room = abs(change) if abs(change) > threshold else threshold - abs(change)
    times = math.ceil(1.2 * (half / max(room, 1e-9)) ** 2)
    if times > 100 and half > 2 * threshold:
        return (
            f"the {'runs' if between_runs else 'requests'} vary too much; use a quieter machine, or many more of them"
        )
    if times > 100:
        return "it lies too near the threshold for more samples to settle; change --threshold"
    return f"about {max(2, times)} times the {'repeats' if between_runs else 'requests'} would settle it"


def _estimated(
    name: str, sides: Sequence[_Side], between_runs: bool, threshold: float, confidence: float
) -> Change | None:
    metric, _, stat = name.partition(".")
    before, after = (float(np.mean(values)) if (values := side.values(name)) else None for side in sides)
    if before is None and after is None:
        return None
    if not before or after is None:
        return Change(before, after, note="one side has no value for it, or the baseline is zero")
    needed = math.ceil(100 * _BEYOND / min(int(stat[1:]), 100 - int(stat[1:]))) if stat[0] == "p" else _BEYOND
    change = after / before - 1
    if min(side.samples(metric) for side in sides) < needed:
        return Change(before, after, change, note=f"a verdict needs {needed} samples in each run")
    one, other = (side.spread(name, between_runs) for side in sides)
    if one is None or other is None:
        return Change(before, after, change, note="too many of its values are zero for an interval")
    low, high = intervals.change(after / before, one, other, confidence)
    if abs(change) > threshold and (low > 0 or high < 0):
        return Change(
            before,
            after,
            change,
            low,
            high,
            "worse" if (change > 0) == (metric_of(name).better == "lower") else "better",
        )
    if -threshold <= low and high <= threshold:
        return Change(before, after, change, low, high, "same")
    return Change(
        before, after, change, low, high, "inconclusive", _advice(change, (high - low) / 2, threshold, between_runs)
    )


def _timed(name: str, sides: Sequence[_Side], between_runs: bool, threshold: float, confidence: float) -> Change | None:
    found = _estimated(name, sides, between_runs, threshold, confidence)
    doubts = (gate.unmeasured(stored.run, name) for side in sides for stored in side.runs)
    if not (doubt := next(filter(None, doubts), None)):
        return found
    if found and found.verdict == "worse" and name.startswith(("ttft", "time_to_answer")):
        return found  # users do wait that much longer, whatever held the output back
    return Change(found.baseline, found.candidate, note=doubt) if found else Change(None, None, note=doubt)


def _failures(sides: Sequence[_Side], between_runs: bool, threshold: float, confidence: float) -> Change | None:
    """A difference, not a ratio, since the baseline is often zero. Its interval is Newcombe's."""
    one, other = (side.failures(between_runs, confidence) for side in sides)
    if one is None or other is None:
        return Change(one[0] if one else None, other[0] if other else None, note="one side has no requests")
    change = other[0] - one[0]
    low = change - math.hypot(other[0] - other[1], one[2] - one[0])
    high = change + math.hypot(other[2] - other[0], one[0] - one[1])
    if abs(change) > threshold * one[0] and (low > 0 or high < 0):
        return Change(one[0], other[0], change, low, high, "worse" if change > 0 else "better")
    if not (one[0] or other[0]) or (-threshold <= low and high <= threshold and abs(change) <= threshold / 10):
        return Change(one[0], other[0], change, low, high, "same")
    advice = (
        f"about {math.ceil(max(2, 1.2 * max(-low, high) / max(threshold, 0.01)))} times the requests would settle it"
    )
    return Change(one[0], other[0], change, low, high, "inconclusive", advice)


def _scored(pair: Paired | None, runs: Sequence[RunData], confidence: float) -> Change:
    if pair is None:
        return Change(None, None, note="the two have no answered sample in common, or different metrics")
    unfinished = [stored.run.id for stored in runs if stored.run.accuracy and stored.run.accuracy.missing]
    if unfinished and pair.verdict != "worse":
        return Change(
            pair.baseline, pair.candidate, pair.change, note=f"run {unfinished[0]} is unfinished; --resume it"
        )
    if pair.lost and pair.samples < (needed := math.floor(1 - math.log2(1 - confidence)) + 1):
        return Change(pair.baseline, pair.candidate, pair.change, note=f"a verdict needs {needed} samples")
    note = "more samples would settle it" if pair.verdict == "inconclusive" else None
    return Change(pair.baseline, pair.candidate, pair.change, pair.low, pair.high, pair.verdict, note)


def _scoring_doubts(sides: Sequence[Scores]) -> list[str]:
    one, other = ({row.sample_id: row for row in side} for side in sides)
    both, found = one.keys() & other.keys(), []
    if alone := len(one.keys() ^ other.keys()):
        found.append(f"The scores are those of the {len(both):,} samples on both sides; {alone:,} are on one only.")
    cure = "so a change may not be the server's. --rescore makes them alike"
    if any(one[key].scorer != other[key].scorer for key in both):
        scorers = (" and ".join(sorted({row.scorer for row in side})).replace("/", " version ") for side in sides)
        found.append(f"The scorers differ ({' against '.join(scorers)}), {cure}.")
    if any(len({one[key].reference, other[key].reference} - {None}) > 1 for key in both):
        found.append(f"The references differ, {cure}.")
    return found


def _by_load(runs: Sequence[RunData], by_lengths: bool) -> dict[tuple[Any, ...], list[RunData]]:
    """Groups the runs by load. Where a search tried a load twice, the later step stands for it."""
    found: dict[tuple[Any, ...], list[RunData]] = {}
    for stored in runs:
        run = stored.run
        key = (
            run.concurrency,
            run.rate,
            run.rate and run.rate_unit,
            None if run.rate else run.speed or 1.0,
            *((run.input_tokens, run.output_tokens) if by_lengths else ()),
        )
        found[key] = [other for other in found.get(key, []) if other.run.step == run.step] + [stored]
    return found


def _doubts(pairs: Sequence[tuple[list[RunData], list[RunData]]], every: Sequence[RunData]) -> list[str]:
    found = []
    if any(not a[0].same_workload(b[0]) for a, b in pairs):
        found.append("The workloads differ, so a change may not be the server's.")
    if any((a[0].run.concurrency, a[0].run.rate) != (b[0].run.concurrency, b[0].run.rate) for a, b in pairs):
        found.append("The loads differ, so the timings are not alike.")
    if any((a[0].run.kind == "imported") != (b[0].run.kind == "imported") for a, b in pairs):
        found.append("One side is imported, and its tool defines TTFT and the gaps differently.")
    used = {id(stored) for pair in pairs for side in pair for stored in side}
    if left_out := [str(stored.run.id) for stored in every if id(stored) not in used]:
        found.append(f"Left out, as on one side only or as tried again later: run {', '.join(left_out)}.")
    for run in {stored.run.id: stored.run for pair in pairs for side in pair for stored in side}.values():
        signs = [warning.code for warning in run.warnings]
        if run.status != "complete":
            signs.insert(0, run.status)
        if signs:
            found.append(f"Run {run.id} has warnings: {', '.join(signs)}. See `evalkit show {run.id}`.")
    return found


def compare(
    baseline: Sequence[RunData],
    candidate: Sequence[RunData],
    threshold: float = 0.05,
    gated: Sequence[str] = (),
    blockers: Sequence[str] = (),
    every_load: bool = True,
    incidental: Collection[str] = (),
) -> Comparison:
    """Compares load by load. `blockers` are known reasons not to pass. With `every_load`, no load may be missing.

    The `incidental` options are not listed as differences.
    """
    named = list(gated)
    for name in gated:
        if name not in KNOWN:
            hint = suggest(name, (*GATED, *KNOWN)) or f" Some are {', '.join(GATED)}."
            raise EvalkitError(f"There is no metric {name} to compare.{hint}")
    evals = baseline[0].run.kind == candidate[0].run.kind == "eval"
    usual = [SCORE] if evals else GATED if baseline[0].run.generates else _GATED_WITHOUT_OUTPUT
    gated = list(dict.fromkeys(gated or usual))
    by_lengths = any(
        len({(s.run.input_tokens, s.run.output_tokens) for s in side}) > 1 for side in (baseline, candidate)
    )
    before, after = _by_load(baseline, by_lengths), _by_load(candidate, by_lengths)
    pairs = [(before[key], after[key]) for key in before if key in after]
    if evals and len(before) == len(after) == 1:  # scores can be paired at any two loads
        pairs = list(zip(before.values(), after.values(), strict=True))
    if not pairs and "eval" in (baseline[0].run.kind, candidate[0].run.kind) and not evals:
        raise EvalkitError(
            "One side is an eval and the other is not. Compare two of a kind; `evalkit runs` lists them."
        )
    if not pairs:
        raise EvalkitError("The two have no load in common. Compare runs with the same --parallel and --rate.")
    confidence = 1 - _FALSE_ALARMS / (len(gated) * len(pairs))
    levels, settings, doubts = [], {}, _doubts(pairs, [*baseline, *candidate])
    for pair in pairs:
        run, against = pair[0][0].run, pair[1][0].run
        same_schedule = pair[0][0].same_workload(pair[1][0]) and run.requests.sent == against.requests.sent
        sides = [_Side(runs, same_schedule) for runs in pair]
        between = all(len(runs) > 1 for runs in pair)
        scores = [[row for stored in runs for row in stored.scores] for runs in pair]
        accuracy = paired(scores[0], scores[1], confidence)
        doubts += [doubt for doubt in _scoring_doubts(scores) if evals and doubt not in doubts]
        changes = {SCORE: _scored(accuracy, [*pair[0], *pair[1]], confidence) if evals else None} | {
            name: _failures(sides, between, threshold, confidence)
            if name == FAILURES
            else _timed(name, sides, between, threshold, confidence)
            for name in dict.fromkeys([*_SHOWN, *gated])
            if name != SCORE
        }
        levels.append(
            LevelChanges(
                run.concurrency,
                run.rate,
                run.input_tokens,
                run.output_tokens,
                "between_runs" if between else "within_run",
                [stored.run.id for stored in pair[0]],
                [stored.run.id for stored in pair[1]],
                {name: change for name, change in changes.items() if change},
                accuracy,
                run.rate_unit,
            )
        )
        one, other = ({**runs[0].config, "adapted": runs[0].run.adapted or None} for runs in pair)
        for name in sorted({*one, *other} - {*incidental}):
            if one.get(name) != other.get(name):
                settings[name] = {"baseline": one.get(name), "candidate": other.get(name)}
    if unjudged := [n for n in gated if any(n not in lv.metrics or lv.metrics[n].verdict is None for lv in levels)]:
        doubts.append(f"These gated metrics have no verdict: {', '.join(unjudged)}.")
    worse = [n for n in gated if any(n in lv.metrics and lv.metrics[n].verdict == "worse" for lv in levels)]
    paired_up = {runs[0].run.id for runs, _ in pairs}
    lacking = [runs[0].run for runs in before.values() if every_load and runs[0].run.id not in paired_up]
    judged = [([stored.run for stored in one], [stored.run for stored in other]) for one, other in pairs]
    found = [
        *blockers,
        *gate.of_runs(judged, lacking, [s.run for s in candidate]),
        *gate.of_metrics(judged, levels, gated, named, threshold),
    ]
    return Comparison(levels, threshold, confidence, gated, worse, settings, doubts, list(dict.fromkeys(found)))
