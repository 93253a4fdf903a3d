"""A tuning's grid, and the command of each setting. A value is put into an argument, and no shell ever reads it."""

import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

from ...errors import EvalkitError, suggest
from ...plugin.options import Unquoted

Values = dict[str, Any]  # one setting's, each a scalar or a list of them
MOST_SETTINGS = 256
PORT = "port"
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")  # does not match the braces of a JSON argument
_OPERATOR = re.compile(r"&&?|\|\|?|;|\d?(>>?|<)\S*|&>\S*")


def as_json(value: Any) -> Any:
    """Return a value as it is stored. A bare `4` is a number, but `on` or `1.10` stays as the server gets it."""
    if isinstance(value, list):
        return list(map(as_json, value))
    if isinstance(value, Unquoted):
        return value.meaning if _as_text(value.meaning) == value else str(value)
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def tags_of(values: Values) -> dict[str, str]:
    """Return a setting as the tags of its runs."""
    return {name: _as_text(value) for name, value in values.items()}


def name_of(values: Values) -> str:
    """Return a setting's name."""
    return " ".join(f"{name}={text or '(none)'}" for name, text in tags_of(values).items())


def _checked(name: str, value: Any) -> Any:
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, str | int | float) or "\0" in str(part):
            raise EvalkitError(
                f"A value of {name} in the grid is not text or a number. Quote it; [] stands for no argument."
            )
    return as_json(value)


def settings_of(grid: Any) -> list[Values]:
    """Return every combination of a grid's values. The last name changes fastest."""
    if not isinstance(grid, Mapping) or not grid:
        raise EvalkitError("A tuning needs a grid of names and their values, such as `grid: {slots: [1, 4, 8]}`.")
    if repeated := getattr(grid, "repeated", None):
        raise EvalkitError(f"The grid has {repeated[0]} twice. Put its values in one list.")
    if PORT in grid:
        raise EvalkitError("The grid cannot vary the port. Leave it out, or set one with `port: 8000`.")
    choices = {}
    for name, given in grid.items():
        values = [_checked(name, value) for value in (given if isinstance(given, list | tuple | range) else [given])]
        if not values or len(set(map(_as_text, values))) < len(values):
            raise EvalkitError(f"The grid's {name} needs at least one value, and each only once.")
        choices[str(name)] = values
    if (count := math.prod(map(len, choices.values()))) > MOST_SETTINGS:
        raise EvalkitError(f"The grid has {count:,} settings, and the limit is {MOST_SETTINGS}. Leave out some values.")
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def words_of(command: Any) -> list[str]:
    """Return a command's words. A line is split as a shell would split it, before any value is put in."""
    if isinstance(command, str):
        try:
            words = shlex.split(command.replace("\\\n", " "))
            bare = shlex.split(command.replace("\\\n", " "), posix=False) if "\\" not in command else words
        except ValueError:
            raise EvalkitError("The command has a quote that is not closed. Close it.") from None
        if operator := next((word for word in bare if _OPERATOR.fullmatch(word) and word in words), None):
            raise EvalkitError(f"No shell reads the command, so {operator} would be an argument. Put it in a script.")
    elif isinstance(command, list | tuple) and all(isinstance(word, str | int | float) for word in command):
        words = list(map(_as_text, command))
    else:
        raise EvalkitError('A tuning needs a command: a line, or a list in which each "{name}" is quoted.')
    if not words or any("\0" in word for word in words):
        raise EvalkitError("The command is empty, or has a null character. Give the line that starts the server.")
    if re.match(r"[A-Za-z_]\w*=", words[0]):
        raise EvalkitError("No shell reads the command. To set a variable, put `env` before it.")
    return words


def placeholders(words: Sequence[str], known: Collection[str]) -> set[str]:
    """Return the names that some words have in braces, and refuse any that the grid lacks."""
    names = {name for word in words for name in PLACEHOLDER.findall(word)}
    if unknown := sorted(names - {*known, PORT}):
        raise EvalkitError(f"The grid has no {unknown[0]}.{suggest(unknown[0], known) or ' Add it, with its values.'}")
    return names


def fill(word: str, values: Values) -> str:
    """Return a word with a setting's values in place of its names."""
    return PLACEHOLDER.sub(lambda match: _as_text(values[match[1]]), word)


def arguments(words: Sequence[str], values: Values) -> list[str]:
    """Return a setting's command. A placeholder that is a whole word may stand for several arguments, or none."""
    filled: list[str] = []
    for word in words:
        whole = PLACEHOLDER.fullmatch(word)
        if whole and isinstance(value := values[whole[1]], list):
            filled += map(_as_text, value)
        elif not whole or values[whole[1]] != "":
            filled.append(fill(word, values))
    return filled
