"""A command's result: its runs and its verdict."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ..analysis.capacity import load_of
from ..analysis.comparison import UnderLoad
from ..analysis.load_names import load_name
from ..analysis.notebook_table import as_html
from ..analysis.prediction import Prediction
from ..analysis.ranking import Ranking
from ..analysis.run import Run
from ..analysis.searches import LengthCapacity
from ..analysis.sizing import Assumed, Sizing, unsized
from ..analysis.slo_result import Search
from ..analysis.verdict import Decision, Reason, Verdict
from ..report.presentation import Presentation, Section
from ..report.tables import runs_table


class Runs(list[Run]):
    """The result of a command: a list of its runs, with the verdict on them.

    Each command has a subclass, which adds its evidence and says how it is shown.
    """

    search: Search | None = None
    searches: Sequence[LengthCapacity] = ()  # in its place, after a search at each of several lengths
    plan: dict[str, Any] | None = None  # of a dry run
    under_load: UnderLoad | None = None
    sizing: Sizing | None = None
    tune: Ranking | None = None
    prediction: Prediction | None = None  # of `predict`, or of `perf --profile`
    profile: dict[str, Any] | None = None  # that `profile` made, as it is exported
    command: str | None = None  # the one that made the runs, if they were read from the store
    interrupted = False

    def __init__(self, runs: Iterable[Run] = (), judgement: Verdict | None = None) -> None:
        super().__init__(runs)
        self.judgement = judgement or Verdict()

    @property
    def verdict(self) -> Decision | None:
        """`pass`, `fail` or `inconclusive`; or None if there was nothing to judge. `judgement` has the reasons."""
        return self.judgement.verdict

    @property
    def problems(self) -> list[str]:
        """What makes the command exit with an error."""
        return self.judgement.problems

    @property
    def main_run(self) -> Run | None:
        """The run whose metrics stand for the whole result, if one does."""
        return None

    def mark_unfinished(self) -> None:
        """Keep it from passing, since runs that it lacks might not have."""
        was_stopped = any(run.status != "complete" for run in self)
        text = f"The command has not run to its end{'' if was_stopped else ', or some of its runs are gone'}."
        self.judgement = self.judgement.with_faults([Reason("ended", "inconclusive", text)])

    def mark_running(self, run_id: int) -> None:
        """Keep it from passing or failing. What has ended so far is the quicker part of the load."""
        text = f"Run {run_id} is still running."
        reasons = [Reason("ended", "inconclusive", text, runs=[run_id])]
        undecided = {"verdict": "inconclusive", "message": f"Inconclusive. {text}", "error": None}
        self.judgement = msgspec.structs.replace(self.judgement, reasons=reasons, **undecided)

    def mark_exploratory(self) -> None:
        """Keep it from passing, and from being sized, since its runs were not made to test this SLO."""
        why = "the runs lasted only as long as another question needed. `evalkit perf --search` tests this SLO."
        if self.sizing:
            assumed = Assumed(self.sizing.gpus, self.sizing.gpu_hour_cost, self.sizing.expected_rate)
            self.sizing = unsized(why, self.sizing.rate_unit, assumed)
        if self.verdict == "pass":
            best = max((run for run in self if run.passed), key=load_of)
            text = f"Run {best.id} meets the SLO at {load_name(best)}, but {why}"
            self.judgement = self.judgement.with_faults([Reason("tested", "inconclusive", text)])

    def evidence(self) -> dict[str, Any]:
        """Return the keys of its JSON beside those of the verdict."""
        return {"runs": [run.to_dict() for run in self]}

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        return self.judgement.to_dict() | self.evidence()

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        """Return what the console, Markdown and the report show of it."""
        return Presentation(self.judgement, [Section("", [runs_table(self, None)])] if self else [])

    def _repr_html_(self) -> str:
        return as_html(self)
