"""The list of runs: a row for each command."""

from collections.abc import Callable
from typing import Any

from ....analysis.load_names import id_list
from ....report.cells import load_cell, percent, short_unit
from ....report.perplexity import score_cell
from ....report.presentation import Linked
from ....report.tables import statistic_cell, throughput_cell
from ....results.ordering import Order
from ..catalogue import KINDS, Entry
from .base import Asked, Page

_SIZE, _SECONDS = 50, 0.4  # commands on a page; and the time spent judging them before it is sent
_VERDICTS = ("pass", "fail", "inconclusive", "running", "none")
_OF_A_COMMAND: dict[str, Callable[[Entry], Any]] = {
    "name": lambda entry: entry.name and entry.name.casefold(),
    "kind": lambda entry: entry.kind.casefold(),
    "model": lambda entry: entry.models[0].casefold() if entry.models else None,
    "started": lambda entry: entry.rows[0].started_at,
}
_KEYS = (*_OF_A_COMMAND, "throughput", "ttft.p50", "ttft.p99", "tpot.p50", "score")


def _verdict(entry: Entry) -> str | None:
    return "running" if entry.is_running else entry.outcome and (entry.outcome.verdict or "none")


def _value(order: Order, entry: Entry) -> Any:
    if order.key in _OF_A_COMMAND:
        return _OF_A_COMMAND[order.key](entry)
    return order.value(run) if entry.outcome and (run := entry.outcome.main_run) else None


def _cells(entry: Entry) -> list[str]:
    """Return the load and the results of the run that stands for a command."""
    if not (entry.outcome and (run := entry.outcome.main_run)):
        return []
    load = load_cell(run.concurrency, run.rate, f" {short_unit(run)}", is_staged=bool(run.stages))
    times = [statistic_cell(run, statistic) for statistic in ("ttft.p50", "ttft.p99", "tpot.p50")]
    load += " at once" * bool(run.concurrency and run.rate is None)
    shown = "..".join(map(percent, run.accuracy.range)) if run.accuracy and run.accuracy.range else score_cell(run)
    rate = "-" if entry.is_running else throughput_cell(run, run.throughput.inputs or run.throughput.output_tokens)
    return [Linked(load, run.id), rate + " inputs" * (rate != "-" and not run.generates), *times, shown]


def page(asked: Asked) -> Page:
    """Return the list. A verdict may take reading a run's requests, so the page fills in as they are known."""
    site = asked.site
    database = site.databases[int(asked.choice("db", [str(one.place) for one in site.databases], "0"))]
    kind, verdict = asked.choice("kind", KINDS), asked.choice("verdict", _VERDICTS)
    order = Order.parse(asked.choice("sort", [f"{key}:{way}" for key in _KEYS for way in ("asc", "desc")], "started"))
    everything, words = database.catalogue.entries(), asked.text("q").casefold().split()
    entries = [entry for entry in everything if kind in ("", entry.kind) and entry.matches(words)]
    needed = entries if verdict not in ("", "running") or order.key not in _OF_A_COMMAND else []
    database.catalogue.judge(needed, _SECONDS, is_patient=asked.is_patient)
    entries = order.sorted((e for e in entries if verdict in ("", _verdict(e))), lambda entry: _value(order, entry))
    shown = entries[(pager := asked.pager(len(entries), _SIZE)).places]
    database.catalogue.judge(shown, _SECONDS, is_patient=asked.is_patient)
    unjudged = sum(not entry.outcome for entry in needed or shown)

    def link(cell: str) -> str | None:
        if not isinstance(cell, Linked):
            return None
        return site.url(f"runs/{database.reference(cell.run)}{'/requests' * bool(cell.statistic)}", at=cell.statistic)

    def sorting(key: str) -> tuple[str, str | None]:
        """Return the address that sorts by a key, or the other way, and the way in which it is sorted now."""
        descending = not order.descending if key == order.key else Order.parse(key).descending
        now = ("descending" if order.descending else "ascending") if key == order.key else None
        return asked.here(sort=f"{key}:{'desc' if descending else 'asc'}"), now

    def row(entry: Entry) -> tuple[Entry, str, str, str | None]:
        reference = database.reference(entry.rows[0].id, of_command=True)
        return entry, reference, id_list(entry.state.runs, most=2), _verdict(entry)

    values = {"rows": list(map(row, shown)), "cells": _cells, "pager": pager, "sorting": sorting, "database": database}
    values |= {"kinds": KINDS, "verdicts": _VERDICTS, "count": len(entries), "total": len(everything)}
    return Page("commands.html", "Runs", values | {"unjudged": unjudged}, link, is_live=True, is_partial=bool(unjudged))
