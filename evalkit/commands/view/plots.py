"""The charts that zoom, as Plotly's JSON. Plotly reads a few tags in any text, so every text is escaped."""

import heapq
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import numpy as np

from ...analysis.explanation.waits import Spans
from ...analysis.rows import Rows
from ...analysis.timeline import Axis, Spike
from ...analysis.values import Floats
from ...report.cells import number
from ...report.colours import CAUSE_COLOURS, GREY, RED
from ...report.explanation import LABELS
from ...report.over_time import Panel, bars, line_colour

Figure = dict[str, Any]
_MARGIN = {"l": 52, "r": 12, "t": 4, "b": 38}
_SECONDS = {"tickformat": ",~f", "ticksuffix": " s", "hoverformat": ",.3~f", "zeroline": False}
_SECONDS |= {"ticklabelstandoff": 6}
_VALUES = {"fixedrange": True, "nticks": 4, "tickformat": ",~f", "hoverformat": ",.4~r"}
_LEGEND = {"orientation": "h", "x": 1, "xanchor": "right", "yanchor": "top", "maxheight": 60}
_HEADING = {"xref": "paper", "yref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
_PANEL, _TITLE, _LINE = 72, 32, 16  # pixels
_BESIDE = 24  # characters of a title and its legend
_LANE, _LEAST_HEIGHT, _MOST_HEIGHT = 18, 90, 460
_OUTLINED = 300  # bars; between more, a line would hide them
_THINNEST = 1 / 400  # of the view, for a bar that stands for a slow request among many


def _boxes(left: Floats, right: Floats, bottom: Floats, top: Floats, colour: str) -> Figure:
    """Return many boxes as one shape, which is drawn far sooner than as many bars."""
    corners = zip(left.tolist(), bottom.tolist(), right.tolist(), top.tolist(), strict=True)
    path = "".join(f"M{x:.6f},{y:.3f}H{to_x:.6f}V{to_y:.3f}H{x:.6f}Z" for x, y, to_x, to_y in corners)
    shape = {"type": "path", "path": path, "fillcolor": colour, "fillrule": "nonzero"}
    return shape | {"line": {"width": 0}, "layer": "between"}


def over_time(
    panels: Sequence[Panel],
    axis: Axis,
    view: tuple[float, float],
    spikes: Sequence[Spike],
    stages: Sequence[float],
    address: Callable[[Panel], str],
    whole_until: float | None = None,
) -> Figure:
    """Return some panels on one time axis. A click on a window leads to a panel's `address`, with that window."""
    edges = axis.edges(axis.between(*view))
    middles, limits = (edges[:-1] + edges[1:]) / 2, np.column_stack([edges[:-1], edges[1:]]).round(6)
    # A long legend gets a line of its own, or on a phone it would cover the title.
    above = _TITLE + _LINE * any(len("".join([panel.title, *panel.lines])) > _BESIDE for panel in panels)
    height = len(panels) * (_PANEL + above)
    layout: Figure = {"height": height + _MARGIN["t"] + _MARGIN["b"], "margin": _MARGIN, "annotations": []}
    layout |= {"hovermode": "x unified", "hoverdistance": -1, "showlegend": True}
    layout["xaxis"] = {"range": view, "anchor": "free", "position": 0} | _SECONDS
    traces = []
    for place, panel in enumerate(panels):
        suffix, top = str(place + 1) if place else "", 1 - (place * (_PANEL + above) + above) / height
        layout[f"yaxis{suffix}"] = {"domain": [max(0, top - _PANEL / height), top], "rangemode": "tozero"} | _VALUES
        layout[f"legend{suffix}"] = {"y": top + (_TITLE - 4) / height} | _LEGEND
        title = {"text": f"<b>{escape(panel.title)}</b>", "y": top + (above - _TITLE + 2) / height}
        layout["annotations"].append(title | _HEADING)
        for index, (name, values) in enumerate(panel.lines.items()):
            known = ~np.isnan(values)
            line = {"color": line_colour(name, index), "width": 1.5, "dash": "dot" if name == "max" else "solid"}
            trace = {"x": middles, "y": values, "yaxis": f"y{suffix}", "legend": f"legend{suffix}", "line": line}
            trace |= {"name": escape(name or panel.title), "showlegend": bool(name), "marker": {"size": 4}}
            # A line breaks where nothing was measured, unless that is most of the time.
            trace |= {"mode": "lines" if known.all() and len(known) > 1 else "lines+markers"}
            traces.append(trace | {"connectgaps": known.mean() < 0.7, "customdata": limits, "meta": address(panel)})
    across = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shaded = {"type": "rect", "fillcolor": RED, "opacity": 0.13, "line": {"width": 0}} | across
    dashed = {"type": "line", "line": {"color": GREY, "width": 1, "dash": "dash"}} | across
    layout["shapes"] = [shaded | {"x0": spike.start, "x1": spike.end} for spike in spikes]
    layout["shapes"] += [dashed | {"x0": start, "x1": start} for start in stages]
    if whole_until is not None:
        layout["shapes"].append(shaded | {"x0": whole_until, "x1": axis.span, "fillcolor": GREY, "opacity": 0.2})
    return {"data": traces, "layout": layout, "legend": []}


def _lanes(begins: Floats, ends: Floats) -> Floats:
    """Return a lane for each request, the lowest that is free, so that a column has what ran together."""
    lanes, free, taken = np.zeros(len(begins)), list[int](), list[tuple[float, int]]()
    for index in np.argsort(begins, kind="stable").tolist():
        while taken and taken[0][0] <= begins[index]:
            heapq.heappush(free, heapq.heappop(taken)[1])
        lanes[index] = lane = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (ends[index], lane))
    return lanes


