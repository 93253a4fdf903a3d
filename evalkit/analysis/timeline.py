"""A run over time, from its rows."""

from typing import NamedTuple

import numpy as np

from .rows import Rows
from .values import Floats


class Timeline(NamedTuple):
    """Means over equal stretches of time. `seconds` is the middle of each, from the first request."""

    seconds: Floats
    output_tokens: Floats  # or inputs, where nothing is generated
    in_flight: Floats


def origin(rows: Rows) -> float:
    return float(rows.known("start_time").min())


def _accumulated(starts: Floats, ends: Floats, amounts: Floats, edges: Floats) -> Floats:
    """How much is done by each edge, if each amount is spread evenly from its start to its end."""
    ends = np.maximum(ends, starts + 1e-6)
    times, slopes = np.concatenate([starts, ends]), amounts / (ends - starts)
    order = np.argsort(times)
    rate = np.cumsum(np.concatenate([slopes, -slopes])[order])
    total = np.append(0, np.cumsum(rate[:-1] * np.diff(times[order])))
    return np.interp(edges, times[order], total) if len(starts) else np.zeros_like(edges)


def timeline(rows: Rows, stretches: int = 120) -> Timeline | None:
    sent = rows.where(~np.isnan(rows["start_time"]))
    if not sent.span:
        return None
    starts, ends = sent["start_time"] - origin(sent), sent["end_time"] - origin(sent)
    edges, width = np.linspace(0, ends.max(), stretches + 1), ends.max() / stretches
    ok = sent["status"] == "ok"
    first_output = (starts + np.nan_to_num(sent["ttft"]))[ok]
    tokens = _accumulated(
        first_output, ends[ok], np.nan_to_num(np.fmax(sent["completion_tokens"], sent["inputs"])[ok]), edges
    )
    flying = _accumulated(starts, ends, ends - starts, edges)
    return Timeline(edges[:-1] + width / 2, np.diff(tokens).clip(0) / width, np.diff(flying).clip(0) / width)
