"""Rows from CSV, TSV and Parquet files, and the choice of the column that holds the prompt."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import BadRowError, EvalkitError, need
from .json_rows import Found, opening
from .text_file import MAX_LINE, open_text

_SEPARATORS = ",\t;|"
_PROMPT_NAMES = ("prompt", "prompts", "question", "questions", "messages", "text", "input", "instruction", "query")


def key_of(name: object) -> str:
    return str(name).strip().lower()


@dataclass(frozen=True)
class Column:
    """`named` is `--prompt-column`; `usual` are the names that the dataset expects, the likeliest first."""

    named: str | None
    usual: Sequence[str]

    def candidates(self, keys: Iterable[str]) -> list[str]:
        keys = list(keys)
        if self.named is not None:
            return [key for key in keys if key == key_of(self.named)]
        usual = next((name for name in self.usual if name in keys), None)
        return [key for key in keys if key == usual] or [key for key in keys if key in _PROMPT_NAMES]

    def choose(self, keys: Iterable[str]) -> str:
        keys = list(keys)
        if len(found := self.candidates(keys)) == 1:
            return found[0]
        shown = ", ".join(key[:30] for key in keys[:12] if key) or "none"
        if self.named is not None and not found:
            raise BadRowError(f"there is no {self.named!r} for --prompt-column among its fields ({shown})")
        raise BadRowError(f"name the field that holds the prompt with --prompt-column (its fields: {shown})")


def _find_header(lines: Sequence[str], separators: str, column: Column) -> tuple[int, str]:
    """The header's place and separator: a title above it may hold anything, but seldom in several cells."""
    found = []
    for at, line in enumerate(lines):
        for separator in separators:
            cells = [key_of(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            if column.candidates(cells):
                found.append((sum(map(bool, cells)) < 2, at, -len(cells), separators.index(separator)))
    if found:
        _, at, _, index = min(found)
        return at, separators[index]
    at = next((at for at, line in enumerate(lines) if line.strip(separators + " ")), 0)
    return at, max(separators, key=lambda separator: lines[at].count(separator))


def delimited(path: Path, suffix: str, encoding: str | None, column: Column) -> Found:
    csv.field_size_limit(MAX_LINE)
    if not opening(path, encoding):
        return
    with open_text(path, encoding) as file:
        head = [line.rstrip("\n") for line in islice(file.lines(), 30)]
    stated = re.fullmatch(r'"?sep=(.)"?', head[0].strip(" "))
    separators = stated[1] if stated else "\t" + _SEPARATORS if suffix in (".tsv", ".tab") else _SEPARATORS
    skip, separator = _find_header(head, separators, column)
    with open_text(path, encoding) as file:
        records = _records(islice(file.lines(), skip, None), separator, skip + 1)
        _, first = next(records, (0, []))
        header = [key_of(cell) for cell in first] if isinstance(first, list) else []
        _require(path, header, column)
        doubled = {name for name in header if name and header.count(name) > 1}
        for line, cells in records:
            if isinstance(cells, BadRowError):
                yield line, cells
            elif any(cells[len(header) :]):
                yield line, BadRowError(f"it has more cells than the header; quote text that holds {separator!r}")
            elif any(cells) and [key_of(cell) for cell in cells] != header:
                row: dict[str, Any] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
                for name in doubled:  # a list, so that no reader takes one of them for the only one
                    row[name] = [cell for key, cell in zip(header, cells, strict=False) if key == name]
                yield line, row


def _records(lines: Iterator[str], separator: str, first_line: int) -> Iterator[tuple[int, list[str] | BadRowError]]:
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            closed = "".join(raw).count('"') % 2 == 0 if line.endswith(" \n") else False
            yield line.rstrip(" \n") + "\n" if closed else line  # a space after the last quote is harmless

    reader = csv.reader(remembered(), delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        line = first_line + reader.line_num
        raw.clear()
        try:
            yield line, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if separator == "\t" and len(raw) == 1:  # scripts write TSV with no quoting at all
                yield line, [cell.strip() for cell in raw[0].split("\t")]
            else:
                yield line, BadRowError(f"its quotes do not match ({error})")


def parquet(path: Path, column: Column) -> Found:
    arrow, module = need("pyarrow", "parquet"), need("pyarrow.parquet", "parquet")
    try:
        with module.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            _require(path, [key_of(name) for name in file.schema_arrow.names], column)
            batches: Iterator[Any] = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (arrow.ArrowException, OSError) as error:
        raise EvalkitError(f"{path} is not a readable Parquet file: {error}") from error


def _require(path: Path, header: list[str], column: Column) -> None:
    try:
        column.choose(header)
    except BadRowError as error:
        raise EvalkitError(f"{path} needs a header with the prompts' column: {error}.") from None
