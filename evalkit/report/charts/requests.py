"""Charts of a run's requests. Each stays small however many there are."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ...analysis.metrics import METRICS
from ...analysis.run import load_name
from ...analysis.run_data import RunData
from ...analysis.timeline import origin
from ..cells import tags_text
from .canvas import COLOURS, GREY, RED, as_label, legend_below, new_figure

_MOST_BARS, _MOST_CURVES = 160, 16


def distributions(runs: Sequence[RunData]) -> Figure:
    """The fraction of values at or under each time."""
    metrics = [m for m in ("ttft", "itl") if any(getattr(stored.run, m) for stored in runs)] + ["latency"]
    figure, panels = new_figure(1, len(metrics), 3.4, sharey=True)
    names = [
        as_label(" ".join(filter(None, [own.run.name, tags_text(own.run.tags)])) or f"run {own.run.id}") for own in runs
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
    """A bar for each request, or for an even sample of them."""
    figure, (panel,) = new_figure(1, 1, 3.2)
    rows = stored.rows.where(~np.isnan(stored.rows["start_time"]))
    step = max(1, -(-len(rows) // _MOST_BARS))
    if len(rows):
        zero, rows = origin(rows), rows.where(np.arange(len(rows)) % step == 0)
        start, end, ok = rows["start_time"] - zero, rows["end_time"] - zero, rows["status"] == "ok"
        first, measured = np.where(np.isnan(rows["ttft"]), end, start + rows["ttft"]), ok & (rows["warmup"] == 0)
        for label, colour, chosen, left, right in (
            ("warm-up", GREY, ok & ~measured, start, end),
            (
                "waiting to be sent",
                COLOURS[3],
                measured & (rows["send_delay"] > 0.005),
                start - rows["send_delay"],
                start,
            ),
            ("to first output", COLOURS[1], measured, start, first),
            ("streaming", COLOURS[0], measured & (end > first), first, end),
            ("failed or cancelled", RED, ~ok, start, end),
        ):
            if chosen.any():
                width = float(np.clip(140 / len(rows), 0.9, 6))
                panel.hlines(rows["seq"][chosen], left[chosen], right[chosen], colour, linewidth=width, label=label)
        panel.legend(frameon=False, fontsize=8, loc="lower right")
    panel.set(xlabel="seconds", ylabel=f"request (one in {step:,})" if step > 1 else "request")
    return figure
