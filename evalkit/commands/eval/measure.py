"""`eval`, from its settings to its runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError
from ...results.runs import Runs
from ...results.summaries import summaries_of
from ...run.dry_run import preview
from ...run.invocation import conclude, start_trackers
from ...run.planners.base import Note, Planner, each_step
from ...run.preparation import probed_workloads, unprobed_workloads
from ...run.runner import Runner
from ...run.workers import check_loads
from ...target.probe import Probe
from ...target.server import TargetServer, Traffic
from ...workload.inputs import Inputs
from ...workload.token_counter import TokenCounter
from ..base import Call
from .abilities import Trials
from .earlier import Earlier
from .judge import judge_run
from .rescore import rescore
from .resume import Resumer, is_all_answered, require_same_judge
from .samples import SampleSet
from .second_pass import score_run
from .steps import EvalStep, Grading, eval_loads, eval_steps, gradings_of, judges_of
from .workload import EvalWorkload


def run_eval(call: Call, config: Config[EvalSettings], earlier: Earlier | None) -> Runs:
    """Run an eval, or resume or score again an `earlier` one, and return its result."""
    settings, note = config.settings, call.terminal.note
    criteria = {"fail_on_slo": settings.fail_on_slo, "min_score": settings.min_score}
    criteria |= {"max_perplexity": settings.max_perplexity} if settings.max_perplexity else {}
    if earlier and earlier.action == "rescore":
        result = rescore(config, criteria, earlier, call.terminal)
        call.sharing(config)(earlier.invocation_id)
        return result
    if earlier and settings.dry_run:
        raise EvalkitError("--dry-run and --resume do not go together. `evalkit show` says what is missing.")
    if earlier:
        earlier.require_same(config)
        is_slow = any(task.task and task.task.is_slow for task in config.by_task)
        if (settings.judge_url or is_slow) and is_all_answered(earlier, config):
            return _resume_scoring(call, config, criteria, earlier)
        earlier.require_server_secrets()
    loads, target = eval_loads(settings), TargetServer(settings, config.api, config.key)
    check_loads(settings, loads, note)
    gradings = gradings_of(config, None if settings.dry_run else note)
    if settings.dry_run:
        return preview([planned.step for planned in _planned(gradings, target, note)], settings.repeat, config.redactor)
    with call.measuring(config, criteria, loads[0], earlier_id=earlier and earlier.invocation_id) as runner:
        if earlier:
            require_same_judge(earlier, runner.store, judges_of(gradings))
        with target.running(note):
            planned = _planned(gradings, target, note)
            if earlier:
                planner = Resumer(earlier, runner.store, note).plan(planned, settings.repeat)
            else:
                planner = each_step([eval_step.step for eval_step in planned], settings.repeat)
            start_trackers(runner, planned[0].step.target.model)
            runner.follow(_then_scored(planner, runner, gradings))
            return _concluded(runner, config, criteria, earlier)


def _resume_scoring(call: Call, config: Config[EvalSettings], criteria: dict[str, Any], earlier: Earlier) -> Runs:
    """Score what is left, without the server. That may be gone, as when one GPU serves it and the judge in turn."""
    gradings = gradings_of(config, call.terminal.note)
    with call.measuring(config, criteria, None, earlier_id=earlier.invocation_id) as runner:
        require_same_judge(earlier, runner.store, judges_of(gradings))
        runner.runs = summaries_of(runner.store, earlier.runs)
        start_trackers(runner, earlier.runs[0].model)
        runner.follow(_then_scored(each_step([], 1), runner, gradings))
        return _concluded(runner, config, criteria, earlier)


def _concluded(runner: Runner, config: Config[EvalSettings], criteria: dict[str, Any], earlier: Earlier | None) -> Runs:
    from .result import EvalResult, judged_anew  # with NumPy, which the first request need not wait for

    result = EvalResult(runner.runs, criteria, config.redacted, runner.store)
    columns = judged_anew(runner.store, runner.invocation_id, config, criteria) if earlier else {}
    return conclude(runner, result, **columns)


def check_samples(config: Config[EvalSettings], note: Note) -> None:
    """Read every task's data, so that bad data fails early. It sends nothing."""
    dry = [replace(task, settings=replace(task.settings, dry_run=True)) for task in config.by_task]
    gradings = gradings_of(replace(dry[0], tasks=dry), None)
    # Texts to score need the tokenizer, which may be known only once the server has named its model.
    readable = [one for one in gradings if one.config.settings.tokenizer_path or not one.scorer.task.scores_prompts]
    _planned(readable, TargetServer(dry[0].settings, config.api, config.key), note)


def eval_planner(config: Config[EvalSettings], runner: Runner) -> Planner[None]:
    """Plan an eval within another command, on a server that is running."""
    note = runner.terminal.note
    gradings = gradings_of(config, note)
    planned = _planned(gradings, TargetServer(config.settings, config.api, config.key), note)
    return _then_scored(each_step([one.step for one in planned], config.settings.repeat), runner, gradings)


def _workloads(
    config: Config[EvalSettings], target: TargetServer, note: Note, counter: TokenCounter
) -> tuple[Inputs, list[EvalWorkload]]:
    assert config.task
    sample_set = SampleSet(config.task, config.settings, counter, note, target.context_length)
    return sample_set.inputs, [EvalWorkload(sample_set, lengths) for lengths in config.settings.lengths]


def _planned(gradings: Sequence[Grading], server: TargetServer, note: Note) -> list[EvalStep]:
    """Return the steps of every task, whose data is thus read before any sample is sent."""
    planned: list[EvalStep] = []
    for grading in gradings:
        config = grading.config
        assert config.task
        target = server.for_class(config.settings, config.api, Traffic(token_ids=config.task.scores_prompts))
        make = partial(_workloads, config, target, note)
        if config.settings.samples > 1 and getattr(config.api, "temperature", None) == 0:
            note("At temperature 0, a question's --samples will be identical. Give a --temperature, such as 0.7.")
        if config.settings.dry_run:
            workloads = unprobed_workloads(target, make)
        else:
            probe, trials = Probe(target, config.given, config.redactor, note), Trials(target, config.redactor)
            if config.task.scores_prompts:
                trials.require_scoring(probe)
            workloads = probed_workloads(target, make, probe)
            trials.require_for(workloads[0].sample_set)
        planned += eval_steps(grading, target, workloads, len(planned))
    return planned


def _then_scored(planner: Planner[None], runner: Runner, gradings: Sequence[Grading]) -> Planner[None]:
    """Follow a planner, and only then give its runs their second pass, which may share a machine with the server."""
    yield from planner
    store, signals, by_task = runner.store, runner.signals, {grading.name: grading for grading in gradings}
    signals.defer = True

    def stopped() -> bool:
        return bool(signals.received)

    for place, run in enumerate(runner.runs):
        if (grading := by_task.get(run.dataset or "")) and grading.has_second_pass:
            score_run(grading.scorer, store, run.id, runner.terminal, stopped)
            if grading.judge:
                judge_run(grading.judge, store, run.id, runner.terminal, runner.config.redactor, stopped)
            (runner.runs[place],) = summaries_of(store, store.runs(run.id))
