"""Summaries and tables as plain text, 80 columns wide."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis import sweeps
from ..analysis.changes import UnderLoad
from ..analysis.metrics import Metric
from ..analysis.run import (
    PERCENTILES,
    SUMMARIZED,
    ClassResult,
    Conversations,
    Gpu,
    Group,
    Isolation,
    Precision,
    Run,
    Search,
    Speculation,
    Statistics,
    Throughput,
    load_name,
)
from . import scores, slo_verdict
from .cells import clip, count, grid, load_cell, number, percent, plural, table_of, tags_text, without_blanks
from .terminal import wrap

_LABEL, _MOST_GROUPS = 13, 30
_USUAL_STATS = ("mean", "p50", "p90", "p99", "max")
THIN = "* too few requests to tell this percentile from the maximum"


def _load(run: Run) -> str:
    text = load_name(run)
    if run.rate is not None:
        text += f" asked, {number(run.achieved_rate)} achieved"
        if run.conversations:
            text += f", as {number(run.request_rate)} requests/s"
    if run.speed not in (None, 1):
        text += f"; {run.speed:g} times the trace's speed"
    return f"{text}; at most {run.peak_in_flight:,} in flight"


def workload(run: Run, *others: Run) -> str:
    if run.accuracy and len(tasks := dict.fromkeys(str(own.dataset) for own in (run, *others))) > 1:
        return f"tasks {', '.join(tasks)}"
    kind = "task" if run.accuracy else "classes" if run.by_class and "=" in (run.dataset or "") else "dataset"
    return f"{kind} {run.dataset}"


def _rates(rates: Throughput) -> str:
    tokens = f"{number(rates.output_tokens)} tokens/s out, {number(rates.input_tokens)} in"
    if rates.inputs is not None:
        tokens = f"{number(rates.inputs)} inputs/s, {number(rates.input_tokens)} tokens/s in"
    return f"{number(rates.requests)} requests/s, {tokens}"


def _whole(talks: Conversations) -> str:
    ended = f"{talks.ended:,} of {talks.started:,} conversations ended"
    if not talks.duration:
        return ended
    return f"{ended}, in {number(talks.duration.p50)} s at the median and {number(talks.duration.max)} s at most"


def _isolation(found: Isolation) -> str:
    if found.foreign:
        first = f"the first has the seq {found.first_foreign}"
        return f"FAIL: {found.foreign:,} of {found.replies:,} replies hold another request's marker; {first}"
    if not found.own:
        return "not judged, since no reply repeats any marker; raise the output cap"
    return f"pass: {found.own:,} of {found.replies:,} replies repeat their own marker, and none another's"


def _precision(precision: Precision) -> str:
    asked = f"{precision.target * 100:g}%"
    if precision.widest is None:
        return f"{asked} is not reached: there are too few requests for an interval"
    reaches = ", ".join(f"{name} ±{own.high / own.value - 1:.1%}" for name, own in precision.intervals.items())
    return f"{asked} is {'reached' if precision.reached else 'not reached'}, with 95% confidence: {reaches}"


def _speculation(found: Speculation) -> str:
    parts = [] if found.acceptance is None else [f"{found.acceptance:.1%} of drafted tokens accepted"]
    return ", ".join([*parts, f"{found.tokens_per_step:.2f} tokens a step"] if found.tokens_per_step else parts)


def _gpu(gpu: Gpu) -> str:
    parts = [f"{plural(gpu.count, 'GPU')} on the DCGM page"]
    if gpu.watts:
        parts.append(f"{number(gpu.watts)} W")
    if gpu.joules_per_token:
        parts.append(f"{number(gpu.joules_per_token)} J for each output token")
    if gpu.memory:
        parts.append(f"up to {number(gpu.memory / 2**30)} GiB")
    return f"{', '.join(parts)}. {gpu.note or ''}".strip()


def overview(run: Run) -> list[tuple[str, str]]:
    counts, version = run.requests, run.versions.get("server")
    outcome = f"{counts.ok:,} ok, {counts.failed:,} failed ({counts.failed / max(1, counts.sent):.1%})"
    if counts.cancelled:
        outcome += f", {counts.cancelled:,} cancelled"
    if counts.abandoned:
        outcome += f", {counts.abandoned:,} abandoned"
    if run.duration:
        outcome += f" in {number(run.duration)} s"
    if run.warmup_requests:
        outcome += f", after {run.warmup_requests:,} for warm-up"
    lines = [
        ("Target", f"{clip(run.model, 200)} at {run.url}{f', version {version}' if version else ''}"),
        ("Load", f"{_load(run)}; {workload(run)}"),
        *(scores.overview(run.accuracy, run.id) if run.accuracy else ()),
        ("Requests", outcome),
    ]
    if run.adapted:
        changes = (f"{other} for {name}" if other else f"no {name}" for name, other in run.adapted.items())
        lines.insert(1, ("Sent with", f"{', '.join(changes)}, as the server asks"))
    if counts.ok:
        lines.append(("Throughput", _rates(run.throughput)))
    if run.steady_throughput:
        lines.append(("  steady", _rates(run.steady_throughput)))
    if run.tpot and run.tpot.p50:
        chunks = f"; {number(run.tokens_per_chunk)} tokens per chunk" if run.tokens_per_chunk else ""
        lines.append(("Per user", f"{number(1 / run.tpot.p50)} tokens/s at the median{chunks}"))
    if run.real_time_factor:
        heard = f"{number(run.throughput.audio_seconds)} s of audio a second"
        lines.append(("Audio", f"real-time factor {number(run.real_time_factor.p50)} at the median; {heard}"))
    if (cache := run.prefix_cache) and (cache.allowed or cache.cached):
        told = "not reported by the server" if cache.cached is None else f"{cache.cached:.1%} of prompt tokens"
        if cache.cached is not None and run.cached_tokens is None:
            told += ", by the server's metrics"
        allowed = f"; the workload allows {cache.allowed:.1%}, apart from the chat template"
        lines.append(("Cached", told if run.accuracy else told + allowed))
    talking = {f"in {name}, ": own.conversations for name, own in run.by_class.items()} or {"": run.conversations}
    for where, talks in talking.items():
        if talks and talks.ended is not None:
            lines.append(("Whole", where + _whole(talks)))
    if calls := run.tool_calls:
        valid = f"{calls.valid:,} of {calls.calls:,} calls had valid JSON arguments"
        lines.append(("Tools", f"{calls.replies:,} of {counts.ok:,} replies called a tool; {valid}"))
    if of_server := {name: v for name, v in run.server_metrics.items() if not name.startswith(("gpu_", "spec_"))}:
        sampled = [(name, v) for name, v in of_server.items() if any(v.values())]
        shown = (
            f"{n} +{count(v['increase'])}" if "increase" in v else f"{n} up to {count(v['max'])}" for n, v in sampled
        )
        lines.append(("Server", ", ".join(shown) or "every sample was zero"))
    if run.speculation:
        lines.append(("Speculation", _speculation(run.speculation)))
    if run.gpu:
        lines.append(("GPUs", _gpu(run.gpu)))
    if run.peak_gpu_memory:
        lines.append(("GPU memory", f"{number(run.peak_gpu_memory / 2**30)} GiB at its peak, cache included"))
    if run.isolation:
        lines.append(("Isolation", _isolation(run.isolation)))
    if run.precision:
        lines.append(("Precision", _precision(run.precision)))
    if run.slo:
        lines.append(("SLO", slo_verdict.verdict(run)))
        lines.append(("Goodput", "unknown" if run.goodput is None else f"{number(run.goodput)} requests/s"))
    return lines


def percentile_rows(run: Run, every: bool = True) -> list[list[str]]:
    columns = [(metric, getattr(run, metric.name)) for metric in SUMMARIZED if metric.heading]
    # Without reasoning, the time to answer would only repeat TTFT.
    columns = [(m, values) for m, values in columns if values and (m.name != "time_to_answer" or values != run.ttft)]
    if not columns:
        return []
    rows = [["", *(metric.heading or "" for metric, _ in columns)], ["", *(metric.shown_unit for metric, _ in columns)]]
    for stat in ("mean", "min", *(f"p{p}" for p in PERCENTILES), "max") if every else _USUAL_STATS:
        # A percentile means little unless at least one request lies beyond it.
        doubtful = stat[0] == "p" and int(stat[1:]) > 50 and run.requests.ok * (100 - int(stat[1:])) < 100
        cells = [_cell(metric, getattr(values, stat)) for metric, values in columns]
        rows.append([f"{stat}*" if doubtful else stat, *cells])
    return rows


def _cell(metric: Metric, value: float) -> str:
    return count(value) if metric.unit == "tokens" else number(value, metric.scale)


def group_tables(run: Run) -> list[list[list[str]]]:
    """A table each for subsets, classes, turns, models and labels, with two rows of heading."""
    tables = scores.tables(run.accuracy) if run.accuracy else []
    kinds: dict[str, Sequence[Group | ClassResult]] = {"Class": list(run.by_class.values())}
    kinds |= {"Turn": [] if run.by_class else run.by_turn, "Model": run.by_model, "Label": run.by_label}
    for title, groups in kinds.items():
        rows = [[title, "OK", "Failed", "TTFT", "TTFT", "TPOT", "Latency", "In", "Cached", "Out"]]
        rows += [["", "", "", "p50 ms", "p99 ms", "p50 ms", "p50 ms", "mean", "mean", "mean"]]
        for group in groups[:_MOST_GROUPS]:
            times = [_median(group.ttft), _median(group.ttft, "p99"), _median(group.tpot), _median(group.latency)]
            sizes = [group.prompt_tokens, group.cached_tokens, group.completion_tokens]
            counts = [f"{group.requests.ok:,}", f"{group.requests.failed:,}"]
            name = group.name if len(group.name) <= 20 else f"..{group.name[-18:]}"  # adapters differ at the end
            rows.append([clip(name, 20), *counts, *times, *(f"{s.mean:,.0f}" if s else "-" for s in sizes)])
        if len(groups) > _MOST_GROUPS:
            rows.append([f"{len(groups) - _MOST_GROUPS} more in --json", *["-"] * 9])
        if groups:
            tables.append(without_blanks(rows))
    return tables


def class_rows(run: Run) -> list[list[str]]:
    """How each class of traffic fared against its SLO."""
    rows = [
        ["Class", "OK", "Failed", "TTFT", "TPOT", "Goodput", "Met", "SLO"],
        ["", "", "", "p99 ms", "p50 ms", "req/s", "%", ""],
    ]
    for name, own in run.by_class.items():
        counts, slo = [f"{own.requests.ok:,}", f"{own.requests.failed:,}"], own.slo
        met = slo_verdict.attainment(slo.attainment) if slo and slo.attainment is not None else "-"
        verdict = "-" if not slo else "pass" if slo.passed else "FAIL"
        rows.append(
            [clip(name, 40), *counts, _median(own.ttft, "p99"), _median(own.tpot), number(own.goodput), met, verdict]
        )
    return without_blanks(rows)


def _single(run: Run, all_percentiles: bool) -> list[str]:
    name = f" ({clip(run.name, 40)})" if run.name else ""
    reason = f", {run.stop_reason[:400]}" if run.stop_reason else ""
    lines = [wrap(f"Run {run.id}{name}: {run.status}{reason}", "  ", "")]
    lines += [wrap(text, " " * _LABEL, label.ljust(_LABEL)) for label, text in overview(run)]
    if rows := percentile_rows(run, all_percentiles):
        lines += ["", *grid(rows)]
        if any("*" in row[0] for row in rows):
            lines.append(THIN)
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


def _median(values: Statistics | None, stat: str = "p50") -> str:
    return number(getattr(values, stat, None), 1e3)


def _unit(rate_unit: str) -> str:
    return "conv/s" if rate_unit == "conversations" else "req/s"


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
        row["Req", "/s"] = "-" if scored else number(run.throughput.requests)
        work = number(run.throughput.inputs or run.throughput.output_tokens)
        row[("Out", "tok/s") if runs[0].generates else ("Inputs", "/s")] = work
        row["TTFT", "p50 ms"] = _median(run.ttft)
        row["TTFT", "p99 ms"] = "-" if scored else _median(run.ttft, "p99")
        row["TPOT", "p50 ms"] = _median(run.tpot)
        row["Latency", "p50 ms"] = "-" if has_tasks or (sized and judged) else _median(run.latency)
        met = run.slo.attainment if run.slo else None
        row["Met", "%"] = "-" if met is None else slo_verdict.attainment(met)
        missed = "FAIL" if run.slo and not run.slo.passed else ""
        retried = "retried" if search and run not in sweeps.last_tries(runs) else ""
        row["", ""] = run.status[:5] if run.status != "complete" else retried or missed or marks.get(run.id, "")
        return row

    return table_of([cells(run) for run in (sorted(runs, key=sweeps.load_of) if search else runs)])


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
            wrap(f"{clip(runs[0].model, 200)} at {runs[0].url}, {workload(*runs)}"),
            "",
            *grid(step_rows(runs, search), left=()),
        ]
        lines += [
            wrap(f"Run {r.id}: {text}.", "  ", "") for r in runs if r.accuracy and (text := scores.footnote(r.accuracy))
        ]
        failing = [run for run in runs if run.slo and not run.slo.passed]
        lines += [wrap(f"Run {run.id}: {slo_verdict.verdict(run)}.", "  ", "") for run in failing if run.slo]
        lines += ["`evalkit show RUN` gives one run in full."]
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
    verdict = "" if not run.slo else ", pass" if run.slo.passed else ", FAIL"
    speed = f"{number(run.throughput.output_tokens)} tok/s, TTFT {_median(run.ttft)} ms"
    if not run.generates:
        speed = f"{number(run.throughput.inputs)} inputs/s, latency {_median(run.latency)} ms"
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
            _median(run.ttft),
            percent(run.accuracy.score if run.accuracy else None),
        ])  # fmt: skip
    rows = [row if scored else row[:-1] for row in rows]
    if not any(run.tags for run in runs):
        return "\n".join(grid(rows, left=(1, 2, 3)))
    tags = ["Tags", *(clip(tags_text(run.tags), 200) for run in runs)]
    return "\n".join(grid([[*row, own] for row, own in zip(rows, tags, strict=True)], left=(1, 2, 3, len(rows[0]))))


def plan(planned: Mapping[str, Any]) -> str:
    steps, request = planned["steps"], planned["request"]
    rows = [["Load", "Number", "Seconds", "Warm-up", "Runs", "Tokens in", "Out, at most"]]
    keys = ("number", "duration", "warmup", "repeat", "input_tokens", "output_tokens")
    rows += [[step["level"], *(count(step[key]) for key in keys)] for step in steps]
    if len(steps) > 1:
        totals = [[step[key] for step in steps] for key in keys[-2:]]
        rows.append(["Total", "", "", "", "", *(count(None if None in column else sum(column)) for column in totals)])
    lines = ["Dry run: nothing is sent.", ""]
    if "settings" in planned:
        lines += [f"{place:3}. {own['command']}" for place, own in enumerate(planned["settings"], 1)]
        gates = " and ".join(f"{name} {limit:g}" for name, limit in planned["gates"].items() if limit is not None)
        lines += ["", f"Each is held to {gates}, and gets this load:" if gates else "Each gets this load:"]
    lines += grid(rows)
    if planned["open_ended"]:
        lines.append("That is the first step; the later ones depend on the results.")
    lines += ["", f"{request['method']} {request['url']}", *(f"{k}: {v}" for k, v in request["headers"].items())]
    return "\n".join([*lines, "", json.dumps(request["body"], indent=2, ensure_ascii=False)])


def transferred(added: Sequence[int], updated: Sequence[int], known: int, verb: str, place: str = "") -> str:
    ids = f": {', '.join(map(str, added))}" if added else ""
    sentences = [f"{verb} {plural(len(added), 'run')}{place}{ids}."]
    if updated:
        sentences.append(f"Brought up to date: run {', '.join(map(str, updated))}.")
    if known:
        sentences.append(f"{known} had been imported before.")
    return " ".join(sentences)
