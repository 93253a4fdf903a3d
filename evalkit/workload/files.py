"""The one reader of users' data files: picks the format, and names bad rows before any load is sent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BadRowError, EvalkitError
from ..plugin import Row
from . import json_rows, table_rows
from .table_rows import Column, key_of

T = TypeVar("T")
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}


@dataclass(frozen=True)
class _Row:
    value: Any
    stray: bool
    in_table: bool
    column: Column

    def prompt(self) -> Any:
        if not isinstance(self.value, dict):
            return self.value
        key = self.column.choose(self.value)
        value = self.value[key]
        if value is None or (isinstance(value, str) and not value.strip()):
            raise BadRowError(f"its {key!r} is empty")
        return str(value) if type(value) in (int, float) else value


class FileReader:
    def __init__(self, column: str | None, encoding: str | None, skip_bad: bool, note: Callable[[str], None]) -> None:
        self._column, self._encoding, self._skip_bad, self._note = column, encoding, skip_bad, note
        self._checked: set[Path] = set()

    def read(self, path: Path, parse: Callable[[Row], T], usual: str | Sequence[str]) -> Iterator[T]:
        column = Column(self._column, [usual] if isinstance(usual, str) else usual)
        if path not in self._checked:
            self._check(path, self._parsed(path, parse, column))
            self._checked.add(path)
        return (item for _, item in self._parsed(path, parse, column) if not isinstance(item, BadRowError))

    def _check(self, path: Path, items: Iterator[tuple[str, Any]]) -> None:
        good, bad, first = 0, 0, ""
        for place, item in items:
            if not isinstance(item, BadRowError):
                good += 1
                continue
            bad, first = bad + 1, first or f"{path}, {place}: {item}"
            if not self._skip_bad:
                raise EvalkitError(f"{first}.\nMend the row, or leave such rows out with --skip-bad-rows.")
        if not good:
            raise EvalkitError(f"{path} has no usable rows. {first or 'It is empty'}.")
        if bad:
            self._note(f"Skipped {bad:,} bad row{'s' * (bad > 1)} of {good + bad:,}. The first is {first}.")

    def _parsed(self, path: Path, parse: Callable[[Row], T], column: Column) -> Iterator[tuple[str, T | BadRowError]]:
        kind, rows = self._rows(path, column)
        unit, told = "row" if kind == "parquet" else "line", False
        for number, value in rows:
            if not isinstance(value, BadRowError):
                try:
                    stray = isinstance(value, json_rows.Stray)
                    value = parse(_Row(_normal(value), stray, kind != "json", column))
                    if stray and not told:
                        told = True
                        self._note(f"{path}, line {number}, is not JSON. It and any like it are sent as plain text.")
                except BadRowError as error:
                    value = error
            yield f"{unit} {number}", value

    def _rows(self, path: Path, column: Column) -> tuple[str, json_rows.Found]:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise EvalkitError(f"{path} {problem}. Give --dataset-path the file that holds the prompts.")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in (".parquet", ".pq") or _is_parquet(path):
            return "parquet", table_rows.parquet(path, column)
        is_table = suffix in _TABLE_SUFFIXES or column.named is not None
        if is_table and not json_rows.looks_like_json(json_rows.opening(path, self._encoding)):
            return "csv", table_rows.delimited(path, suffix, self._encoding, column)
        return "json", json_rows.rows(path, suffix, self._encoding)


def _normal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key_of(key): item for key, item in value.items()}
    return str(value) if isinstance(value, json_rows.Stray) else value


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False
