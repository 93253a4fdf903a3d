"""Charts of what changed: between two sides, and over many commands."""

import time

import numpy as np
from matplotlib.figure import Figure

from ...analysis.comparison import Comparison
from ...analysis.comparison.gate import FAILURES
from ...analysis.comparison.shifts import Series as OverTime
from ...analysis.metrics import metric_of
from ..colours import COLOURS, GREY, RED
from .canvas import as_label, new_figure


def changes(comparison: Comparison) -> Figure:
    """Draw each change with its interval, against the threshold's band."""
    several = len(comparison.levels) > 1
    rows = [
        (f"{as_label(load.name)}: {name}" if several else name, change)
        for load in comparison.levels
        for name, change in load.metrics.items()
        if name != FAILURES and change.verdict and (name in comparison.gated or not several)
    ][:60]
    figure, (panel,) = new_figure(1, 1, 1 + 0.26 * len(rows))
    panel.axvspan(-100 * comparison.threshold, 100 * comparison.threshold, color=GREY, alpha=0.18, linewidth=0)
    for place, (_, change) in enumerate(rows):
        middle, low, high = np.minimum(np.array([change.change, change.low, change.high], float) * 100, 1000)
        colour = {"worse": RED, "better": COLOURS[2], "same": COLOURS[0]}.get(change.verdict or "", GREY)
        panel.plot([low, high], [place, place], color=colour, linewidth=2)
        panel.plot(middle, place, "o", color=colour)
    panel.set_yticks(range(len(rows)), [f"{name} ({change.verdict})" for name, change in rows], fontsize=9)
    panel.set(xlabel="change from the baseline (%)", ylim=(max(1, len(rows)) - 0.4, -0.6))
    return figure


def history(series: OverTime) -> Figure:
    """Draw a panel for each metric, from zero, so that noise looks small."""
    figure, panels = new_figure(len(series.metrics), 1, 0.6 + 1.4 * len(series.metrics), sharex=True)
    runs = [point.runs[0] for point in series.points]
    for panel, metric in zip(panels, series.metrics, strict=True):
        scale, unit = metric_of(metric).scale, metric_of(metric).unit_alone
        values = np.array([point.values[metric] for point in series.points], float) * scale
        panel.plot(values, "o-", color=COLOURS[0], markersize=4)
        for shift in (shift for shift in series.changes if shift.metric == metric):
            colour = RED if shift.verdict == "worse" else COLOURS[2]
            panel.axvline(runs.index(shift.run) - 0.5, color=colour, linestyle="--", linewidth=1)
        panel.set_title(f"{metric} ({unit})" if unit else metric, loc="left", fontsize=9)
        panel.set_ylim(0, 1.15 * np.nanmax(values) or 1)
    places = range(0, len(runs), -(-len(runs) // 12))
    days = (time.strftime("%m-%d", time.localtime(series.points[place].started_at)) for place in places)
    panels[-1].set_xticks(places, [f"run {runs[place]}\n{day}" for place, day in zip(places, days, strict=True)])
    return figure
