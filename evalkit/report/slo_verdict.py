"""An SLO's verdict in words. It leads with its word, and carries its number."""

from ..analysis.metrics import METRICS
from ..analysis.run import SloResult
from ..analysis.slo import Slo
from .cells import count, number


def attainment(fraction: float) -> str:
    """Rounded down, so that a miss never reads as what was required."""
    return f"{int(fraction * 1000) / 10:g}"


def _statistic(text: str, value: float | None) -> str:
    slo = Slo.parse(text)
    name = f"{METRICS[slo.metric].label} {slo.statistic}"
    found = "unknown" if value is None else f"{number(value, 1e3)} ms"
    return f"{name} is {found}; the SLO is {count(round(slo.limit * 1e3, 6))} ms"


def verdict(result: SloResult) -> str:
    if result.attainment is None:
        return f"not judged: {', '.join(result.targets)}"
    if result.unmeasured:
        return f"FAIL: {', '.join(result.unmeasured)} could not be measured for too many requests"
    shown = result.statistics_missed or list(result.measured)
    reasons = [_statistic(text, result.measured[text]) for text in shown]
    for_each = len(result.measured) < len(result.targets)
    if for_each or not (result.passed or result.statistics_missed or result.queue_growing):
        met = f"{attainment(result.attainment)}% of requests met {', '.join(result.targets)}"
        reasons.append(met if result.measured else f"{met}; {result.required * 100:g}% must")
    if result.queue_growing:
        reasons.insert(0, "the backlog kept growing")
    return f"{'pass' if result.passed else 'FAIL'}: {'; '.join(reasons)}"
