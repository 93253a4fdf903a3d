"""Charts in which each run is a point, and a line joins the loads of one set."""

from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ...analysis.capacity import capacity_at_load, knees, last_tries, load_of
from ...analysis.metrics import METRICS
from ...analysis.run import Run
from ...analysis.slo import Slo
from ..cells import load_cell, short_unit, shown_throughput, throughput_unit
from ..colours import COLOURS, GREY, RED
from ..presentation import Curve
from .canvas import Label, as_label, from_zero, legend_below, new_figure, place_labels

_MARKERS = "osD^vP"
_FAR_LONGER = 5  # times a run's requests


def _with_true_throughput(runs: Sequence[Run]) -> list[Run]:
    """Return runs by their loads, without the probes that failed at once, which mostly filled and drained."""
    kept = [run for run in runs if run.passed or run.steady_throughput or not run.stop_reason]
    return sorted(kept or runs, key=load_of)


def _stopped_early(curves: Sequence[Curve], drawn: Sequence[Run]) -> list[Run]:
    """Return the probes that failed early. Their latencies show why a search stopped where it did."""
    tried = [run for curve in curves if curve.search for run in last_tries(curve.runs)]
    return [run for run in tried if run.slo and not run.slo.passed and run not in drawn]


def _load(run: Run) -> str:
    if run.stages:
        return load_cell(run.concurrency, run.rate, is_staged=True)
    return f"{run.rate:g} {short_unit(run)}" if run.rate else str(run.concurrency or "")


def _lines(curves: Sequence[Curve]) -> list[tuple[str, list[Run]]]:
    """Return a line for each workload of each curve, with its name."""
    lines = []
    for curve in curves:
        by_workload: dict[tuple[Any, ...], list[Run]] = {}
        for run in _with_true_throughput(last_tries(curve.runs) if curve.search else curve.runs):
            by_workload.setdefault((run.dataset, run.input_tokens, run.output_tokens), []).append(run)
        for (dataset, tokens_in, tokens_out), runs in by_workload.items():
            parts = [curve.name] if len(curves) > 1 or len(by_workload) == 1 else []
            if len({key[0] for key in by_workload}) > 1:
                parts.append(str(dataset))
            elif len(by_workload) > 1:
                parts.append(f"{tokens_in or '-'} in, {tokens_out or '-'} out")
            lines.append((as_label(", ".join(parts)), runs))
    return lines


def _on_a_searchs_line(runs: Sequence[Run]) -> list[Run]:
    """Return those of a search's runs, in order of load, that its line joins. The others are only points.

    A short probe's results are partly chance. So the line never turns back, and skips one that seemed to do well above
    a far longer run.
    """
    joined: list[Run] = []
    for run in runs:
        is_outweighed = any(lighter.requests.sent >= _FAR_LONGER * run.requests.sent for lighter in joined)
        turns_back = bool(joined) and shown_throughput(run) < shown_throughput(joined[-1])
        if not (turns_back or (is_outweighed and not (run.slo and run.slo.missed))):
            joined.append(run)
    return joined


def _ring(panel: Any, point: tuple[float, float], colour: str) -> None:
    panel.scatter(*point, s=170, facecolors="none", edgecolors=colour, linewidths=1.3)


def _slos_of_all_requests(run: Run) -> list[Slo]:
    """Return the SLOs that every class has, since the chart's lines cover all classes together."""
    if not run.slo_results:
        return []
    limits = [[outcome.slo for outcome in result.by_slo] for result in run.slo_results.values()]
    return [slo for slo in limits[0] if all(slo in others for others in limits)]


