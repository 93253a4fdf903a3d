"""Runs as tables: one in full, or several with a row each."""

from collections.abc import Iterable, Sequence

from ..analysis.capacity import is_steady, knees, last_tries, load_of
from ..analysis.load_names import id_list, load_name
from ..analysis.metrics import METRICS, Metric
from ..analysis.run import PERCENTILES, SUMMARIZED, Breakdown, Run
from ..analysis.slo_result import Search
from ..store.rows import SCORING
from . import perplexity, scores, slo_verdict
from .cells import Cells, aligned, clip, count, keep_end, load_cell, milliseconds, number, percent, short_unit, table_of
from .overview import overview
from .presentation import Facts, Grid, Linked, Prose, Section
from .stages import recovery_cell, stages_section

_MOST_GROUPS, _WIDTH = 30, 80
_USUAL_STATS = ("mean", "p50", "p90", "p99", "max")


def run_sections(run: Run, all_percentiles: bool) -> list[Section]:
    """Return one run in full: its overview, percentiles, and metrics by stage, subset, class, turn, model and label."""
    name = f" ({clip(run.name, 40)})" if run.name else ""
    reason = f", {run.stop_reason[:400]}" if run.stop_reason else ""
    title = "Predicted run" if run.is_predicted else f"Run {run.id}{name}: {run.status}"
    sections = [Section(title + reason, [Facts(overview(run))])]
    if run.kind == SCORING:  # it measures no speed
        return sections
    if run.stages:
        sections.append(stages_section(run))
    if rows := _percentile_rows(run, all_percentiles):
        note = [Prose("* too few requests to tell this percentile from the maximum", "note")]
        sections.append(Section("", [Grid(rows), *(note if any("*" in row[0] for row in rows) else [])]))
    return sections + [Section("", [Grid(rows)]) for rows in _breakdowns(run)]


def failures_and_warnings(runs: Sequence[Run], *, numbered: bool) -> tuple[Section, list[str]]:
    """Return each kind of failure and of warning once, with the runs that have it."""
    failures: dict[str, list[int]] = {}
    warnings: dict[str, dict[int, str]] = {}
    for run in runs:
        for group in run.failures:
            failures.setdefault(f"{group.count:,} x {group.kind}: {group.example[:300]}", []).append(run.id)
        for warning in run.warnings:
            warnings.setdefault(warning.code, {})[run.id] = warning.message

    def of_runs(ids: Iterable[int], text: str) -> str:
        return f"run {id_list(ids)}: {text}" if numbered else text

    texts = []
    for code, messages in warnings.items():
        first = min(messages)
        whose = f"In run {first}: " if len(set(messages.values())) > 1 else ""
        texts.append(of_runs(messages, f"{code}: {whose}{messages[first]}"))
    return Section("", [Prose(of_runs(ids, text)) for text, ids in failures.items()]), texts


def throughput_cell(run: Run, value: float | None) -> str:
    """Return one of a run's rates. It has a ~ if the run was too short for a steady one."""
    if run.rate and run.stop_reason and not run.steady_throughput:  # its first few arrivals were not at its rate
        return "-"
    return number(value) if is_steady(run) or not value else f"~{number(value)}"


def throughput_note(runs: Sequence[Run]) -> str:
    """Return what the throughputs in a table of these runs leave out."""
    note = "Throughput leaves out each run's start and end"
    if all(run.stages for run in runs):
        note = "Throughput is the mean over all stages"
    if all(is_steady(run) or not run.requests.ok for run in runs):
        return f"{note}."
    return f"{note}. A run with ~ is too short for that, so its throughput may be too low."


def _lowest_attainment(run: Run) -> float | None:
    """Return the attainment of the class that does worst, which that of all requests together would hide."""
    results = [part.slo for part in run.parts]
    return min((slo.attainment for slo in results if slo and slo.attainment is not None), default=None)


def _queue_column(runs: Sequence[Run]) -> tuple[tuple[str, str], dict[int, str]]:
    """Return the heading and each run's cell for the server's queue: its mean time, or else its mean length."""
    times = {run.id: number(run.mean_server_time("queue"), 1e3) for run in runs}
    if set(times.values()) != {"-"}:
        return ("Queue", "mean ms"), times
    lengths = {run.id: count(run.server_metrics.get("requests_waiting", {}).get("mean")) for run in runs}
    return ("Waiting", "mean"), lengths


