"""`eval`, from its settings to its runs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from ..config.build import Config
from ..config.settings import EvalSettings
from ..errors import EvalkitError
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..results.summaries import summaries_of
from ..run.attempts import noted_if_refused
from ..run.dry_run import preview
from ..run.invocation import carry_out, invocation
from ..run.planners.base import Note, Planner, each_step
from ..run.preparation import probed_workloads, unprobed_workloads
from ..run.runner import Runner
from ..run.workers import check_loads
from ..target.probe import Probe
from ..target.server import TargetServer
from ..workload.inputs import Inputs
from ..workload.token_counter import TokenCounter
from .earlier import Earlier
from .judge import Judge
from .judging import judge_run
from .rescore import rescore
from .resume import Resumer, is_all_asked, require_same_judge
from .samples import SampleSet
from .steps import EvalStep, Grading, eval_loads, eval_steps, gradings_of
from .workload import EvalWorkload


def run_eval(config: Config[EvalSettings], terminal: Terminal, earlier: Earlier | None = None) -> Runs:
    settings, note = config.settings, terminal.note
    if earlier and earlier.action == "rescore":
        return rescore(config, earlier, terminal)
    if earlier and settings.dry_run:
        raise EvalkitError("--dry-run and --resume do not go together. `evalkit show` says what is missing.")
    if earlier:
        earlier.require_same(config)
    with noted_if_refused(dict if earlier else settings.changed, config.redactor):
        loads, target = eval_loads(settings), TargetServer(settings, config.api, config.key)
        check_loads(settings, loads, note)
        gradings = gradings_of(config, None if settings.dry_run else note)
    if settings.dry_run:
        steps = [planned.step for planned in _planned(gradings, target, note)]
        return Runs(plan=preview(steps, settings.repeat, config.redactor))
    with invocation(config, terminal, loads[0], earlier.invocation_id if earlier else None) as runner:
        judges = {grading.name: grading.judge for grading in gradings if grading.judge}
        if earlier and judges:
            require_same_judge(earlier, runner.store, judges)
        # The server may be gone by the time that a judge is resumed, as when one GPU serves both in turn.
        only_judging = earlier if earlier and judges and is_all_asked(earlier, config, runner.store) else None
        with nullcontext() if only_judging else target.running(note):
            if only_judging:
                runner.runs = summaries_of(runner.store, only_judging.runs)
                planner, model = each_step([], 1), only_judging.runs[0].model
            else:
                planned = _planned(gradings, target, note)
                model = planned[0].step.target.model
                if earlier:
                    planner = Resumer(earlier, runner.store, note).plan(planned, settings.repeat)
                else:
                    planner = each_step([own.step for own in planned], settings.repeat)
            return carry_out(runner, _then_judged(planner, runner, judges), model, settings.min_score)


def check_samples(config: Config[EvalSettings], note: Note) -> None:
    """Reads every task's data, and asks no server."""
    dry = [replace(own, settings=replace(own.settings, dry_run=True)) for own in config.by_task]
    _planned(gradings_of(replace(dry[0], tasks=dry), None), TargetServer(dry[0].settings, config.api, config.key), note)


def eval_planner(config: Config[EvalSettings], runner: Runner) -> Planner[None]:
    """An eval within another command, on a server that is running."""
    note = runner.terminal.note
    gradings = gradings_of(config, note)
    planned = _planned(gradings, TargetServer(config.settings, config.api, config.key), note)
    judges = {grading.name: grading.judge for grading in gradings if grading.judge}
    return _then_judged(each_step([own.step for own in planned], config.settings.repeat), runner, judges)


def _workloads(config: Config[EvalSettings], note: Note, counter: TokenCounter) -> tuple[Inputs, list[EvalWorkload]]:
    assert config.task
    sample_set = SampleSet(config.task, config.settings, counter, note)
    return sample_set.inputs, [EvalWorkload(sample_set, lengths) for lengths in config.settings.lengths]


def _planned(gradings: Sequence[Grading], server: TargetServer, note: Note) -> list[EvalStep]:
    """Every task's data is read before any is asked."""
    planned: list[EvalStep] = []
    for grading in gradings:
        config = grading.config
        target, make = server.for_class(config.settings, config.api, server.traffic), partial(_workloads, config, note)
        if config.settings.samples > 1 and getattr(config.api, "temperature", None) == 0:
            note("At temperature 0, a question's --samples will be alike. Give a --temperature, such as 0.7.")
        if config.settings.dry_run:
            workloads = unprobed_workloads(target, make)
        else:
            workloads = probed_workloads(target, make, Probe(target, config.given, config.redactor, note))
        planned += eval_steps(grading, target, workloads, len(planned))
    return planned


def _then_judged(planner: Planner[None], runner: Runner, judges: dict[str, Judge]) -> Planner[None]:
    """The judge waits for the last run, since it may share a machine with the server."""
    yield from planner
    store, signals = runner.store, runner.signals
    signals.defer = True
    for place, run in enumerate(runner.runs):
        if judge := judges.get(run.dataset or ""):
            judge_run(judge, store, run.id, runner.terminal, runner.config.redactor, lambda: signals.received)
            (runner.runs[place],) = summaries_of(store, store.runs(run.id))
