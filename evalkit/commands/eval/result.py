"""The result of an eval: its verdict, and how it is shown."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...analysis.comparison import gate
from ...analysis.eval_result import Accuracy
from ...analysis.load_names import load_name
from ...analysis.run import Run
from ...analysis.verdict import Reason, Verdict
from ...config.build import Config
from ...config.settings import EvalSettings
from ...report import perplexity, scores
from ...report.cells import percent, plural
from ...report.presentation import Prose, Section
from ...results.comparing import load_effect
from ...results.summaries import summaries_of
from ...store.rows import Json
from ...store.store import Store
from ..perf.judgement import judge_loads
from ..perf.result import LoadResult
from .steps import planned_runs


class EvalResult(LoadResult):
    """The runs of an eval, judged by their scores too. With their `store`, it shows whether load changed those."""

    def __init__(
        self, runs: Sequence[Run], criteria: Mapping[str, Any], options: Mapping[str, Any], store: Store | None = None
    ) -> None:
        super().__init__(runs, criteria, options)
        self.under_load = load_effect(store, runs) if store else None

    def _judge(self, criteria: Mapping[str, Any]) -> Verdict:
        limits = {name: criteria.get(name) for name in ("fail_on_slo", "min_score")}
        limits |= {name: criteria[name] for name in ["max_perplexity"] if criteria.get(name)}
        reasons = (
            _perplexity_reason(run, run.accuracy, limits.get("max_perplexity"))
            if gate.score_name(run) == gate.PERPLEXITY
            else _score_reason(run, run.accuracy, limits["min_score"])
            for run in self
            if run.accuracy
        )
        return judge_loads(self, None, limits, list(filter(None, reasons)))

    def _conclusions(self) -> list[Section]:
        effect = self.under_load
        sentences = [*scores.flips_by_load(effect), effect.message] if effect else []
        return [Section("", list(map(Prose, sentences))), *super()._conclusions()]

    @property
    def main_run(self) -> Run | None:
        return self[0] if len({run.dataset for run in self}) == 1 else None

    def _answer(self) -> tuple[str, list[tuple[str, str]]]:
        firsts: dict[str, Run] = {}
        for run in self:
            if run.accuracy:
                firsts.setdefault(str(run.dataset), run)
        sentences = [f"On {task}: {scores.headline(run)}." for task, run in firsts.items()]
        sentences += [self.under_load.message] if self.under_load else []
        numbers = []
        for task, run in firsts.items():
            if run.perplexity:
                numbers.append((perplexity.text(run.perplexity.per_token), task))
            elif run.accuracy and run.accuracy.range:
                numbers.append(("{} to {}%".format(*map(percent, run.accuracy.range)), task))
            elif run.accuracy and run.accuracy.score is not None:
                numbers.append((f"{percent(run.accuracy.score)}%", task))
        return " ".join(sentences), numbers


def judged_anew(store: Store, invocation_id: int, config: Config[EvalSettings], criteria: Json) -> Json:
    """Return the columns of a stored command that now has these criteria. It has no verdict while it lacks a run."""
    rows, stored = store.runs_of(invocation_id), store.invocation(invocation_id).config or {}
    verdict = EvalResult(summaries_of(store, rows), criteria, {}).judgement.without_sentences()
    return {
        "config": stored | {name: value for name, value in criteria.items() if value is not None},
        "criteria": criteria,
        "verdict": verdict if len(rows) >= planned_runs(config) else None,
    }


def _score_reason(run: Run, accuracy: Accuracy, least: float | None) -> Reason | None:
    """Return whether a run reaches the `least` score. Without one, only a judge that gave no verdicts is a reason."""
    where, score = f"{run.dataset}, {load_name(run)}", accuracy.score
    reason = partial(Reason, "score", where=where, runs=[run.id], value=score, limit=least)
    if accuracy.unjudged:
        done = "judged" if accuracy.judge else "scored"
        text = f"Run {run.id} has {plural(accuracy.unjudged, 'sample')} not {done} yet. Use --resume {run.id}."
    elif accuracy.unscored and accuracy.total == accuracy.unanswered + accuracy.no_answer:
        text = f"The judge gave no verdict that could be read in run {run.id}."
    elif least is None:
        return None
    elif accuracy.missing or score is None:
        text = f"Run {run.id} has samples that were not asked, so it cannot pass --min-score."
    elif run.flattered_by:
        text = f"{gate.flattery(run, run.flattered_by[0])} It cannot pass --min-score."
    elif accuracy.range:
        text = f"{gate.open_score(run)} It cannot pass --min-score."
    elif score < least - 1e-12:
        return reason("fail", f"Run {run.id} scores {score:.2%}, below --min-score {least:.2%}.")
    elif (at_worst := score * accuracy.total / (accuracy.total + accuracy.unscored)) < least - 1e-12:
        text = (
            f"Run {run.id} scores only {at_worst:.2%} if its {accuracy.unscored:,} replies without a verdict are "
            f"wrong, so it cannot pass --min-score {least:.2%}."
        )
    else:
        return reason("pass", f"Run {run.id} scores {score:.2%} on {run.dataset}, and --min-score is {least:.2%}.")
    return reason("inconclusive", text)


def _perplexity_reason(run: Run, counts: Accuracy, most: float | None) -> Reason | None:
    """Return whether a run stays within the `most` perplexity. Without one, only windows that failed are a reason."""
    where, value = f"{run.dataset}, {load_name(run)}", run.perplexity.per_token if run.perplexity else None
    reason, shown = partial(Reason, "perplexity", where=where, runs=[run.id], value=value, limit=most), perplexity.text
    if counts.unanswered or (most and counts.missing):
        lacking = counts.unanswered + counts.missing
        return reason(
            "inconclusive", f"The perplexity of run {run.id} lacks {lacking:,} windows. Use --resume {run.id}."
        )
    if most is None or value is None:
        return None
    if run.flattered_by:
        return reason("inconclusive", f"{gate.flattery(run, run.flattered_by[0])} It cannot pass --max-perplexity.")
    if value > most:
        return reason("fail", f"Run {run.id} has a perplexity of {shown(value)}, above --max-perplexity {most:g}.")
    return reason("pass", f"Run {run.id} has a perplexity of {shown(value)}, and --max-perplexity is {most:g}.")
