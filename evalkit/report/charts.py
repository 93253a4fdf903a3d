"""The matplotlib charts. Each stays small however many requests there are, and holds no text of a user's."""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..analysis import sweeps, timeline
from ..analysis.changes import Comparison
from ..analysis.gate import FAILURES
from ..analysis.history import Series as OverTime
from ..analysis.run import Run, Search, load_name
from ..analysis.run_data import RunData
from ..analysis.slo import Slo
from .history import unit_of

# Told apart with colour blindness, and legible on white and on black.
_COLOURS = ("#2f7ed8", "#e08214", "#1a9e77", "#c660a8", "#8a7ad6", "#a6761d", "#56b4e9", "#888888")
_RED, _GREY = "#dd4444", "#888888"
_INK = "#010203"  # becomes the page's own text colour
_MOST_BARS, _MOST_CURVES = 160, 16
Series = Mapping[str, Sequence[tuple[float, float]]]


class _Shown(Figure):
    """A notebook shows it without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def _figure(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, list[Any]]:
    figure = _Shown(figsize=(10, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color=_GREY, alpha=0.25, linewidth=0.5)
        panel.set_axisbelow(True)
    return figure, panels


def _name(run: Run) -> str:
    return f"run {run.id}: {load_name(run)}"


def _load(run: Run) -> str:
    if not run.rate:
        return str(run.concurrency or "")
    return f"{run.rate:g} conv/s" if run.conversations else f"{run.rate:g} req/s"


def _legend_beside(figure: Figure, panel: Any) -> None:
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)


def work(run: Run) -> float:
    return run.throughput.inputs or run.throughput.output_tokens or 0.0


def work_unit(run: Run) -> str:
    return "output tokens/s" if run.generates else "inputs/s"


def sweep(groups: Sequence[tuple[Sequence[Run], Search | None]]) -> Figure:
    """Throughput against latency, a line for each workload of each invocation, with its knee or its search's answer."""
    runs, marks = list[Run](), dict[int | None, str]()
    for own, search in groups:
        # A probe that ended early spent most of its time filling and draining.
        runs += [run for run in sweeps.last_tries(own) if not run.stop_reason] or own if search else own
        marks |= {search.best_run: " best"} if search else dict.fromkeys(sweeps.knees(own), " knee")
    slos = {slo.metric: slo for run in runs if run.slo for slo in map(Slo.parse, run.slo.targets)}
    metrics = [m for m in dict.fromkeys(["ttft", "tpot", "latency", *slos]) if any(getattr(r, m, None) for r in runs)]
    figure, panels = _figure(1, max(1, len(metrics)), 3.6)
    lines: dict[tuple[int, str | None], list[Run]] = {}
    for run in sorted(runs, key=sweeps.load_of):
        lines.setdefault((run.invocation_id, run.workload_hash), []).append(run)
    for panel, metric in zip(panels, metrics, strict=False):
        for line, colour in zip(lines.values(), cycle(_COLOURS)):
            line = [run for run in line if getattr(run, metric)]
            rates = [work(run) for run in line]
            whose = f", run {min(run.id for run in line)} on" if len(lines) > 1 and line else ""
            for stat, style in (("p50", "o-"), ("p99", ".:")):
                times = [getattr(getattr(run, metric), stat) * 1e3 for run in line]
                panel.plot(rates, times, style, color=colour, markersize=4, label=stat + whose)
            by_load = {_load(run): (run, rate) for run, rate in zip(line, rates, strict=True)}
            for load, (run, rate) in by_load.items():
                point = (rate, getattr(run, metric).p50 * 1e3)
                label = load + marks.get(run.id, "")
                if run.id in marks or panel is panels[0]:
                    panel.annotate(label, point, xytext=(5, -11), textcoords="offset points", fontsize=8)
                if run.id in marks:
                    panel.plot(*point, "o", markersize=12, markerfacecolor="none", color=colour)
        if metric in slos:
            panel.axhline(slos[metric].limit * 1e3, color=_RED, linewidth=1, linestyle="--", label="SLO")
        panel.update_datalim([(0, 0)])
        panel.margins(x=0.14, y=0.06)
        panel.autoscale_view()
        panel.set(xlabel=work_unit(runs[0]), ylabel=f"{metric} (ms)", xlim=0, ylim=0)
    if metrics:
        panels[0].legend(frameon=False, fontsize=8)
    return figure


