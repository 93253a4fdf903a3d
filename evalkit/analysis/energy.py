"""What a DCGM page says of the GPUs during a run. The page is refreshed only now and then, by default every 30 s."""

from collections.abc import Sequence

import numpy as np

from ..store.rows import ServerSampleRow
from .rows import Rows
from .run import Gpu
from .server_metrics import ServerMetrics, during, series_of
from .values import Floats

_CURE = "Run for longer, or give dcgm-exporter --collect-interval 1000."
_STALE = f"The DCGM page was not refreshed often enough to tell the power. {_CURE}"
_FLAT = f"The DCGM page's power never changed, so it may be from before the run. {_CURE}"


def _watts_by_energy(times: Floats, joules: Floats, measured: Rows) -> float | None:
    """Between the first refresh and the last, since a reading is as old as the refresh that made it."""
    refreshes = np.flatnonzero((np.diff(joules, prepend=joules[0]) > 0) & during(times, measured))
    if len(refreshes) < 2 or measured.resumed:
        return None
    first, last = refreshes[0], refreshes[-1]
    return float((joules[last] - joules[first]) / (times[last] - times[first]))


def _watts_by_power(times: Floats, watts: Floats, measured: Rows) -> float | None:
    """Without the readings that only repeat the one from before the run."""
    fresh = np.maximum.accumulate(watts != watts[0]) & during(times, measured)
    return float(watts[fresh].mean()) if fresh.any() else None


def gpu(
    samples: Sequence[ServerSampleRow], metrics: ServerMetrics, measured: Rows, tokens_per_second: float | None
) -> Gpu | None:
    if "gpu_count" not in metrics:
        return None
    series = series_of(samples)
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
