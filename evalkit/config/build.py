"""From layers of options to settings and plugins; and back, without the secrets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..errors import EvalkitError
from ..plugin import Api, Dataset, Task, Tracker, registry
from ..plugin.options import Option
from ..redact import Redactor
from .layers import overlay, with_scenario
from .settings import Settings
from .stored import redact_option, without_prompt
from .unknown import unknown_option

_SYNTHETIC_DATASET, _FILE_DATASET = "random", "line_by_line"


S = TypeVar("S", bound=Settings, covariant=True)


def merge(given: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Lay `given` over its scenario and its plugins' defaults, and choose the plugins."""
    values = dict(given)
    for name in ("task", "dataset", "scenario"):
        if name in values and name not in kind.declared():
            raise unknown_option(name, kind, {}, as_flag=True)
    if "scenario" in values:
        values = with_scenario(values)
    for file in Settings.declared()["plugin"].convert(values.get("plugin", ())):
        registry.load_file(file)
    # As in evalscope, giving a built-in tracker's key is enough to choose it.
    named = [
        name
        for word in Settings.declared()["visualizer"].convert(values.get("visualizer", ()))
        for name in word.split(",")
    ]
    keyed = [name for name in registry.names("tracker", built_in_only=True) if f"{name}_api_key" in values]
    values["visualizer"] = tuple(dict.fromkeys(named + keyed))
    task_defaults = registry.find("task", str(values["task"])).defaults if "task" in values else {}
    values.setdefault("api", task_defaults.get("api", Settings.api))
    if "prompt" in values:
        values.pop("dataset", None)
    elif "dataset" not in values and "dataset" in kind.declared():
        key, usual = ("file_dataset", _FILE_DATASET) if "dataset_path" in values else ("dataset", _SYNTHETIC_DATASET)
        values["dataset"] = registry.find("api", str(values["api"])).defaults.get(key, usual)
    declared = declared_options(values, kind)
    for plugin in chosen_plugins(values):
        defaults = registry.find(*plugin).defaults
        values = overlay({key: value for key, value in defaults.items() if key in declared}, values)
    return values


def chosen_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The kind and the name of each plugin that the options choose."""
    single = [(kind, str(values[kind])) for kind in ("api", "dataset", "task") if kind in values]
    return single + [("tracker", name) for name in values.get("visualizer", ())]


def build_trackers(values: Mapping[str, Any], redactor: Redactor) -> dict[str, Tracker]:
    trackers = {name: registry.find("tracker", name).build(values) for name in values.get("visualizer", ())}
    for tracker in trackers.values():
        for name, value in tracker.changed().items():
            redact_option(tracker.declared()[name], value, redactor)
    return trackers


def declared_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    """The options of the command and of its chosen plugins."""
    declared = dict(settings.declared())
    for kind, plugin in chosen_plugins(values):
        for name, own in registry.find(kind, plugin).declared().items():
            if name in declared or name in ("config", "json", "debug", "help", "resume", "rescore"):
                raise EvalkitError(f"The {kind} plugin {plugin} declares {own.flag}, which is taken. Rename it.")
            declared[name] = own
    return declared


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


def build_config(given: Mapping[str, Any], redactor: Redactor, kind: type[S]) -> Config[S]:
    values = merge(given, kind)
    declared = declared_options(values, kind)
    redactor.public = {str(values[name]) for name in ("model", "name") if name in values}
    for name, value in values.items():
        if name not in declared:
            raise unknown_option(name, kind, declared, as_flag=False)
        values[name] = declared[name].convert(value)
        redact_option(declared[name], values[name], redactor)  # known before any message can quote it
    if "task" in declared and "task" not in values:
        raise EvalkitError(f"Name a --task: {', '.join(registry.names('task'))}.")
    settings = kind.build(values)
    plugins = {k: registry.find(k, name).build(values) for k, name in chosen_plugins(values) if k != "tracker"}
    changed = {"api": settings.api} | settings.changed()
    for plugin in plugins.values():
        changed |= plugin.changed()
    api = plugins["api"]
    key = (settings.api_key or os.environ.get(api.key_variable or "", "")).strip() or None
    redactor.add(key or "")
    if key and not key.isprintable():
        raise EvalkitError("The API key has a line break or a control code in it. Remove it.")
    trackers = build_trackers(values, redactor)
    for tracker in trackers.values():
        changed |= {name: value for name, value in tracker.changed().items() if not declared[name].secret}
    stored = {name: redact_option(declared[name], value, redactor) for name, value in changed.items()}
    if settings.store_text == "none":
        stored = {name: without_prompt(declared[name], value) for name, value in stored.items()}
    dataset, task = plugins.get("dataset"), plugins.get("task")
    return Config(settings, api, dataset, task, trackers, key, redactor, stored, frozenset(values))
