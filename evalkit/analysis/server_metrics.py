"""What a server's own samples say of a run."""

from collections.abc import Sequence

import numpy as np

from ..store.rows import ServerSampleRow
from .rows import Rows
from .run import Speculation
from .values import Floats

ServerMetrics = dict[str, dict[str, float | None]]


def series_of(samples: Sequence[ServerSampleRow]) -> dict[tuple[str, str], tuple[Floats, Floats]]:
    """The times and the values of each metric, by its name and kind. A counter's are its increase so far."""
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for sample in samples:
        points.setdefault((sample.metric, sample.kind), []).append((sample.time, sample.value))
    found = {}
    for (metric, kind), own in points.items():
        times, values = np.array(own).T
        if kind == "counter":  # a resumed run counts from 0 again
            values = np.diff(values, prepend=0).clip(0).cumsum()
        found[metric, kind] = times, values
    return found


def server_metrics(samples: Sequence[ServerSampleRow], measured: Rows) -> ServerMetrics:
    found: ServerMetrics = {}
    for (metric, kind), (times, values) in series_of(samples).items():
        found[metric] = (
            {"increase": float(values[-1])} if kind == "counter" else _gauge(values, during(times, measured))
        )
    return found


def during(times: Floats, measured: Rows) -> np.ndarray:
    """Which of the times fall while measured requests ran."""
    sent = measured.where(~np.isnan(measured["start_time"]))
    sittings, inside = np.nan_to_num(sent["sitting"]), np.zeros(len(times), bool)
    for sitting in np.unique(sittings):
        own = sent.where(sittings == sitting)
        inside |= (own["start_time"].min() <= times) & (times <= own["end_time"].max())
    return inside


def _gauge(values: Floats, inside: np.ndarray) -> dict[str, float | None]:
    """The samples before and after a run are of an idle server. They stand in only for a value that never moved."""
    if inside.any():
        values = values[inside]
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


def speculation(metrics: ServerMetrics, ok: Rows) -> Speculation | None:
    """Return how speculation did: by the replies' own counts, else by the server's counters, else by its gauges."""
    if tried := float(np.nansum(ok["drafted_tokens"])):
        kept, made = float(np.nansum(ok["accepted_tokens"])), float(np.nansum(ok["completion_tokens"]))
        return Speculation(kept / tried, made / (made - kept) if made > kept else None)
    drafts, drafted, accepted = (
        metrics.get(name, {}).get("increase") for name in ("spec_drafts", "spec_drafted", "spec_accepted")
    )
    if drafted and accepted is not None:
        return Speculation(accepted / drafted, 1 + accepted / drafts if drafts else None)
    rate, length = (metrics.get(name, {}).get("mean") for name in ("spec_acceptance", "spec_length"))
    return Speculation(rate, length) if length else None
