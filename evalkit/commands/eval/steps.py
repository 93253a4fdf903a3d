"""An eval's steps: each asks every sample of one task once, and hands its rows to a scorer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError
from ...load.schedule import Load
from ...plugin import PER_TOKEN
from ...run.planners.base import Note
from ...run.preparation import probed_workloads, unprobed_workloads
from ...run.step import Step
from ...run.stop_rules import usual_stop_rules
from ...target.probe import Probe
from ...target.server import TargetServer, Traffic
from ...workload.inputs import Inputs
from ...workload.token_counter import TokenCounter
from .abilities import require_abilities, require_scoring
from .judge import Judge
from .samples import SampleSet
from .scoring import RowScorer
from .sink import LikelihoodSink, ScoringSink
from .workload import EvalWorkload


@dataclass(frozen=True, kw_only=True)
class EvalStep(Step):
    """A step that asks a task's samples, with the way that they are scored."""

    workload: EvalWorkload
    scorer: RowScorer

    def asking(self, workload: EvalWorkload) -> "EvalStep":
        """Return the step for just these samples."""
        load = replace(self.load, number=len(workload.asked))
        sink = LikelihoodSink if self.scorer.task.scores_prompts else ScoringSink
        return replace(self, workload=workload, load=load, make_sink=partial(sink, self.scorer, workload))


def scorers_of(config: Config[EvalSettings], note: Note) -> list[RowScorer]:
    """Return the scorer of each task. Each judge is probed, unless this is a dry run."""
    tasks = [(of_task, of_task.task) for of_task in config.by_task if of_task.task]
    # A limit that applies to none of the tasks would pass everything.
    if config.settings.min_score is not None and all(task.metric == PER_TOKEN for _, task in tasks):
        raise EvalkitError("A perplexity is no score between 0 and 1. In place of --min-score, give --max-perplexity.")
    if config.settings.max_perplexity is not None and not any(task.metric == PER_TOKEN for _, task in tasks):
        raise EvalkitError("--max-perplexity needs --task perplexity. For other tasks, give --min-score.")
    # If some tasks need the judge, only those get it. Otherwise it judges every task that has replies.
    judges_all, scorers = not any(task.needs_judge for _, task in tasks), []
    for of_task, task in tasks:
        settings, judge = of_task.settings, None
        if task.needs_judge and not settings.judge_url:
            raise EvalkitError(f"--task {settings.task_name} is scored by a judge. Give one with --judge-url.")
        if settings.judge_url and (task.needs_judge or judges_all) and not task.scores_prompts:
            judge = Judge(settings, config.redactor)
            if not settings.dry_run:
                judge.probe(note)
        scorers.append(RowScorer(of_task, judge))
    if config.settings.judge_url and not any(scorer.judge for scorer in scorers):
        raise EvalkitError("The server only scores this task's texts, so a judge has no reply to grade. Leave it out.")
    return scorers


def eval_loads(settings: EvalSettings) -> list[Load]:
    """Return the loads at which every sample is asked."""
    pattern = Load(1, None, None, None, burstiness=settings.arrival_shape, retries=settings.retries)
    pairs = product(settings.parallel or [None], settings.rate or [None])
    return [replace(pattern, concurrency=parallel or (None if rate else 1), rate=rate) for parallel, rate in pairs]


def planned_runs(config: Config[EvalSettings]) -> int:
    """Return how many runs an eval makes."""
    lengths = sum(len(task.settings.lengths) for task in config.by_task)
    return lengths * len(eval_loads(config.settings)) * config.settings.repeat


def eval_steps(scorers: Sequence[RowScorer], server: TargetServer, note: Note) -> list[EvalStep]:
    """Return a step for each task, output length and load. All data is thus read before any sample is sent."""
    steps: list[EvalStep] = []
    for scorer in scorers:
        config, settings = scorer.config, scorer.settings
        target = server.for_class(settings, config.api, Traffic(token_ids=scorer.task.scores_prompts))
        if settings.samples > 1 and getattr(config.api, "temperature", None) == 0:
            note("At temperature 0, a question's --samples will be identical. Give a --temperature, such as 0.7.")
        for workload, load in product(_workloads(scorer, target, note), eval_loads(settings)):
            step = EvalStep(
                target,
                workload=workload,
                load=load,
                stop_rules=usual_stop_rules(settings),
                index=len(steps),
                options=config.redacted,
                awaits_scores=scorer.has_second_pass,
                scorer=scorer,
            )
            steps.append(step.asking(workload))
    return steps


def _workloads(scorer: RowScorer, target: TargetServer, note: Note) -> list[EvalWorkload]:
    """Return a task's workload at each output length. Unless this is a dry run, the server is tested for them."""
    config, settings = scorer.config, scorer.settings

    def make(counter: TokenCounter) -> tuple[Inputs, list[EvalWorkload]]:
        sample_set = SampleSet(scorer.task, settings, counter, note, target.context_length)
        return sample_set.inputs, [EvalWorkload(sample_set, lengths) for lengths in settings.lengths]

    if settings.dry_run:
        return unprobed_workloads(target, make)
    probe = Probe(target, config.given, config.redactor, note)
    if scorer.task.scores_prompts:
        require_scoring(target, probe, config.redactor)
    workloads = probed_workloads(target, make, probe)
    if not settings.no_test_connection:
        require_abilities(target, workloads[0].sample_set, config.redactor)
    return workloads
