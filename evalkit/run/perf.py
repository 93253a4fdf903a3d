"""`perf`, from its settings to its runs."""

from collections.abc import Collection
from functools import partial

from ..config.build import Config
from ..config.settings import PerfSettings
from ..errors import EvalkitError
from ..load.schedule import Load
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..target.server import TargetServer, Traffic
from ..workload.base import Workload
from ..workload.dataset import DatasetWorkload
from ..workload.marks import Twin
from ..workload.source import dataset_of
from .attempts import noted_if_refused
from .datasets import dataset_workloads, mixed_workload, traffic_of
from .dry_run import preview
from .invocation import invocation, run_planner
from .loads import listed_loads, replayed_loads, sized_loads
from .planners import choose_planner
from .planners.base import Note
from .step import Step
from .stop_rules import usual_stop_rules
from .workers import check_loads

_NO_TIMES = "--search speed needs a trace of arrival times. Give one as --dataset-path, or use --search rate."


class Measurement:
    """One server, and what the options of `perf` ask of it."""

    def __init__(self, config: Config[PerfSettings], note: Note, twin: Twin | None = None) -> None:
        settings, self._config, self._note, self._twin = config.settings, config, note, twin
        with noted_if_refused(settings.changed, config.redactor):
            self._dataset = None if config.classes else dataset_of(settings, config.dataset)
            traffic = traffic_of(settings, self._dataset) if self._dataset else _traffic_of_classes(config)
            self.target = TargetServer(settings, config.api, config.key, traffic, config.key_cure)
            self.loads = listed_loads(settings)
            check_loads(settings, self.loads, note)

    def steps(self, sent_before: Collection[str] = ()) -> list[Step]:
        """Return the listed steps. This probes the server, unless it is a dry run."""
        config, settings, target, note = self._config, self._config.settings, self.target, self._note
        pairs: list[tuple[Workload, Load]]
        if self._dataset:
            workloads = dataset_workloads(config, self._dataset, target, note, self._twin, sent_before=sent_before)
            pairs = [pair for own in workloads for pair in _with_loads(settings, own, note)]
        else:
            mix = mixed_workload(config, target, note, self._twin, sent_before)
            pairs = [(mix, load) for load in self.loads]
        if settings.search == "speed" and not (pairs[0][1].times and pairs[0][0].facts().options.get("speed")):
            raise EvalkitError(_NO_TIMES)
        if (settings.search or settings.sweep) and len(pairs) > 1:
            raise EvalkitError("--search and --sweep choose the loads. Give one value for --speed.")
        rules = usual_stop_rules(settings)
        if precision := settings.wanted_precision:
            from .stop_rules.early import PreciseEnough  # with NumPy, which other runs need not wait for

            rules += (partial(PreciseEnough, precision, pairs[0][1].rate is not None),)
        return [Step(target, workload, load, rules, index=index) for index, (workload, load) in enumerate(pairs)]


def run_perf(config: Config[PerfSettings], terminal: Terminal) -> Runs:
    settings, measurement = config.settings, Measurement(config, terminal.note)
    if settings.dry_run:
        open_ended = bool(settings.search or settings.sweep)
        return Runs(plan=preview(measurement.steps(), settings.repeat, config.redactor, open_ended))
    with invocation(config, terminal, measurement.loads[0]) as runner, measurement.target.running(terminal.note):
        sent_before = runner.store.prompt_sources(measurement.target.shown_urls(config.redactor))
        planner = choose_planner(settings, measurement.steps(sent_before), terminal.note)
        return run_planner(runner, planner, measurement.target.model)


def _traffic_of_classes(config: Config[PerfSettings]) -> Traffic:
    """If every class names its model, none needs to be looked up, and the demo server is not started."""
    models = [own.config.settings.model for own in config.classes.values()]
    return Traffic(list(filter(None, models)) if all(models) else [])


def _with_loads(settings: PerfSettings, workload: DatasetWorkload, note: Note) -> list[tuple[Workload, Load]]:
    """The workload at each of its speeds, with each load."""
    source = workload.source
    unsized = not (settings.number or settings.longest or settings.search or workload.source.twin)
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
