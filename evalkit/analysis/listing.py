"""Lists of a run's requests: those behind a percentile, those that missed the SLO, or those of a stretch of time."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from .attainment import beyond, to_judge
from .json_struct import JsonStruct
from .metrics import METRICS
from .rows import Mask, Rows
from .run import SUMMARIZED
from .slo_result import SloOutcome
from .timeline import timed_gaps
from .values import Floats

Only = Literal["succeeded", "measured", "missed", "failed", "all"]
SENT = "sent"  # the order of sending, in place of a metric
OF_A_REQUEST = [metric.name for metric in SUMMARIZED if metric.name != "itl"]  # it has one value of each
MOST_LISTED = 1000
_ROUNDING = 2e-7  # ITL's statistics are of float32 gaps, and a request's longest gap is not


class Query(NamedTuple):
    """Which requests to list, the highest in the metric `by` first. The default is those that percentiles cover."""

    by: str
    only: Only = "succeeded"
    least: float | None = None  # of that metric
    during: tuple[float, float] | None = None  # Unix times
    slos: Sequence[SloOutcome] = ()  # for those that missed

    @property
    def counts_delay(self) -> bool:
        """Whether a request's wait includes its delay before sending, as it does for the SLO that it missed."""
        is_from_due = any(outcome.is_missed_from_due for outcome in self.slos)
        return is_from_due and self.by in METRICS and METRICS[self.by].from_due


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
    http_status: int | None
    warmup: bool
    replica: int | None  # if the run has several
    traffic_class: str | None
    value: float | None  # by which it was listed
    metrics: dict[str, float | None]
    causes: dict[str, float]  # each one's fraction of the wait by which it was listed, or else of all its time


def unjudged(slos: Sequence[SloOutcome]) -> list[str]:
    """Return the SLOs whose metric the requests do not show. No request is said to have missed those."""
    return [outcome.name for outcome in slos if outcome.inapplicable or outcome.unmeasured]


def _admitted(rows: Rows, query: Query) -> Rows:
    match query.only:
        case "succeeded":
            return rows.ok
        case "measured":
            return rows.measured
        case "failed":
            return rows.measured.with_status("failed")
        case "missed":
            judged, shown = to_judge(rows.measured), [outcome for outcome in query.slos if not unjudged([outcome])]
            return judged.where(beyond(judged, shown) | ((judged["status"] != "ok") & bool(query.slos)))
    return rows


def began(rows: Rows, *, from_due: bool = False) -> Floats:
    """Return when each request was sent, or fell due. One that was never sent counts where it failed."""
    moments: Floats = np.fmin(rows["start_time"], rows["end_time"])
    return moments - rows.send_delays() if from_due else moments


def under_way(rows: Rows, begin: float, end: float, *, from_due: bool = False) -> Mask:
    """Return which requests were under way between two Unix times; or `from_due`, were waiting to be sent too."""
    overlaps: Mask = (began(rows, from_due=from_due) <= end) & (rows["end_time"] >= begin)
    return overlaps


def _longest_gaps(rows: Rows, begin: float, end: float) -> Floats:
    """Return each request's longest gap among those that began between two Unix times."""
    longest, counts = np.full(len(rows), np.nan), rows.gap_counts()
    for indices, gaps, starts, _ in timed_gaps(rows):
        within = np.where((begin <= starts) & (starts < end), gaps, np.nan)
        longest[indices] = np.fmax.reduceat(within, counts[indices].cumsum() - counts[indices])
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
        is_in = (query.during[0] <= began(rows)) & (began(rows) < query.during[1])
    return rows[query.by] + rows.send_delays() * query.counts_delay, is_in


def listing(rows: Rows, query: Query) -> Listing:
    """Return the requests that fit a query. Those without the metric come last."""
    rows = _admitted(rows.where(under_way(rows, *query.during)) if query.during else rows, query)
    values, is_in = _values(rows, query)
    if query.least is not None:
        is_in &= values >= query.least * (1 - _ROUNDING * (query.by == "max_itl"))
    places = np.flatnonzero(is_in)
    first = places[np.argsort(-values[places], kind="stable")[:MOST_LISTED]]
    return Listing(rows["seq"][first].astype(int).tolist(), values[first].tolist(), len(places))