def _hover(rows: Rows) -> list[str]:
    names = ("seq", "ttft", "max_itl", "latency", "prompt_tokens", "completion_tokens", "status")
    texts = []
    for seq, *waits, tokens_in, tokens_out, status in zip(*(rows[name].tolist() for name in names), strict=True):
        times = zip(("TTFT", "longest gap", "latency"), waits, strict=True)
        lines = [f"<b>Request {seq:.0f}</b>" + (f", {escape(status)}" if status != "ok" else "")]
        lines.append(", ".join(f"{name} {number(wait, 1e3)} ms" for name, wait in times if wait == wait))
        lines.append(
            ", ".join(f"{n:,.0f} tokens {way}" for n, way in ((tokens_in, "in"), (tokens_out, "out")) if n == n)
        )
        texts.append("<br>".join(filter(None, lines)))
    return texts


def timeline(
    rows: Rows, waits: Spans | None, origin: float, view: tuple[float, float], address: str, marked: int | None = None
) -> Figure:
    """Return a bar for each of some requests. A click on one leads to `address`, with its `seq` at the end."""
    seq, layers = rows["seq"], list(bars(rows, waits))
    begins, ends = rows["start_time"] - origin, rows["end_time"] - origin
    for layer in layers:
        np.minimum.at(begins, np.searchsorted(seq, layer.seq), layer.begins - origin)
    thinnest = (view[1] - view[0]) * _THINNEST
    lanes = _lanes(begins, ends := np.maximum(ends, begins + thinnest))
    shapes = []
    for layer in layers:
        places, left, right = np.searchsorted(seq, layer.seq), layer.begins - origin, layer.ends - origin
        # A request that is too short to see is drawn wider, with its parts in proportion.
        scale = ((ends - begins) / np.maximum(rows["end_time"] - origin - begins, 1e-9))[places]
        left, right = (begins[places] + (times - begins[places]) * scale for times in (left, right))
        shapes.append(_boxes(left, right, lanes[places] - 0.4, lanes[places] + 0.4, layer.colour))
    count = int(lanes.max(initial=0)) + 1
    outline = {"color": "#8880", "line": {"width": 1.5 * (len(rows) <= _OUTLINED and count * _LANE < 3 * _MOST_HEIGHT)}}
    outlines = {"type": "bar", "orientation": "h", "base": begins, "x": ends - begins, "y": lanes, "width": 0.8}
    outlines |= {"marker": outline, "hovertext": _hover(rows), "hoverinfo": "text", "customdata": seq, "meta": address}
    layout: Figure = {"margin": _MARGIN, "showlegend": False, "hovermode": "closest", "barmode": "overlay"}
    layout["height"] = int(np.clip(count * _LANE, _LEAST_HEIGHT, _MOST_HEIGHT)) + _MARGIN["t"] + _MARGIN["b"]
    layout["xaxis"] = {"range": view} | _SECONDS
    layout["yaxis"] = {"range": [-0.6, max(count, _LEAST_HEIGHT / _LANE) - 0.4], "visible": False, "fixedrange": True}
    layout["shapes"] = shapes + [
        {"type": "rect", "x0": begins[at], "x1": ends[at], "y0": lanes[at] - 0.5, "y1": lanes[at] + 0.5}
        | {"line": {"width": 2}}
        for at in np.flatnonzero(seq == marked).tolist()
    ]
    return {"data": [outlines], "layout": layout, "legend": [(layer.label, layer.colour) for layer in layers]}


def gaps(seconds: Floats, causes: Sequence[str]) -> Figure:
    """Return a bar for each gap of a reply, in the colour of its cause if the `causes` are known."""
    places, heights, names = np.arange(1.0, len(seconds) + 1), seconds * 1e3, np.array(causes or [""] * len(seconds))
    colours = {name: colour for name, colour in (CAUSE_COLOURS | {"": GREY}).items() if name in names}
    shapes = []
    for name, colour in colours.items():
        half = max(0.42, len(seconds) * _THINNEST / 2 * (name not in ("batch", "")))  # or one long gap would not show
        at, tops = places[names == name], heights[names == name]
        shapes.append(_boxes(at - half, at + half, np.zeros(len(at)), tops, colour))
    hover = "Gap %{x}: %{y:,.4~r} ms<br>%{text}<extra></extra>"
    text = [LABELS.get(name, "") for name in names.tolist()]
    points = {"x": places, "y": heights, "text": text, "hovertemplate": hover, "line": {"width": 0}, "mode": "lines"}
    layout: Figure = {"height": 200, "margin": _MARGIN, "showlegend": False, "hovermode": "x", "shapes": shapes}
    layout["xaxis"] = {"range": [0.4, len(seconds) + 0.6], "tickformat": ",d", "showgrid": False}
    layout["xaxis"] |= {"dtick": 1} if len(seconds) < 10 else {}
    layout["yaxis"] = _VALUES | {"range": [0, 1.05 * heights.max() or 1], "ticksuffix": " ms", "automargin": True}
    return {"data": [points], "layout": layout, "legend": [(LABELS[n], colour) for n, colour in colours.items() if n]}
