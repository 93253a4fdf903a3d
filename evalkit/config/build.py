"""Builds a command's settings and plugins from its options, and the redacted form in which those are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ..errors import EvalkitError, suggest
from ..plugin import Api, Dataset, Task, Tracker, registry
from ..plugin.options import Option
from ..redact import Redactor
from . import classes, merging
from .common import require
from .layers import scenario_options
from .settings import PerfSettings, Settings
from .stored import redact_option, without_prompt
from .target import key_from
from .workload import is_task_file

S = TypeVar("S", bound=Settings, covariant=True)


def build_trackers(values: Mapping[str, Any], redactor: Redactor) -> dict[str, Tracker]:
    """Return the chosen trackers by name. The redactor learns their secrets."""
    trackers = {name: registry.find("tracker", name).build(values) for name in values.get("visualizer", ())}
    for tracker in trackers.values():
        for name, value in tracker.changed().items():
            redact_option(tracker.declared()[name], value, redactor)
    return trackers


@dataclass(frozen=True, repr=False)
class Config(Generic[S]):
    """A command's settings and plugins. The command hands each part of the pipeline what it needs of them."""

    settings: S
    api: Api
    dataset: Dataset | None
    task: Task | None
    trackers: dict[str, Tracker]
    key: str | None
    redactor: Redactor
    redacted: dict[str, Any]  # the options that differ from their defaults, as they are stored
    given: frozenset[str]  # the options that were set, even to their defaults
    classes: Mapping[str, "TrafficClass"] = field(default_factory=dict)
    tasks: Sequence["Config[S]"] = ()  # with several tasks or a task file: each task's own config
    key_cure: str | None = None  # what to do if the server refuses the key, where that is not to give --api-key

    @property
    def by_task(self) -> Sequence["Config[S]"]:
        return self.tasks or [self]


@dataclass(frozen=True, repr=False)
class TrafficClass:
    """One class of a mixed load, with its weight."""

    weight: float
    config: Config[PerfSettings]  # as if the run had only this class


def build_config(given: Mapping[str, Any], redactor: Redactor, kind: type[S]) -> Config[S]:
    """Return the settings and the plugins that these options ask for."""
    values = merging.merge(given, kind)
    if len(words := merging.task_words(values)) > 1 or any(map(is_task_file, words)):
        config = _with_tasks(given, words, redactor, kind)
    elif kind is PerfSettings and classes.options_by_class(values):
        config = _with_classes(values, redactor, kind)
    else:
        config = _built(values, redactor, kind)
    parts: list[Config[Settings]] = [traffic_class.config for traffic_class in config.classes.values()] or [config]
    if not any(part.settings.slo or (part.dataset and part.dataset.class_slos()) for part in parts):
        needing = [name for name in ("search", "fail_on_slo") if name in kind.declared()]
        require(config.settings, "slo", by=needing, example=', such as --slo "ttft<=300ms"')
    return config


def _with_tasks(given: Mapping[str, Any], words: Sequence[str], redactor: Redactor, kind: type[S]) -> Config[S]:
    """Build several tasks. Only what was given is stored, since each task lays that over defaults of its own."""
    tasks = [_built(merging.merge(task, kind), redactor, kind) for task in merging.options_by_task(given, words)]
    for word, task in zip(words, tasks, strict=True):
        if task.settings.api != tasks[0].settings.api:
            raise EvalkitError(f"{words[0]} and {word} need different APIs. Run each by itself, or give one --api.")
    stored = {name: value for task in tasks for name, value in task.redacted.items() if name in given or name == "api"}
    as_given = {name: given[name] for name in ("task", "dataset_path") if name in given}
    stored |= _stored_as_given(as_given, kind.declared(), redactor, tasks[0].settings)
    return replace(tasks[0], redacted=stored, tasks=tasks)


