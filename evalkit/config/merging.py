"""Chooses the plugins and the tasks, and lays the given options over their defaults and their scenario's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import EvalkitError, suggest
from ..files.reader import first_names
from ..plugin import Task, Trace, registry
from ..plugin.options import Option, flag_of
from . import classes
from .common import PluginSettings
from .layers import overlay, read_options, with_scenario
from .output import OutputSettings, TrackerSettings
from .settings import EvalSettings, PerfSettings, Settings
from .workload import FileSettings, TaskSettings, is_task_file, task_name

_RESERVED = ("config", "debug", "help", "resume", "rescore", *OutputSettings.declared())


def merge(given: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Return the options over their defaults. With classes, `merged_classes` chooses each one's dataset."""
    values = dict(given)
    for name in ("task", "dataset", "scenario"):
        if name in values and name not in kind.declared():
            raise unknown_option(name, kind.run_kind, {}, as_flag=True)
    load_plugins(values)
    has_classes = kind is PerfSettings and bool(classes.options_by_class(values))
    if not has_classes and (words := classes.scenario_words(values)):
        values = with_scenario(values, words[0])
    values["visualizer"] = chosen_trackers(values)
    tasks = task_words(values)
    for word in filter(is_task_file, tasks):
        _load_task_file(word)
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


def load_plugins(values: Mapping[str, Any]) -> None:
    """Load the files that `--plugin` names."""
    for file in PluginSettings.build(values).plugin:
        registry.load_file(file)


