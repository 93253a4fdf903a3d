"""A list of a run's requests: those behind a percentile, a spike or a missed SLO."""

from collections.abc import Sequence
from typing import Any, cast

from ....analysis.listing import MOST_LISTED, OF_A_REQUEST, SENT, ListedRequest, Only, Query, unjudged
from ....analysis.metrics import METRICS
from ....analysis.run import SUMMARIZED, Run, Statistics
from ....report.cells import plural
from ....report.dialogue import messages_in
from ....report.presentation import Grid
from ....report.requests import requests_table
from ....report.tables import metric_cell
from .base import Asked, Opened, Page
from .over_time import LISTED_BY

_SIZE = 25
_ONLY = {
    "succeeded": "that succeeded",
    "measured": "outside the warm-up",
    "missed": "that missed the SLO",
    "failed": "that failed",
    "all": "with the warm-up",
}


def table(opened: Opened, requests: Sequence[ListedRequest], query: Query) -> Grid | None:
    """Return the table of some requests, with the start of each one's prompt."""
    rows = opened.database.store.requests_with(opened.run_id, "seq", [request.seq for request in requests])
    prompts = {row.seq: messages_in(row.prompt or "")[-1].text for row in rows}
    return requests_table(requests, query, [prompts.get(request.seq, "") for request in requests]) if requests else None


def _statistics(run: Run) -> dict[str, float]:
    metrics = [(metric.name, values) for metric in SUMMARIZED if (values := getattr(run, metric.name))]
    return {f"{name}.{s}": getattr(values, s) for name, values in metrics for s in Statistics.__struct_fields__[1:]}


def _title(query: Query, total: int | None, at: str, seconds: tuple[float, float] | None) -> str:
    """Return which requests a list has."""
    words = [plural(total, "request") if total is not None else f"{MOST_LISTED:,} or more requests"]
    if at:
        metric, stat = METRICS[at.partition(".")[0]], at.partition(".")[2]
        value = f"{metric_cell(metric, query.least)} {metric.shown_unit}".strip()
        what = "a gap at or above ITL's" if metric.name == "itl" else f"{metric.label} at or above its"
        words.append(f"with {what} {stat}, {value}")
    elif query.only == "missed" and query.slos:
        # One request cannot miss a limit on a percentile or a mean.
        verb = "that failed or were beyond the limit in" if any(o.slo.statistic for o in query.slos) else "that missed"
        words.append(f"{verb} {' or '.join(outcome.name for outcome in query.slos)}")
    elif query.only != "all":
        words.append(_ONLY[query.only])
    if seconds:
        when = {SENT: "under way", "max_itl": "with a gap that began"}.get(query.by, "sent")
        words[-1] += f"{',' * (len(words) > 1)} {when} between {seconds[0]:,.6g} and {seconds[1]:,.6g} s"
    return " ".join(words)


def page(asked: Asked) -> Page:
    """Return the list that the address asks for. `at` is a statistic, such as ttft.p99."""
    opened = Opened.of(asked)
    reader = opened.database.reader(opened.run_id)
    run, outline, statistics = reader.run, reader.outline, _statistics(reader.run)
    orders = {name: METRICS[name].label for name in OF_A_REQUEST if getattr(run, name)} | {SENT: "time of sending"}
    by = asked.choice("by", [*OF_A_REQUEST, SENT], next(iter(orders)))
    only = asked.choice("only", _ONLY, "succeeded" if run.requests.ok else "all")
    if at := asked.choice("at", statistics):
        by, only = LISTED_BY.get(metric := at.partition(".")[0], metric), "succeeded"
    seconds = asked.seconds(outline.axis.span) if outline else None
    during = (outline.axis.origin + seconds[0], outline.axis.origin + seconds[1]) if outline and seconds else None
    slo = opened.judged().selection.runs[0].slo if only == "missed" and asked.slos else run.slo
    if slo and only == "missed" and not asked.text("by") and slo.by_slo:
        most = max(slo.by_slo, key=lambda outcome: outcome.statistic_missed or outcome.misses or 0).slo.metric
        by = most if (most := LISTED_BY.get(most, most)) in orders else by
    query = Query(by, cast(Only, only), statistics.get(at), during, slo.by_slo if slo and only == "missed" else ())
    chosen = reader.listing(query)
    pager = asked.pager(len(chosen.seqs), _SIZE)
    values: dict[str, Any] = {
        "title": _title(query, chosen.total, at, seconds),
        "query": query,
        "orders": orders,
        "pager": pager,
        "unjudged": unjudged(query.slos),
    }
    values |= {"kinds": {name: text for name, text in _ONLY.items() if name != "missed" or slo or asked.slos}}
    values |= {"is_cut": chosen.total != len(chosen.seqs), "most": MOST_LISTED, "seconds": seconds}
    has_causes = asked.is_patient or reader.is_at_hand(reader.rows(chosen.seqs[pager.places]))
    grid = table(opened, reader.listed(query, pager.places, chosen, with_causes=has_causes), query)
    return opened.page("requests.html", "Requests", run, grid=grid, **values)._replace(is_partial=not has_causes)
