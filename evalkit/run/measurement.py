"""From the settings of a load test to its steps: a dataset at each length or a mix of classes, at each load."""

import secrets
from collections.abc import Collection
from functools import partial
from random import Random

import msgspec

from ..config.build import Config
from ..config.classes import WORKLOAD_OPTIONS, blamed_on
from ..config.settings import PerfSettings
from ..errors import EvalkitError
from ..load.conversation import Overrides
from ..load.schedule import Load
from ..plugin import Dataset, Markers, Trace
from ..plugin.options import flag_of
from ..target.probe import Probe
from ..target.server import TargetServer, Traffic
from ..workload.base import Workload
from ..workload.dataset import DatasetWorkload
from ..workload.inputs import SYNTHETIC_OUTPUT, Inputs
from ..workload.marks import Twin
from ..workload.mix import ClassWorkload, MixedWorkload
from ..workload.source import DatasetSource, dataset_of
from ..workload.token_counter import TokenCounter
from .loads import listed_loads, replayed_loads, sized_loads
from .planners.base import Note
from .preparation import Prepare, given_tools, probed_workloads, unprobed_workloads
from .step import Step, request_options
from .stop_rules import usual_stop_rules
from .workers import check_loads

_NO_TIMES = "--search speed needs a trace of arrival times. Give one as --dataset-path, or use --search rate."
_SHAPE_SEED = 0  # without --seed, lengths and arrivals repeat, while the text is new to the server's cache
_DEMONSTRATION_OUTPUT = 32


class Measurement:
    """One server, and what a load test's settings ask of it."""

    def __init__(
        self, config: Config[PerfSettings], note: Note, twin: Twin | None = None, stand_in: Prepare | None = None
    ) -> None:
        """A `stand_in` takes the place of the probe, for a server that is only predicted."""
        self._stand_in = stand_in
        settings, self._config, self._note, self._twin = config.settings, config, note, twin
        self._dataset = None if config.classes else dataset_of(settings, config.dataset)
        traffic = _traffic_of(settings, self._dataset) if self._dataset else _traffic_of_classes(config)
        traffic = traffic._replace(is_sent=stand_in is None)
        self.target = TargetServer(settings, config.api, config.key, traffic, config.key_cure)
        self.loads = listed_loads(settings)
        check_loads(settings, self.loads, note)
        self._probe: Probe | None = None

    def probe_ahead(self) -> None:
        """Begin the probe, so that it goes on while the database and the tokenizer load.

        It cannot if the server is yet to start, if the user's files say what it sends, or if Ray may refuse the URL.
        """
        config, settings = self._config, self._config.settings
        if self._dataset and not (self.target.server or settings.wait or settings.dataset_path or settings.ray):
            self._probe = Probe(self.target, config.given, config.redactor, self._note)
            self._probe.begin(given_tools(settings))

    def steps(self, sent_before: Collection[str] = ()) -> list[Step]:
        """Return the listed steps. This probes the server, unless it is a dry run."""
        config, settings, target, note = self._config, self._config.settings, self.target, self._note
        pairs: list[tuple[Workload, Load]]
        if self._dataset:
            workloads = self._dataset_workloads(config, self._dataset, target, sent_before)
            pairs = [pair for workload in workloads for pair in _with_loads(settings, workload, note)]
        else:
            mix = self._mixed_workload(sent_before)
            pairs = [(mix, load) for load in self.loads]
        if settings.search == "speed" and not (pairs[0][1].times and pairs[0][0].facts().options.get("speed")):
            raise EvalkitError(_NO_TIMES)
        if (settings.search or settings.sweep) and len(pairs) > len(settings.lengths):
            raise EvalkitError("--search and --sweep choose the loads. Give one value for --speed.")
        if settings.search and len(pairs) > 1 and isinstance(self._dataset, Trace):
            raise EvalkitError("A trace has its own lengths, so --search takes no list of them. Leave the list out.")
        rules = usual_stop_rules(settings)
        if precision := settings.precision:
            from .stop_rules.early import PreciseEnough  # with NumPy, which other runs need not wait for

            rules += (partial(PreciseEnough, precision, pairs[0][1].rate is not None),)
        return [Step(target, workload, load, rules, index=index) for index, (workload, load) in enumerate(pairs)]

    def _dataset_workloads(
        self,
        config: Config[PerfSettings],
        dataset: Dataset,
        target: TargetServer,
        sent_before: Collection[str],
        class_index: int = 0,
        markers: Markers | None = None,
    ) -> list[DatasetWorkload]:
        """Return a workload for each length, probed unless this is a dry run. Each class has its own seeds.

        `sent_before` are the sources of prompts that earlier commands sent to this server.
        """
        settings, note, twin = config.settings, self._note, self._twin
        seeds = (_SHAPE_SEED, secrets.randbits(62)) if settings.seed is None else (settings.seed, settings.seed)
        if twin:
            shared_seed = twin.text_seed if settings.seed is None else settings.seed
            # The two sides of `ab` get different synthetic text, in case they share a prefix cache.
            seeds = seeds[0], shared_seed + twin.side if dataset.synthetic else shared_seed
        shape_seed, text_seed = (seed + 1_000_003 * class_index for seed in seeds)

        def make(counter: TokenCounter) -> tuple[Inputs, list[DatasetWorkload]]:
            inputs = Inputs("dataset", settings.dataset or "prompt", settings, counter, note, shape_seed, text_seed)
            if target.demonstration:
                inputs.default_output = _DEMONSTRATION_OUTPUT
            elif dataset.synthetic:
                inputs.default_output = SYNTHETIC_OUTPUT
            source = DatasetSource(dataset, settings, inputs, config.redactor)
            source.twin, source.markers = twin, markers or source.markers
            return inputs, [DatasetWorkload(source, lengths, source.speeds[0]) for lengths in settings.lengths]

        if self._stand_in:
            workloads = self._stand_in(target, make)
        elif settings.dry_run:
            workloads = unprobed_workloads(target, make)
        else:
            probe, self._probe = self._probe or Probe(target, config.given, config.redactor, note), None
            workloads = probed_workloads(target, make, probe)
        if any(source in sent_before for source in workloads[0].sources):
            note("This server was sent these prompts before. Longer ones now open with a mark, to get past its cache.")
            workloads[0].source.was_sent_before = True
            workloads[0].source.cache_marks.avoid_earlier_commands()
        size, context = workloads[0].source.size, target.context_length
        if not self._stand_in and size and context and size.longest > context:
            note(
                f"The trace's longest request has {size.longest:,} tokens, and the server's context is {context:,}, so "
                "some may be refused. For all to fit, "
                f"multiply {_scale_flags(dataset)} by {0.98 * context / size.longest:.2g} or less."
            )
        return workloads

    def _mixed_workload(self, sent_before: Collection[str]) -> MixedWorkload:
        """Return the workload of a mix of classes. Each is probed as a run of its own would be."""
        config, target, note = self._config, self.target, self._note
        classes, markers = {}, Markers(Random())  # one class's marker may turn up in the reply to another
        given = config.redacted.get("classes") or {}
        for name in config.redacted.keys() & set(WORKLOAD_OPTIONS):
            if given and all(name in of_class for of_class in given.values()):
                note(f"Every class has its own {name}, so the run's has no effect.")
        for class_index, (name, traffic_class) in enumerate(config.classes.items()):
            of_class, settings = traffic_class.config, traffic_class.config.settings
            with blamed_on(name):
                dataset = dataset_of(settings, of_class.dataset)
                reached = target.for_class(settings, of_class.api, _traffic_of(settings, dataset))
                (workload,) = self._dataset_workloads(of_class, dataset, reached, sent_before, class_index, markers)
                if workload.source.times or len(workload.source.speeds) > 1:
                    raise EvalkitError(
                        "A class cannot have its own arrival times or speeds, since the weights split one load."
                    )
            if not (settings.model or settings.model_mix):
                target.model = reached.model
            target.version, target.engine = target.version or reached.version, target.engine or reached.engine
            forced = reached.api_target().force_length
            api_options = None if of_class.api.changed() == config.api.changed() else of_class.api.changed()
            classes[name] = ClassWorkload(
                traffic_class.weight,
                workload,
                reached.model,
                Overrides(api_options, settings.headers, forced),
                settings.slo_texts,
                settings.slo_attainment,
                request_options(of_class.api, config.redactor, forced_length=forced),
            )
        target.model = target.model or next(iter(classes.values())).model
        # Each class sends its own headers, which already include the run's.
        target.network = msgspec.structs.replace(target.network, headers={})
        return MixedWorkload(classes)


