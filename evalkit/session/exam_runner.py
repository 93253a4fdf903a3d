"""Makes an eval's runs: those of `perf`, with each reply scored, and with earlier runs taken up again."""

from dataclasses import replace
from typing import Any

from .. import results
from ..errors import EvalkitError
from ..eval_settings import EvalSettings
from ..plugin import Answer
from ..record import Record
from ..store import queries
from ..store.writer import Writer
from ..workload.exam import Exam
from . import identity, plan
from .earlier import Earlier
from .grader import Grader, was_cut_off
from .rescore import bring_up_to_date
from .run import Execution
from .runner import Runner

_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use one that applies it, or leave out --constrain"
)


class ExamRunner(Runner):
    def __init__(self, exam: Exam, earlier: Earlier | None, *rest: Any) -> None:
        super().__init__(exam, *rest)
        self._exam, self._grader, self._earlier = exam, Grader(self._config), earlier
        self._resumed: int | None = None
        self._asked: list[str] = []  # the samples of this run's jobs
        self._first_seq = self._sitting = 0

    def run_steps(self, steps: list[plan.Step]) -> None:
        """With `--resume`, the runs that it names; and for a whole invocation, also those that it never began."""
        earlier = self._earlier
        for run in earlier.runs if earlier else ():
            self._check(run, steps[run["step"]])
        for index, step in enumerate(steps):
            self._steps = index + 1
            for repeat in range(self.settings.repeat):
                if earlier and (begun := earlier.run_at(index, repeat)):
                    self._resume(begun["id"], step, repeat)
                elif not earlier or earlier.whole:
                    self._resumed, self._exam.done = None, set()
                    self._run(step, repeat)

    def _scores(self, run_id: int) -> list[dict[str, Any]]:
        with self._database.reading() as connection:
            return queries.run_scores(connection, run_id)

    def _check(self, run: dict[str, Any], step: plan.Step) -> None:
        """What the flags alone do not show."""
        name, model = f"Run {run['id']}", self._config.redactor.text(self._destination.model or "")
        if run["model"] != model:
            raise EvalkitError(f"{name} asked {run['model']}, and the server now has {model}. Start a new run.")
        asked = self._config, step, self._exam
        hashes = identity.workload_hash(*asked, forced_length=False), identity.former_workload_hash(*asked)
        if run["workload_hash"] not in hashes:
            raise EvalkitError(f"{name} had other samples or prompts. Give it the same data, or start a new run.")
        for row in self._scores(run["id"]):
            reference = self._grader.text(self._exam.samples[row["sample_id"]].reference)
            # An earlier version may have read the same reference otherwise, and its rows are scored again.
            if row["scorer"] == self._grader.scorer and row["reference"] != reference:
                raise EvalkitError(
                    f"{name} was scored by other references. First bring it up to date with --rescore {run['id']} "
                    "and --dataset-path."
                )

    def _resume(self, run_id: int, step: plan.Step, repeat: int) -> None:
        self._resumed = run_id
        if note := bring_up_to_date(self._config, self._database, run_id, self._exam.samples):
            self._terminal.note(note)
        self._exam.done = {row["sample_id"] for row in self._scores(run_id) if row["answered"]}
        left = len(self._exam.samples) - len(self._exam.done)
        self._terminal.note(f"Run {run_id} has {left:,} of its {len(self._exam.samples):,} samples left to ask.")
        if left:
            self._run(replace(step, level=replace(step.level, number=left)), repeat)
            return
        ending = {"status": "complete", "stop_reason": None}
        self.runs.append(results.finish(self._database, run_id, ending, self._terminal.note))
        self._trackers.add(self.runs[-1])

    def _add_run(self, step: plan.Step, repeat: int) -> int:
        self._asked = [key for key in self._exam.samples if key not in self._exam.done]
        if self._resumed is None:
            self._first_seq = self._sitting = 0
            return super()._add_run(step, repeat)
        urls = " ".join(map(self._config.redactor.url, self._destination.network.urls))
        resume = {"url": urls, "adapted": self._destination.adapted}
        with self._database.writing() as connection:
            self._first_seq, self._sitting = queries.reopen_run(connection, self._resumed, resume)
        return self._resumed

    def _keep(self, writer: Writer, execution: Execution, row: dict[str, Any], record: Record) -> None:
        assert isinstance(self.settings, EvalSettings)
        row.update(
            seq=row["seq"] + self._first_seq, conversation=row["conversation"] + self._first_seq, sitting=self._sitting
        )
        row["prompt_id"] = sample_id = self._asked[record.job]  # our own hash, which a short secret must not mask
        sample, answer, score = self._exam.samples[sample_id], None, None
        if row["status"] == "ok":
            first = record.choices[0] if record.choices else None
            answer = Answer(first.text, first.tool_calls, was_cut_off(row)) if first else Answer("")
            if self.settings.constrain and (row["mask_ignored"] or answer.text.strip() not in sample.labels):
                row["mask_ignored"], answer = True, None
                execution.abort(_MASK_IGNORED)
        if record.last and row["status"] != "cancelled":
            try:
                score = self._grader.row(sample_id, row["seq"], sample, answer)
            except EvalkitError as error:
                execution.abort(f"{error}. Mend it, and use --resume")
        writer.add_request(row, score)
