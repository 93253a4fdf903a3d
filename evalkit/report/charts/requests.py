"""Charts of a run's requests. Each stays small however many there are."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ...analysis.explanation.stretches import stretches_of
from ...analysis.explanation.waits import spans
from ...analysis.load_names import load_name
from ...analysis.metrics import METRICS
from ...analysis.run_data import RunData
from ...analysis.timeline import origin
from ..cells import clock, tags_text
from ..colours import COLOURS, GREY, RED
from ..over_time import bars, line_colour, panels_of, server_panels
from .canvas import as_label, legend_below, new_figure

_MOST_BARS, _MOST_CURVES, _MOST_LABELLED_STAGES = 160, 16, 8  # more cannot be told apart
_CLOCK_FROM = 600  # seconds; a longer run's axis reads as a clock


def distributions(runs: Sequence[RunData]) -> Figure:
    """Draw the fraction of each run's waits at or under each time."""
    metrics = [m for m in ("ttft", "itl") if any(getattr(stored.run, m) for stored in runs)] + ["latency"]
    figure, panels = new_figure(1, len(metrics), 3.4, sharey=True)
    names = [
        as_label(" ".join(filter(None, [data.run.name, tags_text(data.run.tags)])) or f"run {data.run.id}")
        for data in runs
    ]
    fractions = np.concatenate([np.linspace(0, 0.98, 99), np.linspace(0.982, 1, 10)])
    for panel, metric in zip(panels, metrics, strict=True):
        least, most = np.inf, 0.0
        for index, stored in enumerate(runs[:_MOST_CURVES]):
            if len(values := stored.rows.ok.values(metric)):
                times = np.maximum(values.percentiles(fractions * 100) * 1e3, 0.01)
                least, most = min(least, times[2]), max(most, times[-1])
                name = names[index] if len(set(names)) > 1 else f"run {stored.run.id}"
                style = {"color": COLOURS[index % 8], "linestyle": "-" if index < 8 else "--"}
                panel.plot(times, fractions * 100, linewidth=1.3, label=f"{name}: {load_name(stored.run)}", **style)
        if most > 10 * least:
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if most < 300 * least else (1,)))
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.xaxis.set_minor_formatter(NullFormatter())
        panel.set_xlabel(f"{METRICS[metric].label} (ms)")
    panels[0].set_ylabel("at or under (%)")
    if panels[-1].lines:
        legend_below(figure, panels[-1])
    return figure


def requests(stored: RunData) -> Figure:
    """Draw a bar for each request, or for an even sample of them, with each wait in the colour of its cause."""
    figure, (panel,) = new_figure(1, 1, 4.2)
    is_sent = ~np.isnan(stored.rows["start_time"])
    step = max(1, -(-int(is_sent.sum()) // _MOST_BARS))
    if is_sent.any():
        drawn, zero = is_sent & ((is_sent.cumsum() - 1) % step == 0), origin(stored.rows)
        width = float(np.clip(170 / drawn.sum(), 1.1, 6))
        rows = stored.rows.where(drawn)
        for label, colour, seq, begins, ends in bars(rows, spans(stretches_of(stored.subject, drawn), rows.ok["seq"])):
            panel.hlines(seq, begins - zero, ends - zero, colour, linewidth=width, label=label)
        for line in panel.legend(frameon=False, fontsize=8, loc="upper left").get_lines():
            line.set_linewidth(5)
    panel.set(xlabel="seconds", ylabel=f"request (one in {step:,})" if step > 1 else "request")
    return figure


def _mark_stages(panels: Sequence[Axes], stored: RunData, zero: float) -> None:
    """Draw a line where each stage begins, and above the first panel's data a bar for each recovery."""
    if not len(dues := stored.rows.measured.arrivals.known("due_time")):
        return
    top, begin = panels[0].get_xaxis_transform(), dues.min() - zero
    for stage in stored.run.stages:
        for panel in panels:
            panel.axvline(begin + stage.start, color=GREY, linestyle="--", linewidth=0.8)
        if stage.recovery:
            end = begin + stage.start + stage.seconds
            panels[0].plot([end, end + stage.recovery], [0.97, 0.97], color=GREY, linewidth=3, transform=top)
            if len(stored.run.stages) <= _MOST_LABELLED_STAGES:
                panels[0].text(end + stage.recovery, 0.97, " recovery", color=GREY, fontsize=8, transform=top, va="top")


def over_time(stored: RunData, narrow: bool = False) -> Figure:
    """Draw a run's waits, errors and load, and its server's metrics, on one time axis."""
    if (windows := stored.windows) is None:
        return new_figure(1, 1, 1.5, narrow)[0]
    wanted = panels_of(stored.run, windows) + server_panels(windows)
    figure, panels = new_figure(len(wanted), 1, 0.5 + 1.3 * len(wanted), narrow, sharex=True)
    middles = windows.starts + windows.width / 2
    for panel, (title, lines, _) in zip(panels, wanted, strict=True):
        for index, (name, values) in enumerate(lines.items()):
            style, colour = ":" if name == "max" else "-", line_colour(name, index)
            known = ~np.isnan(values)
            # A line breaks where nothing was measured, unless that is most of the time.
            drawn = known if known.mean() < 0.7 else np.ones_like(known)
            dots = {"marker": ".", "markersize": 3} if not known.all() else {}
            label = name and as_label(name)
            panel.plot(middles[drawn], values[drawn], style, color=colour, linewidth=1.3, label=label, **dots)
        for spike in stored.spikes:
            panel.axvspan(spike.start, spike.end, color=RED, alpha=0.13, linewidth=0)
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold", pad=4)
        panel.set(ylim=(0, panel.get_ylim()[1] * 1.1), xlim=(0, windows.starts[-1] + windows.width))
        panel.yaxis.set_major_locator(MaxNLocator(4))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        if any(lines):
            beside_the_title = len(title) + sum(len(name) + 6 for name in lines) < (58 if narrow else 150)
            place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": len(lines)} if beside_the_title else {}
            panel.legend(
                frameon=False, fontsize=8, borderaxespad=0, borderpad=0.2, handlelength=1.4, columnspacing=1, **place
            )
    _mark_stages(panels, stored, windows.origin)
    if windows.starts[-1] >= _CLOCK_FROM:
        panels[-1].xaxis.set_major_locator(MaxNLocator(4 if narrow else 8, steps=[1, 1.2, 1.8, 3, 3.6, 6, 7.2, 9]))
        panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: clock(value)))
    panels[-1].set_xlabel("time into the run" if windows.starts[-1] >= _CLOCK_FROM else "seconds into the run")
    return figure
