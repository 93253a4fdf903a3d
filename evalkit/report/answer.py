"""What a report opens with: its answer in a sentence and a few numbers, and then its other conclusions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..analysis import sweeps
from ..analysis.capacity import capacity, has_one_workload, why_none_passed
from ..analysis.comparison.changes import Comparison
from ..analysis.comparison.gate import FAILURES
from ..analysis.comparison.judgement import change_text
from ..analysis.ranking import Ranking
from ..analysis.run import Run, load_name
from ..commands.fidelity.judgement import kl_text
from . import history, scores, slo_verdict, spikes
from .cells import number, percent, work, work_unit
from .group import Group
from .ranking import assumptions, sizing_numbers

Numbers = list[tuple[str, str]]  # each value with what it is
_MOST_CHANGES = 5


class Answer(NamedTuple):
    sentence: str
    numbers: Numbers
    is_bad: bool = False


def _results_of(run: Run) -> str:
    medians = [(name, getattr(run, name.lower())) for name in ("TTFT", "TPOT", "latency")]
    times = ", ".join(f"{name} {number(values.p50, 1e3)} ms" for name, values in medians if values)
    counts = f"{run.requests.failed:,} of {run.requests.sent:,} requests failed"
    speed = f"{number(work(run))} {work_unit(run)}"
    return f"{speed}, with a median {times}; {counts}." if times else f"{speed}; {counts}."


def _numbers_of(run: Run) -> Numbers:
    found = [(number(work(run)), work_unit(run))]
    if run.ttft:
        found.append((number(run.ttft.p99, 1e3), "ms TTFT, at p99"))
    elif run.latency:
        found.append((number(run.latency.p99, 1e3), "ms latency, at p99"))
    if run.tpot and run.tpot.p50:
        found.append((number(1 / run.tpot.p50), "tokens/s for each user"))
    if run.requests.failed:
        found.append((f"{percent(run.requests.failed / run.requests.sent)}%", "of requests failed"))
    if run.gpu and run.gpu.joules_per_token and not run.gpu.note:
        found.append((number(run.gpu.joules_per_token), "joules for each token"))
    return found


def _slo_of(runs: Sequence[Run]) -> str:
    return next((f"the SLO {', '.join(run.slo.targets)}" for run in runs if run.slo and run.slo.targets), "the SLO")


def of_ranking(ranking: Ranking, groups: Sequence[Group]) -> Answer:
    if not (winner := ranking.winner):
        return Answer(ranking.message, [], is_bad=not any(entry.rank for entry in ranking.ranking))
    group = next(own for own in groups if own.tune or own.label == winner.name)
    has_slo = any(run.slo for run in group.runs)
    found = [(number(winner.goodput_per_gpu), "requests/s for each GPU" + (", within the SLO" if has_slo else ""))]
    if group.sizing and group.sizing.runs:
        found += sizing_numbers(group.sizing)
    elif winner.tokens_per_gpu:
        found.append((number(winner.tokens_per_gpu), "output tokens/s for each GPU"))
    if winner.tokens_per_user and len(found) < 5:
        found.append((number(winner.tokens_per_user), "tokens/s for each user"))
    return Answer(
        f"{ranking.message} {_slo_of(group.runs).replace('the SLO', 'The SLO is', 1)}." if has_slo else ranking.message,
        found,
    )


def of_comparison(label: str, comparison: Comparison) -> Answer:
    """With each gated metric's change at the last load."""
    changes = [(name, own.change) for name, own in comparison.levels[-1].metrics.items() if name in comparison.gated]
    where = f" at {comparison.levels[-1].name}" if len(comparison.levels) > 1 else ""
    found = [
        (change_text(name, change), name + where)
        for name, change in changes
        if change is not None and (change or name != FAILURES)
    ]
    return Answer(f"{label}: {comparison.message}", found[:_MOST_CHANGES], comparison.verdict == "fail")


def _of_checks(group: Group) -> Answer:
    failed = [check["name"] for check in group.checks if check["result"] == "fail"]
    counts = [(str(count), result) for result, count in Counter(check["result"] for check in group.checks).items()]
    return Answer(f"FAIL: {', '.join(failed)}." if failed else "No check failed.", counts, bool(failed))


def _of_scores(runs: Sequence[Run]) -> Answer:
    firsts = {run.dataset: run.accuracy for run in reversed(runs) if run.accuracy}
    found = [(f"{percent(own.score)}%", str(task)) for task, own in reversed(firsts.items())]
    return Answer(" ".join(f"On {task}: {scores.headline(own)}." for task, own in reversed(firsts.items())), found)