def runs_table(runs: Sequence[Run], search: Search | None) -> Grid:
    """Return a table with a row for each run, and a mark on the knee or the search's answer."""
    marks = {search.best_run: "best"} if search else dict.fromkeys(knees(runs), "knee")
    sized = len({(run.input_tokens, run.output_tokens) for run in runs}) > 1
    paced = len({run.speed for run in runs}) > 1
    judged = any(run.slo for run in runs)
    unit = short_unit(runs[0]) if runs[0].rate and not runs[0].stages else ""
    scored = any(run.accuracy for run in runs)
    has_tasks = scored and len({run.dataset for run in runs}) > 1
    queue, queue_cells = _queue_column(runs)
    latency = ("Latency", "p50 ms")

    def cells(run: Run) -> Cells:
        row = {("Run", ""): run_cell(run.id), ("Task", ""): clip(run.dataset, 14) if has_tasks else "-"}
        row["Load", unit] = load_cell(run.concurrency, run.rate, is_staged=bool(run.stages))
        if paced:
            row["Speed", "times"] = f"{run.speed or 1:g}"
        if sized and not has_tasks:
            row["In/out", ""] = f"{run.input_tokens or '-'}/{run.output_tokens or '-'}"
        if accuracy := run.accuracy:
            row["Score", "%"] = percent(accuracy.score)
            row["Perplexity", ""] = perplexity.text(run.perplexity.per_token if run.perplexity else None)
            interval = perplexity.interval(run.perplexity) if run.perplexity else scores.interval(accuracy)
            row["95%", "interval"] = interval
        row["Sent", ""] = count(run.requests.sent) if search else "-"  # a probe may pass where a longer run fails
        row["Fail", "%"] = count(100 * run.requests.failed / max(1, run.requests.sent))
        rates = run.throughput
        row["Req", "/s"] = "-" if scored else throughput_cell(run, rates.requests)
        heading = ("Out", "tok/s") if runs[0].generates else ("Inputs", "/s")
        row[heading] = throughput_cell(run, rates.inputs or rates.output_tokens)
        row[queue] = "-" if scored else queue_cells[run.id]
        row["TTFT", "p50 ms"] = statistic_cell(run, "ttft.p50")
        row["TTFT", "p99 ms"] = "-" if scored else statistic_cell(run, "ttft.p99")
        row["TPOT", "p50 ms"] = statistic_cell(run, "tpot.p50")
        row[latency] = "-" if has_tasks or (sized and judged) else statistic_cell(run, "latency.p50")
        row["SLO", "met %"] = slo_verdict.attainment(_lowest_attainment(run))
        row["Recovery", "s"] = recovery_cell(run)
        mark = "rerun" if search and run not in last_tries(runs) else slo_verdict.mark(run.slo) or marks.get(run.id, "")
        row["", ""] = mark if run.status == "complete" else run.status
        return row

    rows = [cells(run) for run in (sorted(runs, key=load_of) if search else runs)]
    # Latency follows from TTFT and TPOT, so it is the first to go from a table that is too wide.
    for left_out in ((), (latency,), (queue,), (latency, queue)):
        table = table_of([row | dict.fromkeys(left_out, "-") for row in rows])
        if max(map(len, aligned(table))) <= _WIDTH:
            break
    return Grid(table, text_columns=())


def run_line(run: Run) -> str:
    """Return a run in one line, for the time between two runs."""
    counts = f"{run.requests.ok:,} of {run.requests.sent:,} ok"
    if run.kind not in ("perf", "eval", "profile"):
        return f"Run {run.id}, {run.kind}: {counts}"
    verdict = f", {slo_verdict.word(run.slo)}" if run.slo else ""
    speed = f"{number(run.throughput.output_tokens)} tok/s, TTFT {milliseconds(run.ttft)} ms"
    if not run.generates:
        speed = f"{number(run.throughput.inputs)} inputs/s, latency {milliseconds(run.latency)} ms"
    if run.perplexity:
        counts += f", perplexity {perplexity.text(run.perplexity.per_token)}"
    elif run.accuracy and not run.accuracy.unjudged:
        counts += f", {run.dataset} score {percent(run.accuracy.score)}%"
    return f"Run {run.id}, {load_name(run)}: {counts}, {speed}{verdict}"


