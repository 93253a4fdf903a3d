"""Summaries and tables as plain text, 80 columns wide."""

import json
import time
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis import targets
from ..analysis.figures import PERCENTILES, Run, Search, Statistics, Throughput
from ..slo import Slo
from . import terminal
from .terminal import wrap

_LABEL, _MOST_GROUPS = 13, 30
THIN = "* too few requests to tell this percentile from the maximum"


def number(value: float | None, scale: float = 1.0) -> str:
    """At least three significant figures, and a dash for what was not measured."""
    if value is None:
        return "-"
    value *= scale
    decimals = next(d for d, least in ((0, 999.5), (1, 9.995), (2, 0.1), (3, 0)) if abs(value) >= least)
    return f"{value:,.{decimals if value else 0}f}"


def _count(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and value % 1 == 0 else number(value)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def clip(text: str | None, width: int) -> str:
    text = terminal.one_line(text or "-")
    if _width(text) <= width:
        return text
    text = text[:width]
    while _width(text) > width - 2:
        text = text[:-1]
    return text + ".."


def grid(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Aligned columns: those in `left` to the left, and the rest, which are numbers, to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= 80 else " "

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - _width(cell))
        return cell + space if index in left else space + cell

    return [gap.join(pad(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]


def level_name(concurrency: int | None, rate: float | None) -> str:
    streams = f"{concurrency or 'unknown'} stream{'s' * (concurrency != 1)}"
    return streams if rate is None else f"{rate:g} requests/s" + f" capped at {streams}" * bool(concurrency)


def _load(run: Run) -> str:
    achieved = f" asked, {number(run.achieved_rate)} achieved" * (run.rate is not None)
    return f"{level_name(run.concurrency, run.rate)}{achieved}; at most {run.peak_in_flight:,} in flight"


def _rates(rates: Throughput) -> str:
    tokens = f"{number(rates.output_tokens)} tokens/s out, {number(rates.input_tokens)} in"
    if rates.inputs is not None:
        tokens = f"{number(rates.inputs)} inputs/s, {number(rates.input_tokens)} tokens/s in"
    return f"{number(rates.requests)} requests/s, {tokens}"


def _verdict(run: Run) -> str:
    assert run.slo
    if run.slo.attainment is None:
        return "not judged"
    queue = ", and the queue kept growing" * run.slo.queue_growing
    met = f"{int(run.slo.attainment * 1000) / 10:g}% met them ({run.slo.required * 100:g}% must){queue}"
    if run.slo.statistics_missed:
        met = f"misses {', '.join(run.slo.statistics_missed)}"
    elif run.slo.passed and all(Slo.parse(text).statistic for text in run.slo.targets):
        return "pass"
    return f"{'pass' if run.slo.passed else 'FAIL'}: {met}"


def overview(run: Run) -> list[tuple[str, str]]:
    counts = run.requests
    outcome = f"{counts.ok:,} ok, {counts.failed:,} failed ({counts.failed / max(1, counts.sent):.1%})"
    outcome += f", {counts.cancelled:,} cancelled" * bool(counts.cancelled)
    outcome += f" in {number(run.duration)} s" * bool(run.duration)
    outcome += f", after {run.warmup_requests:,} for warm-up" * bool(run.warmup_requests)
    lines = [
        ("Target", f"{clip(run.model, 200)} at {run.url}"),
        ("Load", f"{_load(run)}; dataset {run.dataset}"),
        ("Requests", outcome),
    ]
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
        lines.append(("Cached", f"{told}; the workload allows {cache.allowed:.1%}, and the chat template's opening"))
    if calls := run.tool_calls:
        valid = f"{calls.valid:,} of {calls.calls:,} calls had valid JSON arguments"
        lines.append(("Tools", f"{calls.replies:,} of {counts.ok:,} replies called a tool; {valid}"))
    if run.server_metrics:
        sampled = [(name, v) for name, v in run.server_metrics.items() if any(v.values())]
        shown = (
            f"{n} +{_count(v['increase'])}" if "increase" in v else f"{n} up to {_count(v['max'])}" for n, v in sampled
        )
        lines.append(("Server", ", ".join(shown) or "every sample was zero"))
    if run.peak_gpu_memory:
        lines.append(("GPU memory", f"{number(run.peak_gpu_memory / 2**30)} GiB at its peak, cache included"))
    if run.slo:
        lines.append(("Targets", f"{', '.join(run.slo.targets)}: {_verdict(run)}"))
        lines.append(("Goodput", f"{number(run.goodput)} requests/s"))
    return lines


def percentile_rows(run: Run) -> list[list[str]]:
    thinks = run.time_to_answer not in (None, run.ttft)
    timed = {"TTFT": run.ttft, "Answer": run.time_to_answer if thinks else None, "ITL": run.itl, "TPOT": run.tpot}
    timed |= {"Latency": run.latency, "Delay": run.send_delay}
    columns: list[tuple[str, str, Statistics]] = [(name, "ms", values) for name, values in timed.items() if values]
    columns += [
        (name, "tokens", values)
        for name, values in (("In", run.prompt_tokens), ("Out", run.completion_tokens))
        if values
    ]
    if not columns:
        return []
    rows = [["", *(name for name, _, _ in columns)], ["", *(unit for _, unit, _ in columns)]]
    for stat in ("mean", "min", *(f"p{p}" for p in PERCENTILES), "max"):
        # A percentile means little unless at least one request lies beyond it.
        doubtful = stat[0] == "p" and int(stat[1:]) > 50 and run.requests.ok * (100 - int(stat[1:])) < 100
        cells = [number(getattr(v, stat), 1e3) if unit == "ms" else _count(getattr(v, stat)) for _, unit, v in columns]
        rows.append([stat + "*" * doubtful, *cells])
    return rows


def group_tables(run: Run) -> list[list[list[str]]]:
    """One for the turns, the models and the labels, each with two rows of heading."""
    tables = []
    for title, groups in (("Turn", run.by_turn), ("Model", run.by_model), ("Label", run.by_label)):
        rows = [[title, "OK", "Failed", "TTFT", "TTFT", "TPOT", "Latency", "In", "Cached", "Out"]]
        rows += [["", "", "", "p50 ms", "p99 ms", "p50 ms", "p50 ms", "mean", "mean", "mean"]]
        for group in groups[:_MOST_GROUPS]:
            times = [_median(group.ttft), _median(group.ttft, "p99"), _median(group.tpot), _median(group.latency)]
            sizes = [group.prompt_tokens, group.cached_tokens, group.completion_tokens]
            counts = [f"{group.requests.ok:,}", f"{group.requests.failed:,}"]
            name = group.name if len(group.name) <= 20 else f"..{group.name[-18:]}"  # adapters differ at the end
            rows.append([clip(name, 20), *counts, *times, *(f"{s.mean:,.0f}" if s else "-" for s in sizes)])
        rows += [[f"{len(groups) - _MOST_GROUPS} more in --json", *["-"] * 9]] * (len(groups) > _MOST_GROUPS)
        tables += [_without_blanks(rows)] * bool(groups)
    return tables


def _without_blanks(rows: list[list[str]]) -> list[list[str]]:
    """Without the columns in which nothing was measured."""
    columns = [column for column in zip(*rows, strict=True) if set(column[2:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]


def _single(run: Run) -> list[str]:
    name, reason = f" ({clip(run.name, 40)})" * bool(run.name), f", {run.stop_reason[:400]}" if run.stop_reason else ""
    lines = [wrap(f"Run {run.id}{name}: {run.status}{reason}", "  ", "")]
    lines += [wrap(text, " " * _LABEL, label.ljust(_LABEL)) for label, text in overview(run)]
    if rows := percentile_rows(run):
        lines += ["", *grid(rows), *[THIN] * any("*" in row[0] for row in rows)]
    lines += [line for rows in group_tables(run) for line in ["", *grid(rows)]]
    return lines + _doubts(run)


def _doubts(run: Run, prefix: str = "") -> list[str]:
    lines = [wrap(f"{prefix}{group.count:,} x {group.kind}: {group.example[:300]}", "  ", "") for group in run.failures]
    lines += [wrap(f"{prefix}{w.code}: {w.message}", "  ", "Warning: ") for w in run.warnings]
    return ["", *lines] if lines else []


def _median(values: Statistics | None, stat: str = "p50") -> str:
    return number(getattr(values, stat, None), 1e3)


def _level(concurrency: int | None, rate: float | None) -> str:
    return str(concurrency or "-") if rate is None else f"{rate:g}/s" + f"<={concurrency}" * bool(concurrency)


def step_rows(runs: Sequence[Run], search: Search | None) -> list[list[str]]:
    marks = {search.best_run: "best"} if search else dict.fromkeys(targets.knees(runs), "knee")
    sized = len({(run.input_tokens, run.output_tokens) for run in runs}) > 1
    judged = any(run.slo for run in runs)
    head = [("Run", ""), ("Load", ""), *[("In/out", "")] * sized, ("Fail", "%"), ("Req", "/s")]
    head += [("Out", "tok/s") if runs[0].generates else ("Inputs", "/s")]
    head += [
        ("TTFT", "p50 ms"),
        ("TTFT", "p99 ms"),
        ("TPOT", "p50 ms"),
        *[("Latency", "p50 ms")] * (not (sized and judged)),
    ]
    head += [*[("Met", "%")] * judged, ("", "")]
    rows = [list(line) for line in zip(*head, strict=True)]
    for run in runs:
        row = [
            str(run.id),
            _level(run.concurrency, run.rate),
            *[f"{run.input_tokens or '-'}/{run.output_tokens or '-'}"] * sized,
        ]
        row += [_count(100 * run.requests.failed / max(1, run.requests.sent))]
        row += [number(run.throughput.requests), number(run.throughput.inputs or run.throughput.output_tokens)]
        row += [
            _median(run.ttft),
            _median(run.ttft, "p99"),
            _median(run.tpot),
            *[_median(run.latency)] * (not (sized and judged)),
        ]
        met = run.slo.attainment if run.slo else None
        row += ["-" if met is None else f"{int(met * 1000) / 10:g}"] * judged
        missed = "FAIL" if run.slo and not run.slo.passed else ""
        rows.append([*row, run.status[:5] if run.status != "complete" else marks.get(run.id) or missed])
    return _without_blanks(rows)


def summary(runs: Sequence[Run], search: Search | None = None) -> str:
    if len(runs) == 1:
        lines = _single(runs[0])
    else:
        lines = [
            wrap(f"{clip(runs[0].model, 200)} at {runs[0].url}, dataset {runs[0].dataset}"),
            "",
            *grid(step_rows(runs, search), left=()),
        ]
        lines += ["`evalkit show RUN` gives one run in full."]
        # A search's probes are short on purpose, and all but the last two are left behind.
        shown = [
            run for run in runs if not search or run.id == search.best_run or run.warns("client_bound") or run.failures
        ]
        lines += [line for run in shown for line in _doubts(run, f"run {run.id}: ")]
    return "\n".join([*lines, "", wrap(search.message)] if search else lines)


def one_line(run: Run) -> str:
    verdict = "" if not run.slo else ", pass" if run.slo.passed else ", FAIL"
    figures = f"{number(run.throughput.output_tokens)} tok/s, TTFT {_median(run.ttft)} ms"
    if not run.generates:
        figures = f"{number(run.throughput.inputs)} inputs/s, latency {_median(run.latency)} ms"
    counts = f"{run.requests.ok:,} of {run.requests.sent:,} ok"
    return f"Run {run.id}, load {_level(run.concurrency, run.rate)}: {counts}, {figures}{verdict}"


def listing(runs: Sequence[Mapping[str, Any]]) -> str:
    rows = [["Run", "Started", "Name or model", "Status", "Load", "OK", "Tok/s", "TTFT ms"]]
    for run in runs:
        metrics = run["metrics"]
        rows.append([
            str(run["id"]),
            time.strftime("%m-%d %H:%M", time.localtime(run["started_at"])),
            clip(run["name"] or (run["model"] or "").rstrip("/").rpartition("/")[2], 18),
            run["status"],
            _level(run["concurrency"], run["rate"]),
            f"{metrics['requests.ok']:.0f}/{metrics['requests.sent']:.0f}",
            number(metrics.get("throughput.output_tokens")),
            number(metrics.get("ttft.p50"), 1e3),
        ])  # fmt: skip
    return "\n".join(grid(rows, left=(1, 2, 3)))


def plan(planned: Mapping[str, Any]) -> str:
    steps, request = planned["steps"], planned["request"]
    rows = [["Level", "Requests", "Seconds", "Warm-up", "Runs", "Tokens in", "Out, at most"]]
    keys = ("number", "duration", "warmup", "repeat", "input_tokens", "output_tokens")
    rows += [[step["level"], *(_count(step[key]) for key in keys)] for step in steps]
    if len(steps) > 1:
        totals = [[step[key] for step in steps] for key in keys[-2:]]
        rows.append(["Total", "", "", "", "", *(_count(None if None in column else sum(column)) for column in totals)])
    lines = ["Dry run: nothing is sent.", "", *grid(rows)]
    lines += ["That is the first step; the later ones depend on the results."] * planned["open_ended"]
    lines += ["", f"{request['method']} {request['url']}", *(f"{k}: {v}" for k, v in request["headers"].items())]
    return "\n".join([*lines, "", json.dumps(request["body"], indent=2, ensure_ascii=False)])
