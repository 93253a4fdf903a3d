"""Finds the rows of a file that keeps them inside other objects."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from .fields import PROMPT_NAMES, Column, Fields, key_of
from .json_rows import is_message

# Fields of the enclosing object that every row in it inherits, each with the name that it gets in the row.
_INHERITED = {
    **{name: name for name in ("system", "system_prompt", "instruction", "context", "passage")},
    "task_prefix": "instruction",
}
_ROW_SIGNS = ("conversations", "conversation", "body", "params")
_SQUAD_LEVELS = ("data", "paragraphs", "qas")


class Inner(NamedTuple):
    place: str  # its path inside the value, such as `examples[3]`
    value: Any
    subset: str | None = None


Unwrap = Callable[[Any], Iterator[Inner]]


def as_it_is(value: Any) -> Iterator[Inner]:
    yield Inner("", value)


def unwrapper(head: Sequence[Any], column: Column) -> Unwrap:
    """Choose the function that extracts rows from each of a file's values, given the first few in `head`."""
    if not (head and isinstance(head[0], dict)):
        return as_it_is
    first = Fields(head[0])
    if not column.candidates(first) and _is_squad(first):
        return _squad
    own = column.candidates(first) if column.named is None else [key_of(column.named)]
    if len(head) > 1 or any(isinstance(first.get(name), str) and name not in _INHERITED for name in own):
        return as_it_is
    if column.candidates(first) and _is_by_column(first):
        return _by_column
    if lists := [name for name, value in first.items() if _holds_rows(name, value, column)]:
        return partial(_in_lists, lists, column)
    if len(first) > 1 and all(isinstance(row, dict) and column.candidates(Fields(row)) for row in first.values()):
        return _by_id
    return as_it_is


def _is_squad(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    level = next((name for name in _SQUAD_LEVELS if isinstance(value.get(name), list) and value[name]), None)
    return level == "qas" or (level is not None and _is_squad(value[level][0]))


def _squad(value: Any, place: str = "") -> Iterator[Inner]:
    """Articles hold paragraphs, and each paragraph its questions."""
    level = next((name for name in _SQUAD_LEVELS if isinstance(value, dict) and name in value), None)
    if level is None or not isinstance(value[level], list):
        yield Inner(place, value)
        return
    for index, item in enumerate(value[level]):
        if level == "qas" and isinstance(item, dict):
            item = {"context": value.get("context")} | item
        yield from _squad(item, f"{place}.{level}[{index}]".lstrip("."))


def _is_by_column(fields: Fields) -> bool:
    columns = list(fields.values())
    if all(isinstance(cells, list) for cells in columns):
        holds_text = all(cells and not isinstance(cells[0], dict) for cells in columns)
        is_token_ids = len(columns) == 1 and holds_text and isinstance(columns[0][0], int)
        return holds_text and not is_token_ids and len({len(cells) for cells in columns}) == 1
    by_number = all(isinstance(cells, dict) and all(key.isdecimal() for key in cells) for cells in columns)
    return by_number and all(cells.keys() == columns[0].keys() for cells in columns)


def _by_column(value: dict[str, Any]) -> Iterator[Inner]:
    """A list for each column; or an object by row number, as pandas writes it."""
    first = next(iter(value.values()))
    for key in first if isinstance(first, dict) else range(len(first)):
        yield Inner(f"row {key}", {name: cells[key] for name, cells in value.items()})


def _holds_rows(name: str, value: Any, column: Column) -> bool:
    if not (isinstance(value, list) and value) or is_message(value[0]):
        return False
    if isinstance(value[0], str):
        return name in column.candidates([name]) and name != "messages"
    if not isinstance(value[0], dict):
        return False
    row = Fields(value[0])
    if column.named is not None:
        return key_of(column.named).removeprefix(f"{name}.") in row
    if name in _ROW_SIGNS and "from" in row:
        return False
    # A list with one of these names holds rows, even if their prompt field is not recognised.
    is_usual = name in ("data", "examples", "rows", "items", "records", *PROMPT_NAMES)
    return is_usual or bool(column.candidates(row)) or any(sign in row for sign in _ROW_SIGNS)


def _in_lists(names: Sequence[str], column: Column, value: dict[str, Any]) -> Iterator[Inner]:
    """Several lists, such as `train` and `test`, are each a subset."""
    wrapper = Fields(value)
    shared = {own: wrapper[name] for name, own in _INHERITED.items() if isinstance(wrapper.get(name), str)}
    for name in names:
        for index, item in enumerate(wrapper[name]):
            row = shared | item if isinstance(item, dict) else shared | {"prompt": item}
            if key_of(column.named).startswith(f"{name}.") and key_of(column.named) not in Fields(row):
                row[name] = item  # so that a path may begin at the wrapper
            yield Inner(f"{name}[{index}]", row, name if len(names) > 1 else None)


def _by_id(value: dict[str, Any]) -> Iterator[Inner]:
    return (Inner(repr(key), row) for key, row in value.items())
