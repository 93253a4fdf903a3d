"""Whether a run meets its latency targets, how sure that is, and where a sweep's knee lies."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ..slo import Slo
from .backlog import queue_growing
from .figures import Run, SloResult
from .rows import Rows

_FROM_DUE = ("ttft", "time_to_answer", "latency")  # the wait to be sent counts against these
_NEARLY_ALL = 0.9


def unmeasured(columns: Rows | Mapping[str, Any], metric: str) -> Any:
    """Which requests had a value for a metric that evalkit could not see."""
    hidden = (columns["buffered"] == 1) | ((columns["output_events"] == 0) & (columns["completion_tokens"] > 1))
    if metric == "tpot":
        return hidden | (columns["usage_mismatch"] == 1) | ((columns["summarized"] == 1) & np.isnan(columns["tpot"]))
    return hidden & (metric in ("itl", "max_itl"))


def meets(columns: Rows | Mapping[str, Any], slos: Sequence[Slo]) -> Any:
    """Whether each request is within every limit. For arrays of requests or a single one, with NaN for null."""
    met = columns["status"] == "ok"
    for slo in slos:
        if slo.metric in _FROM_DUE:
            met = met & (columns[slo.metric] + (0 if slo.statistic else columns["send_delay"]) <= slo.limit)
            continue
        if slo.metric == "itl":
            assert isinstance(columns, Rows)
            over = _own_gaps_miss(columns, slo)
        else:
            over = columns[slo.metric] > slo.limit  # no gap, no fault
        met = met & np.logical_not(over | unmeasured(columns, slo.metric))
    return met


def _own_gaps_miss(rows: Rows, slo: Slo) -> Any:
    counts = rows.gap_counts
    amounts, allowed = rows.gaps, slo.limit
    if slo.percentile:
        amounts, allowed = (rows.gaps > slo.limit).astype(float), 1 - slo.percentile / 100
    totals = np.diff(np.append(0, amounts.cumsum())[np.append(0, counts.cumsum())])
    return totals > allowed * counts + 1e-9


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


def _statistic(ok: Rows, slo: Slo) -> float | None:
    if not len(values := ok.values(slo.metric)):
        return None
    return float(np.percentile(values, slo.percentile) if slo.percentile else values.mean())


def judge(rows: Rows, slos: Sequence[Slo], required: float, open_loop: bool, unsent: int) -> SloResult:
    judged, ok = rows.measured.where(rows.measured["status"] != "cancelled"), rows.ok
    total, met = len(judged) + unsent, int(meets(judged, slos).sum())
    allowed = allowed_misses(total, required)
    unseen = [slo for slo in slos if unmeasured(ok, slo.metric).sum() > min(allowed, len(ok) // 20)]
    error = None
    if len(ok) and (unknown := [slo for slo in slos if not len(ok.values(slo.metric)) and slo not in unseen]):
        error = (
            f"--slo {unknown[0]} cannot be judged: no request has a {unknown[0].metric}. It needs streamed replies "
            "with enough output; or set the SLO on latency."
        )
    growing = open_loop and queue_growing(rows)
    measured = {str(slo): _statistic(ok, slo) for slo in slos if slo.statistic}
    missed = [
        str(slo) for slo in slos if slo.statistic and not ((v := measured[str(slo)]) is not None and v <= slo.limit)
    ]
    # A statistic allows its own fraction of slow requests, so those do not count against the required attainment.
    misses = total - int(meets(judged, [slo for slo in slos if not slo.statistic]).sum())
    passed = bool(total) and misses <= allowed and not (growing or error or missed or unseen)
    return SloResult(
        targets=[str(slo) for slo in slos],
        required=required,
        attainment=met / total if total and not error else None,
        met=met,
        judged=total,
        statistics_missed=missed,
        queue_growing=growing,
        passed=passed,
        confidence=confidence(total, misses, required) if passed and not measured else None,
        error=error,
        measured=measured,
        unmeasured=[str(slo) for slo in unseen],
    )


def work_rate(run: Run, steady: bool = True) -> float:
    throughput = run.steady_throughput if steady and run.steady_throughput else run.throughput
    return throughput.output_tokens or throughput.requests or 0.0


def level_of(run: Run) -> tuple[float, int]:
    return run.rate or 0.0, run.concurrency or 0


def last_tries(runs: Sequence[Run]) -> list[Run]:
    """Of a search, which may try a level again at greater length."""
    return list({level_of(run): run for run in runs}.values())


def knees(runs: Sequence[Run]) -> list[int]:
    """For each workload of a sweep, the runs of the lowest load that gives nearly all the throughput.

    The highest load tried is no knee, since throughput may go on growing.
    """
    usable = [run for run in runs if run.latency and run.status == "complete"]
    found = []
    for workload in {run.workload_hash for run in usable}:
        ordered = sorted((run for run in usable if run.workload_hash == workload), key=level_of)
        steps = [list(group) for _, group in groupby(ordered, key=level_of)]
        # A short run has no steady throughput, and the two kinds cannot be held against each other.
        steady = all(run.steady_throughput for run in ordered)
        rates = [float(np.mean([work_rate(run, steady) for run in step])) for step in steps]
        best = next(step for step, rate in zip(steps, rates, strict=True) if rate >= _NEARLY_ALL * max(rates))
        if best is not steps[-1]:
            found += [run.id for run in best]
    return sorted(found)
