"""From layers of options to settings and plugins; and back, without the secrets."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from . import evalscope_flags, registry
from .config_file import NOT_STORED, PROMPT_TEXT, USERS_TEXT, overlay, with_file, with_scenario
from .errors import EvalkitError, suggest
from .eval_settings import PERF_ONLY, EvalSettings
from .options import Option, flag_of
from .plugin import Api, Dataset, Task, Tracker
from .redact import Redactor
from .settings import Settings
from .workload.source import FixedPrompt, prompt_text

_SYNTHETIC_DATASET, _FILE_DATASET = "random", "line_by_line"
_PROMPT_FIELDS = ("messages", "system", "prompt", "input", "instructions")  # of a request's body
# What people know these options as from other tools. The nearest spelling would mislead them.
_OTHER_TOOLS = {
    **dict.fromkeys(["concurrency", "max_concurrency", "streams", "users", "batch"], "parallel"),
    **dict.fromkeys(["num_prompts", "num_requests", "max_requests", "request_count", "requests"], "number"),
    **dict.fromkeys(["request_rate", "qps", "rps"], "rate"),
    **dict.fromkeys(["base_url", "target", "endpoint", "host", "api_url"], "url"),
    **dict.fromkeys(["random_input_len", "isl"], "input_tokens"),
    **dict.fromkeys(["random_output_len", "osl"], "output_tokens"),
    **dict.fromkeys(["max_seconds", "time"], "duration"),
    **dict.fromkeys(["num_fewshot", "shots"], "few_shot"),
}


def merge(
    given: Mapping[str, Any], kind: type[Settings], note: Callable[[str], None] = lambda _: None, *, whole: bool = True
) -> dict[str, Any]:
    """Lay `given` over its config file, its scenario and its plugins' defaults, and choose the plugins.

    Unless `whole`, `given` has only the flags that choose plugins.
    """
    values = evalscope_flags.renamed(with_file(given))
    if ("task" if kind is Settings else "dataset") in values:
        raise unknown_option("task" if kind is Settings else "dataset", kind, {}, as_flag=True)
    if kind is Settings:
        values = evalscope_flags.translate(values, note) if whole else values
        values = with_scenario(values) if "scenario" in values else values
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
    elif "dataset" not in values and kind is Settings:
        key, usual = ("file_dataset", _FILE_DATASET) if "dataset_path" in values else ("dataset", _SYNTHETIC_DATASET)
        values["dataset"] = registry.find("api", str(values["api"])).defaults.get(key, usual)
    declared = declared_options(values, kind)
    for plugin in chosen_plugins(values):
        defaults = registry.find(*plugin).defaults
        values = overlay({key: value for key, value in defaults.items() if key in declared}, values)
    return values


def chosen_plugins(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each as its kind and its name."""
    single = [(kind, str(values[kind])) for kind in ("api", "dataset", "task") if kind in values]
    return single + [("tracker", name) for name in values.get("visualizer", ())]


def build_trackers(values: Mapping[str, Any], redactor: Redactor) -> dict[str, Tracker]:
    trackers = {name: registry.find("tracker", name).build(values) for name in values.get("visualizer", ())}
    for tracker in trackers.values():
        for name, value in tracker.changed().items():
            _redact(tracker.declared()[name], value, redactor)
    return trackers


def declared_options(values: Mapping[str, Any], settings: type[Settings]) -> dict[str, Option]:
    """Those of the core and of the chosen plugins."""
    declared = dict(settings.declared())
    for kind, plugin in chosen_plugins(values):
        for name, own in registry.find(kind, plugin).declared().items():
            if name in declared or name in ("config", "json", "debug", "help", "resume", "rescore"):
                raise EvalkitError(f"The {kind} plugin {plugin} declares {own.flag}, which is taken. Rename it.")
            declared[name] = own
    return declared


