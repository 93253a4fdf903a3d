"""One request: its conversation, each of its waits with its cause, and what ran beside it."""

from typing import Any, NamedTuple

import numpy as np

from ....analysis.attainment import meets
from ....analysis.causes import CAUSES
from ....analysis.explanation.waits import Waits
from ....analysis.listing import Listing, Query, under_way, unjudged
from ....analysis.metrics import METRICS
from ....analysis.rows import Rows
from ....analysis.run import Run
from ....analysis.slo_result import SloOutcome
from ....errors import EvalkitError
from ....report import scores
from ....report.cells import count, number, table_of
from ....report.colours import CAUSE_COLOURS
from ....report.dialogue import messages_in
from ....report.explanation import LABELS, caveats
from ....report.presentation import Facts, Grid, Linked
from ....report.tables import metric_cell
from ....results.reader import MOST_BARS, RunReader
from ....run.request_rows import HEAD
from ....store.rows import RequestRow
from .. import plots
from .base import Asked, Opened, Page
from .requests import table

_TURNS_AROUND, _LONGEST_GAPS, _MOST_BESIDE, _MOST_GAPS = 20, 5, 10, 4096  # the chart has every gap
_NUMBERS = ("ttft", "max_itl", "tpot", "latency")


class Part(NamedTuple):
    """The time that one cause took of a wait."""

    label: str
    colour: str
    seconds: float
    fraction: float


def _parts(seconds: np.ndarray) -> list[Part]:
    fractions = seconds / (seconds.sum() or 1)
    parts = zip(CAUSES, seconds.tolist(), fractions.tolist(), strict=True)
    return [Part(LABELS[cause], CAUSE_COLOURS[cause], *amounts) for cause, *amounts in parts if amounts[1] >= 0.005]


def _against(rows: Rows, outcome: SloOutcome) -> str:
    """Return how a request stands to one SLO."""
    slo, is_within = outcome.slo, meets(rows, [outcome.slo])[0]
    if unjudged([outcome]):
        return f"{slo} cannot be judged"
    if slo.statistic:
        return f"{'within' if is_within else 'beyond'} the limit in {slo}"
    is_by_delay = not is_within and METRICS[slo.metric].from_due and rows[slo.metric][0] <= slo.limit
    return f"{'met' if is_within else 'missed'} {slo}" + ", since its delay before sending counts" * bool(is_by_delay)


def _facts(request: RequestRow, rows: Rows, run: Run, origin: float) -> Facts:
    lengths = {"in": request.prompt_tokens, "of those cached": request.cached_tokens}
    lengths |= {"out": request.completion_tokens, "of those reasoning": request.reasoning_tokens}
    told = {"queued for": request.queue_time, "prefilled in": request.prefill_time}
    status = [rows["status"][0], request.error_kind, request.http_status and f"HTTP {request.http_status}"]
    status += [request.finish_reason and f"finish reason {request.finish_reason}", request.warmup and "not measured"]
    status += ["its tokens came together, so its gaps are not the server's"] * int(rows["buffered"][0] == 1)
    outcomes = run.slo.by_slo if run.slo and not request.warmup and rows["status"][0] == "ok" else ()
    outcomes = [outcome for outcome in outcomes if outcome.traffic_class in (None, request.traffic_class)]
    delay = f", {number(request.send_delay, 1e3)} ms after it was due" if request.send_delay is not None else ""
    pairs: dict[str, Any] = {
        "Status": ", ".join(map(str, filter(None, status))),
        "SLO": ", ".join(_against(rows, outcome) for outcome in outcomes),
        "Sent": request.start_time is not None and f"{request.start_time - origin:,.3f} s into the run{delay}",
        "Tokens": ", ".join(f"{count(tokens)} {what}" for what, tokens in lengths.items() if tokens is not None),
        "Server": ", ".join(f"{what} {number(time, 1e3)} ms" for what, time in told.items() if time is not None),
        "Replica": str(request.replica) if run.replicas > 1 else None,
        "Attempt": request.attempt and str(request.attempt + 1),
        "Class": request.traffic_class,
        "Label": request.label,
        "Model": request.reply_model or request.model,
        "Response id": request.response_id,
    }
    return Facts([(label, text) for label, text in pairs.items() if text])


def _gap_rows(run_id: int, gaps: np.ndarray, waits: Waits | None, places: np.ndarray) -> Grid:
    causes, behind, ends = waits.gap_causes if waits else [], waits.behind if waits else {}, gaps.cumsum()
    rows = [
        {
            ("Gap", ""): str(place + 1),
            ("Began", "at ms"): number(ends[place] - gaps[place], 1e3) if waits else "-",
            ("Lasted", "ms"): number(gaps[place], 1e3),
            ("Cause", ""): LABELS[causes[place]] if causes else "-",
            ("Behind", "request"): Linked(str(behind[place + 1]), run_id, request=behind[place + 1])
            if place + 1 in behind
            else "-",
        }
        for place in places.tolist()
    ]
    return Grid(table_of(rows), text_columns=[3] if waits else [])


