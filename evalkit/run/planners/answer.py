"""A search's answer, from the probes that it ran: the highest load that passed, its evidence, and what limits it."""

import math

from ...analysis.capacity import first_to_miss
from ...analysis.load_names import load_name
from ...analysis.run import FLATTERED, Run
from ...analysis.slo_result import Search
from ...report import explanation, slo_verdict
from .probes import SearchProbes

CONFIRMED = 0.95  # the confidence at which an answer counts as confirmed
_ABOUT_THE_LIMIT: dict[str | None, str] = {
    "max_level": " No higher load was allowed; raise --max-level, --number or the limit on open files.",
    "client": " The client was saturated above it, so the limit may be the client's; add --workers to check.",
}


def answer_of(probes: SearchProbes, *, finished: bool, margin: str = "", had_a_long_run: bool = False) -> Search:
    """Return a search's result. `margin` is a sentence on how the answer stays below the limit, if it does."""
    limit = _limit(probes) if finished else None
    limiting, about_classes = _limiting_classes(probes)
    best, run_id, confidence, request_rate, confirmed = None, None, None, None, False
    if not probes.passed and (absent := [name for name in limiting if _is_absent(name, probes.runs[-1])]):
        limiting = []
        message = f"The search stopped, since a probe was too short to measure any request of {' or '.join(absent)}."
        message += " Raise --number or --duration."
    elif not probes.passed:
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
        message += _evidence(run, has_margin=bool(margin) and had_a_long_run) + about_classes
        is_counted = (confidence or 0) >= CONFIRMED
        confirmed = is_counted or (had_a_long_run and (bool(margin) or confidence is None))
        message += f" {margin}" if margin else ""
        if not confirmed:
            cure = ": leave out --number and --duration to have longer runs confirm it" if probes.user_sized else ""
            message += f" It is not confirmed{cure}."
        message += _ABOUT_THE_LIMIT.get(limit, "")
    missed = first_to_miss([*probes.passed.values(), *probes.failed.values()]) if limit == "server" else None
    if missed and missed.cause_of_miss:
        message += f" What limits it: at {load_name(missed)}, {explanation.why(missed)}"
    return Search(
        variable=probes.settings.search or "",
        best=best,
        best_run=run_id,
        confirmed=confirmed,
        confidence=confidence,
        limit=limit,
        message=message,
        rate_unit=probes.runs[-1].rate_unit if probes.runs and probes.by_rate else None,
        request_rate=request_rate,
        limited_by=limiting,
        cause=missed.cause_of_miss if missed else None,
    ).if_finished()


def _limit(probes: SearchProbes) -> str:
    if not probes.failed:
        return "max_level"
    return "client" if probes.failed[min(probes.failed)].warns("client_bound") else "server"


def _limiting_classes(probes: SearchProbes) -> tuple[list[str], str]:
    """Return the traffic classes that failed at the next load above the answer, and a sentence about them."""
    above = [value for value in probes.failed if value > max(probes.passed, default=0)]
    classes = probes.failed[min(above)].by_class if above else {}
    failing = {name: part.slo for name, part in classes.items() if part.slo and not part.slo.passed}
    if not failing:
        return [], ""
    reasons = "; ".join(f"in {name}, {slo_verdict.reasons(slo)}" for name, slo in failing.items())
    noun = "class" if len(failing) == 1 else "classes"
    load = probes.describe(min(above))
    return list(failing), f" It is limited by the {noun} {' and '.join(failing)}. At {load}: {reasons}."


def _is_absent(traffic_class: str, run: Run) -> bool:
    slo = run.by_class[traffic_class].slo
    return bool(run.requests.ok and slo and not slo.judged)


def _evidence(run: Run, has_margin: bool) -> str:
    slo = run.slo
    assert slo
    if slo.confidence is None:
        return f", judged on the statistics of {slo.judged:,} requests."
    met, confidence = f"{slo.met:,} of {slo.judged:,} requests met", f"{math.floor(slo.confidence * 100)}% confidence"
    if has_margin and slo.confidence < CONFIRMED:  # the answer rests on its margin, and not on this count alone
        return f": {met} {'the SLOs of their classes' if run.by_class else ', '.join(slo.targets)}."
    if run.by_class:
        return f": {met} the SLOs of their classes, which gives each class at least {confidence} of its attainment."
    return f": {met} {', '.join(slo.targets)}, which gives {confidence} that {slo.required * 100:g}% do."


def _why_none_passed(probes: SearchProbes, limit: str | None) -> str:
    last = probes.runs[-1].slo if probes.runs else None
    if last and last.unmeasured:
        return f"The search stopped, since {', '.join(last.unmeasured)} could not be measured. See the warnings."
    if flattered := [FLATTERED[code] for code in (last.blockers if last else ()) if code in FLATTERED]:
        return f"The search stopped, since {flattered[0]}. See the warnings."
    if limit is None:
        return "The search stopped before any load passed."
    lightest = probes.failed[min(probes.failed)]
    message = f"No load passes: even at {probes.describe(min(probes.failed))}, {slo_verdict.reasons_of(lightest)}."
    if limit == "client":
        message += " The client was the bottleneck there, so the server may do better."
    return message