def accuracy(runs: Sequence[Run]) -> Figure:
    """Each eval's score, with its interval, against its speed. A line joins the loads of an invocation."""
    figure, panels = _figure(1, 2, 3.4, sharey=True)
    lines: dict[tuple[int, str | None], list[tuple[Run, list[float]]]] = {}
    for run in sorted(runs, key=lambda run: (run.invocation_id, sweeps.load_of(run))):
        if (scored := run.accuracy) and scored.score is not None and run.latency:
            fractions = [100 * (fraction or 0) for fraction in (scored.score, scored.low, scored.high)]
            lines.setdefault((run.invocation_id, run.dataset), []).append((run, fractions))
    speeds: dict[str, Callable[[Any], float]] = {
        "requests/s": lambda run: run.throughput.requests,
        "median latency (ms)": lambda run: run.latency.p50 * 1e3,
    }
    for panel, (label, speed) in zip(panels, speeds.items(), strict=True):
        for line, colour in zip(lines.values(), cycle(_COLOURS)):
            places, (score, low, high) = [speed(run) for run, _ in line], np.array([s for _, s in line]).T
            style = {"fmt": "o-", "color": colour, "capsize": 3, "linewidth": 1}
            name = f"run {min(run.id for run, _ in line)}" + (" on" if len(line) > 1 else "")
            if len({task for _, task in lines}) > 1:
                name = f"{line[0][0].dataset}, {name}".replace("$", r"\$")
            panel.errorbar(places, score, [score - low, high - score], label=name, **style)
            for (run, _), place, height in zip(line, places, score, strict=True):
                panel.annotate(_load(run), (place, height), xytext=(5, 5), textcoords="offset points", fontsize=8)
        panel.set(xlabel=label, xlim=(0, panel.get_xlim()[1] * 1.1))
    panels[0].set_ylabel("score (%)")
    if lines:
        _legend_beside(figure, panels[0])
    return figure


def distributions(runs: Sequence[RunData]) -> Figure:
    """The fraction of values at or under each time."""
    metrics = [m for m in ("ttft", "itl") if any(getattr(stored.run, m) for stored in runs)] + ["latency"]
    figure, panels = _figure(1, len(metrics), 3.4, sharey=True)
    fractions = np.concatenate([np.linspace(0, 0.98, 99), np.linspace(0.982, 1, 10)])
    for panel, metric in zip(panels, metrics, strict=True):
        least, most = np.inf, 0.0
        for index, stored in enumerate(runs[:_MOST_CURVES]):
            if len(values := stored.rows.ok.values(metric)):
                times = np.maximum(values.percentiles(fractions * 100) * 1e3, 0.01)
                least, most = min(least, times[2]), max(most, times[-1])
                style = {"color": _COLOURS[index % 8], "linestyle": "-" if index < 8 else "--"}
                panel.plot(times, fractions * 100, linewidth=1.3, label=_name(stored.run), **style)
        if most > 10 * least:
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if most < 300 * least else (1,)))
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.xaxis.set_minor_formatter(NullFormatter())
        panel.set_xlabel(f"{metric} (ms)")
    panels[0].set_ylabel("at or under (%)")
    if panels[-1].lines:
        _legend_beside(figure, panels[-1])
    return figure


