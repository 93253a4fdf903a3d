"""The result of a command, or of one run: what `show` prints, with the report's charts."""

from collections.abc import Sequence
from typing import Any

from ....analysis.listing import unjudged
from ....analysis.run import Run
from ....errors import EvalkitError
from ....report.cells import clip, tags_text
from ....report.explanation import explanation_sections
from ....report.overview import load_or_purpose
from ....report.presentation import Grid, Section
from ....report.tables import run_cell
from ....results.runs import Runs
from ...base import result_of
from ...compare.result import ComparisonResult
from ...fidelity.result import FidelityResult
from ...report.page import models_of, settings_of, what_was_measured
from .base import Asked, Opened, Page


def _runs_table(runs: Sequence[Run]) -> Grid:
    is_tagged = any(run.tags for run in runs)
    rows = [["Run", "Kind", "Load", "Status", *["Tags"] * is_tagged, "OK"]]
    for run in runs:
        tags, ok = [clip(tags_text(run.tags), 200)] * is_tagged, f"{run.requests.ok:,} of {run.requests.sent:,}"
        rows.append([run_cell(run.id), run.kind, load_or_purpose(run), run.status, *tags, ok])
    return Grid(rows, 1, range(1, len(rows[0]) - 1))


def _next_steps(opened: Opened, result: Runs) -> list[tuple[str, str]]:
    """Return the pages that a reader of a result may want next, each with its address."""
    steps, run, name = [], result[0], result[0].name
    if isinstance(result, FidelityResult) and result.fidelity:
        steps.append(("Where the tokens part", opened.url("samples", result.fidelity.candidate_run)))
    for load in result.under_load.levels if result.under_load else ():
        beside = {"beside": opened.database.reference(load.baseline_runs[0]), "only": "reply"}
        steps.append((f"Replies that differ at {load.name}", opened.url("samples", load.candidate_runs[0], **beside)))
    if len(result) == 1 and run.accuracy and not run.perplexity and run.accuracy.correct < run.accuracy.total:
        steps.append(("The wrong answers", opened.url("samples", only="wrong")))
    if len(result) == 1 and run.slo and run.slo.met < run.slo.judged and not unjudged(run.slo.by_slo):
        which = "beyond its limits" if any(one.slo.statistic for one in run.slo.by_slo) else "that missed the SLO"
        steps.append((f"The requests {which}", opened.url("requests", only="missed")))
    if len(result) == 1 and run.requests.failed and run.kind != "check":  # a check sends bad requests on purpose
        steps.append(("The requests that failed", opened.url("requests", only="failed", by="sent")))
    is_repeatable = opened.selection.takes_slos and not isinstance(result, ComparisonResult)
    if name and is_repeatable and len({row.invocation_id for row in opened.database.store.runs(name, every=True)}) > 1:
        reference = opened.database.reference(run.id)
        steps.append((f"The history of {clip(name, 40)}", opened.asked.site.url("history", of=reference)))
    return steps


def page(asked: Asked) -> Page:
    """Return a result. An SLO that cannot be read leaves it as it was stored, and says why."""
    opened, slo_error = Opened.of(asked, is_one=False), None
    try:
        opened = opened.judged()
    except EvalkitError as error:
        slo_error = str(error)
        opened.database.summarized(opened.selection)
    selection, result = opened.selection, result_of(opened.selection)
    shown, is_one = result.presentation(all_percentiles=bool(asked.text("all"))), len(result) == 1
    sections = list(shown.sections)
    if is_one:
        sections += explanation_sections(result[0], "Why the slow requests were slow")
    else:
        is_listed = selection.takes_slos and not result.searches
        sections.append(Section(f"Its {len(result)} runs", [_runs_table(result)], is_aside=is_listed))
    sections.append(Section("Settings", [settings_of(selection.config())], is_aside=True))
    heading = opened.heading(result[0] if is_one else None, f"{models_of(result)} at {what_was_measured(result)}")
    stored_slos = next((run.slo.targets for run in result if run.slo and not run.by_class), [])
    shown = shown._replace(sections=sections, numbers=() if heading.is_running else shown.numbers)
    values: dict[str, Any] = {"heading": heading, "tab": "Result", "shown": shown}
    values |= {"steps": _next_steps(opened, result), "selection": selection, "is_one": is_one}
    values |= {"slo": asked.text("slo") or " ".join(stored_slos), "slo_error": slo_error}
    return Page("result.html", heading.name, values, opened.link, opened.is_live)
