"""A run's waits, errors and load, and its server's metrics, on one time axis."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...analysis.metrics import METRICS
from ...analysis.run_data import RunData
from ...analysis.timeline import Windows
from ...analysis.values import Floats
from ..cells import clock, work_unit
from ..spikes import server_unit
from .canvas import COLOURS, RED, as_label, new_figure

_LINES = {"p50": ("-", COLOURS[0]), "p99": ("-", COLOURS[1]), "max": (":", COLOURS[1]), "failed": ("-", RED)}
_CLOCK_FROM = 600  # seconds


class _Panel(NamedTuple):
    title: str
    lines: dict[str, Floats]


def _panels(stored: RunData, windows: Windows) -> list[_Panel]:
    series, found = windows.series, []
    for metric in [own for own in ("ttft", "itl") if getattr(stored.run, own)] or ["latency"]:
        lines = {stat: series[f"{metric}.{stat}"] * 1e3 for stat in ("p50", "p99", "max")}
        found.append(_Panel(f"{METRICS[metric].label} (ms)", lines))
    found.append(_Panel(work_unit(stored.run), {"": series["throughput.output_tokens"]}))
    load = {"in flight": series["in_flight"]} | ({"failed": series["errors"]} if series["errors"].any() else {})
    found.append(_Panel("requests", load))
    by_unit: dict[str, dict[str, Floats]] = {}
    for name, values in windows.server.items():
        label, scale, unit = server_unit(name)
        if unit and np.nan_to_num(values).any():
            by_unit.setdefault(unit, {})[as_label(label)] = values * scale
    return found + [_Panel(f"server ({unit})", lines) for unit, lines in by_unit.items()]


def over_time(stored: RunData, narrow: bool = False) -> Figure:
    if (windows := stored.windows) is None:
        return new_figure(1, 1, 1.5, narrow)[0]
    wanted = _panels(stored, windows)
    figure, panels = new_figure(len(wanted), 1, 0.5 + 1.3 * len(wanted), narrow, sharex=True)
    middles = windows.starts + windows.width / 2
    for panel, (title, lines) in zip(panels, wanted, strict=True):
        for index, (name, values) in enumerate(lines.items()):
            style, colour = _LINES.get(name, ("-", COLOURS[index % len(COLOURS)]))
            known = ~np.isnan(values)
            # A line breaks where nothing was measured, unless that is most of the time.
            drawn = known if known.mean() < 0.7 else np.ones_like(known)
            dots = {"marker": ".", "markersize": 3} if not known.all() else {}
            panel.plot(middles[drawn], values[drawn], style, color=colour, linewidth=1.3, label=name, **dots)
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
    if windows.starts[-1] >= _CLOCK_FROM:
        panels[-1].xaxis.set_major_locator(MaxNLocator(4 if narrow else 8, steps=[1, 1.2, 1.8, 3, 3.6, 6, 7.2, 9]))
        panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: clock(value)))
    panels[-1].set_xlabel("time into the run" if windows.starts[-1] >= _CLOCK_FROM else "seconds into the run")
    return figure
