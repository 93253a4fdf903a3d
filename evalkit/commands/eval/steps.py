"""An eval's steps: each asks every sample of one task once, and hands its rows to a scorer."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError
from ...load.record import Record
from ...load.schedule import Load
from ...plugin import Answer
from ...run.planners.base import Note
from ...run.sinks import StoreSink
from ...run.step import Step
from ...run.stop_rules import usual_stop_rules
from ...store.rows import RequestRow
from ...store.sqlite import Writer
from ...target.server import TargetServer
from .judge import Judge
from .samples import EvalWorkload
from .scoring import RowScorer, was_cut_off


@dataclass(frozen=True)
class Grading:
    """One task of a command, and how its replies are scored."""

    config: Config[EvalSettings]
    scorer: RowScorer
    judge: Judge | None

    @property
    def name(self) -> str:
        return self.config.settings.task_name


@dataclass(frozen=True)
class EvalStep:
    """A step, with the samples that it asks and the way that they are scored."""

    step: Step
    workload: EvalWorkload
    grading: Grading

    def asking(self, workload: EvalWorkload) -> Step:
        """Return the step for just these samples."""
        load = replace(self.step.load, number=len(workload.asked))
        return replace(
            self.step, workload=workload, load=load, make_sink=partial(ScoringSink, self.grading.scorer, workload)
        )


def gradings_of(config: Config[EvalSettings], note: Note | None) -> list[Grading]:
    """Return the grading of each task. Each judge is probed, unless `note` is None, as in a dry run."""
    judged = [task.settings.task_name for task in config.by_task if task.task and task.task.needs_judge]
    gradings = []
    for task in config.by_task:
        settings, judge = task.settings, None
        if settings.task_name in judged and not settings.judge_url:
            raise EvalkitError(f"--task {settings.task_name} is scored by a judge. Give one with --judge-url.")
        # If some tasks need the judge, only those get it. Otherwise it judges every task.
        if settings.judge_url and (settings.task_name in judged or not judged):
            if settings.store_text != "full":
                raise EvalkitError(
                    "A judge reads the stored replies, so it needs them in full. Leave out --store-text."
                )
            judge = Judge(settings, config.redactor)
            if note:
                judge.probe(note)
        gradings.append(Grading(task, RowScorer(task, judge.name if judge else None), judge))
    return gradings


def judges_of(gradings: Sequence[Grading]) -> dict[str, Judge]:
    """Return the judges by the name of their task."""
    return {grading.name: grading.judge for grading in gradings if grading.judge}


def eval_loads(settings: EvalSettings) -> list[Load]:
    """Return the loads at which every sample is asked."""
    pattern = Load(1, None, None, None, burstiness=settings.arrival_shape, retries=settings.retries)
    pairs = product(settings.parallel or [None], settings.rate or [None])
    return [replace(pattern, concurrency=parallel or (None if rate else 1), rate=rate) for parallel, rate in pairs]


def planned_runs(config: Config[EvalSettings]) -> int:
    """Return how many runs an eval makes."""
    lengths = sum(len(task.settings.lengths) for task in config.by_task)
    return lengths * len(eval_loads(config.settings)) * config.settings.repeat


def eval_steps(
    grading: Grading, target: TargetServer, workloads: Sequence[EvalWorkload], first_index: int
) -> list[EvalStep]:
    """Return a task's step for each output length and load."""
    config, steps = grading.config, []
    rules, is_judged = usual_stop_rules(config.settings), grading.judge is not None
    for index, (workload, load) in enumerate(product(workloads, eval_loads(config.settings)), first_index):
        step = Step(target, workload, load, rules, index=index, options=config.redacted, awaits_judge=is_judged)
        planned = EvalStep(step, workload, grading)
        steps.append(replace(planned, step=planned.asking(workload)))
    return steps


_SECONDS_A_TICK = 0.1
_SECONDS_AFTER_A_SIGNAL = 1.0
_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use a server that applies it, or leave out --constrain"
)


class ScoringSink(StoreSink):
    """Stores replies as they come, and scores them in between. `--resume` scores those that are left."""

    def __init__(self, scorer: RowScorer, workload: EvalWorkload, writer: Writer) -> None:
        super().__init__(writer)
        self._scorer, self._workload = scorer, workload
        self._unscored: deque[tuple[str, int, Answer | None]] = deque()
        self._problem: str | None = None

    def add(self, row: RequestRow, record: Record) -> None:
        row.prompt_id = sample_id = self._workload.asked[record.job]  # our own hash, which a short secret must not mask
        sample, answer = self._workload.sample_set.samples[sample_id], None
        if row.status == "ok":
            first = record.choices[0] if record.choices else None
            answer = Answer(first.text, first.tool_calls, was_cut_off(row)) if first else Answer("")
            if self._scorer.constrained and (row.mask_ignored or answer.text.strip() not in sample.labels):
                row.mask_ignored, answer = True, None
                self._problem = self._problem or _MASK_IGNORED
        self._writer.add(row)
        if record.last and row.status != "cancelled":
            self._unscored.append((sample_id, row.seq, answer))

    def tick(self) -> str | None:
        self._score_for(_SECONDS_A_TICK)
        return self._problem or self._writer.problem

    @property
    def is_busy(self) -> bool:
        return bool(self._unscored)

    def close(self) -> None:
        self._score_for(_SECONDS_AFTER_A_SIGNAL)
        self._unscored.clear()
        self._writer.close()

    def _score_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._unscored and time.monotonic() < until:
            sample_id, seq, answer = self._unscored.popleft()
            sample = self._workload.sample_set.samples[sample_id]
            try:
                self._writer.add(self._scorer.row(sample_id, seq, sample, answer))
            except EvalkitError as error:
                self._problem = self._problem or f"{error}. Fix it, and use --resume"
