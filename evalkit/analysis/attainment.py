"""Whether a run meets its SLOs, and how sure that is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ..store.rows import RequestRow, RunRow
from . import intervals
from .backlog import Backlog, service_time
from .metrics import METRICS
from .rows import Mask, Rows
from .slo import Slo, allowed_misses, confidence
from .slo_result import SloCause, SloOutcome, SloResult
from .values import Floats

_IRREGULAR = 0.25  # the deviation of the intervals between arrivals over their mean, from which they count as random
_MOST_CLASSES = 1000


class SloGroup(NamedTuple):
    """Requests with the same SLOs: a run's, or those of one class of traffic."""

    rows: Rows
    settings: Mapping[str, Any]
    fraction: float = 1.0  # of the run's arrivals

    @property
    def slos(self) -> list[Slo]:
        return list(map(Slo.parse, self.settings.get("slo") or ()))

    @property
    def required(self) -> float:
        """The fraction of the requests that must be within every limit."""
        return float(self.settings.get("slo_attainment", 0.99))

    def unsent_of(self, unsent: int) -> int:
        """Return how many of the run's unsent arrivals count as its own."""
        return math.ceil(unsent * self.fraction)


def classes_of(run: RunRow, rows: Rows) -> dict[str, SloGroup]:
    """Return each class of traffic that a run declares or has requests of."""
    declared, names, classes = run.classes or {}, rows["traffic_class"], {}
    names[~names.astype(bool)] = "-"
    seen = list(dict.fromkeys(names.tolist()))
    if not declared and seen in ([], ["-"]):
        return {}
    for name in dict.fromkeys([*declared, *seen[:_MOST_CLASSES]]):
        members, settings = rows.where(names == name), declared.get(name, {})
        fraction = settings.get("fraction", len(members.arrivals) / max(1, len(rows.arrivals)))
        classes[name] = SloGroup(members, (run.config or {}) | settings, fraction)
    return classes


class OneRow:
    """One request, read as `Rows` is."""

    def __init__(self, row: RequestRow) -> None:
        self._row = row

    def __getitem__(self, name: str) -> Any:
        if name in METRICS and (derive := METRICS[name].derive):
            return derive(self)
        value = getattr(self._row, name)
        return math.nan if value is None else value


def _unmeasured(columns: Rows | OneRow, metric: str) -> Any:
    """Return which requests had a value for a metric that evalkit could not see."""
    hidden = (columns["buffered"] == 1) | ((columns["output_events"] == 0) & (columns["completion_tokens"] > 1))
    if metric == "tpot":
        return hidden | (columns["usage_mismatch"] == 1) | ((columns["summarized"] == 1) & np.isnan(columns["tpot"]))
    return hidden & (metric in ("itl", "max_itl"))


def meets(columns: Rows | OneRow, slos: Sequence[Slo]) -> Any:
    """Return whether each request is within every limit. Runs, the live view and early stops all judge by this."""
    met = (columns["status"] == "ok") & (columns["filtered"] != 1)
    for slo in slos:
        if METRICS[slo.metric].from_due:
            delay = 0 if slo.statistic else np.fmax(columns["send_delay"], 0)  # null in most imported runs
            met = met & (columns[slo.metric] + delay <= slo.limit)
            continue
        if slo.metric == "itl":  # each request is judged on the statistic of its own gaps
            assert isinstance(columns, Rows)
            allowed = 1 - slo.percentile / 100 if slo.percentile else slo.limit
            over = gaps_beyond(columns, slo) > allowed * columns.gap_counts() + 1e-9
        else:
            over = columns[slo.metric] > slo.limit  # no gap, no fault
        met = met & np.logical_not(over | _unmeasured(columns, slo.metric))
    return met


def gaps_beyond(rows: Rows, slo: Slo) -> Floats:
    """Return how many of each request's gaps are beyond an SLO on a percentile of ITL; or for its mean, their sum."""
    counts, totals = rows.gap_counts(), np.zeros(len(rows))
    for indices, gaps in rows.gap_chunks():
        amounts = gaps.astype(float) > slo.limit if slo.percentile else gaps
        totals[indices] = np.add.reduceat(amounts, counts[indices].cumsum() - counts[indices], dtype=float)
    return totals


def beyond(rows: Rows, outcomes: Sequence[SloOutcome]) -> Mask:
    """Return which requests miss any of these SLOs. That of a class of traffic holds for its requests alone."""
    missed = np.zeros(len(rows), bool)
    for outcome in outcomes:
        missed |= ~meets(rows, [outcome.slo]) & subject_to(rows, outcome)
    return missed


def subject_to(rows: Rows, outcome: SloOutcome) -> Any:
    """Return which requests an SLO holds for."""
    return not outcome.traffic_class or rows["traffic_class"] == outcome.traffic_class


def to_judge(measured: Rows) -> Rows:
    """Select the requests that count towards the SLO.

    Those picked to be abandoned are left out, since only the fast ones finish.
    """
    kept = (measured["status"] != "cancelled") & (measured["status"] != "replayed")
    if (measured["status"] == "abandoned").any():
        kept &= np.isnan(measured["abandon_after"]) | (measured["status"] == "failed")
    return measured.where(kept)


