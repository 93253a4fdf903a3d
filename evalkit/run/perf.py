"""`perf`, from its settings to its runs."""

import secrets
from itertools import product

from ..config.build import Config
from ..config.settings import PerfSettings
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..target.probe import Probe
from ..target.server import TargetServer
from ..workload.dataset import DatasetSource, DatasetWorkload, dataset_of
from ..workload.inputs import SYNTHETIC_OUTPUT, Inputs
from ..workload.token_counter import TokenCounter
from .attempts import noted_if_refused
from .dry_run import preview
from .invocation import carry_out, invocation
from .loads import listed_loads, replayed_loads
from .planners import choose_planner
from .planners.base import Note
from .preparation import probed_workloads, unprobed_workloads
from .step import Step
from .stop_rules import usual_stop_rules
from .workers import check_loads

_SHAPE_SEED = 0
_DEMONSTRATION_OUTPUT = 32


def run_perf(config: Config[PerfSettings], terminal: Terminal) -> Runs:
    settings, note = config.settings, terminal.note
    with noted_if_refused(settings.changed, config.redactor):
        dataset, loads = dataset_of(settings, config.dataset), listed_loads(settings)
        target = TargetServer(
            settings,
            config.api,
            config.key,
            model_mix=list(settings.model_weights),
            token_ids=settings.tokenize_prompt,
            synthetic=dataset.synthetic,
        )
        check_loads(settings, loads, note)

    def make(counter: TokenCounter) -> tuple[Inputs, list[DatasetWorkload]]:
        seeds = (_SHAPE_SEED, secrets.randbits(62)) if settings.seed is None else (settings.seed, settings.seed)
        inputs = Inputs("dataset", settings.dataset or "prompt", settings, counter, note, *seeds)
        if target.demonstration:
            inputs.default_output = _DEMONSTRATION_OUTPUT
        elif dataset.synthetic:
            inputs.default_output = SYNTHETIC_OUTPUT
        source = DatasetSource(dataset, settings, inputs, config.redactor)
        return inputs, [DatasetWorkload(source, lengths) for lengths in settings.lengths]

    if settings.dry_run:
        steps = _steps(settings, target, unprobed_workloads(target, make), note)
        return Runs(plan=preview(steps, settings.repeat, config.redactor, bool(settings.search or settings.sweep)))
    with invocation(config, terminal, loads[0]) as runner, target.running(note):
        workloads = probed_workloads(target, make, Probe(target, config.given, config.redactor, note))
        planner = choose_planner(settings, _steps(settings, target, workloads, note), note)
        return carry_out(runner, planner, target.model)


def _steps(settings: PerfSettings, target: TargetServer, workloads: list[DatasetWorkload], note: Note) -> list[Step]:
    source = workloads[0].source
    if settings.dataset_path and not (source.afresh or settings.number or settings.duration or settings.search):
        for size in filter(None, (source.cycle(workload.lengths).size for workload in workloads)):
            note(f"The data has {size:,} prompts. To send each once, give --number {size}.")
    loads = replayed_loads(settings, source.times) if source.times else listed_loads(settings)
    rules, pairs = usual_stop_rules(settings), product(workloads, loads)
    return [Step(target, workload, load, rules, index=index) for index, (workload, load) in enumerate(pairs)]
