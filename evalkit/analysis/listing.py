"""Lists of a run's requests: those behind a percentile, those that missed the SLO, or those of a stretch of time."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from .attainment import meets, to_judge
from .json_struct import JsonStruct
from .rows import Mask, Rows
from .slo_result import SloOutcome
from .values import Floats

Only = Literal["succeeded", "measured", "missed", "failed", "all"]
SENT = "sent"  # the order of sending, in place of a metric
MOST_LISTED = 1000
_ROUNDING = 1e-6  # ITL's statistics are of float32 gaps, and a request's longest gap is not


class Query(NamedTuple):
    """Which requests to list, the highest in the metric `by` first. The default is those that percentiles cover."""

    by: str
    only: Only = "succeeded"
    least: float | None = None  # of that metric
    during: tuple[float, float] | None = None  # Unix times
    slos: Sequence[SloOutcome] = ()  # for those that missed


class Listing(NamedTuple):
    """The first requests that fit a query, each with its value of the metric."""

    seqs: list[int]
    values: list[float]
    total: int | None  # None if it is only known to be at least as many


class ListedRequest(JsonStruct, frozen=True):
    """One request of a list."""

    run: int
    seq: int
    sent: float | None  # seconds after the run's first
    status: str
    error_kind: str | None
    warmup: bool
    metrics: dict[str, float | None]
    causes: dict[str, float]  # each one's fraction of the wait by which it was listed, or else of all its time


def _missed(rows: Rows, slos: Sequence[SloOutcome]) -> Mask:
    missed = np.zeros(len(rows), bool)
    for outcome in slos:
        is_subject = rows["traffic_class"] == outcome.traffic_class if outcome.traffic_class else True
        missed |= is_subject & ~meets(rows, [outcome.slo])
    return missed


def _admitted(rows: Rows, query: Query) -> Rows:
    match query.only:
        case "succeeded":
            return rows.ok
        case "measured":
            return rows.measured
        case "failed":
            return rows.measured.with_status("failed")
        case "missed":
            judged = to_judge(rows.measured)
            return judged.where(_missed(judged, query.slos))
    return rows


def under_way(rows: Rows, begin: float, end: float) -> Mask:
    """Return which requests were under way between two Unix times. One that was never sent counts where it failed."""
    overlaps: Mask = (np.fmin(rows["start_time"], rows["end_time"]) <= end) & (rows["end_time"] >= begin)
    return overlaps


def _longest_gaps(rows: Rows, begin: float, end: float) -> Floats:
    """Return each request's longest gap among those that began between two Unix times."""
    longest, counts = np.full(len(rows), np.nan), rows.gap_counts()
    first = rows["start_time"] + np.nan_to_num(rows["ttft"])
    for indices, gaps in rows.gap_chunks():
        sizes, before = counts[indices], gaps.cumsum(dtype=float) - gaps
        starts = sizes.cumsum() - sizes
        began = before + np.repeat(first[indices] - before[starts], sizes)
        longest[indices] = np.fmax.reduceat(np.where((begin <= began) & (began < end), gaps, np.nan), starts)
    return longest


def _values(rows: Rows, query: Query) -> tuple[Floats, Mask]:
    """Return each request's value, and whether it counts. As in a window, a wait counts where it began."""
    is_in = np.ones(len(rows), bool)
    if query.by == SENT:
        return -rows["seq"], is_in
    if query.during and query.by == "max_itl":
        values = _longest_gaps(rows, *query.during)
        return values, ~np.isnan(values)
    if query.during:
        sent = np.fmin(rows["start_time"], rows["end_time"])
        is_in = (query.during[0] <= sent) & (sent < query.during[1])
    return rows[query.by], is_in


def listing(rows: Rows, query: Query) -> Listing:
    """Return the requests that fit a query. Those without the metric come last."""
    rows = _admitted(rows.where(under_way(rows, *query.during)) if query.during else rows, query)
    values, is_in = _values(rows, query)
    places = np.flatnonzero(is_in if query.least is None else is_in & (values >= query.least * (1 - _ROUNDING)))
    first = places[np.argsort(-values[places], kind="stable")[:MOST_LISTED]]
    return Listing(rows["seq"][first].astype(int).tolist(), values[first].tolist(), len(places))
