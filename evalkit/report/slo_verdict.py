"""An SLO's verdict in words. It leads with its word, and carries its number."""

from ..analysis.metrics import METRICS
from ..analysis.run import BLOCKERS, Run, SloResult
from ..analysis.slo import Slo
from .cells import count, number


def attainment(fraction: float) -> str:
    """Rounded down, so that a miss never reads as what was required."""
    return f"{int(fraction * 1000) / 10:g}"


def _statistic(text: str, value: float | None) -> str:
    traffic_class, _, text = text.rpartition(": ")  # the result of a mix of classes puts the class before each SLO
    slo = Slo.parse(text)
    name = f"{METRICS[slo.metric].label} {slo.statistic}"
    if traffic_class:
        name = f"in {traffic_class}, {name}"
    found = "unknown" if value is None else f"{number(value, 1e3)} ms"
    return f"{name} is {found}; the SLO is {count(round(slo.limit * 1e3, 6))} ms"


def _who_missed(result: SloResult) -> str:
    """With several limits, the one to blame is not plain from the attainment."""
    missed = [f"{count:,} missed {slo}" for slo, count in result.misses.items() if count]
    return f" ({', '.join(missed)})" if missed and len(result.misses) > 1 and not result.passed else ""


def reasons(result: SloResult) -> str:
    if result.unmeasured:
        return f"{', '.join(result.unmeasured)} could not be measured for too many requests"
    if result.attainment is None:
        return "it could not be judged" if result.judged else "no request was measured"
    shown = result.statistics_missed or list(result.measured)
    found = [_statistic(text, result.measured[text]) for text in shown]
    for_each = len(result.measured) < len(result.targets) or not result.targets
    if for_each or (result.missed and not (result.statistics_missed or result.queue_growing)):
        what = f"met {', '.join(result.targets)}" if result.targets else "succeeded"
        met = f"{attainment(result.attainment)}% of requests {what}{_who_missed(result)}"
        found.append(met if result.measured else f"{met}; {result.required * 100:g}% must")
    if result.queue_growing:
        found.insert(0, "the backlog kept growing")
    if result.blockers and not result.missed:
        found.insert(0, BLOCKERS[result.blockers[0]])
    return "; ".join(found)


def reasons_of(run: Run) -> str:
    """Return the reasons for a run's verdict. Each class that it rests on is judged on its own requests."""
    result = run.slo
    assert result
    classes = {name: own.slo for name, own in run.by_class.items() if own.slo and own.slo.missed == result.missed}
    text = ". ".join(f"in {name}, {reasons(own)}" for name, own in classes.items()) or reasons(result)
    waited = run.send_delay and run.latency and run.send_delay.p90 > run.latency.p50 / 10
    return f"{text}; the delay before sending counts too" if result.missed and waited else text


def word(result: SloResult) -> str:
    return "pass" if result.passed else "FAIL" if result.missed else "inconclusive"


def verdict(run: Run) -> str:
    result = run.slo
    assert result
    if result.attainment is None:
        return f"not judged: {', '.join(result.targets)}"
    return f"{word(result)}: {reasons_of(run)}"