def goodput(rows: Rows, result: SloResult | None, requests_per_second: float | None) -> float | None:
    """Return the part of the throughput that met the SLOs, or None if they could not be judged."""
    if requests_per_second is None or not result or result.error or result.unmeasured:
        return None
    slos = [outcome.slo for outcome in result.by_slo]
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


def _outcome(ok: Rows, slo: Slo, allowed: int) -> SloOutcome:
    """Return what requests measured against one SLO. It is unmeasured if more hid it than may miss, or over 5%."""
    values, value = ok.values(slo.metric), None
    if slo.statistic and len(values):
        value = float(values.percentiles([slo.percentile])[0]) if slo.percentile else values.mean()
    misses = None if slo.statistic else int((~meets(ok, [slo]) & (ok["filtered"] != 1)).sum())
    hidden = _unmeasured(ok, slo.metric)
    if value is not None and METRICS[slo.metric].from_due:
        # A statistic leaves out a slow reply that never got to its answer, or came whole, and so is too low.
        hidden |= np.isnan(ok[slo.metric]) & (ok["latency"] > slo.limit)
    is_unmeasured = bool(hidden.sum() > min(allowed, len(ok) // 20))
    return SloOutcome(slo, value, misses, is_unmeasured, inapplicable=len(ok) > 0 and not (is_unmeasured or values))


def _error(outcome: SloOutcome) -> str:
    where = f"{outcome.traffic_class}: " if outcome.traffic_class else ""
    return (
        f"{where}--slo {outcome.slo} cannot be judged: no request has a {outcome.slo.metric}. It needs streamed "
        "replies with enough output; or set the SLO on latency."
    )


def _result(
    by_slo: list[SloOutcome],
    causes: list[SloCause],
    blockers: list[str],
    required: float,
    met: int,
    judged: int,
    confidence_if_passed: float | None,
) -> SloResult:
    """Decide whether the SLOs were met. Every result is made here, so none passes with a blocker."""
    passed = not (causes or blockers)
    error = next((_error(outcome) for outcome in by_slo if outcome.inapplicable), None)
    return SloResult(
        passed=passed,
        missed=bool(causes),
        causes=causes,
        blockers=blockers,
        required=required,
        attainment=met / judged if judged and not error else None,
        met=met,
        judged=judged,
        confidence=confidence_if_passed if passed else None,
        by_slo=by_slo,
        targets=[outcome.name for outcome in by_slo],
        queue_growing="queue_growing" in causes,
        measured={outcome.name: outcome.value for outcome in by_slo if outcome.slo.statistic},
        statistics_missed=[outcome.name for outcome in by_slo if outcome.statistic_missed],
        unmeasured=[outcome.name for outcome in by_slo if outcome.unmeasured],
        misses={outcome.name: outcome.misses for outcome in by_slo if outcome.misses is not None},
        error=error,
    )


def judge(group: SloGroup, queue: Backlog | None, unsent: int, blockers: list[str]) -> SloResult:
    """Judge requests against their SLOs. Their part of the run's `unsent` are misses. A closed loop has no `queue`."""
    slos, required, judged = group.slos, group.required, to_judge(group.rows.measured)
    total = len(judged) + group.unsent_of(unsent)
    allowed = allowed_misses(total, required)
    by_slo = [_outcome(judged.ok, slo, allowed) for slo in slos]
    # A statistic allows its own fraction of slow requests, so those do not count against the required attainment.
    within_limits = meets(judged, [slo for slo in slos if not slo.statistic])
    misses = total - int(within_limits.sum())
    holds: dict[SloCause, bool] = {
        "no_requests": not total,
        "attainment": misses > allowed,
        "statistic": any(outcome.statistic_missed for outcome in by_slo),
        "queue_growing": queue is Backlog.GROWING,
        "unmeasured": any(outcome.unmeasured for outcome in by_slo),
        "inapplicable": any(outcome.inapplicable for outcome in by_slo),
    }
    causes, sureness = [cause for cause, is_so in holds.items() if is_so], None
    if not causes and not any(slo.statistic for slo in slos):
        burst = _burst_size(judged, ~within_limits, queue is not None)
        sureness = confidence(int(total / burst), math.ceil(misses / burst), required)
    return _result(by_slo, causes, blockers, required, int(meets(judged, slos).sum()), total, sureness)


def all_of(by_class: Mapping[str, SloResult]) -> SloResult:
    """Return the result of a mix of classes of traffic, which passes only if each of them does."""
    results = list(by_class.values())
    confidences = [result.confidence for result in results if result.by_slo]
    return _result(
        [replace(outcome, traffic_class=name) for name, result in by_class.items() for outcome in result.by_slo],
        causes=list(dict.fromkeys(cause for result in results for cause in result.causes)),
        blockers=results[0].blockers,
        required=min(result.required for result in results),
        met=sum(result.met for result in results),
        judged=sum(result.judged for result in results),
        confidence_if_passed=None if None in confidences else min((c or 0.0 for c in confidences), default=None),
    )