def sweep(curves: Sequence[Curve], narrow: bool = False) -> Figure:
    """Draw latency against throughput, with each knee or each search's answer."""
    marks: dict[int | None, str] = {}
    for curve in curves:
        marks |= {curve.search.best_run: " best"} if curve.search else dict.fromkeys(knees(curve.runs), " knee")
    lines = _lines(curves)
    runs = [run for _, line in lines for run in line]
    stopped = _stopped_early(curves, runs)
    slos = {slo.metric: slo for run in runs for slo in _slos_of_all_requests(run)}
    metrics = [m for m in dict.fromkeys(["ttft", "tpot", "latency", *slos]) if any(getattr(r, m, None) for r in runs)]
    figure, panels = new_figure(1, max(1, len(metrics)), 3.4, narrow)
    labels: list[Label] = []
    for panel, metric in zip(panels, metrics, strict=False):
        for (name, line), colour in zip(lines, cycle(COLOURS)):
            line = [run for run in line if getattr(run, metric)]
            joined = _on_a_searchs_line(line) if any(curve.search for curve in curves) else line
            for stat, marker, dashes in (("p50", "o", "-"), ("p99", ".", ":")):
                points = {run.id: (shown_throughput(run), getattr(getattr(run, metric), stat) * 1e3) for run in line}
                label = f"{name}: {stat}" if len(lines) > 1 else stat
                style = {"color": colour, "marker": marker, "markersize": 4}
                on_line = [points.pop(run.id) for run in joined]
                panel.plot(*np.reshape(on_line, (-1, 2)).T, linestyle=dashes, label=label, **style)
                panel.plot(*np.reshape(list(points.values()), (-1, 2)).T, linestyle="", **style)
            for load, run in {_load(run): run for run in line}.items():
                point = (shown_throughput(run), getattr(run, metric).p50 * 1e3)
                if run.id in marks:
                    _ring(panel, point, colour)
                    labels.insert(0, Label(panel, load + marks[run.id], point))
                elif panel is panels[0]:
                    labels.append(Label(panel, load, point))
        for run in stopped:
            if values := getattr(run, metric):
                point = (shown_throughput(run), values.p99 * 1e3)
                panel.plot(*point, "x", color=RED, markersize=5, label="p99 of a probe that failed early")
                if panel is panels[0]:
                    labels.append(Label(panel, _load(run), point))
        if metric in slos:
            panel.axhline(slos[metric].limit * 1e3, color=RED, linewidth=1, linestyle="--", label="SLO")
        from_zero(panel)
        panel.set(xlabel=throughput_unit(runs[0]), ylabel=f"{METRICS[metric].label} (ms)")
    legend_below(figure, *panels)
    place_labels(figure, labels)
    return figure


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return those that no other point beats on both axes, from left to right."""
    front: list[tuple[float, float]] = []
    for point in sorted(points, reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front[::-1]


def pareto(curves: Sequence[Curve], narrow: bool = False) -> Figure:
    """Draw throughput against each user's speed. Without streaming, both are in requests."""
    figure, (panel,) = new_figure(1, 1, 4.0, narrow)
    per_token = all(run.tpot and run.tpot.p50 for curve in curves for run in curve.runs if run.latency)
    labels: list[Label] = []
    eligible = []
    for index, curve in enumerate(curves):
        colour, marker = COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)]
        runs = [run for run in _with_true_throughput(last_tries(curve.runs)) if run.latency and run.throughput.requests]
        points = [_point(run, curve, per_token) for run in runs]
        name = as_label(curve.name, 36 if narrow else 60) + (" (rejected)" if curve.rejected else "")
        style = {"color": colour, "marker": marker, "markersize": 6}
        if points:
            panel.plot(*np.transpose(points), ":" if curve.rejected else "-", linewidth=1, label=name, **style)
        for run, point in zip(runs, points, strict=True):
            if not run.passed:
                panel.plot(*point, linestyle="", **style | {"color": "white", "markeredgecolor": colour})
            elif not curve.rejected:
                eligible.append(point)
            if run.id == curve.answer:
                _ring(panel, point, colour)
                labels.insert(0, Label(panel, f"{_load(run)}, best", point))
            else:
                labels.append(Label(panel, _load(run), point))
    if front := pareto_front(eligible):
        style = {"color": GREY, "linewidth": 9, "alpha": 0.3, "solid_capstyle": "round", "zorder": 1}
        panel.plot(*zip(front[0], *front, strict=True), label="Pareto front", **style)
    from_zero(panel)
    unit = "output tokens/s" if per_token else "requests/s"
    panel.set(xlabel=f"{unit} for each user (median)", ylabel=f"{unit} for each GPU")
    legend_below(figure, panel)
    place_labels(figure, labels)
    return figure


def _point(run: Run, curve: Curve, per_token: bool) -> tuple[float, float]:
    runs = [one for one in curve.runs if one.id in curve.rounds and load_of(one) == load_of(run)] or [run]
    rates = capacity_at_load(runs, searched=bool(curve.search) and run.passed)
    if per_token:
        return fmean(1 / one.tpot.p50 for one in runs if one.tpot), (rates.output_tokens or 0) / curve.gpus
    return fmean(1 / max(one.latency.p50, 1e-9) for one in runs if one.latency), rates.requests / curve.gpus


def accuracy(curves: Sequence[Curve], narrow: bool = False) -> Figure:
    """Draw each eval's score, with its interval, against its speed."""
    figure, panels = new_figure(1, 2, 3.4, narrow, sharey=True)
    speeds: dict[str, Callable[[Any], float]] = {
        "requests/s": lambda run: run.throughput.requests or 0.0,
        "median latency (ms)": lambda run: run.latency.p50 * 1e3,
    }
    labels = []
    for panel, (label, speed) in zip(panels, speeds.items(), strict=True):
        for (name, line), colour in zip(_lines(curves), cycle(COLOURS)):
            scored = [(run, of) for run in line if (of := run.accuracy) and of.score is not None and run.latency]
            if not scored:
                continue
            places = [speed(run) for run, _ in scored]
            score, low, high = 100 * np.array([[of.score, of.low or 0, of.high or 0] for _, of in scored]).T
            errors = np.array([score - low, high - score]).clip(0)
            panel.errorbar(places, score, errors, label=name, fmt="o-", color=colour, capsize=3, linewidth=1)
            labels += [Label(panel, _load(run), (x, y)) for (run, _), x, y in zip(scored, places, score, strict=True)]
        panel.set(xlabel=label, ylabel="score (%)", xlim=(0, panel.get_xlim()[1] * 1.1))
    legend_below(figure, panels[0])
    place_labels(figure, labels)
    return figure