def _percentile_rows(run: Run, every: bool) -> list[list[str]]:
    columns = [(metric, getattr(run, metric.name)) for metric in SUMMARIZED if metric.heading]
    # Without reasoning, the time to answer would only repeat TTFT.
    columns = [(m, values) for m, values in columns if values and (m.name != "time_to_answer" or values != run.ttft)]
    if not columns:
        return []
    rows = [["", *(metric.heading or "" for metric, _ in columns)], ["", *(metric.shown_unit for metric, _ in columns)]]
    for stat in ("mean", "min", *(f"p{p}" for p in PERCENTILES), "max") if every else _USUAL_STATS:
        # A percentile means little unless at least one request lies beyond it.
        doubtful = stat[0] == "p" and int(stat[1:]) > 50 and run.requests.ok * (100 - int(stat[1:])) < 100
        cells = [statistic_cell(run, f"{metric.name}.{stat}") for metric, _ in columns]
        rows.append([f"{stat}*" if doubtful else stat, *cells])
    return rows


def metric_cell(metric: Metric, value: float | None) -> str:
    """Return a value of a metric, in the unit in which that is shown."""
    return count(value) if metric.unit == "tokens" else number(value, metric.scale)


def statistic_cell(run: Run, statistic: str) -> str:
    """Return one of a run's statistics, such as `ttft.p99`, which leads to the requests behind it."""
    name, _, stat = statistic.partition(".")
    values = getattr(run, name)
    return Linked(metric_cell(METRICS[name], getattr(values, stat)), run.id, statistic) if values else "-"


def run_cell(run_id: int) -> str:
    """Return a run's id, which leads to the run."""
    return Linked(str(run_id), run_id)


def _breakdowns(run: Run) -> list[list[list[str]]]:
    """Return a table each for subsets, classes, turns, models and labels, with two rows of heading."""
    tables = scores.tables(run)
    kinds: dict[str, Sequence[Breakdown]] = {"Class": list(run.by_class.values())}
    kinds |= {"Turn": [] if run.by_class else run.by_turn, "Model": run.by_model, "Label": run.by_label}
    kinds["Answered by"] = [] if run.by_model and not run.warns("other_model") else run.by_reply_model
    for title, groups in kinds.items():
        rows = [_group_cells(title, group) for group in groups[:_MOST_GROUPS]]
        if len(groups) > _MOST_GROUPS:
            rows.append(dict.fromkeys(rows[0], "-") | {(title, ""): f"{len(groups) - _MOST_GROUPS} more in --json"})
        if rows:
            tables.append(table_of(rows))
    return tables


def _group_cells(title: str, group: Breakdown) -> Cells:
    sizes = {"In": group.prompt_tokens, "Cached": group.cached_tokens, "Out": group.completion_tokens}
    return {
        (title, ""): keep_end(group.name, 20),
        ("OK", ""): f"{group.requests.ok:,}",
        ("Failed", ""): f"{group.requests.failed:,}",
        ("TTFT", "p50 ms"): milliseconds(group.ttft),
        ("TTFT", "p99 ms"): milliseconds(group.ttft, "p99"),
        ("TPOT", "p50 ms"): milliseconds(group.tpot),
        ("Latency", "p50 ms"): milliseconds(group.latency),
        **{(heading, "mean"): f"{size.mean:,.0f}" if size else "-" for heading, size in sizes.items()},
    }


def classes_table(run: Run) -> Grid:
    """Return a table of how each class of traffic fared against its SLO."""
    rows = [
        {
            ("Class", ""): clip(name, 40),
            ("OK", ""): f"{result.requests.ok:,}",
            ("Failed", ""): f"{result.requests.failed:,}",
            ("TTFT", "p99 ms"): milliseconds(result.ttft, "p99"),
            ("TPOT", "p50 ms"): milliseconds(result.tpot),
            ("Goodput", "req/s"): number(result.goodput),
            ("Met", "%"): slo_verdict.attainment(result.slo.attainment if result.slo else None),
            ("SLO", ""): slo_verdict.word(result.slo) if result.slo else "-",
        }
        for name, result in run.by_class.items()
    ]
    return Grid(table_of(rows))
