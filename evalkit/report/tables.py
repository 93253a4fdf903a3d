"""A command's runs as console text, 80 columns wide: one in full, or several with a row each."""

import time
from collections.abc import Sequence

from ..analysis import sweeps
from ..analysis.comparison.changes import UnderLoad
from ..analysis.run import Run, Search, load_name
from . import scores, slo_verdict
from .cells import clip, count, grid, load_cell, milliseconds, number, percent, plural, table_of, tags_text
from .overview import overview, workload
from .run_tables import FEW_REQUESTS_NOTE, group_tables, percentile_rows
from .terminal import wrap

_LABEL_WIDTH = 13


def _single(run: Run, all_percentiles: bool) -> list[str]:
    name = f" ({clip(run.name, 40)})" if run.name else ""
    reason = f", {run.stop_reason[:400]}" if run.stop_reason else ""
    lines = [wrap(f"Run {run.id}{name}: {run.status}{reason}", "  ", "")]
    lines += [wrap(text, " " * _LABEL_WIDTH, label.ljust(_LABEL_WIDTH)) for label, text in overview(run)]
    if rows := percentile_rows(run, all_percentiles):
        lines += ["", *grid(rows)]
        if any("*" in row[0] for row in rows):
            lines.append(FEW_REQUESTS_NOTE)
    lines += [line for rows in group_tables(run) for line in ["", *grid(rows)]]
    return lines + doubts([run], numbered=False)


def doubts(runs: Sequence[Run], *, numbered: bool, of_search: bool = False) -> list[str]:
    """Each failure and warning once, with the runs that have it."""
    found: dict[tuple[str, str], list[str]] = {}
    client_bound = ""
    for run in runs:
        failures = [("", f"{group.count:,} x {group.kind}: {group.example[:300]}") for group in run.failures]
        messages = {warning.code: warning.message for warning in run.warnings}
        if of_search and "client_bound" in messages:  # every heavy probe has it, each with its own numbers
            messages["client_bound"] = client_bound = client_bound or f"In run {run.id}: {messages['client_bound']}"
        for doubt in failures + [("Warning: ", f"{code}: {message}") for code, message in messages.items()]:
            found.setdefault(doubt, []).append(str(run.id))
    lines = [
        wrap(f"run {', '.join(ids)}: {text}" if numbered else text, "  ", first) for (first, text), ids in found.items()
    ]
    return ["", *lines] if lines else []


def _unit(rate_unit: str) -> str:
    return "conv/s" if rate_unit == "conversations" else "req/s"


def _throughput_cell(run: Run, value: float | None) -> str:
    return number(value) if sweeps.is_steady(run) or not value else f"~{number(value)}"


def throughput_note(runs: Sequence[Run]) -> str:
    note = "Throughput leaves out each run's start and end"
    if all(sweeps.is_steady(run) or not run.requests.ok for run in runs):
        return f"{note}."
    return f"{note}. A run with ~ is too short for that, so its throughput may be too low."


def _lowest_attainment(run: Run) -> float | None:
    """Return the attainment of the class that does worst, which that of all requests together would hide."""
    results = [own.slo for own in run.by_class.values()] or [run.slo]
    return min((own.attainment for own in results if own and own.attainment is not None), default=None)


def step_rows(runs: Sequence[Run], search: Search | None) -> list[list[str]]:
    marks = {search.best_run: "best"} if search else dict.fromkeys(sweeps.knees(runs), "knee")
    sized = len({(run.input_tokens, run.output_tokens) for run in runs}) > 1
    paced = len({run.speed for run in runs}) > 1
    judged = any(run.slo for run in runs)
    unit = _unit(runs[0].rate_unit) if runs[0].rate else ""
    scored = any(run.accuracy for run in runs)
    has_tasks = scored and len({run.dataset for run in runs}) > 1

    def cells(run: Run) -> dict[tuple[str, str], str]:
        row = {("Run", ""): str(run.id), ("Task", ""): clip(run.dataset, 14) if has_tasks else "-"}
        row["Load", unit] = load_cell(run.concurrency, run.rate)
        if paced:
            row["Speed", "times"] = f"{run.speed or 1:g}"
        if sized and not has_tasks:
            row["In/out", ""] = f"{run.input_tokens or '-'}/{run.output_tokens or '-'}"
        if accuracy := run.accuracy:
            row["Score", "%"] = percent(accuracy.score)
            row["95%", "interval"] = scores.interval(accuracy)
        row["Fail", "%"] = count(100 * run.requests.failed / max(1, run.requests.sent))
        rates = run.throughput
        row["Req", "/s"] = "-" if scored else _throughput_cell(run, rates.requests)
        heading = ("Out", "tok/s") if runs[0].generates else ("Inputs", "/s")
        row[heading] = _throughput_cell(run, rates.inputs or rates.output_tokens)
        row["TTFT", "p50 ms"] = milliseconds(run.ttft)
        row["TTFT", "p99 ms"] = "-" if scored else milliseconds(run.ttft, "p99")
        row["TPOT", "p50 ms"] = milliseconds(run.tpot)
        row["Latency", "p50 ms"] = "-" if has_tasks or (sized and judged) else milliseconds(run.latency)
        met = _lowest_attainment(run)
        row["SLO", "met %"] = "-" if met is None else slo_verdict.attainment(met)
        missed = "" if not run.slo or run.slo.passed else "FAIL" if run.slo.missed else "unsure"
        rerun = "rerun" if search and run not in sweeps.last_tries(runs) else ""
        row["", ""] = run.status if run.status != "complete" else rerun or missed or marks.get(run.id, "")
        return row

    return table_of([cells(run) for run in (sorted(runs, key=sweeps.load_of) if search else runs)])


