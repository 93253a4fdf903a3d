"""Whether a run meets its SLOs, and how sure that is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..store.rows import RequestRow
from . import intervals
from .backlog import Backlog, backlog, service_time
from .metrics import METRICS
from .rows import Mask, Rows
from .run import SloResult
from .slo import Slo, allowed_misses, confidence

_IRREGULAR = 0.25  # the deviation of the intervals between arrivals over their mean, from which they count as random


class OneRow:
    """One request, read as `Rows` is."""

    def __init__(self, row: RequestRow) -> None:
        self._row = row

    def __getitem__(self, name: str) -> Any:
        if name in METRICS and (derive := METRICS[name].derive):
            return derive(self)
        value = getattr(self._row, name)
        return math.nan if value is None else value


def unmeasured(columns: Rows | OneRow, metric: str) -> Any:
    """Which requests had a value for a metric that evalkit could not see."""
    hidden = (columns["buffered"] == 1) | ((columns["output_events"] == 0) & (columns["completion_tokens"] > 1))
    if metric == "tpot":
        return hidden | (columns["usage_mismatch"] == 1) | ((columns["summarized"] == 1) & np.isnan(columns["tpot"]))
    return hidden & (metric in ("itl", "max_itl"))


def meets(columns: Rows | OneRow, slos: Sequence[Slo]) -> Any:
    """Whether each request is within every limit."""
    met = (columns["status"] == "ok") & (columns["filtered"] != 1)
    for slo in slos:
        if METRICS[slo.metric].from_due:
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
    counts, totals = rows.gap_counts(), np.zeros(len(rows))
    for indices, gaps in rows.gap_chunks():
        amounts = gaps.astype(float) > slo.limit if slo.percentile else gaps
        totals[indices] = np.add.reduceat(amounts, counts[indices].cumsum() - counts[indices], dtype=float)
    allowed = 1 - slo.percentile / 100 if slo.percentile else slo.limit
    return totals > allowed * counts + 1e-9


def _statistic(ok: Rows, slo: Slo) -> float | None:
    if not len(values := ok.values(slo.metric)):
        return None
    return float(values.percentiles([slo.percentile])[0]) if slo.percentile else values.mean()


def _to_judge(measured: Rows) -> Rows:
    """Select the requests that count towards the SLO.

    Those picked to be abandoned are left out, since only the fast ones finish.
    """
    kept = (measured["status"] != "cancelled") & (measured["status"] != "replayed")
    if (measured["status"] == "abandoned").any():
        kept &= np.isnan(measured["abandon_after"]) | (measured["status"] == "failed")
    return measured.where(kept)


def goodput(rows: Rows, slos: Sequence[Slo], result: SloResult, requests_per_second: float | None) -> float | None:
    """Return the part of the throughput that met the SLOs."""
    if requests_per_second is None or result.error or result.unmeasured:
        return None
    return requests_per_second * float(meets(rows.ok, slos).mean()) if len(rows.ok) else 0.0


def _burst_size(judged: Rows, missed: Mask, open_loop: bool) -> float:
    """Return how many requests tend to miss together, and so count as only one try.

    A queue that random arrivals build takes about as many requests as are in flight, even if this run saw none.
    """
    if not len(ok := judged.ok):
        return 1.0
    due, between = np.sort(judged["due_time"][missed]), np.diff(np.sort(judged["due_time"]))
    ends = np.flatnonzero(np.diff(due, append=np.inf) > service_time(ok))
    sizes = np.diff(ends, prepend=-1)
    seen = float((sizes**2).sum() / sizes.sum()) if len(due) else 1.0
    if open_loop and len(between) and between.std() > _IRREGULAR * between.mean():
        return max(seen, intervals.most_at_once(ok["start_time"], ok["end_time"]))
    return seen


def all_of(results: Mapping[str, SloResult]) -> SloResult:
    """The verdict on a load with classes of traffic, which passes only if each of them does."""

    def named(texts: Callable[[SloResult], Iterable[str]]) -> list[str]:
        return [f"{name}: {text}" for name, result in results.items() for text in texts(result)]

    each = list(results.values())
    met, judged = sum(result.met for result in each), sum(result.judged for result in each)
    error = next(iter(named(lambda result: filter(None, [result.error]))), None)
    passed, sure = all(result.passed for result in each), [result.confidence for result in each if result.targets]
    return SloResult(
        targets=named(lambda result: result.targets),
        required=min(result.required for result in each),
        attainment=met / judged if judged and not error else None,
        met=met,
        judged=judged,
        statistics_missed=named(lambda result: result.statistics_missed),
        queue_growing=any(result.queue_growing for result in each),
        passed=passed,
        confidence=min(value or 0.0 for value in sure) if passed and None not in sure else None,
        error=error,
        measured={f"{name}: {slo}": value for name, own in results.items() for slo, value in own.measured.items()},
        unmeasured=named(lambda result: result.unmeasured),
        misses={f"{name}: {slo}": count for name, own in results.items() for slo, count in own.misses.items()},
        blockers=each[0].blockers,
        missed=any(result.missed for result in each),
    )


def judge(
    rows: Rows, slos: Sequence[Slo], required: float, open_loop: bool, unsent: int, blockers: Sequence[str] = ()
) -> SloResult:
    judged = _to_judge(rows.measured)
    ok = judged.ok
    total, met = len(judged) + unsent, int(meets(judged, slos).sum())
    allowed = allowed_misses(total, required)
    unseen = [slo for slo in slos if unmeasured(ok, slo.metric).sum() > min(allowed, len(ok) // 20)]
    error = None
    if len(ok) and (unknown := [slo for slo in slos if not len(ok.values(slo.metric)) and slo not in unseen]):
        error = (
            f"--slo {unknown[0]} cannot be judged: no request has a {unknown[0].metric}. It needs streamed replies "
            "with enough output; or set the SLO on latency."
        )
    growing = open_loop and backlog(rows) is Backlog.GROWING
    measured = {str(slo): _statistic(ok, slo) for slo in slos if slo.statistic}
    missed = [
        str(slo) for slo in slos if slo.statistic and not ((v := measured[str(slo)]) is not None and v <= slo.limit)
    ]
    # A statistic allows its own fraction of slow requests, so those do not count against the required attainment.
    within_limits = meets(judged, [slo for slo in slos if not slo.statistic])
    misses = total - int(within_limits.sum())
    fails = not total or misses > allowed or bool(growing or error or missed or unseen)
    passed, burst = not (fails or blockers), _burst_size(judged, ~within_limits, open_loop)
    return SloResult(
        targets=[str(slo) for slo in slos],
        required=required,
        attainment=met / total if total and not error else None,
        met=met,
        judged=total,
        statistics_missed=missed,
        queue_growing=growing,
        passed=passed,
        confidence=confidence(int(total / burst), math.ceil(misses / burst), required)
        if passed and not measured
        else None,
        error=error,
        measured=measured,
        unmeasured=[str(slo) for slo in unseen],
        misses={str(slo): int((~meets(ok, [slo]) & (ok["filtered"] != 1)).sum()) for slo in slos if not slo.statistic},
        blockers=list(blockers),
        missed=fails,
    )