def chosen_trackers(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the trackers that the options name. As in evalscope, giving a built-in one's key chooses it too."""
    named = [name for word in TrackerSettings.build(values).visualizer for name in word.split(",")]
    keyed = [name for name in registry.names("tracker", built_in_only=True) if f"{name}_api_key" in values]
    return tuple(dict.fromkeys(named + keyed))


def _default_dataset(values: Mapping[str, Any]) -> str:
    """Return the API's dataset, unless the file's columns, or the flags that name them, are those of a trace."""
    defaults = registry.find("api", str(values["api"])).defaults
    if "dataset_path" not in values:
        return str(defaults.get("dataset", "random"))
    if "file_dataset" not in defaults and "prompt_column" not in values:
        file = FileSettings.build({name: values.get(name) for name in ("dataset_path", "encoding")})
        columns = first_names(Path(file.dataset_path or "").expanduser(), file.encoding)
        for name in registry.names("dataset", built_in_only=True) if columns else ():
            dataset = registry.find("dataset", name)
            names_columns = any(key.endswith("_column") and key in values for key in dataset.declared())
            if issubclass(dataset, Trace) and (names_columns or dataset.recognises(columns)):
                return name
    return str(defaults.get("file_dataset", "line_by_line"))


def merged_classes(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return for each class all its options, as `merge` gives those of a run without classes."""
    chosen = {}
    for name, of_class in classes.options_by_class(values).items():
        with classes.blamed_on(name):
            chosen[name] = classes.applicable(merge(classes.inherited(values, of_class), PerfSettings), of_class)
    return chosen


def named_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the kind and the name of the API, and of the dataset or each task."""
    single = [(kind, str(values[kind])) for kind in ("api", "dataset") if kind in values]
    return [*single, *(("task", word) for word in task_words(values))]


def chosen_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the kind and the name of each plugin that the options choose, the datasets of their classes included."""
    single = named_plugins(values)
    by_class = {} if "task" in values else merged_classes(values)
    single += [("dataset", str(of_class["dataset"])) for of_class in by_class.values() if "dataset" in of_class]
    return [*dict.fromkeys(single), *(("tracker", name) for name in values.get("visualizer", ()))]


def plugin_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    """Return the options of the chosen plugins, and refuse any whose name is taken."""
    core, chosen = settings.declared(), dict[str, tuple[str, Option]]()
    for kind, plugin in chosen_plugins(values):
        for name, option in registry.find(kind, plugin).declared().items():
            is_the_cores = name in _RESERVED or name in core
            # Each class of traffic has its own dataset, and each task its own settings.
            is_anothers = name in chosen and not (kind == chosen[name][0] and kind in ("dataset", "task"))
            if is_the_cores or is_anothers:
                raise EvalkitError(f"The {kind} plugin {plugin} declares {option.flag}, which is taken. Rename it.")
            chosen.setdefault(name, (kind, option))
    return {name: option for name, (_, option) in chosen.items()}


def declared_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    """Return the options of the command and of its chosen plugins."""
    return settings.declared() | plugin_options(values, settings)


# What people know these options as from other tools. The nearest spelling would mislead them.
_OTHER_TOOLS = {
    **dict.fromkeys(["concurrency", "max_concurrency", "streams", "users", "batch"], "parallel"),
    **dict.fromkeys(["num_prompts", "num_requests", "max_requests", "request_count", "requests"], "number"),
    **dict.fromkeys(["request_rate", "qps", "rps"], "rate"),
    **dict.fromkeys(["base_url", "target", "endpoint", "host", "api_url"], "url"),
    **dict.fromkeys(["random_input_len", "isl"], "input_tokens"),
    **dict.fromkeys(["random_output_len", "osl"], "output_tokens"),
    **dict.fromkeys(["max_seconds", "max_duration", "time"], "duration"),
    **dict.fromkeys(["num_fewshot", "shots"], "few_shot"),
}


def unknown_option(name: str, command: str, declared: Mapping[str, Option], *, as_flag: bool) -> EvalkitError:
    """Return the error for an option that a command lacks, with what the user probably meant."""
    spell = flag_of if as_flag else str
    given, name = f"--{name}" if as_flag else name, name.replace("-", "_")
    if name in ("command", "grid"):
        return EvalkitError(f"{given} belongs to a tuning. Only `evalkit tune FILE` starts a file's command.")
    for owner in (PerfSettings, EvalSettings):
        if name in owner.declared() and command != owner.run_kind:
            return EvalkitError(f"{given} is an option of `evalkit {owner.run_kind}`, not of {command}.")
    for kind in registry.KINDS if {"dataset", "task"} & declared.keys() else ():  # only those take plugins' options
        plugins = registry.names(kind, built_in_only=True)
        if owners := [plugin for plugin in plugins if name in registry.find(kind, plugin).declared()]:
            flag = f"{registry.FLAGS[kind]} {' or '.join(owners)}"
            return EvalkitError(f"{given} is an option of {flag}, which this run does not use.")
    if (ours := _OTHER_TOOLS.get(name, "")) in declared:
        return EvalkitError(f"There is no option {given}. Use {spell(ours)}.")
    hint = suggest(spell(name), map(spell, declared)) or f" See `evalkit {command} --help`."
    return EvalkitError(f"There is no option {given}.{hint}")


def task_words(values: Mapping[str, Any]) -> list[str]:
    """Return the tasks that `--task` names."""
    words: list[str] = []
    for word in TaskSettings.declared()["task"].convert(values.get("task", ())):
        is_whole = ":" in word or Path(word).is_file()  # what follows a colon is for the plugin to read
        words += [word] if is_whole else filter(None, map(str.strip, word.split(",")))
    names = list(map(task_name, words))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise EvalkitError(f"--task has {twice} twice. Give each task once, and each file a name of its own.")
    return words


def _load_task_file(word: str) -> None:
    """Register the task that a file declares, under the word that names it."""
    path = Path(word).expanduser()
    if not path.is_file():
        raise EvalkitError(f"--task {word}: there is no such file.")
    keys = read_options(path, "a task's file", "scorers: [exact]")
    try:
        task = registry.find("task", "file").declare(keys, path.resolve().parent)
    except EvalkitError as error:
        raise EvalkitError(f"--task {word}: {error}") from error
    registry.register(word)(task)


def options_by_task(given: Mapping[str, Any], words: Sequence[str]) -> list[dict[str, Any]]:
    """Return what each of several tasks is given: all but the other tasks' own options and data."""
    if len(words) == 1:
        return [dict(given)]
    tasks: list[type[Task]] = [registry.find("task", word) for word in words]
    of_tasks, by_task = {name for task in tasks for name in task.declared()}, []
    for word, task in zip(words, tasks, strict=True):
        options = {name: value for name, value in given.items() if name not in of_tasks or name in task.declared()}
        if "dataset_path" in given:
            if path := _data_of(word, task, str(options.pop("dataset_path"))):
                options["dataset_path"] = path
            else:
                options.pop("prompt_column", None)
        by_task.append(options | {"task": word})
    if "dataset_path" in given and not any("dataset_path" in options for options in by_task):
        raise EvalkitError(
            "Each of these tasks has its own data. To give them other data, make --dataset-path a folder with a file "
            f"or a folder named after each, such as {_stem(words[0])}.jsonl."
        )
    return by_task


def _stem(word: str) -> str:
    return task_name(word).partition(".")[0]


def _data_of(word: str, task: type[Task], given: str) -> str | None:
    """Return the entry of a folder that is named after a task, or else what was given if the task has no data."""
    path = Path(given).expanduser()
    named = [entry for entry in path.iterdir() if entry.name.partition(".")[0] == _stem(word)] if path.is_dir() else []
    if len(entries := [entry for entry in named if not is_task_file(entry.name)]) > 1:
        raise EvalkitError(f"{given} has both {entries[0].name} and {entries[1].name}. Keep one for {word}.")
    if entries:
        return str(entries[0])
    return None if task.has_data else given
