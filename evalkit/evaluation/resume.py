"""`--resume`: the planner that asks what stored runs are missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from ..config.build import Config
from ..config.settings import EvalSettings
from ..errors import EvalkitError
from ..run import identity
from ..run.planners.base import Note, Planner
from ..run.step import Step
from ..store.rows import RunRow
from ..store.store import Store
from .earlier import Earlier
from .rescore import bring_up_to_date
from .scoring import Scorer
from .steps import asking
from .workload import EvalWorkload


@dataclass
class Resumer:
    config: Config[EvalSettings]
    earlier: Earlier
    store: Store
    scorer: Scorer
    note: Note

    def plan(self, steps: Sequence[tuple[Step, EvalWorkload]]) -> Planner[None]:
        """The runs that were named; and for a whole invocation, also those that it never began."""
        for run in self.earlier.runs:
            self._check(run, *steps[run.step])
        for (step, workload), repeat in product(steps, range(self.config.settings.repeat)):
            if begun := self.earlier.run_at(step.index, repeat):
                yield replace(asking(step, self._left(begun, workload), self.scorer), repeat=repeat, continues=begun)
            elif self.earlier.whole:
                yield replace(step, repeat=repeat)

    def _check(self, run: RunRow, step: Step, workload: EvalWorkload) -> None:
        """What the flags alone do not show."""
        redactor = self.config.redactor
        if run.model != (model := redactor.text(step.target.model or "")):
            raise EvalkitError(f"Run {run.id} asked {run.model}, and the server now has {model}. Start a new run.")
        hashes = (
            identity.workload_hash(step, redactor, forced_length=False),
            identity.former_workload_hash(step, redactor),
        )
        if run.workload_hash not in hashes:
            raise EvalkitError(f"Run {run.id} had other samples or prompts. Give it the same data, or start a new run.")
        for row in self.store.scores(run.id):
            reference = self.scorer.text(workload.sample_set.samples[row.sample_id].reference)
            # An earlier version may have read the same reference otherwise, and its rows are scored again.
            if row.scorer == self.scorer.name and row.reference != reference:
                raise EvalkitError(
                    f"Run {run.id} was scored by other references. First bring it up to date with --rescore {run.id} "
                    "and --dataset-path."
                )

    def _left(self, run: RunRow, workload: EvalWorkload) -> EvalWorkload:
        samples = workload.sample_set.samples
        if message := bring_up_to_date(self.config, self.scorer, self.store, run.id, samples):
            self.note(message)
        done = {row.sample_id for row in self.store.scores(run.id) if row.answered}
        left = EvalWorkload(workload.sample_set, workload.lengths, done)
        self.note(f"Run {run.id} has {len(left.asked):,} of its {len(samples):,} samples left to ask.")
        return left
