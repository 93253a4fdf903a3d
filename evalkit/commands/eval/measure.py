"""`eval`, from its settings to its runs."""

from collections.abc import Sequence
from dataclasses import replace

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError
from ...results.runs import Runs
from ...results.summaries import summaries_of
from ...run.dry_run import preview
from ...run.invocation import conclude, start_trackers
from ...run.planners.base import Note, Planner, each_step
from ...run.runner import Runner
from ...run.workers import check_loads
from ...target.server import TargetServer
from ..base import Call
from .earlier import Earlier
from .rescore import rescore
from .resume import has_only_scoring_left, require_same_judge, resumed
from .scoring import RowScorer
from .second_pass import second_pass
from .steps import eval_loads, eval_steps, scorers_of


def run_eval(call: Call, config: Config[EvalSettings], earlier: Earlier | None) -> Runs:
    """Run an eval, or resume or score again an `earlier` one, and return its result."""
    settings, note = config.settings, call.terminal.note
    criteria = {"fail_on_slo": settings.fail_on_slo, "min_score": settings.min_score}
    criteria |= {"max_perplexity": settings.max_perplexity} if settings.max_perplexity else {}

    def follow(runner: Runner, planner: Planner[None], model: str | None) -> Runs:
        start_trackers(runner, model)
        runner.follow(_then_scored(planner, runner, scorers))

        from .result import EvalResult, judged_anew  # with NumPy, which the first request need not wait for

        columns = judged_anew(runner.store, runner.invocation_id, config, criteria) if earlier else {}
        return conclude(runner, EvalResult(runner.runs, criteria, config.redacted, runner.store), **columns)

    if earlier and earlier.action == "rescore":
        result = rescore(config, criteria, earlier, call.terminal)
        call.sharing(config)(earlier.invocation_id)
        return result
    if earlier:
        if settings.dry_run:
            raise EvalkitError("--dry-run and --resume do not go together. `evalkit show` says what is missing.")
        earlier.require_same(config)
        if has_only_scoring_left(earlier, config):  # the server may be gone, as when the judge has taken its GPU
            scorers = scorers_of(config, note)
            with call.measuring(config, criteria, None, earlier_id=earlier.invocation_id) as runner:
                require_same_judge(earlier, runner.store, scorers)
                runner.runs = summaries_of(runner.store, earlier.runs)
                return follow(runner, each_step([], 1), earlier.runs[0].model)
        earlier.require_secrets()
    loads, target = eval_loads(settings), TargetServer(settings, config.api, config.key)
    check_loads(settings, loads, note)
    scorers = scorers_of(config, note)
    if settings.dry_run:
        return preview(eval_steps(scorers, target, note), settings.repeat, config.redactor)
    with call.measuring(config, criteria, loads[0], earlier_id=earlier and earlier.invocation_id) as runner:
        if earlier:
            require_same_judge(earlier, runner.store, scorers)
        with target.running(note):
            steps = eval_steps(scorers, target, note)
            planner = resumed(earlier, steps, runner) if earlier else each_step(steps, settings.repeat)
            return follow(runner, planner, steps[0].target.model)


def check_samples(config: Config[EvalSettings], note: Note) -> None:
    """Read every task's data, so that bad data fails early. It sends nothing."""
    dry = [replace(task, settings=replace(task.settings, dry_run=True)) for task in config.by_task]
    scorers = scorers_of(replace(dry[0], tasks=dry), note)
    # Texts to score need the tokenizer, which may be known only once the server has named its model.
    readable = [scorer for scorer in scorers if scorer.settings.tokenizer_path or not scorer.task.scores_prompts]
    eval_steps(readable, TargetServer(dry[0].settings, config.api, config.key), note)


def eval_planner(config: Config[EvalSettings], runner: Runner) -> Planner[None]:
    """Plan an eval within another command, on a server that is running."""
    scorers = scorers_of(config, runner.terminal.note)
    steps = eval_steps(scorers, TargetServer(config.settings, config.api, config.key), runner.terminal.note)
    return _then_scored(each_step(steps, config.settings.repeat), runner, scorers)


def _then_scored(planner: Planner[None], runner: Runner, scorers: Sequence[RowScorer]) -> Planner[None]:
    """Follow a planner, and only then give its runs their second pass, which may share a machine with the server."""
    yield from planner
    by_task = {scorer.settings.task_name: scorer for scorer in scorers if scorer.has_second_pass}
    runner.signals.defer = True
    for place, run in enumerate(runner.runs):
        if scorer := by_task.get(run.dataset or ""):
            second_pass(scorer, runner.store, run.id, runner.terminal, runner.signals)
            (runner.runs[place],) = summaries_of(runner.store, runner.store.runs(run.id))