def _knee_as_answer(group: Group) -> Run | None:
    """Past the knee, noise decides which load has the highest throughput."""
    runs = group.runs
    if any(run.slo or run.accuracy for run in runs) or not has_one_workload(runs):
        return None
    knees = sweeps.knees(runs)
    return next((run for run in reversed(runs) if run.id in knees), None)


def _of_loads(group: Group) -> Answer:
    runs, search = group.runs, group.search
    best = capacity(runs, search) if has_one_workload(runs) else None
    if len({run.step for run in runs}) == 1 and not search:
        run = next((own for own in runs if own.slo and not own.slo.passed), runs[-1])
        if run.slo:
            word, _, reasons = slo_verdict.verdict(run).partition(": ")
            return Answer(
                f"{word[0].upper()}{word[1:]} at {load_name(run)}: {reasons}.", _numbers_of(run), not run.slo.passed
            )
        return Answer(f"At {load_name(run)}: {_results_of(run)}", _numbers_of(run), not run.requests.ok)
    if knee := _knee_as_answer(group):
        return Answer(f"Throughput levels off at {load_name(knee)}: {_results_of(knee)}", _numbers_of(knee))
    if not (any(run.slo for run in runs) and has_one_workload(runs)):
        run = max(runs, key=work)
        return Answer(f"Throughput is highest at {load_name(run)}: {_results_of(run)}", _numbers_of(run))
    if best is None:
        if search and search.best is None:
            return Answer(search.message, [], True)
        return Answer(f"There is no capacity within {_slo_of(runs)}, since {why_none_passed(runs)}", [], True)
    run, each = best.runs[-1], " for each replica" if best.replicas > 1 else ""
    found = [(number(best.arrivals), f"{run.rate_unit}/s{each} within the SLO")]
    if not run.rate:
        found.insert(0, (f"{run.concurrency:,}", "concurrency within the SLO"))
    return Answer(f"The highest load that meets {_slo_of(runs)} is {load_name(run)}.", found + _numbers_of(run)[1:])


def of_group(group: Group) -> Answer:
    if group.tune:
        return of_ranking(group.tune, [group])
    if group.checks:
        return _of_checks(group)
    if found := group.fidelity:
        numbers = (
            [(kl_text(found.kl.mean), "mean KL"), (f"{percent(found.top1_agreement)}%", "same top token")]
            if found.kl
            else []
        )
        return Answer(found.message, numbers, found.verdict != "pass")
    if not group.is_load:
        return Answer(f"These are requests of `{group.runs[0].kind}`, without a verdict.", [])
    answer = _of_scores(group.runs) if any(run.accuracy for run in group.runs) else _of_loads(group)
    if group.sizing and group.sizing.runs:
        sentence = f"{answer.sentence} {group.sizing.message}"
        return Answer(sentence, [*answer.numbers[:2], *sizing_numbers(group.sizing)[:4]], answer.is_bad)
    return answer


def _of_a_sweep(runs: Sequence[Run]) -> Iterator[str]:
    knees = sweeps.knees(runs)
    for run in {run.step: run for run in runs if run.id in knees}.values():
        yield f"The knee is at {load_name(run)}: {_results_of(run)}"
    if any(run.slo for run in runs):
        missed = {run.step for run in runs if run.slo and not run.slo.passed}
        passing = dict.fromkeys(load_name(run) for run in runs if run.step not in missed)
        yield f"It meets {_slo_of(runs)} at {', '.join(passing) or 'no load'}."


def conclusions(group: Group) -> Iterator[str]:
    """Those beside its answer."""
    runs = group.runs
    if group.search and group.search.best_run:
        yield group.search.message
    elif sweeps.is_sweep(runs) and group.is_load and not (group.search or group.tune or _knee_as_answer(group)):
        yield from _of_a_sweep(runs)
    if effect := group.under_load:
        yield from [effect.message, *scores.load_levels(effect)]
    for run in () if group.tune else runs:
        if run.accuracy and (len(runs) > 1 or scores.gaps(run.accuracy)):
            words = "; ".join(filter(None, [scores.headline(run.accuracy), scores.gaps(run.accuracy)]))
            yield f"On {run.dataset} at {load_name(run)}: {words}."
    if group.sizing:
        yield assumptions(group.sizing) or group.sizing.message
        if group.sizing.command:
            yield f"This finds the number of GPUs: {group.sizing.command}"
    if group.history and any(series.changes for series in group.history.series):
        yield from history.findings(group.history)


def spikes_of(group: Group) -> Iterator[str]:
    for stored in group.deciding:
        where = f"Run {stored.run.id}, {load_name(stored.run)}. " if len(group.stored) > 1 else ""
        yield from (where + sentence for sentence in spikes.sentences(stored))
