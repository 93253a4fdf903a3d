"""The runs at one load on one side of a comparison: their values, and how far chance could move those."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np

from ...store.rows import CUT_SHORT
from .. import intervals
from ..intervals import Resampled
from ..rows import Rows
from ..run import Interval, Run, Throughput
from ..run_data import RunData
from ..summary.throughput import overall_throughput, steady_throughput
from ..values import Floats
from .gate import FAILURES

AMOUNTS = {"requests": None, "input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
_BEYOND_IN_BLOCKS = 2  # samples on each side of a percentile, in a group of paired blocks


def samples_needed(stat: str, beyond: int) -> float:
    """Return how many samples put so many on each side of a percentile such as `p99`."""
    return 100 * beyond / min(int(stat[1:]), 100 - int(stat[1:]))


def value_of(run: Run, name: str) -> float | None:
    """Return a run's value of a metric such as `ttft.p50`."""
    if name == FAILURES:
        ended = run.requests.failed + run.requests.ok
        return run.requests.failed / ended if ended else None
    metric, _, stat = name.partition(".")
    return getattr(getattr(run, metric), stat, None)


def _in_flight(run: Run) -> int:
    """Return a run's most requests at once. One that was imported without start times has only Little's law."""
    by_little = (run.throughput.requests or 0) * (run.latency.mean if run.latency else 0)
    return run.peak_in_flight or run.concurrency or round(by_little)


class Side:
    """The baseline's or the candidate's runs at one load."""

    def __init__(self, runs: Sequence[RunData], same_schedule: bool, in_flight: int | None = None) -> None:
        """`in_flight` sizes the blocks instead of each run's own peak, so that two sides can have the same."""
        self.runs, self._same_schedule, self._in_flight = runs, same_schedule, in_flight

    @cached_property
    def blocks(self) -> list[Rows]:
        """The requests that were not cut short, in blocks for resampling."""
        blocks = []
        for stored in self.runs:
            ended = stored.rows.measured.where(~np.isin(stored.rows.measured["status"], CUT_SHORT))
            if len(ended):
                blocks += ended.split(intervals.block_starts(len(ended), self._in_flight or _in_flight(stored.run)))
        return blocks

    def values(self, name: str, by_command: bool = False) -> list[float]:
        """Return a metric's value for each run; or for each command, whose repeats are more alike than commands are."""
        groups: dict[int, list[float]] = {}
        for place, stored in enumerate(self.runs):
            if (value := value_of(stored.run, name)) is not None:
                groups.setdefault(stored.run.invocation_id if by_command else place, []).append(value)
        return list(map(fmean, groups.values()))

    def samples(self, metric: str) -> int:
        """Return the fewest values of a metric that any of its runs has."""
        return min(getattr(getattr(stored.run, metric), "count", stored.run.requests.sent) for stored in self.runs)

    def resampled(self, name: str) -> Resampled:
        """Return a metric's values as chance could have made them within its runs."""
        metric, _, stat = name.partition(".")
        if metric == "throughput":
            return intervals.of_ratio(*self._work_and_time(AMOUNTS[stat]))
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

    def failures(self, between_runs: bool, confidence: float) -> Interval | None:
        """Return the fraction of requests that failed, or None if none ended."""
        groups = [stored.rows.measured for stored in self.runs] if between_runs else self.blocks
        failed, ok = (np.array([(g["status"] == kind).sum() for g in groups], float) for kind in ("failed", "ok"))
        return intervals.of_fraction(failed, failed + ok, confidence) if (failed + ok).sum() else None


class Blocks:
    """The pairs of blocks of two interleaved runs, by segment. A pair is left out if the time ran out in it."""

    def __init__(self, one: RunData, other: RunData) -> None:
        self._open_loop, segments = one.run.rate is not None, (one.rows["sitting"], other.rows["sitting"])
        pairs = [
            (one.rows.where(segments[0] == block), other.rows.where(segments[1] == block))
            for block in np.intersect1d(*segments)
        ]
        self.pairs = [pair for pair in pairs if 0 < len(pair[0].measured.arrivals) == len(pair[1].measured.arrivals)]

    def log_ratios(self, name: str) -> Floats:
        """Return a metric's change in each pair. For a high percentile, pairs are joined to have enough samples."""
        metric, _, stat = name.partition(".")
        if metric == "throughput":
            pairs = [[getattr(rates, stat) or 0.0 for rates in pair] for pair in self._throughputs]
        else:
            pairs = list(self._statistics(metric, stat))
        before, after = np.array(pairs, float).reshape(-1, 2).T
        usable = (before > 0) & (after > 0)
        ratios: Floats = np.log(after[usable] / before[usable])
        return ratios

    @cached_property
    def _throughputs(self) -> list[list[Throughput]]:
        """The steady throughputs of each pair. If a block has none, both count their filling and draining."""
        throughputs = []
        for pair in self.pairs:
            steady = list(filter(None, (steady_throughput(block, self._open_loop) for block in pair)))
            throughputs.append(steady if len(steady) == 2 else [overall_throughput(block) for block in pair])
        return throughputs

    def _statistics(self, metric: str, stat: str) -> Iterator[list[float]]:
        needed = 1 if stat in ("mean", "p50") else samples_needed(stat, _BEYOND_IN_BLOCKS)
        held = [np.empty(0), np.empty(0)]
        for pair in self.pairs:
            held = [np.append(side, block.ok.values(metric).array()) for side, block in zip(held, pair, strict=True)]
            if min(map(len, held)) >= needed:
                yield [float(side.mean() if stat == "mean" else np.percentile(side, int(stat[1:]))) for side in held]
                held = [np.empty(0), np.empty(0)]