def _headings(runs: Sequence[Run]) -> list[str]:
    """`ab` and `fidelity` ask two servers in one command."""
    ids: dict[str, list[str]] = {}
    for run in runs:
        ids.setdefault(f"{clip(run.model, 200)} at {run.url}", []).append(str(run.id))
    if len(ids) == 1:
        return [wrap(f"{next(iter(ids))}, {workload(*runs)}")]
    return [*(wrap(f"Run {', '.join(own)}: {target}", "  ", "") for target, own in ids.items()), wrap(workload(*runs))]


def summary(
    runs: Sequence[Run],
    search: Search | None = None,
    under_load: UnderLoad | None = None,
    all_percentiles: bool = False,
) -> str:
    if len(runs) == 1:
        lines = _single(runs[0], all_percentiles)
    else:
        lines = [
            *_headings(runs),
            "",
            *grid(step_rows(runs, search), left=()),
        ]
        lines += [
            wrap(f"Run {r.id}: {text}.", "  ", "") for r in runs if r.accuracy and (text := scores.footnote(r.accuracy))
        ]
        failing = [run for run in runs if run.slo and not run.slo.passed]
        lines += [wrap(f"Run {run.id}: {slo_verdict.verdict(run)}.", "  ", "") for run in failing]
        lines += [wrap(f"{throughput_note(runs)} `evalkit show RUN` gives one run in full.")]
        # A search's probes are short on purpose, and all but the last two are left behind.
        shown = [
            run
            for run in runs
            if not search or run.id == (search.best_run or runs[-1].id) or run.warns("client_bound") or run.failures
        ]
        lines += doubts(shown, numbered=True, of_search=search is not None)
    if under_load:
        lines += ["", *(wrap(line, "  ", "") for line in [*scores.load_levels(under_load), under_load.message])]
    return "\n".join([*lines, "", wrap(search.message)] if search else lines)


def one_line(run: Run) -> str:
    if run.kind not in ("perf", "eval"):
        return f"Run {run.id}, {run.kind}: {run.requests.ok:,} of {run.requests.sent:,} ok"
    verdict = f", {slo_verdict.word(run.slo)}" if run.slo else ""
    speed = f"{number(run.throughput.output_tokens)} tok/s, TTFT {milliseconds(run.ttft)} ms"
    if not run.generates:
        speed = f"{number(run.throughput.inputs)} inputs/s, latency {milliseconds(run.latency)} ms"
    counts = f"{run.requests.ok:,} of {run.requests.sent:,} ok"
    if run.accuracy and not run.accuracy.unjudged:
        counts += f", {run.dataset} score {percent(run.accuracy.score)}%"
    return f"Run {run.id}, {load_name(run)}: {counts}, {speed}{verdict}"


def listing(runs: Sequence[Run]) -> str:
    rows = [["Run", "Started", "Name or model", "Status", "Load", "OK", "Tok/s", "TTFT ms", "Score"]]
    scored = any(run.accuracy for run in runs)
    for run in runs:
        rows.append([
            str(run.id),
            time.strftime("%m-%d %H:%M", time.localtime(run.started_at)),
            clip(run.name or (run.model or "").rstrip("/").rpartition("/")[2], 14 if scored else 18),
            run.status,
            load_cell(run.concurrency, run.rate, f" {_unit(run.rate_unit)}"),
            f"{run.requests.ok}/{run.requests.sent}",
            number(run.throughput.output_tokens),
            milliseconds(run.ttft),
            percent(run.accuracy.score if run.accuracy else None),
        ])  # fmt: skip
    rows = [row if scored else row[:-1] for row in rows]
    if not any(run.tags for run in runs):
        return "\n".join(grid(rows, left=(1, 2, 3)))
    tags = ["Tags", *(clip(tags_text(run.tags), 200) for run in runs)]
    return "\n".join(grid([[*row, own] for row, own in zip(rows, tags, strict=True)], left=(1, 2, 3, len(rows[0]))))


def transferred(added: Sequence[int], updated: Sequence[int], known: int, verb: str, place: str = "") -> str:
    ids = f": {', '.join(map(str, added))}" if added else ""
    sentences = [f"{verb} {plural(len(added), 'run')}{place}{ids}."]
    if updated:
        sentences.append(f"Brought up to date: run {', '.join(map(str, updated))}.")
    if known:
        sentences.append(f"{known} had been imported before.")
    return " ".join(sentences)
