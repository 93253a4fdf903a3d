"""Reads a YAML, TOML or JSON config file, and keeps each unquoted value as it was written."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..plugin.options import Unquoted
from .text import read_text

_MAX_ALIASES = 20  # nested YAML aliases can expand exponentially


def _number(text: str) -> Unquoted:
    return Unquoted.of(text, float(text))


class ReadMapping(dict[Any, Any]):
    """A mapping that had duplicate keys, which `repeated` lists. The last value of each is kept."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def _mapping(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    return ReadMapping(pairs) if len(plain := dict(pairs)) < len(pairs) else plain


def read_config(path: Path) -> Any:
    """Raises ValueError if it is not valid."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or (text.lstrip().startswith("{") and suffix not in (".yaml", ".yml")):
        return json.loads(text, parse_float=_number, object_pairs_hook=_mapping)
    if suffix == ".toml":
        return tomllib.loads(text, parse_float=_number)
    return _read_yaml(text)


def _scalar(text: str) -> Any:
    """YAML 1.1 would take 010 for 8, 1:30 for 90 and 2026-01-01 for a date, and 1e-3 for text."""
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return Unquoted.of(text, text.lower() in ("true", "yes", "on"))
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return Unquoted.of(text, int(text))
    if re.fullmatch(r"[-+]?0x[\da-fA-F]+", text):
        return Unquoted.of(text, int(text, 16))
    if re.fullmatch(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return _number(text)
    return text


def _read_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def as_written(loader: Loader, node: yaml.ScalarNode) -> Any:
        return _scalar(node.value) if node.style is None else node.value

    def mapping(loader: Loader, node: yaml.MappingNode) -> dict[Any, Any]:
        written = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        made = loader.construct_mapping(node, deep=True)
        return _mapping([*((key, made[key]) for key in written if written[key] > 1 and key in made), *made.items()])

    Loader.add_constructor("tag:yaml.org,2002:map", mapping)
    for tag in ("str", "bool", "int", "float", "timestamp", "value"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", as_written)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MAX_ALIASES:
            raise ValueError(f"it has over {_MAX_ALIASES} aliases")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold an API key
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"it is not valid YAML at line {mark.line + 1 if mark else 1}") from None
