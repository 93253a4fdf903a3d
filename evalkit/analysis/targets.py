"""Whether a run meets its latency targets, how sure that is, and where a sweep's knee lies."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ..slo import Slo
from .figures import Run, SloResult
from .rows import Rows

_FROM_DUE = ("ttft", "time_to_answer", "latency")  # the wait to be sent counts against these


def meets(columns: Rows | Mapping[str, Any], slos: Sequence[Slo]) -> Any:
    """For arrays of requests or a single one, with NaN for null."""
    met = columns["status"] == "ok"
    for slo in slos:
        if slo.statistic:
            continue
        if slo.metric in _FROM_DUE:
            met = met & (columns[slo.metric] + columns["send_delay"] <= slo.limit)
        else:
            met = met & np.logical_not(columns[slo.metric] > slo.limit)  # no gap, no fault
    return met


def allowed_misses(total: int, required: float) -> int:
    return math.floor(total * (1 - required) + 1e-9)


def confidence(total: int, misses: int, required: float) -> float:
    """The chance that a server which only just attains `required` would have missed more often."""
    if required >= 1:
        return 0.0
    miss, hit, whole = math.log1p(-required), math.log(required), math.lgamma(total + 1)
    terms = (
        whole - math.lgamma(k + 1) - math.lgamma(total - k + 1) + k * miss + (total - k) * hit
        for k in range(misses + 1)
    )
    return max(0.0, 1 - sum(map(math.exp, terms)))


def requests_to_confirm(required: float) -> int:
    """As many as give 95% confidence if none misses: about 300 for 99%."""
    return 300 if required >= 1 else max(20, 10 * math.ceil(math.log(0.05) / math.log(required) / 10))


def queue_growing(rows: Rows) -> bool:
    """Whether waits rise through each third of an open loop, too much for noise and too fast to last."""
    ok = rows.ok
    if len(ok) < 9:
        return False
    due = [np.median(third) for third in np.array_split(ok["due_time"], 3)]
    for metric in ("ttft", "latency"):
        waits = ok[metric] + ok["send_delay"]
        if not np.isnan(waits).any():
            # A backlog lifts even the shortest waits; a passing burst does not.
            first, middle, last = (np.percentile(third, 20) for third in np.array_split(waits, 3))
            rise = last - first
            if min(middle - first, last - middle) > rise / 5 and rise > max(0.2 * first, 0.02 * (due[2] - due[0])):
                return True
    return False


def _statistic_holds(ok: Rows, slo: Slo) -> bool:
    assert slo.statistic
    if not len(values := ok.values(slo.metric)):
        return False
    found = values.mean() if slo.statistic == "mean" else np.percentile(values, int(slo.statistic[1:]))
    return bool(found <= slo.limit)


def judge(rows: Rows, slos: Sequence[Slo], required: float, open_loop: bool, unsent: int) -> SloResult:
    judged = rows.measured.where(rows.measured["status"] != "cancelled")
    total, met = len(judged) + unsent, int(meets(judged, slos).sum())
    error = None
    if len(rows.ok) and (unknown := [slo for slo in slos if not len(rows.ok.values(slo.metric))]):
        error = (
            f"--slo {unknown[0]} cannot be judged: no request has a {unknown[0].metric}. It needs streamed replies "
            "with enough output; or set the target on latency."
        )
    growing = open_loop and queue_growing(rows)
    missed = [str(slo) for slo in slos if slo.statistic and not _statistic_holds(rows.ok, slo)]
    passed = bool(total) and total - met <= allowed_misses(total, required) and not (growing or error or missed)
    return SloResult(
        targets=[str(slo) for slo in slos],
        required=required,
        attainment=met / total if total and not error else None,
        met=met,
        judged=total,
        statistics_missed=missed,
        queue_growing=growing,
        passed=passed,
        confidence=confidence(total, total - met, required) if passed and not any(s.statistic for s in slos) else None,
        error=error,
    )


def work_rate(run: Run) -> float:
    throughput = run.steady_throughput or run.throughput
    return throughput.output_tokens or throughput.requests or 0.0


def level_of(run: Run) -> tuple[float, int]:
    return run.rate or 0.0, run.concurrency or 0


def last_tries(runs: Sequence[Run]) -> list[Run]:
    """Of a search, which may try a level again at greater length."""
    return list({level_of(run): run for run in runs}.values())


def knees(runs: Sequence[Run]) -> list[int]:
    """For each workload of a sweep, the runs of the level with the most throughput for its latency.

    Beyond it, latency grows faster than throughput. The highest level tried is no knee: it may go on.
    """

    def power(run: Run) -> float:
        assert run.latency
        return work_rate(run) / (run.latency.mean + (run.send_delay.mean if run.send_delay else 0))

    usable = [run for run in runs if run.latency and run.status == "complete"]
    found = []
    for workload in {run.workload_hash for run in usable}:
        ordered = sorted((run for run in usable if run.workload_hash == workload), key=level_of)
        steps = [list(group) for _, group in groupby(ordered, key=level_of)]
        best = max(steps, key=lambda step: float(np.mean([power(run) for run in step])))
        if best is not steps[-1]:
            found += [run.id for run in best]
    return sorted(found)