def requests(stored: RunData) -> Figure:
    """A bar for each request, or for an even sample of them."""
    figure, (panel,) = _figure(1, 1, 3.2)
    rows = stored.rows.where(~np.isnan(stored.rows["start_time"]))
    step = max(1, -(-len(rows) // _MOST_BARS))
    if len(rows):
        origin, rows = timeline.origin(rows), rows.where(np.arange(len(rows)) % step == 0)
        start, end, ok = rows["start_time"] - origin, rows["end_time"] - origin, rows["status"] == "ok"
        first, measured = np.where(np.isnan(rows["ttft"]), end, start + rows["ttft"]), ok & (rows["warmup"] == 0)
        for label, colour, chosen, left, right in (
            ("warm-up", _GREY, ok & ~measured, start, end),
            (
                "waiting to be sent",
                _COLOURS[3],
                measured & (rows["send_delay"] > 0.005),
                start - rows["send_delay"],
                start,
            ),
            ("to first output", _COLOURS[1], measured, start, first),
            ("streaming", _COLOURS[0], measured & (end > first), first, end),
            ("failed or cancelled", _RED, ~ok, start, end),
        ):
            if chosen.any():
                width = float(np.clip(140 / len(rows), 0.9, 6))
                panel.hlines(rows["seq"][chosen], left[chosen], right[chosen], colour, linewidth=width, label=label)
        panel.legend(frameon=False, fontsize=8, loc="lower right")
    panel.set(xlabel="seconds", ylabel=f"request (one in {step:,})" if step > 1 else "request")
    return figure


def over_time(stored: RunData, server: Series) -> Figure:
    """Throughput, requests in flight and the server's own figures, on one time axis."""
    groups: dict[str, list[str]] = {}
    for name, points in server.items():
        if any(value for _, value in points):
            groups.setdefault(name.partition("_")[0], []).append(name)
    figure, panels = _figure(2 + len(groups), 1, 0.6 + 1.35 * (2 + len(groups)), sharex=True)
    if line := timeline.timeline(stored.rows):
        panels[0].plot(line.seconds, line.output_tokens, color=_COLOURS[0])
        panels[1].plot(line.seconds, line.in_flight, color=_COLOURS[0])
        for panel, names in zip(panels[2:], groups.values(), strict=True):
            for name, colour in zip(names, cycle(_COLOURS[1:])):
                times, values = np.array(server[name][:: len(server[name]) // 400 + 1]).T
                panel.plot(times - timeline.origin(stored.rows), values, color=colour, label=name)
            panel.legend(frameon=False, fontsize=8, loc="upper left", ncols=4)
    for panel, label in zip(panels, [work_unit(stored.run), "in flight", *["server"] * len(groups)], strict=True):
        panel.set(ylabel=label, ylim=(0, panel.get_ylim()[1] * 1.2))
    panels[-1].set_xlabel("seconds")
    return figure


def changes(comparison: Comparison) -> Figure:
    """Each change with its interval, against the threshold's band."""
    several = len(comparison.levels) > 1
    found = [
        (
            f"{load_name(level)}{' (a class)' if level.traffic_class else ''}: {name}" if several else name,
            change.change,
            change.low,
            change.high,
            change.verdict,
        )
        for level in comparison.levels
        for name, change in level.metrics.items()
        if name != FAILURES and change.verdict and (name in comparison.gated or not several)
    ][:60]
    figure, (panel,) = _figure(1, 1, 1 + 0.26 * len(found))
    panel.axvspan(-100 * comparison.threshold, 100 * comparison.threshold, color=_GREY, alpha=0.18, linewidth=0)
    for place, (_, *numbers, verdict) in enumerate(found):
        middle, low, high = np.minimum(np.array(numbers, float) * 100, 1000)
        colour = {"worse": _RED, "better": _COLOURS[2], "same": _COLOURS[0]}.get(verdict or "", _GREY)
        panel.plot([low, high], [place, place], color=colour, linewidth=2)
        panel.plot(middle, place, "o", color=colour)
    panel.set_yticks(range(len(found)), [f"{name} ({verdict})" for name, *_, verdict in found], fontsize=9)
    panel.set(xlabel="change from the baseline (%)", ylim=(max(1, len(found)) - 0.4, -0.6))
    return figure


def history(series: OverTime) -> Figure:
    """A panel for each metric, from zero, so that noise looks small."""
    figure, panels = _figure(len(series.metrics), 1, 0.6 + 1.4 * len(series.metrics), sharex=True)
    runs = [point.runs[0] for point in series.points]
    for panel, metric in zip(panels, series.metrics, strict=True):
        scale, unit = unit_of(metric)
        values = np.array([point.values[metric] for point in series.points], float) * scale
        panel.plot(values, "o-", color=_COLOURS[0], markersize=4)
        for shift in (shift for shift in series.changes if shift.metric == metric):
            colour = _RED if shift.verdict == "worse" else _COLOURS[2]
            panel.axvline(runs.index(shift.run) - 0.5, color=colour, linestyle="--", linewidth=1)
        panel.set_title(f"{metric} ({unit})", loc="left", fontsize=9)
        panel.set_ylim(0, 1.15 * np.nanmax(values) or 1)
    places = range(0, len(runs), -(-len(runs) // 12))
    days = (time.strftime("%m-%d", time.localtime(series.points[place].started_at)) for place in places)
    panels[-1].set_xticks(places, [f"run {runs[place]}\n{day}" for place, day in zip(places, days, strict=True)])
    return figure


def as_svg(figure: Figure) -> str:
    """A chart for a page: transparent, and in the page's own text colour, so that it suits light and dark."""
    for panel in figure.axes:
        panel.tick_params(which="both", colors=_INK)
        panel.spines[:].set_color(_INK)
    for text in figure.findobj(matplotlib.text.Text):
        text.set_color(_INK)
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + file.getvalue().partition("<svg")[2].replace(_INK, "currentColor")
