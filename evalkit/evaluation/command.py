"""`eval`, from its settings to its runs."""

from ..config.build import Config
from ..config.settings import EvalSettings
from ..errors import EvalkitError
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..run.attempts import noted_if_refused
from ..run.dry_run import preview
from ..run.invocation import carry_out, invocation
from ..run.planners.base import each_step
from ..run.preparation import probed_workloads, unprobed_workloads
from ..run.workers import check_loads
from ..target.probe import Probe
from ..target.server import TargetServer
from ..workload.inputs import Inputs
from ..workload.token_counter import TokenCounter
from .earlier import Earlier
from .rescore import rescore
from .resume import Resumer
from .samples import SampleSet
from .scoring import Scorer
from .steps import eval_loads, eval_steps
from .workload import EvalWorkload


def run_eval(config: Config[EvalSettings], terminal: Terminal, earlier: Earlier | None = None) -> Runs:
    settings, task, note = config.settings, config.task, terminal.note
    assert task
    if earlier and earlier.action == "rescore":
        return rescore(config, earlier, terminal)
    if earlier and settings.dry_run:
        raise EvalkitError("--dry-run and --resume do not go together. `evalkit show` says what is missing.")
    if earlier:
        earlier.require_same(config)
    scorer = Scorer(task, settings, config.redactor)
    with noted_if_refused(dict if earlier else settings.changed, config.redactor):
        loads, target = eval_loads(settings), TargetServer(settings, config.api, config.key)
        check_loads(settings, loads, note)

    def make(counter: TokenCounter) -> tuple[Inputs, list[EvalWorkload]]:
        sample_set = SampleSet(task, settings, counter, note)
        return sample_set.inputs, [EvalWorkload(sample_set, lengths) for lengths in settings.lengths]

    if settings.dry_run:
        steps = [step for step, _ in eval_steps(settings, target, unprobed_workloads(target, make), scorer)]
        return Runs(plan=preview(steps, settings.repeat, config.redactor))
    with (
        invocation(config, terminal, loads[0], earlier.invocation_id if earlier else None) as runner,
        target.running(note),
    ):
        workloads = probed_workloads(target, make, Probe(target, config.given, config.redactor, note))
        planned = eval_steps(settings, target, workloads, scorer)
        if earlier:
            planner = Resumer(config, earlier, runner.store, scorer, note).plan(planned)
        else:
            planner = each_step([step for step, _ in planned], settings.repeat)
        return carry_out(runner, planner, target.model, settings.min_score)
