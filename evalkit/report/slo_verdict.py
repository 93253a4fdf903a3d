"""An SLO's verdict in words. It leads with its word, and carries its number."""

from functools import partial

from ..analysis.metrics import METRICS
from ..analysis.run import BLOCKERS, Run
from ..analysis.slo_result import SloOutcome, SloResult
from .cells import count, number

_MARKS = {"pass": "", "fail": "FAIL", "inconclusive": "unsure"}


def attainment(fraction: float | None) -> str:
    """Return an attainment in percent, rounded down so that a miss never reads as what was required."""
    return "-" if fraction is None else f"{int(fraction * 1000) / 10:g}"


def mark(result: SloResult | None) -> str:
    """Return the cell that ends a table's row if its SLO was not passed."""
    return _MARKS[result.outcome] if result else ""


def _statistic(outcome: SloOutcome) -> str:
    slo, where = outcome.slo, f"in {outcome.traffic_class}, " if outcome.traffic_class else ""
    value = "unknown" if outcome.value is None else f"{number(outcome.value, 1e3)} ms"
    limit = count(round(slo.limit * 1e3, 6))
    return f"{where}{METRICS[slo.metric].label} {slo.statistic} is {value}; the SLO is {limit} ms"


def _who_missed(result: SloResult) -> str:
    """Return how many requests missed each of several limits, which the attainment does not show."""
    missed = [f"{count:,} missed {slo}" for slo, count in result.misses.items() if count]
    return f" ({', '.join(missed)})" if missed and len(result.misses) > 1 and not result.passed else ""


def reasons(result: SloResult, *, is_staged: bool = False) -> str:
    """Return why an SLO was met or missed, with the numbers."""
    if result.unmeasured:
        return f"{', '.join(result.unmeasured)} could not be measured for too many requests"
    if result.attainment is None:
        return "it could not be judged" if result.judged else "no request was measured"
    statistics = [outcome for outcome in result.by_slo if outcome.slo.statistic]
    clauses = list(map(_statistic, [outcome for outcome in statistics if outcome.statistic_missed] or statistics))
    for_each = len(statistics) < len(result.by_slo) or not result.by_slo
    if for_each or (result.missed and not (result.statistics_missed or result.queue_growing)):
        what = f"met {', '.join(result.targets)}" if result.targets else "succeeded"
        met = f"{attainment(result.attainment)}% of requests {what}{_who_missed(result)}"
        clauses.append(met if result.measured else f"{met}; {result.required * 100:g}% must")
    if result.queue_growing:
        clauses.insert(0, "the backlog had not drained by the end" if is_staged else "the backlog kept growing")
    if result.blockers and not result.missed:
        clauses.insert(0, BLOCKERS[result.blockers[0]])
    return "; ".join(clauses)


def reasons_of(run: Run) -> str:
    """Return the reasons for a run's verdict. Each class that it rests on is judged on its own requests."""
    result = run.slo
    assert result
    classes = {name: part.slo for name, part in run.by_class.items() if part.slo and part.slo.missed == result.missed}
    why = partial(reasons, is_staged=bool(run.stages))
    text = ". ".join(f"in {name}, {why(part)}" for name, part in classes.items()) or why(result)
    # The delay is named only if it is a tenth of the usual latency, since a shorter one is hardly the reason.
    waited = run.send_delay and run.latency and run.send_delay.p90 > run.latency.p50 / 10
    counts_delay = any(outcome.is_missed_from_due for outcome in result.by_slo)
    return f"{text}; the delay before sending counts too" if result.missed and waited and counts_delay else text


def word(result: SloResult) -> str:
    """Return an SLO's verdict in a word."""
    return "FAIL" if result.outcome == "fail" else result.outcome


def verdict(run: Run) -> str:
    """Return a run's verdict on its SLO, with its reasons."""
    result = run.slo
    assert result
    if run.status == "running" or result.attainment is None:
        return f"not judged{' yet' if run.status == 'running' else ''}: {', '.join(result.targets)}"
    return f"{word(result)}{', as predicted' if run.is_predicted else ''}: {reasons_of(run)}"
