"""From flags, keywords and a config file to settings and plugins; and back, without the secrets."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import evalscope_flags, registry
from .errors import EvalkitError, suggest
from .eval_settings import PERF_ONLY, EvalSettings
from .options import Option, flag_of
from .plugin import Api, Dataset, Task, Tracker
from .redact import MASK, Redactor
from .settings import Settings
from .workload.source import FixedPrompt, prompt_text
from .workload.text_file import read_text

_SYNTHETIC_DATASET, _FILE_DATASET = "random", "line_by_line"
_USERS_TEXT = ("prompt", "prompt_template", "stop")  # which may look like anything, a URL or a mask included
SCENARIOS = Path(__file__).with_name("scenarios")
# Ways of saying the same thing. A later layer that has one beats the others in an earlier layer.
_RIVALS = (
    (("input_tokens",), ("min_prompt_length", "max_prompt_length"), ("prompt",)),
    (("output_tokens",), ("max_tokens",)),
    (("prompt",), ("dataset", "dataset_path")),
    (("sweep",), ("parallel", "rate")),
)


def read_file(path: "str | os.PathLike[str]") -> dict[str, Any]:
    """YAML, TOML or JSON, with keys spelled as flags or as keywords."""
    text, suffix = read_text(Path(path).expanduser()), Path(path).suffix.lower()
    try:
        if suffix == ".json" or (text.lstrip().startswith("{") and suffix not in (".yaml", ".yml")):
            values = json.loads(text)
        elif suffix == ".toml" and not text.lstrip().startswith("{"):
            values = tomllib.loads(text)
        else:
            values = _read_yaml(text)
    except (ValueError, RecursionError) as error:
        raise EvalkitError(f"{path} cannot be read as a config file: {error}. Mend it.") from None
    if not isinstance(values, dict):
        raise EvalkitError(f"{path} must map options to values, such as `parallel: 8` in YAML.")
    return {str(key).strip().lstrip("-").replace("-", "_").lower(): value for key, value in values.items()}


def _read_yaml(text: str) -> Any:
    import yaml

    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > 20:
            raise ValueError("it has over 20 aliases")  # they can expand without bound
        return yaml.safe_load(text)
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"it is not valid YAML at line {mark.line + 1 if mark else 1}") from None


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    beaten: set[str] = set()
    for rivals in _RIVALS:
        if any(name in over for group in rivals for name in group):
            beaten.update(name for group in rivals if over.keys().isdisjoint(group) for name in group)
    merged = {name: value for name, value in under.items() if name not in beaten} | dict(over)
    return {name: value for name, value in merged.items() if value is not None}


def _with_scenario(values: dict[str, Any]) -> dict[str, Any]:
    known = {file.stem: file for file in sorted(SCENARIOS.glob("*.toml"))}
    if (name := str(values["scenario"])) not in known:
        raise EvalkitError(f"There is no --scenario {name}.{suggest(name, known)} Choose from: {', '.join(known)}.")
    scenario = read_file(known[name])
    if "prompt" in values or "dataset_path" in values or values.get("dataset") not in (None, scenario["dataset"]):
        raise EvalkitError("--scenario chooses the prompts. Leave it out to send your own.")
    return overlay(scenario, values)


def is_masked(name: str, value: Any) -> bool:
    """Whether a stored option lost a secret to the redactor."""
    return name not in _USERS_TEXT and MASK in json.dumps(value, default=str)


def with_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, laid over the config file that it names."""
    given = {name: value for name, value in given.items() if value is not None}
    values = read_file(given.pop("config")) if "config" in given else {}
    for name, value in values.items():
        if name not in given and is_masked(name, value):
            raise EvalkitError(
                f"The config file's {name} has {MASK} for a secret. Fill it in, or give {flag_of(name)}."
            )
    return overlay(values, given)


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
        values = _with_scenario(values) if "scenario" in values else values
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
        return cls(settings, api, dataset, plugins.get("task"), trackers, key, redactor, redacted, notes)


def _redact(option: Option, value: Any, redactor: Redactor) -> Any:
    if option.name == "url":
        return [redactor.url(url) for url in value]
    if option.name == "server_metrics":
        return redactor.url(value)
    if option.secret:
        return redactor.fields(value, secret=True)
    if option.name in _USERS_TEXT and isinstance(value, str):
        return redactor.text(value)
    return redactor.fields(value)
