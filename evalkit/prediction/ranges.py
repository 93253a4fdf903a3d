"""The range of a searched capacity, from the search's own probes.

On a server that is slower by a factor, every time is longer by that factor at a rate that is lower by it. So its
capacity is that of this server under a tighter SLO, and the probes already show where that lies.
"""

import math
from collections.abc import Sequence

from ..analysis.run import PERCENTILES, ClassResult, Run, SloResult
from ..run.planners.probes import Probes

_OVERLOADED = 100.0  # the pressure of a probe whose backlog grew


def _pressure_on(part: Run | ClassResult, result: SloResult, ttft_factor: float) -> float:
    percentile = f"p{min(PERCENTILES, key=lambda p: abs(p - 100 * result.required))}"
    pressures = [_OVERLOADED * result.queue_growing]
    for outcome in result.by_slo:
        value = outcome.value or getattr(getattr(part, outcome.slo.metric, None), percentile, None)
        pressures.append((value or 0.0) / outcome.slo.limit * (ttft_factor if outcome.slo.metric == "ttft" else 1))
    return max(pressures)


def _pressure(run: Run, ttft_factor: float = 1.0) -> float:
    """Return about the factor on a run's limits with which it would just meet them."""
    parts: Sequence[Run | ClassResult] = [*run.by_class.values()] or [run]
    plain, changed = (
        max([1e-3, *(_pressure_on(part, part.slo, factor) for part in parts if part.slo)])
        for factor in (1, ttft_factor)
    )
    return (min(plain, 1.0) if run.passed else max(plain, 1.0 + 1e-9)) * changed / plain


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


def capacity_if_slower(probes: Probes, best: float, factor: float, ttft_factor: float) -> float:
    """Return about what a search would have found on a server that is slower by a factor, and in TTFT by another."""
    tried = sorted(probes.tried.items())
    limit = _load_at(1.0, [(value, _pressure(run)) for value, run in tried])
    other = _load_at(1 / factor, [(value, _pressure(run, ttft_factor)) for value, run in tried])
    scaled = other * best / limit if best and limit else other
    return scaled / factor if probes.by_rate else scaled