def _gaps(run_id: int, rows: Rows, waits: Waits | None) -> dict[str, Any] | None:
    if not len(gaps := rows.gaps_of(0).astype(float)):
        return None
    waits = waits if waits and waits.gaps.size else None
    return {
        "count": len(gaps),
        "figure": plots.gaps(gaps, waits.gap_causes if waits else []),
        "parts": _parts(waits.gaps.sum(axis=1)) if waits else [],
        "longest": _gap_rows(run_id, gaps, waits, np.argsort(-gaps, kind="stable")[:_LONGEST_GAPS]),
        "each": _gap_rows(run_id, gaps, waits, np.arange(len(gaps))[:_MOST_GAPS]),
        "most": _MOST_GAPS,
        "are_in_turn": gaps.sum() > 1.05 * (rows["latency"][0] - rows["ttft"][0]) + 0.01,
    }


def _beside(opened: Opened, reader: RunReader, request: RequestRow) -> dict[str, Any] | None:
    """Return the requests that its server had while it ran."""
    if not reader.outline or request.start_time is None or request.end_time is None:
        return None
    origin, rows = reader.outline.axis.origin, reader.during(request.start_time, request.end_time).having("start_time")
    is_served = np.nan_to_num(rows["replica"]) == (request.replica or 0)
    rows = rows.where(is_served & under_way(rows, request.start_time, request.end_time))
    others, by_prompt = rows.where(rows["seq"] != request.seq), Query("prompt_tokens")
    longest = np.argsort(-np.nan_to_num(others["prompt_tokens"]), kind="stable")
    chosen = Listing(others["seq"][longest].astype(int).tolist(), [0.0] * len(others), len(others))
    rows = rows.where(np.isin(rows["seq"], [request.seq, *chosen.seqs[:MOST_BARS]]))
    begin, end = request.start_time - origin, request.end_time - origin
    view = (max(0.0, begin - (end - begin) / 20), end + (end - begin) / 20 + 1e-3)
    during = {"from": f"{begin:.6f}", "to": f"{end + 1e-6:.6f}"}
    return {
        "count": len(others),
        "figure": plots.timeline(rows, reader.spans(rows), origin, view, opened.url("requests"), request.seq),
        "grid": table(opened, reader.listed(by_prompt, slice(_MOST_BESIDE), chosen), by_prompt),
        "most": _MOST_BESIDE,
        "list": opened.url("requests", None, by="sent", only="all", **during),
        "time": opened.url("time", None, **during),
    }


def _conversation(opened: Opened, run: Run, request: RequestRow) -> tuple[list[RequestRow], int]:
    """Return the turns of its conversation around it, and how many there are in all."""
    if not run.conversations or request.conversation is None:
        return [request], 1
    turns = opened.database.store.requests_with(run.id, "conversation", [request.conversation])
    place = [turn.seq for turn in turns].index(request.seq)
    return turns[max(0, place - _TURNS_AROUND) : place + _TURNS_AROUND + 1], len(turns)


def page(asked: Asked) -> Page:
    """Return the page of one request."""
    opened = Opened.of(asked)
    reader, seq = opened.database.reader(opened.run_id), int(asked.parts["seq"])
    stored = {row.seq: row for row in reader.store.requests_with(opened.run_id, "seq", [seq - 1, seq, seq + 1])}
    if seq not in stored or not len(rows := reader.rows([seq])):
        raise EvalkitError(f"Run {opened.run_id} has no such request, or it has not ended yet.")
    request, waits = stored[seq], reader.waits(rows).get(seq)
    run = opened.judged().selection.runs[0] if asked.slos else reader.run
    sample = next((row for row in opened.database.samples(run.id) if row["seq"] == seq), None) if run.accuracy else None
    numbers = [(float(rows[name][0]), METRICS[name]) for name in _NUMBERS]
    turns, turn_count = _conversation(opened, run, request)
    page = opened.page(
        "request.html",
        "Requests",
        run,
        request=request,
        neighbours=[other if other in stored else None for other in (seq - 1, seq + 1)],
        numbers=[(metric_cell(m, value), f"ms, {m.label}") for value, m in numbers if not np.isnan(value)],
        facts=_facts(request, rows, run, reader.outline.axis.origin if reader.outline else 0.0),
        is_late=(is_late := bool(waits and waits.delay.sum() > waits.ttft.sum() / 4)),
        ttft=_parts(waits.ttft + waits.delay * is_late) if waits else [],
        ttft_behind=waits.behind.get(0) if waits else None,
        gaps=_gaps(run.id, rows, waits),
        beside=_beside(opened, reader, request),
        notes=caveats(run.explanation, of_single_waits=True) if run.explanation and waits else [],
        turns=turns,
        turn_count=turn_count,
        is_cut=any(len(text or "") >= HEAD for turn in turns for text in (turn.prompt, turn.output, turn.reasoning)),
        messages_in=messages_in,
        stored_text=(opened.selection.rows[0].config or {}).get("store_text", "head"),
        sample=sample and (sample, scores.outcome(sample), scores.reasons(sample)),
    )
    return page._replace(title=f"Request {seq} of run {run.id}")
