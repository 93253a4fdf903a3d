"""`perf`, from its settings to its runs."""

from ..config.build import Config
from ..config.settings import PerfSettings
from ..errors import EvalkitError
from ..load.schedule import Load
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..target.server import TargetServer, Traffic
from ..workload.dataset import DatasetWorkload
from ..workload.protocol import Workload
from ..workload.source import dataset_of
from .attempts import noted_if_refused
from .datasets import dataset_workloads, mixed_workload, traffic_of
from .dry_run import preview
from .invocation import carry_out, invocation
from .loads import listed_loads, replayed_loads, sized_loads
from .planners import choose_planner
from .planners.base import Note
from .step import Step
from .stop_rules import usual_stop_rules
from .workers import check_loads

_NO_TIMES = "--search speed needs a trace of arrival times. Give one as --dataset-path, or use --search rate."


def run_perf(config: Config[PerfSettings], terminal: Terminal) -> Runs:
    settings, note = config.settings, terminal.note
    with noted_if_refused(settings.changed, config.redactor):
        dataset = None if config.classes else dataset_of(settings, config.dataset)
        traffic = traffic_of(settings, dataset) if dataset else _of_classes(config)
        target, loads = TargetServer(settings, config.api, config.key, traffic), listed_loads(settings)
        check_loads(settings, loads, note)

    def steps() -> list[Step]:
        pairs: list[tuple[Workload, Load]]
        if dataset:
            pairs = [
                pair
                for own in dataset_workloads(config, dataset, target, note)
                for pair in _loaded(settings, own, note)
            ]
        else:
            mix = mixed_workload(config, target, note)
            pairs = [(mix, load) for load in loads]
        if settings.search == "speed" and not (pairs[0][1].times and pairs[0][0].facts().options.get("speed")):
            raise EvalkitError(_NO_TIMES)
        if (settings.search or settings.sweep) and len(pairs) > 1:
            raise EvalkitError("--search and --sweep choose the loads. Give one value for --speed.")
        rules = usual_stop_rules(settings)
        return [Step(target, workload, load, rules, index=index) for index, (workload, load) in enumerate(pairs)]

    if settings.dry_run:
        return Runs(plan=preview(steps(), settings.repeat, config.redactor, bool(settings.search or settings.sweep)))
    with invocation(config, terminal, loads[0]) as runner, target.running(note):
        planner = choose_planner(settings, steps(), note)
        return carry_out(runner, planner, target.model)


def _of_classes(config: Config[PerfSettings]) -> Traffic:
    """If every class names its model, none needs to be looked up, and no demonstration is meant."""
    models = [own.config.settings.model for own in config.classes.values()]
    return Traffic(list(filter(None, models)) if all(models) else [])


def _loaded(settings: PerfSettings, workload: DatasetWorkload, note: Note) -> list[tuple[Workload, Load]]:
    """The workload at each of its speeds, with each load."""
    source = workload.source
    unsized = not (settings.number or settings.duration or settings.search)
    if settings.dataset_path and unsized and not source.afresh and (size := source.cycle(workload.lengths).size):
        note(f"The data has {size:,} prompts. To send each once, give --number {size}.")
    pairs: list[tuple[Workload, Load]] = []
    for speed in source.speeds:
        if source.times:
            loads = replayed_loads(settings, source.times, speed or 1.0)
        else:
            loads = sized_loads(settings, source.size.items) if source.size and unsized else listed_loads(settings)
        own = workload if speed == workload.speed else DatasetWorkload(source, workload.lengths, speed)
        pairs += [(own, load) for load in loads]
    return pairs
