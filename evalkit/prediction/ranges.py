"""The range of a searched capacity, from the search's own probes.

On a server that is slower by a factor, every time is longer by that factor at a rate that is lower by it. So its
capacity is that of this server under a tighter SLO, and the probes already show where that lies.
"""

import math

from ..analysis.run import PERCENTILES, ClassResult, Run
from ..analysis.slo_result import SloResult
from ..run.planners.probes import SearchProbes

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
    plain, changed = (
        max([1e-3, *(_pressure_on(part, part.slo, factor) for part in run.parts if part.slo)])
        for factor in (1, ttft_factor)
    )
    return (min(plain, 1.0) if run.passed else max(plain, 1.0 + 1e-9)) * changed / plain


def _idle_pressure(run: Run, ttft_factor: float) -> float:
    """Return about the pressure under no load at all, from a run's quickest requests."""
    pressures = [1e-3]
    for part in run.parts:
        for slo in (outcome.slo for outcome in (part.slo.by_slo if part.slo else ())):
            least = getattr(getattr(part, slo.metric, None), "min", 0.0)
            pressures.append(least / slo.limit * (ttft_factor if slo.metric == "ttft" else 1))
    return max(pressures)


def _load_at(pressure: float, probes: SearchProbes, ttft_factor: float = 1.0) -> float:
    """Return the load at which the pressure first passes a value, or infinity if it did so in no probe."""
    tried = sorted(probes.tried.items())
    low, before = 0.0, _idle_pressure(tried[0][1], ttft_factor)
    for high, run in tried:
        if (after := _pressure(run, ttft_factor)) > pressure:
            part = math.log(pressure / before) / math.log(after / before) if before < pressure else 0.0
            return low + (high - low) * part
        low, before = high, after
    return math.inf


def capacity_if_slower(probes: SearchProbes, best: float, factor: float, ttft_factor: float) -> float:
    """Return about what a search would have found on a server that is slower by a factor, and in TTFT by another.

    It is infinite if that server would have passed every probe.
    """
    limit, other = _load_at(1.0, probes), _load_at(1 / factor, probes, ttft_factor)
    scaled = other * best / limit if best and 0 < limit < math.inf else other
    return scaled / factor if probes.by_rate else scaled
