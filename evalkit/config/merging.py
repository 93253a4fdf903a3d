"""Lays the given options over their scenario and their plugins' defaults, and chooses the plugins."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import EvalkitError
from ..files.reader import first_names
from ..plugin import Trace, registry
from ..plugin.options import Option
from . import classes
from .layers import overlay, with_scenario
from .settings import PerfSettings, Settings
from .tasks import load_task_file, task_words
from .unknown import unknown_option

_SYNTHETIC_DATASET, _FILE_DATASET = "random", "line_by_line"
_RESERVED = ("config", "json", "debug", "help", "resume", "rescore")


def merge(given: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """With classes, no dataset is chosen here: `merged_classes` gives each its own."""
    values = dict(given)
    for name in ("task", "dataset", "scenario"):
        if name in values and name not in kind.declared():
            raise unknown_option(name, kind, {}, as_flag=True)
    for file in Settings.declared()["plugin"].convert(values.get("plugin", ())):
        registry.load_file(file)
    has_classes = kind is PerfSettings and bool(own_options_by_class(values))
    if not has_classes and (words := classes.scenario_words(values)):
        values = with_scenario(values, words[0])
    # As in evalscope, giving a built-in tracker's key is enough to choose it.
    named = [
        name
        for word in Settings.declared()["visualizer"].convert(values.get("visualizer", ()))
        for name in word.split(",")
    ]
    keyed = [name for name in registry.names("tracker", built_in_only=True) if f"{name}_api_key" in values]
    values["visualizer"] = tuple(dict.fromkeys(named + keyed))
    tasks = task_words(values)
    for word in tasks:
        load_task_file(word)
    task_defaults = registry.find("task", tasks[0]).defaults if tasks else {}
    values.setdefault("api", task_defaults.get("api", Settings.api))
    if has_classes:
        return values
    if "prompt" in values:
        values.pop("dataset", None)
    elif "dataset" not in values and "dataset" in kind.declared():
        values["dataset"] = _default_dataset(values)
    declared = declared_options(values, kind)
    for plugin in chosen_plugins(values):
        defaults = registry.find(*plugin).defaults
        values = overlay({key: value for key, value in defaults.items() if key in declared}, values)
    return values


def _default_dataset(values: Mapping[str, Any]) -> str:
    defaults = registry.find("api", str(values["api"])).defaults
    if "dataset_path" not in values:
        return str(defaults.get("dataset", _SYNTHETIC_DATASET))
    if "file_dataset" in defaults or "prompt_column" in values:
        return str(defaults.get("file_dataset", _FILE_DATASET))
    files = PerfSettings.build({name: values.get(name) for name in ("dataset_path", "encoding")})
    if fields := first_names(Path(files.dataset_path or "").expanduser(), files.encoding):
        for name in registry.names("dataset", built_in_only=True):
            dataset = registry.find("dataset", name)
            if issubclass(dataset, Trace) and (dataset.recognises(fields) or _names_columns(dataset, values)):
                return name
    return _FILE_DATASET


def _names_columns(dataset: type[Trace], values: Mapping[str, Any]) -> bool:
    return any(name.endswith("_column") and name in values for name in dataset.declared())


def own_options_by_class(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Empty if the run has no classes of traffic, as when `classes` is an option of one of its plugins."""
    if "classes" in values and any("classes" in registry.find(*plugin).declared() for plugin in named_plugins(values)):
        return {}
    return classes.own_options_by_class(values)


def merged_classes(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each class all its options, as `merge` gives those of a run without classes."""
    found = {}
    for name, own in own_options_by_class(values).items():
        with classes.blamed_on(name):
            found[name] = classes.without_what_does_not_apply(merge(classes.inherited(values, own), PerfSettings), own)
    return found


def named_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The kind and the name of the API, and of the dataset or each task."""
    single = [(kind, str(values[kind])) for kind in ("api", "dataset") if kind in values]
    return [*single, *(("task", word) for word in task_words(values))]


def chosen_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The kind and the name of each plugin that the options choose, the datasets of their classes included."""
    single = named_plugins(values)
    by_class = {} if "task" in values else merged_classes(values)
    single += [("dataset", str(own["dataset"])) for own in by_class.values() if "dataset" in own]
    return [*dict.fromkeys(single), *(("tracker", name) for name in values.get("visualizer", ()))]


def plugin_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    core, found = settings.declared(), dict[str, tuple[str, Option]]()
    for kind, plugin in chosen_plugins(values):
        for name, own in registry.find(kind, plugin).declared().items():
            is_the_cores = name in _RESERVED or name in core
            # Each class of traffic has its own dataset, and each task its own settings.
            is_anothers = name in found and not (kind == found[name][0] and kind in ("dataset", "task"))
            if is_the_cores or is_anothers:
                raise EvalkitError(f"The {kind} plugin {plugin} declares {own.flag}, which is taken. Rename it.")
            found.setdefault(name, (kind, own))
    return {name: option for name, (_, option) in found.items()}


def declared_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    """The options of the command and of its chosen plugins."""
    return settings.declared() | plugin_options(values, settings)