def _traffic_of_classes(config: Config[PerfSettings]) -> Traffic:
    """Return the classes' models, if each names one. None then needs to be looked up, and no demo server starts."""
    models = [traffic_class.config.settings.model for traffic_class in config.classes.values()]
    return Traffic(list(filter(None, models)) if all(models) else [])


def _with_loads(settings: PerfSettings, workload: DatasetWorkload, note: Note) -> list[tuple[Workload, Load]]:
    """Return the workload at each of its speeds, with each load."""
    source = workload.source
    unsized = not (settings.number or settings.longest or settings.search or source.twin)
    if settings.dataset_path and unsized and not source.afresh and (size := source.cycle(workload.lengths).size):
        note(f"The data has {size:,} prompts. To send each once, give --number {size}.")
    pairs: list[tuple[Workload, Load]] = []
    for speed in source.speeds:
        if source.times:
            loads = replayed_loads(settings, source.times, speed or 1.0)
        else:
            loads = sized_loads(settings, source.size.items) if source.size and unsized else listed_loads(settings)
        paced = workload if speed == workload.speed else DatasetWorkload(source, workload.lengths, speed)
        pairs += [(paced, load) for load in loads]
    return pairs


def _traffic_of(settings: PerfSettings, dataset: Dataset) -> Traffic:
    return Traffic(
        list(settings.model_weights), settings.tokenize_prompt, dataset.synthetic, dataset.holds_output_lengths
    )


def _scale_flags(trace: Dataset) -> str:
    """Return the flags that scale a trace's prompts and its replies now."""
    names = [name if getattr(trace, name, None) else "length_scale" for name in ("input_scale", "output_scale")]
    return " and ".join(map(flag_of, dict.fromkeys(names)))
