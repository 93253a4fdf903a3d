"""A row's named fields, and the choice of the one that holds the prompt."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import BadRowError

PROMPT_NAMES = ("prompt", "prompts", "question", "questions", "messages", "text", "input", "instruction", "query")
_ABSENT = object()


def key_of(name: object) -> str:
    """Return a field's name as rows have it: in lower case, and without white space around it."""
    return str(name).strip().lower()


def nested(value: Any) -> Any:
    """Parse a table cell that holds a JSON list or object. Any other value is returned unchanged."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _follow(value: Any, steps: Sequence[str]) -> Any:
    for step in steps:
        value = nested(value)
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if key_of(key) == step), _ABSENT)
        elif isinstance(value, list) and step.removeprefix("-").isdecimal() and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value


class Fields(dict[str, Any]):
    """A row with lower-case keys. A dotted path, such as `data.question`, reaches a nested field.

    It remembers which fields were read, so that the reader can name those that were not.
    """

    def __init__(self, row: dict[Any, Any]) -> None:
        super().__init__({key_of(name): value for name, value in row.items()})
        self.used: set[str] = set()
        self.image_numbers: set[int] = set()  # of the images that were read from it

    def _find(self, path: str) -> tuple[str, Any]:
        if "." not in path or super().__contains__(path):  # a flattened table has the dots in its header
            return path, super().get(path, _ABSENT)
        first, *rest = path.split(".")
        return first, _follow(super().get(first, _ABSENT), rest)

    def __contains__(self, path: object) -> bool:
        return self._find(str(path))[1] is not _ABSENT

    def __getitem__(self, path: str) -> Any:
        name, value = self._find(path)
        if value is _ABSENT:
            raise KeyError(path)
        self.used.update((name, path))
        return value

    def get(self, path: str, default: Any = None) -> Any:
        try:
            return self[path]
        except KeyError:
            return default


def missing(row: dict[str, Any], name: str, flag: str | None) -> BadRowError:
    """Return the error for a missing field. It lists the row's fields, with the paths to nested ones."""
    names = []
    for label, value in row.items():
        inner = value if isinstance(value, dict) and len(value) < 9 else {}
        names += [f"{label}.{key_of(key)}" for key in inner] or [label]
    shown = ", ".join(label[:40] for label in names[:20] if label and not label.startswith("<")) or "none"
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    fix = f"; name the right one with {flag}" if flag else ""
    return BadRowError(f"{name!r} is missing{fix} (its fields: {shown}{more})")


@dataclass(frozen=True)
class Column:
    """The rule that selects the prompt's field: `named` by `--prompt-column`, or the first of the `usual` names."""

    named: str | None
    usual: Sequence[str]

    @cached_property
    def key(self) -> str | None:
        """The named field, as rows spell it."""
        return self.named and key_of(self.named)

    def candidates(self, names: Iterable[str]) -> list[str]:
        """Return the names, out of a header's or a row's, that may be the prompt's field."""
        if self.key is not None:
            return [name for name in names if name in (self.key, self.key.partition(".")[0])]
        names = list(names)
        usual = next((name for name in self.usual if name in names), None)
        return [usual] if usual else [name for name in names if name in PROMPT_NAMES]

    def choose(self, row: Fields) -> str:
        """Return the name of the row's prompt field. Raises `BadRowError` if there is none, or several."""
        names = self.candidates(row) if self.key is None else [self.key]
        if len(names) > 1:
            raise BadRowError(f"the prompt could be in {' or '.join(names)}; name the field with --prompt-column")
        if not names or names[0] not in row:
            raise missing(row, self.named or self.usual[0], "--prompt-column")
        return names[0]
