"""Config files and scenarios, and how one layer of options is laid over another."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import EvalkitError, suggest
from ..files.text import read_text
from ..plugin.options import Unquoted, flag_of
from ..redact import MASK
from .stored import is_masked

SCENARIOS = Path(__file__).with_name("scenarios")
_MAX_ALIASES = 20  # nested YAML aliases can expand exponentially
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # text in YAML 1.2, where a server takes "no" for true
# Each line has alternative ways to set one thing. If a later layer uses one, the others are dropped from earlier ones.
_ALTERNATIVES = (
    (("input_tokens",), ("min_prompt_length", "max_prompt_length"), ("prompt",)),
    (("output_tokens",), ("max_tokens",)),
    (("prompt",), ("dataset", "dataset_path")),
    (("sweep",), ("parallel", "rate")),
)


def read_options(
    path: "str | os.PathLike[str]", kind: str = "a config file", example: str = "parallel: 8"
) -> dict[str, Any]:
    """Read a YAML, TOML or JSON file of options, spelled as flags or keywords. Unquoted values are kept as written."""
    file = Path(path).expanduser()
    text, suffix = read_text(file), file.suffix.lower()
    try:
        if suffix == ".json" or (text.lstrip().startswith("{") and suffix not in (".yaml", ".yml")):
            values = json.loads(text, parse_float=_number, object_pairs_hook=_mapping)
        else:
            values = tomllib.loads(text, parse_float=_number) if suffix == ".toml" else _read_yaml(text)
    except (ValueError, RecursionError) as error:
        raise EvalkitError(f"{path} cannot be read as {kind}: {error}. Fix it.") from None
    if not isinstance(values, dict):
        raise EvalkitError(f"{path} must map options to values, such as `{example}` in YAML.")
    return as_keywords(values)


def _number(text: str) -> Unquoted:
    return Unquoted.of(text, float(text))


def _mapping(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]} is there twice")
    return dict(pairs)


def _read_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, AliasToken, ScalarNode
    from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
    from ruamel.yaml.error import YAMLError

    class AsWritten(SafeConstructor):
        def construct_object(self, node: Any, deep: bool = False) -> Any:
            if node.tag.endswith((":timestamp", ":value")):  # no option takes a date, and = is text
                return node.value
            value = super().construct_object(node, deep)
            if isinstance(node, ScalarNode) and node.style is None:
                value = _SWITCHES.get(node.value.lower(), value)
            return Unquoted.of(node.value, value) if isinstance(value, int | float) else value

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = AsWritten
    try:
        if sum(isinstance(token, AliasToken) for token in yaml.scan(text)) > _MAX_ALIASES:
            raise ValueError(f"it has over {_MAX_ALIASES} aliases")
        return yaml.load(text)
    except YAMLError as error:  # its own message quotes the line, which may hold an API key
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        if isinstance(error, DuplicateKeyError):
            raise ValueError(f"the key at line {line} is there twice") from None
        raise ValueError(f"it is not valid YAML at line {line}; check its quotes, and indent with spaces") from None


def as_keywords(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return options with their keys spelled as keywords."""
    return {str(key).strip().lstrip("-").replace("-", "_").lower(): value for key, value in values.items()}


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Lay options over others. Setting something in one way drops the other ways from below."""
    dropped: set[str] = set()
    used = {name for name, value in over.items() if value is not False}  # sweep=False chooses no load
    for alternatives in _ALTERNATIVES:
        if any(name in used for group in alternatives for name in group):
            dropped.update(name for group in alternatives if used.isdisjoint(group) for name in group)
    merged = {name: value for name, value in under.items() if name not in dropped} | dict(over)
    return {name: value for name, value in merged.items() if value is not None}


def scenario_options(name: str) -> dict[str, Any]:
    """Return the options of a ready-made scenario."""
    known = {file.stem: file for file in sorted(SCENARIOS.glob("*.toml"))}
    if name not in known:
        raise EvalkitError(f"There is no --scenario {name}.{suggest(name, known)} Choose from: {', '.join(known)}.")
    return read_options(known[name])


def with_scenario(values: dict[str, Any], name: str) -> dict[str, Any]:
    """Lay options over a scenario's."""
    scenario = scenario_options(name)
    if "prompt" in values or "dataset_path" in values or values.get("dataset") not in (None, scenario["dataset"]):
        raise EvalkitError("--scenario chooses the prompts. Leave it out to send your own.")
    return overlay(scenario, values)


def with_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the options over the config file that they name."""
    given = {name: value for name, value in given.items() if value is not None}
    values = read_options(given.pop("config")) if "config" in given else {}
    for name, value in values.items():
        if name not in given and is_masked(name, value):
            raise EvalkitError(
                f"The config file's {name} has {MASK} for a secret or a prompt. Fill it in, or give {flag_of(name)}."
            )
    return overlay(values, given)
