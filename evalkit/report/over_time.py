"""What the charts of a run over time show, whichever library draws them: the panels, and the requests' bars."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..analysis.causes import CAUSES
from ..analysis.explanation.waits import Spans
from ..analysis.metrics import METRICS
from ..analysis.rows import Rows
from ..analysis.run import Run
from ..analysis.timeline import Windows
from ..analysis.values import Floats
from .cells import throughput_unit
from .colours import CAUSE_COLOURS, COLOURS, GREY, RED
from .explanation import LABELS

_MOST_SPANS = 4000  # gaps that are drawn in the colour of their cause, the longest first
_UNDIVIDED = "#9fb0b5"
_LINE_COLOURS = {"p50": COLOURS[0], "p99": COLOURS[1], "max": COLOURS[1], "failed": RED}
# For each of a server's metrics, the factor to what is shown, and its unit. One without a unit is not shown.
_SERVER_UNITS = {
    **dict.fromkeys(["requests_running", "requests_waiting"], (1.0, "requests")),
    **dict.fromkeys(["cache_usage", "gpu_utilization", "spec_acceptance"], (100.0, "%")),
    **dict.fromkeys(["tokens_in", "prefix_hits", "prefix_queries"], (1.0, "prompt tokens/s")),
    **dict.fromkeys(["tokens_out", "spec_drafted", "spec_accepted"], (1.0, "output tokens/s")),
    "spec_drafts": (1.0, ""),  # the others say it better
    "spec_length": (1.0, "tokens a step"),
    "gpu_power": (1.0, "W"),
    "gpu_memory": (2.0**-30, "GiB"),
}


class Panel(NamedTuple):
    """Lines that share a unit, each with a value for each window."""

    title: str
    lines: dict[str, Floats]
    wait: str | None = None  # the metric, if they are of one


def panels_of(run: Run, windows: Windows) -> list[Panel]:
    """Return the panels of a run's waits, throughput and load."""
    series, panels = windows.series, []
    for metric in [name for name in ("ttft", "itl") if getattr(run, name)] or ["latency"] * bool(run.latency):
        lines = {stat: series[f"{metric}.{stat}"] * 1e3 for stat in ("p50", "p99", "max")}
        panels.append(Panel(f"{METRICS[metric].label} (ms)", lines, metric))
    panels.append(Panel(throughput_unit(run), {"": series["throughput.output_tokens"]}))
    load = {"in flight": series["in_flight"]} | ({"failed": series["errors"]} if series["errors"].any() else {})
    return [*panels, Panel("requests", load)]


def server_panels(windows: Windows) -> list[Panel]:
    """Return a panel for each unit of the server's own metrics."""
    by_unit: dict[str, dict[str, Floats]] = {}
    for name, values in windows.server.items():
        metric = name.removeprefix("server.").removesuffix("_per_second")
        scale, unit = _SERVER_UNITS.get(metric, (1.0, "per second" if name.endswith("_per_second") else "value"))
        if unit and np.nan_to_num(values).any():
            by_unit.setdefault(unit, {})[metric] = values * scale
    return [Panel(f"server ({unit})", lines) for unit, lines in by_unit.items()]


def line_colour(name: str, index: int) -> str:
    """Return the colour of a panel's line."""
    return _LINE_COLOURS.get(name, COLOURS[index % len(COLOURS)])


class Bars(NamedTuple):
    """The parts of requests that have one colour. Times are Unix times."""

    label: str
    colour: str
    seq: Floats
    begins: Floats
    ends: Floats


def bars(rows: Rows, waits: Spans | None) -> Iterator[Bars]:
    """Yield each kind of bar that some requests have, the lowest layer first. Without `waits`, none names a cause."""
    seq, start, end, ok = rows["seq"], rows["start_time"], rows["end_time"], rows["status"] == "ok"
    first, measured = np.where(np.isnan(rows["ttft"]), end, start + rows["ttft"]), ok & (rows["warmup"] == 0)
    failed, whole = rows["status"] == "failed", np.array([seq, start, end])
    before, after = np.array([seq, start, first]), np.array([seq, first, end])[:, measured & (end > first)]
    layers = [
        ("warm-up or cool-down", f"{GREY}70", whole[:, ~failed & (rows["warmup"] == 1)]),
        ("cut short, or replayed", f"{RED}70", whole[:, ~failed & ~ok & (rows["warmup"] == 0)]),
        ("failed", RED, whole[:, failed]),
    ]
    if waits is None:
        layers += [("streaming", CAUSE_COLOURS["batch"], after), ("waiting", COLOURS[0], before[:, measured])]
    else:
        is_divided = np.isin(after[0], waits.with_gaps)
        layers.append(("streaming, with no gaps to show why", _UNDIVIDED, after[:, ~is_divided]))
        plain = {
            "batch": after[:, is_divided],
            "client": np.array([seq, start - rows["send_delay"], start])[:, measured & (rows["send_delay"] > 0.005)],
            "unexplained": before[:, measured & ~np.isin(seq, waits.seq)],
        }
        # A first token's wait has no bar beneath it, so only gaps may be left out.
        is_gap = waits.ends > first[np.searchsorted(seq, waits.seq)] + 1e-4
        longest = np.argsort(np.where(is_gap, waits.begins - waits.ends, -np.inf))[: (~is_gap).sum() + _MOST_SPANS]
        for cause, colour in CAUSE_COLOURS.items():
            parts = np.array(waits[:3])[:, longest[waits.causes[longest] == CAUSES.index(cause)]]
            layers.append((LABELS[cause], colour, np.hstack([plain.get(cause, np.empty((3, 0))), parts])))
    return (Bars(label, colour, *parts) for label, colour, parts in layers if parts.size)