def unknown_option(
    name: str, settings: type[Settings], declared: Mapping[str, Option], *, as_flag: bool
) -> EvalkitError:
    spell = flag_of if as_flag else str
    given, name = "--" * as_flag + name, name.replace("-", "_")
    if settings is EvalSettings and name in PERF_ONLY:
        instead = {"number": " Use --limit.", "dataset": " Use --task."}.get(name, "")
        return EvalkitError(f"{given} is an option of `evalkit perf`, not of eval.{instead}")
    if settings is Settings and name in EvalSettings.declared().keys() - Settings.declared().keys():
        return EvalkitError(f"{given} is an option of `evalkit eval`, not of perf.")
    for kind in registry.KINDS:
        for plugin in registry.names(kind, built_in_only=True):
            if name not in declared and name in registry.find(kind, plugin).declared():
                return EvalkitError(
                    f"{given} is an option of {registry.FLAGS[kind]} {plugin}, which this run does not use."
                )
    if (ours := _OTHER_TOOLS.get(name, "")) in declared:
        return EvalkitError(f"There is no option {given}. Use {spell(ours)}.")
    hint = suggest(spell(name), map(spell, declared)) or f" See `evalkit {settings.command} --help`."
    return EvalkitError(f"There is no option {given}.{hint}")


@dataclass(frozen=True, repr=False)
class Config:
    settings: Settings
    api: Api
    dataset: Dataset  # for eval, an empty one
    task: Task | None
    trackers: dict[str, Tracker]
    key: str | None
    redactor: Redactor
    redacted: dict[str, Any]  # the options that differ from their defaults
    with_prompts: dict[str, Any]  # the same, with the text that `--store-text none` leaves out
    given: frozenset[str]  # the options that were set, even to their defaults
    notes: list[str]  # about options that were translated or are of no use

    @classmethod
    def build(cls, given: Mapping[str, Any], redactor: Redactor, kind: type[Settings] = Settings) -> "Config":
        notes: list[str] = []
        values = merge(given, kind, notes.append)
        declared = declared_options(values, kind)
        redactor.public = {str(values[name]) for name in ("model", "name") if name in values}
        for name, value in values.items():
            if name not in declared:
                raise unknown_option(name, kind, declared, as_flag=False)
            values[name] = declared[name].convert(value)
            _redact(declared[name], values[name], redactor)  # known before any message can quote it
        if kind is EvalSettings and "task" not in values:
            raise EvalkitError(f"Name a --task: {', '.join(registry.names('task'))}.")
        settings = kind.build(values)
        plugins = {k: registry.find(k, name).build(values) for k, name in chosen_plugins(values) if k != "tracker"}
        changed = {"api": settings.api} | settings.changed()
        for plugin in plugins.values():
            changed |= plugin.changed()
        if settings.prompt is not None:
            plugins["dataset"] = FixedPrompt(text=prompt_text(settings.prompt, settings.encoding))
        api, dataset = plugins["api"], plugins.get("dataset", Dataset())
        key = (settings.api_key or os.environ.get(api.key_variable or "", "")).strip() or None
        redactor.add(key or "")
        if key and not key.isprintable():
            raise EvalkitError("The API key has a line break or a control code in it. Remove it.")
        trackers = build_trackers(values, redactor)
        for tracker in trackers.values():
            changed |= {name: value for name, value in tracker.changed().items() if not declared[name].secret}
        redacted = {name: _redact(declared[name], value, redactor) for name, value in changed.items()}
        stored = _without_prompts(redacted) if settings.store_text == "none" else redacted
        task = plugins.get("task")
        return cls(settings, api, dataset, task, trackers, key, redactor, stored, redacted, frozenset(values), notes)


def _without_prompts(options: dict[str, Any]) -> dict[str, Any]:
    hidden: dict[str, Any] = {name: NOT_STORED for name in PROMPT_TEXT if not options.get(name, "@").startswith("@")}
    if fields := options.get("extra_args"):
        hidden["extra_args"] = {name: NOT_STORED if name in _PROMPT_FIELDS else value for name, value in fields.items()}
    return options | hidden


def _redact(option: Option, value: Any, redactor: Redactor) -> Any:
    if option.name == "url":
        return [redactor.url(url) for url in value]
    if option.name == "server_metrics":
        return redactor.url(value)
    if option.secret:
        return redactor.fields(value, secret=True)
    if option.name in USERS_TEXT and isinstance(value, str):
        return redactor.text(value)
    if option.name in USERS_TEXT:
        return redactor.fields(value)
    return redactor.fields(redactor.assignments(value))
