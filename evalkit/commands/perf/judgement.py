"""The verdict on a load test: whether its loads, or its search, met the SLO."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from ...analysis.capacity import by_load, capacity, has_one_workload, why_none_passed
from ...analysis.load_names import load_name
from ...analysis.run import BLOCKERS, Run, server_of
from ...analysis.searches import LengthSearch
from ...analysis.slo_result import Search
from ...analysis.verdict import Reason, Verdict, decide, run_faults, waived
from ...report import slo_verdict

S = TypeVar("S", bound=Search)


def judge_loads(
    runs: Sequence[Run], search: Search | None, criteria: dict[str, Any], scores: Sequence[Reason] = ()
) -> Verdict:
    """Return the verdict on some runs. `scores` are the reasons that an eval adds.

    By default one load must meet the SLO. With `fail_on_slo` true, every run must. With it false, a miss still decides
    the verdict, but not the exit status.
    """
    by_run = [reason for run in runs for reason in _slo_reasons(run)]
    if search:  # its probes are meant to fail, so only its answer counts
        counted, aside = [_search_reason(runs, search)], []
    elif criteria["fail_on_slo"] is None and (passing := _passing_runs(runs)):
        counted = [reason for reason in by_run if reason.runs[0] in passing]
        aside = [reason for reason in by_run if reason.runs[0] not in passing]
    else:
        counted, aside = by_run, []
    passed = [_sentence_of_a_pass(runs, counted)] if counted else []
    if cut := _first_with_cut_prompts(runs):
        text = f"The server cut prompts of run {cut.id}, so it cannot pass its SLO."
        counted.insert(0, Reason("whole_prompts", "inconclusive", text, load_name(cut), [cut.id]))
    if criteria["fail_on_slo"] is False:
        counted = waived(counted)
    faults = run_faults(runs, is_search=search is not None)
    if error := next((run.slo.error for run in runs if run.slo and run.slo.error), None):
        faults.append(Reason("slo_applies", "inconclusive", error))
    subject = ", ".join(dict.fromkeys(map(server_of, runs)))
    if_passed = " ".join([*passed, *(reason.text for reason in scores)])
    verdict = decide(subject, criteria, [*faults, *scores, *counted], aside, if_passed)
    return msgspec.structs.replace(verdict, error=error)


def judge_searches(runs: Sequence[Run], searches: Sequence[LengthSearch], criteria: dict[str, Any]) -> Verdict:
    """Return the verdict on a search at each of several lengths. Each must have an answer, by its own runs alone."""
    verdicts = [judge_loads(search.its_runs(runs), search, criteria) for search in searches]
    reasons = [
        msgspec.structs.replace(reason, text=f"At {search.lengths}: {reason.text}", where=search.lengths)
        for search, verdict in zip(searches, verdicts, strict=True)
        for reason in verdict.reasons
    ]
    passed = f"Each of the {len(searches)} pairs of lengths has a load that meets {_slo_name(runs)}."
    if doubtful := sum(not search.confirmed for search in searches):
        passed += f" Of those answers, {doubtful} {'is' if doubtful == 1 else 'are'} not confirmed."
    verdict = decide(", ".join(dict.fromkeys(map(server_of, runs))), criteria, reasons, if_passed=passed)
    return msgspec.structs.replace(verdict, error=next((one.error for one in verdicts if one.error), None))


def upheld(search: S, runs: Sequence[Run]) -> S:
    """Return a search, without its answer if the runs do not bear that out."""
    if search.best is None or (capacity(runs, search) and not _first_with_cut_prompts(runs)):
        return search
    blocker = next((code for run in runs for code in run.flattered_by), None)
    why = f"{BLOCKERS[blocker]}." if blocker else why_none_passed([run for run in runs if run.id == search.best_run])
    return search.without_answer(f"The search has no answer, since {why}")


def _first_with_cut_prompts(runs: Sequence[Run]) -> Run | None:
    """Return a run whose prompts the server cut. It may have cut those of the others too, by less than shows."""
    return next((run for run in runs if run.slo and run.warns("prompt_truncated")), None)


def _slo_reasons(run: Run) -> Iterator[Reason]:
    """Yield a run's reason for its SLO, or one for each class of traffic."""
    results = run.slo_results
    is_blocked_as_a_whole = not run.passed and all(slo.passed for slo in results.values())
    for traffic_class, slo in results.items():
        has_not_begun = not slo.judged and run.status in ("running", "interrupted")
        decision = "inconclusive" if is_blocked_as_a_whole or has_not_begun else slo.outcome
        verb = {"pass": "meets", "fail": "does not meet", "inconclusive": "is not shown to meet"}[decision]
        why = f"in {traffic_class}, {slo_verdict.reasons(slo, is_staged=bool(run.stages))}"
        why = why if traffic_class else slo_verdict.reasons_of(run)
        where = ", ".join(filter(None, [run.dataset if run.accuracy else None, load_name(run), traffic_class]))
        text = f"Run {run.id} {verb} its SLO at {load_name(run)}: {why}."
        yield Reason("slo", decision, text, where, [run.id], slo.attainment, slo.required)


def _passing_runs(runs: Sequence[Run]) -> set[int]:
    """Return the runs of the steps that passed in every repeat, if each dataset or task has such a step."""
    missed = {run.step for run in runs if not run.passed}
    passing = [run for run in runs if run.step not in missed]
    return {run.id for run in passing} if {run.dataset for run in passing} == {run.dataset for run in runs} else set()


def _search_reason(runs: Sequence[Run], search: Search) -> Reason:
    if search.best_run:
        return Reason("search", "pass", search.message, runs=[search.best_run], value=search.best)
    has_missed = search.limit is not None and any(run.slo and run.slo.outcome == "fail" for run in runs[-1:])
    return Reason("search", "fail" if has_missed else "inconclusive", search.message)


def _slo_name(runs: Sequence[Run]) -> str:
    return next((f"the SLO {', '.join(run.slo.targets)}" for run in runs if run.slo and run.slo.targets), "the SLO")


def _sentence_of_a_pass(runs: Sequence[Run], reasons: Sequence[Reason]) -> str:
    if len(reasons) == 1 and (len(runs) == 1 or reasons[0].name == "search"):
        return reasons[0].text
    slo = _slo_name(runs)
    if len(by_load(runs)) > 1 and has_one_workload(runs) and (best := capacity(runs)):
        return f"The highest load that meets {slo} is {load_name(best.runs[0])}."
    passing = {reason.runs[0] for reason in reasons}
    return f"It meets {slo} at {', '.join(dict.fromkeys(load_name(run) for run in runs if run.id in passing))}."
