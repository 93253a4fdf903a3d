"""The runs of one invocation, as `perf`, `evaluate` and `show` return them."""

from collections.abc import Iterable
from typing import Any

from ..analysis import sweeps
from ..analysis.comparison import gate
from ..analysis.comparison.changes import UnderLoad
from ..analysis.notebook_table import as_html
from ..analysis.ranking import Ranking
from ..analysis.run import Run, Search
from ..analysis.sizing import Sizing
from ..errors import EvalkitError


class Runs(list[Run]):
    """The runs of one invocation, with the answer of its search or the plan of its dry run."""

    search: Search | None
    plan: dict[str, Any] | None
    under_load: UnderLoad | None
    sizing: Sizing | None
    tune: Ranking | None

    def __init__(
        self,
        runs: Iterable[Run] = (),
        *,
        search: Search | None = None,
        plan: dict[str, Any] | None = None,
        under_load: UnderLoad | None = None,
        gated: bool | None = False,
        min_score: float | None = None,
        sizing: Sizing | None = None,
        tune: Ranking | None = None,
    ) -> None:
        """`gated` says whether every run must pass its SLO. With None, one load must."""
        super().__init__(runs)
        self.search, self.plan, self.under_load = search, plan, under_load
        self.sizing, self.tune = sizing, tune
        self._gated, self._min_score = gated, min_score
        self.interrupted = False

    @property
    def problems(self) -> list[str]:
        """What makes the command exit with status 1."""
        if self.tune:  # its settings may fail, and their runs with them
            return [] if self.tune.winner else ["No setting won."]
        found = [f"Run {run.id} was aborted: {run.stop_reason}." for run in self if run.status == "aborted"]
        for run in self:
            if run.isolation and run.isolation.foreign:
                found.append(f"In run {run.id}, {run.isolation.foreign:,} replies hold another request's marker.")
        if self._gated is not False:
            cut = [run for run in self if run.slo and run.warns("prompt_truncated")]
            found += [f"The server cut prompts of run {run.id}, so it cannot pass its SLO." for run in cut[:1]]
        if self.search:
            if self and not any(run.requests.ok for run in self):
                found.append("No request succeeded.")
            if self._gated is not False and self.search.best is None:
                found.append("No load meets the SLO.")
            return found
        must_pass = self._gated or (self._gated is None and not self._a_load_passes())
        for run in self:
            if run.status == "complete" and not (run.requests.ok or run.requests.replayed):
                found.append(f"No request of run {run.id} succeeded.")
            elif must_pass and run.slo and not run.slo.passed:
                found.append(f"Run {run.id} {'does not' if run.slo.missed else 'is not shown to'} meet its SLO.")
            if problem := _score_problem(run, self._min_score):
                found.append(problem)
        return found

    def _a_load_passes(self) -> bool:
        """Return whether, for each dataset or task, some step passed its SLO in every repeat."""
        missed = {run.step for run in self if run.slo and not run.slo.passed}
        return {run.dataset for run in self} == {run.dataset for run in self if run.step not in missed}

    def _repr_html_(self) -> str:
        return as_html(self)

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {"runs": [run.to_dict() for run in self]}
        if len({run.step for run in self}) > 1 and not (self.search or self.tune):
            document["knees"] = sweeps.knees(self)
        answers = {"search": self.search, "under_load": self.under_load, "sizing": self.sizing, "tune": self.tune}
        document |= {name: answer.to_dict() for name, answer in answers.items() if answer}
        if self.plan:
            document["plan"] = self.plan
        return document


def _score_problem(run: Run, least: float | None) -> str | None:
    run_id, accuracy = run.id, run.accuracy
    if accuracy is None:
        return None
    if accuracy.unjudged:
        return f"{accuracy.unjudged:,} replies of run {run_id} are not judged yet. Use --resume {run_id}."
    if accuracy.unscored and accuracy.total == accuracy.unanswered + accuracy.no_answer:
        return f"The judge gave no verdict that could be read in run {run_id}."
    if least is None:
        return None
    if accuracy.missing or accuracy.score is None:
        return f"Run {run_id} has samples that were not asked, so it cannot pass --min-score."
    if run.flattered_by:
        return f"{gate.flattery(run, run.flattered_by[0])} It cannot pass --min-score."
    if accuracy.range:
        return f"{gate.open_score(run)} It cannot pass --min-score."
    if accuracy.score < least - 1e-12:
        return f"Run {run_id} scores {accuracy.score:.2%}, below --min-score {least:.2%}."
    if (at_worst := accuracy.score * accuracy.total / (accuracy.total + accuracy.unscored)) < least - 1e-12:
        return (
            f"Run {run_id} scores only {at_worst:.2%} if its {accuracy.unscored:,} replies without a verdict are "
            f"wrong, so it cannot pass --min-score {least:.2%}."
        )
    return None


def require_judged(runs: Runs) -> None:
    for run in runs:
        if run.slo and run.slo.error:
            raise EvalkitError(run.slo.error)
