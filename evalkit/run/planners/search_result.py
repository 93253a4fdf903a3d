"""A search's result and its message, from the probes that it ran."""

import math

from ...analysis.run import Run, Search
from ...report import slo_verdict
from .probes import Probes

_CONFIRMED = 0.95  # the confidence at which an answer counts as confirmed
_ABOUT_THE_LIMIT = {
    None: " The search stopped early, so the true limit may be higher or lower.",
    "max_level": " No higher load was allowed; raise --max-level, --number or the limit on open files.",
    "client": " The client was saturated above it, so the limit may be the client's; add --workers to check.",
    "server": "",
}


def search_result(probes: Probes, *, finished: bool, has_margin: bool) -> Search:
    """`has_margin` says that the confirmed rate is below the highest that passed."""
    limit = _limit(probes) if finished else None
    limiting, about_classes = _limiting_classes(probes)
    best, run_id, confidence, request_rate = None, None, None, None
    if not probes.passed:
        message = _why_none_passed(probes, limit) + about_classes
    else:
        value = max(probes.passed)
        run = probes.passed[value]
        assert run.slo
        best, run_id, confidence = value if probes.by_rate else int(value), run.id, run.slo.confidence
        message = f"The highest load that passes is {probes.describe(value)}"
        if probes.by_rate:
            request_rate = probes.rate_at(value) * (run.conversations.turns if run.conversations else 1)
            if run.conversations or probes.pattern.load.times:
                message += f", which is {request_rate:.3g} requests/s"
        # store/transfer.py renumbers "(run N)" when the run is copied to another database.
        message += f" (run {run.id}){_evidence(run)}{about_classes}"
        if has_margin and finished:
            message += (
                " It keeps a margin below the highest probe that passed, since a slight overload is slow to show."
            )
        if confidence is not None and confidence < _CONFIRMED and probes.user_sized:
            message += " Leave out --number and --duration to have a longer run confirm it."
        message += _ABOUT_THE_LIMIT[limit]
    return Search(
        variable=probes.settings.search or "",
        best=best,
        best_run=run_id,
        confirmed=finished and (confidence or 0) >= _CONFIRMED,
        confidence=confidence,
        limit=limit,
        message=message,
        rate_unit=probes.runs[-1].rate_unit if probes.runs and probes.by_rate else None,
        request_rate=request_rate,
        limited_by=limiting,
    )


def _limit(probes: Probes) -> str:
    if not probes.failed:
        return "max_level"
    return "client" if probes.failed[min(probes.failed)].warns("client_bound") else "server"


def _limiting_classes(probes: Probes) -> tuple[list[str], str]:
    """The classes of traffic that failed at the next load above the answer, and a sentence about them."""
    above = [value for value in probes.failed if value > max(probes.passed, default=0)]
    classes = probes.failed[min(above)].by_class if above else {}
    failing = {name: own.slo for name, own in classes.items() if own.slo and not own.slo.passed}
    if not failing:
        return [], ""
    reasons = "; ".join(f"in {name}, {slo_verdict.reasons(slo)}" for name, slo in failing.items())
    noun = "class" if len(failing) == 1 else "classes"
    load = probes.describe(min(above))
    return list(failing), f" It is limited by the {noun} {' and '.join(failing)}. At {load}: {reasons}."


def _evidence(run: Run) -> str:
    slo = run.slo
    assert slo
    if slo.confidence is None:
        return f", judged on the statistics of {slo.judged:,} requests."
    met, confidence = f"{slo.met:,} of {slo.judged:,} requests met", f"{math.floor(slo.confidence * 100)}% confidence"
    if run.by_class:
        return f": {met} the SLOs of their classes, which gives each class at least {confidence} of its attainment."
    return f": {met} {', '.join(slo.targets)}, which gives {confidence} that {slo.required * 100:g}% do."


def _why_none_passed(probes: Probes, limit: str | None) -> str:
    last = probes.runs[-1].slo if probes.runs else None
    if last and last.unmeasured:
        return f"The search stopped, since {', '.join(last.unmeasured)} could not be measured. See the warnings."
    if limit is None:
        return "The search stopped before any load passed."
    lightest = probes.failed[min(probes.failed)].slo
    assert lightest
    message = f"No load passes: even at {probes.describe(min(probes.failed))}, {slo_verdict.reasons(lightest)}."
    if limit == "client":
        message += " The client was the bottleneck there, so the server may do better."
    return message
