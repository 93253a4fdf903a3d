"""Reads a YAML, TOML or JSON config file, and keeps each unquoted value as it was written."""

import json
import tomllib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..plugin.options import Unquoted
from .text import read_text

_MAX_ALIASES = 20  # nested YAML aliases can expand exponentially
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # text in YAML 1.2, where a server takes "no" for true


def read_config(path: Path) -> Any:
    """Return the values in a config file. Raise ValueError if it is not valid, or has a key twice in one mapping."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or (text.lstrip().startswith("{") and suffix not in (".yaml", ".yml")):
        return json.loads(text, parse_float=_number, object_pairs_hook=_mapping)
    if suffix == ".toml":
        return tomllib.loads(text, parse_float=_number)
    return _read_yaml(text)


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
