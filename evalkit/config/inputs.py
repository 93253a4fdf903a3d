"""The files that a command's options name, which none of its outputs may replace."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..plugin.options import flag_of
from .build import Config
from .layers import as_keywords, read_options
from .settings import Settings

_NO_INPUTS = ("db", "junit", "json", "name", "tag")
_FOLDER_OPTION = re.compile(r"\w*(path|dir|folder)")  # in any other, a value such as `.` means no folder
_OF_A_MODEL = ("config.json", "tokenizer.json", "tekken.json")  # any other folder only shares a remote model's name
_BEFORE_A_PATH = re.compile(r"[@=:]")


def paths_in(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a flag and a path for each file or folder that the options name, at any depth.

    Any text counts that names one, also as in `@FILE`, `plugin:FILE` or `--flag=FILE`, since a plugin's option does not
    say whether it takes a file.
    """
    for name, value in as_keywords(options).items():
        if name in _NO_INPUTS:
            continue
        if isinstance(value, Mapping):
            yield from paths_in(value)
        elif isinstance(value, list | tuple):
            yield from (pair for item in value for pair in paths_in({name: item}))
        elif isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            is_a_model = name == "model" and any(os.path.isfile(os.path.join(text, file)) for file in _OF_A_MODEL)
            is_there = os.path.exists if is_a_model or _FOLDER_OPTION.fullmatch(name) else os.path.isfile
            words = [text, *text.split()] if text.startswith("-") else [text]  # another program's flags
            parts = {part for word in words for part in (word, _BEFORE_A_PATH.split(word, 1)[-1], *word.split(","))}
            yield from ((flag_of(name), part) for part in parts if is_there(os.path.expanduser(part)))


def _paths_of(config: Config[Settings]) -> Iterator[tuple[str, str]]:
    for options in filter(None, [config.settings, config.api, config.dataset, config.task, *config.trackers.values()]):
        yield from paths_in(options.changed())
    for part in [*config.tasks, *(traffic_class.config for traffic_class in config.classes.values())]:
        yield from _paths_of(part)


def inputs_of(given: Mapping[str, Any], configs: Sequence[Config[Settings]]) -> list[tuple[str, str]]:
    """Return the flags and paths of all that a command reads: by its options as written, and as they were built."""
    inputs = [*paths_in(given), *(pair for config in configs for pair in _paths_of(config))]
    if os.path.isfile(os.path.expanduser(given.get("config") or "")):
        inputs += paths_in(read_options(given["config"]))
    return inputs
