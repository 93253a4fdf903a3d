"""What a server's own samples say of a run."""

from collections.abc import Sequence

import numpy as np

from ..store.rows import ServerSampleRow
from .rows import Rows
from .values import Floats

ServerMetrics = dict[str, dict[str, float | None]]


def server_metrics(samples: Sequence[ServerSampleRow], measured: Rows) -> ServerMetrics:
    series: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for sample in samples:
        series.setdefault((sample.metric, sample.kind), []).append((sample.time, sample.value))
    found: ServerMetrics = {}
    for (metric, kind), points in series.items():
        times, values = np.array(points).T
        if kind == "counter":  # a resumed run counts from 0 again
            found[metric] = {"increase": float(np.diff(values, prepend=0).clip(0).sum())}
        else:
            found[metric] = _gauge(values, _during(times, measured))
    return found


def _during(times: Floats, measured: Rows) -> np.ndarray:
    sent = measured.where(~np.isnan(measured["start_time"]))
    sittings, during = np.nan_to_num(sent["sitting"]), np.zeros(len(times), bool)
    for sitting in np.unique(sittings):
        own = sent.where(sittings == sitting)
        during |= (own["start_time"].min() <= times) & (times <= own["end_time"].max())
    return during


def _gauge(values: Floats, during: np.ndarray) -> dict[str, float | None]:
    """The samples before and after a run are of an idle server. They stand in only for a level that never moved."""
    if during.any():
        values = values[during]
    elif np.ptp(values) or not values[0]:
        return {"mean": None, "max": None}
    return {"mean": float(values.mean()), "max": float(values.max())}


def cache_hit_fraction(metrics: ServerMetrics) -> float | None:
    """The fraction of prompt tokens that the server took from its cache during the run, for any client."""
    hits, queries, tokens = (
        metrics.get(name, {}).get("increase") for name in ("prefix_hits", "prefix_queries", "tokens_in")
    )
    total = queries or tokens
    return None if hits is None or not total else min(1.0, hits / total)