def _built(merged: Mapping[str, Any], redactor: Redactor, kind: type[S]) -> Config[S]:
    values, declared = dict(merged), merging.declared_options(merged, kind)
    redactor.public |= {str(values[name]) for name in ("model", "name") if name in values}
    for name, value in values.items():
        if name not in declared:
            raise merging.unknown_option(name, kind.run_kind, declared, as_flag=False)
        values[name] = declared[name].convert(value)
        redact_option(declared[name], values[name], redactor)  # known before any message can quote it
    if "task" in declared and not merging.task_words(values):
        raise EvalkitError(f"Name a --task: {', '.join(registry.names('task'))}.")
    settings = kind.build(values)
    plugins = {of: registry.find(of, name).build(values) for of, name in merging.named_plugins(values)}
    changed = {"api": settings.api} | settings.changed()
    for plugin in plugins.values():
        changed |= plugin.changed()
    # An option that was set back to its default is stored too, or its scenario's or its task's value would return.
    preset = [name for scenario in classes.scenario_words(values) for name in scenario_options(scenario)]
    preset += plugins["task"].defaults if "task" in plugins else ()
    changed = {name: declared[name].written(values[name]) for name in preset if name in values} | changed
    api = plugins["api"]
    key = key_from(settings.api_key, api.key_variable, redactor)
    if not key:
        changed.pop("api_key", None)
    trackers = build_trackers(values, redactor)
    for tracker in trackers.values():
        changed |= {name: value for name, value in tracker.changed().items() if not declared[name].secret}
    stored = _stored(changed, declared, redactor, settings)
    dataset, task = plugins.get("dataset"), plugins.get("task")
    return Config(settings, api, dataset, task, trackers, key, redactor, stored, frozenset(values))


def _stored(
    values: Mapping[str, Any], declared: Mapping[str, Option], redactor: Redactor, settings: Settings
) -> dict[str, Any]:
    stored = {name: redact_option(declared[name], value, redactor) for name, value in values.items()}
    if settings.store_text == "none":
        return {name: without_prompt(declared[name], value) for name, value in stored.items()}
    return stored


def _stored_as_given(
    values: Mapping[str, Any], declared: Mapping[str, Option], redactor: Redactor, settings: Settings
) -> dict[str, Any]:
    written = {name: declared[name].written(declared[name].convert(value)) for name, value in values.items()}
    return _stored(written, declared, redactor, settings)


def _with_classes(values: Mapping[str, Any], redactor: Redactor, kind: type[S]) -> Config[S]:
    """Build a mixed load. The run's workload options are defaults of its classes, and are stored as given."""
    declared, given_by_class = merging.declared_options(values, kind), classes.options_by_class(values)
    of_the_run = merging.declared_options({"api": values["api"], "visualizer": values["visualizer"]}, kind)
    handed_down = {
        name: value
        for name, value in values.items()
        if name in classes.WORKLOAD_OPTIONS or (name in declared and name not in of_the_run)
    }
    run = _built({k: v for k, v in values.items() if k not in handed_down and k != "classes"}, redactor, kind)
    stored, built = run.redacted | _stored_as_given(handed_down, declared, redactor, run.settings), {}
    for name, merged in merging.merged_classes(values).items():
        with classes.blamed_on(name):
            built[name], class_stored = _built_class(given_by_class[name], merged, redactor)
        if "classes" in values:
            stored.setdefault("classes", {})[name] = class_stored
    return replace(run, redacted=stored, classes=built)


def _built_class(
    of_class: Mapping[str, Any], merged: Mapping[str, Any], redactor: Redactor
) -> tuple[TrafficClass, dict[str, Any]]:
    """Return the class, and its own options as they are stored."""
    declared = merging.declared_options(merged, PerfSettings) | {"weight": classes.WEIGHT}
    of_plugins = merging.plugin_options({**merged, "visualizer": ()}, PerfSettings)
    allowed = ["weight", *classes.CLASS_OPTIONS, *(name for name, option in of_plugins.items() if not option.group)]
    if (name := next((name for name in of_class if name not in allowed), None)) is not None:
        if name in declared:
            raise EvalkitError(f"{name} is an option of the whole run. Move it out of the class.")
        if hint := suggest(name, allowed):
            raise EvalkitError(f"There is no option {name}.{hint}")
        raise merging.unknown_option(name, "perf", declared, as_flag=False)
    # The run may give options that only the dataset of another class has.
    config = _built({name: value for name, value in merged.items() if name in declared}, redactor, PerfSettings)
    if len(config.settings.lengths) > 1:
        raise EvalkitError("Classes are measured at one length each. Give one value for each length.")
    weight = classes.WEIGHT.convert(of_class.get("weight", 1))
    return TrafficClass(weight, config), _stored_as_given(of_class, declared, redactor, config.settings)
