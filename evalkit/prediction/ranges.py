"""The range of a searched capacity, from the search's own probes.

On a server that is slower by a factor, every time is longer by that factor at a rate that is lower by it. So its
capacity is that of this server under a tighter SLO, and the probes already show where that lies.
"""

import math
from collections.abc import Sequence

from ..analysis.run import PERCENTILES, ClassResult, Run, SloResult
from ..run.planners.probes import Probes

_OVERLOADED = 100.0  # the pressure of a probe whose backlog grew


def _pressure_on(part: Run | ClassResult, result: SloResult) -> float:
    percentile = f"p{min(PERCENTILES, key=lambda p: abs(p - 100 * result.required))}"
    pressures = [_OVERLOADED * result.queue_growing]
    for outcome in result.by_slo:
        value = outcome.value or getattr(getattr(part, outcome.slo.metric, None), percentile, None)
        pressures.append((value or 0.0) / outcome.slo.limit)
    return max(pressures)


def _pressure(run: Run) -> float:
    """Return about the factor on a run's limits with which it would just meet them."""
    parts: Sequence[Run | ClassResult] = [*run.by_class.values()] or [run]
    pressure = max((_pressure_on(part, part.slo) for part in parts if part.slo), default=0.0)
    return min(max(pressure, 1e-3), 1.0) if run.passed else max(pressure, 1.0 + 1e-9)


def _load_at(pressure: float, curve: Sequence[tuple[float, float]]) -> float:
    """Return the load at which the pressure first reaches a value; 0 if even the lightest is beyond it."""
    above = next((place for place, (_, reached) in enumerate(curve) if reached > pressure), None)
    if above == 0:
        return 0.0
    # Past the heaviest probe, the pressure is taken to rise as it did from about half that load.
    half = min(curve, key=lambda point: abs(point[0] - curve[-1][0] / 2))
    (low, before), (high, after) = (half, curve[-1]) if above is None else curve[above - 1 : above + 1]
    if after <= before:
        return high
    return min(low + (high - low) * math.log(pressure / before) / math.log(after / before), 2 * high)


def capacity_if_slower(probes: Probes, best: float, factor: float) -> float:
    """Return about what a search would have found on a server that is slower by a factor, which may be below 1."""
    curve = sorted((value, _pressure(run)) for value, run in probes.tried.items())
    limit, other = _load_at(1.0, curve), _load_at(1 / factor, curve)
    scaled = other * best / limit if best and limit else other
    return scaled / factor if probes.by_rate else scaled
