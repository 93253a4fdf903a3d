"""What the samples of a server's metrics pages say of a run: its counters and gauges, and the GPUs' power."""

from collections.abc import Sequence

import numpy as np

from ...store.rows import ServerSampleRow
from ..grouping import grouped
from ..rows import Mask, Rows
from ..run import Gpu, Speculation
from ..values import Floats

Sampled = dict[tuple[str, str], tuple[Floats, Floats]]  # times and values, by a metric's name and kind
ServerMetrics = dict[str, dict[str, float | None]]

_CURE = "Run for longer, or give dcgm-exporter --collect-interval 1000."
_STALE = f"The DCGM page was not refreshed often enough to tell the power. {_CURE}"
_FLAT = f"The DCGM page's power never changed, so it may be from before the run. {_CURE}"


def series_of(samples: Sequence[ServerSampleRow]) -> Sampled:
    """Return the times and the values of each metric. A counter's values are its increase so far."""
    series = {}
    for (metric, kind), points in grouped(samples, lambda sample: (sample.metric, sample.kind)).items():
        times, values = np.array([(point.time, point.value) for point in points]).T
        if kind == "counter":  # a resumed run counts from 0 again
            values = np.diff(values, prepend=0).clip(0).cumsum()
        series[metric, kind] = times, values
    return series


def summarize_samples(series: Sampled, measured: Rows) -> ServerMetrics:
    """Return each counter's increase, and each gauge's mean and maximum."""
    return {
        metric: {"increase": float(values[-1])} if kind == "counter" else _gauge(values, _during(times, measured))
        for (metric, kind), (times, values) in series.items()
    }


def _during(times: Floats, measured: Rows) -> Mask:
    """Return which of the times fall while measured requests ran."""
    inside = np.zeros(len(times), bool)
    for sent in measured.having("start_time").segments:
        inside |= (sent["start_time"].min() <= times) & (times <= sent["end_time"].max())
    return inside


def _gauge(values: Floats, inside: Mask) -> dict[str, float | None]:
    """Return a gauge's mean and maximum. The idle samples around a run stand in only for a value that never moved."""
    if inside.any():
        values = values[inside]
    elif np.ptp(values) or not values[0]:
        return {"mean": None, "max": None}
    return {"mean": float(values.mean()), "max": float(values.max())}


def _read(metrics: ServerMetrics, stat: str, *names: str) -> list[float | None]:
    return [metrics.get(name, {}).get(stat) for name in names]


def cache_hit_fraction(metrics: ServerMetrics) -> float | None:
    """Return the fraction of prompt tokens that the server took from its cache during the run, for any client."""
    hits, queries, tokens = _read(metrics, "increase", "prefix_hits", "prefix_queries", "tokens_in")
    total = queries or tokens
    return None if hits is None or not total else min(1.0, hits / total)


def speculation(metrics: ServerMetrics, ok: Rows) -> Speculation | None:
    """Return how speculation did: by the replies' own counts, else by the server's counters, else by its gauges."""
    if tried := float(np.nansum(ok["drafted_tokens"])):
        kept, made = float(np.nansum(ok["accepted_tokens"])), float(np.nansum(ok["completion_tokens"]))
        return Speculation(kept / tried, made / (made - kept) if made > kept else None)
    drafts, drafted, accepted = _read(metrics, "increase", "spec_drafts", "spec_drafted", "spec_accepted")
    if drafted and accepted is not None:
        return Speculation(accepted / drafted, 1 + accepted / drafts if drafts else None)
    rate, length = _read(metrics, "mean", "spec_acceptance", "spec_length")
    return Speculation(rate, length) if length else None


def _watts_by_energy(times: Floats, joules: Floats, measured: Rows) -> float | None:
    """Return the power between the first refresh and the last, since a reading is as old as its refresh."""
    refreshes = np.flatnonzero((np.diff(joules, prepend=joules[0]) > 0) & _during(times, measured))
    if len(refreshes) < 2 or measured.resumed:
        return None
    first, last = refreshes[0], refreshes[-1]
    return float((joules[last] - joules[first]) / (times[last] - times[first]))


def _watts_by_power(times: Floats, watts: Floats, measured: Rows) -> float | None:
    """Return the mean power, without the readings that only repeat the one from before the run."""
    fresh = np.maximum.accumulate(watts != watts[0]) & _during(times, measured)
    return float(watts[fresh].mean()) if fresh.any() else None


def gpu(series: Sampled, metrics: ServerMetrics, measured: Rows, tokens_per_second: float | None) -> Gpu | None:
    """Return what the DCGM pages say of the GPUs. A page is refreshed only now and then, by default every 30 s."""
    if "gpu_count" not in metrics:
        return None
    energy, power = series.get(("gpu_energy", "counter")), series.get(("gpu_power", "gauge"))
    watts = (energy and _watts_by_energy(*energy, measured)) or (power and _watts_by_power(*power, measured)) or None
    note = _STALE if watts is None and (energy or power) else None
    if watts is None and power and not energy and not np.ptp(power[1]):
        watts, note = float(power[1][0]), _FLAT
    memory = metrics.get("gpu_memory", {}).get("max")
    return Gpu(
        count=round(series["gpu_count", "gauge"][1].max()),
        watts=watts,
        joules_per_token=watts / tokens_per_second if watts and tokens_per_second else None,
        memory=round(memory) if memory else None,
        note=note,
    )
