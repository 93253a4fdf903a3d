"""Chooses the reader for a file's format. A file is one table, and a workbook has one for each sheet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..errors import EvalkitError
from . import json_rows, tables, workbook
from .fields import Column


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    rows: Callable[[], json_rows.Found]  # each call starts from the first row
    unit: str = "line"  # what messages call a row's number: "line" or "row"
    has_header: bool = True
    sheet: str | None = None
    has_lower_names: bool = False  # whether the rows' keys are already in lower case


def tables_in(path: Path, column: Column, encoding: str | None, note: Callable[[str], None]) -> list[Table]:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise EvalkitError(f"{path} {problem}. Give --dataset-path the file that holds the prompts.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xlsm"):
        return [
            Table(f"{path}, sheet {sheet}", partial(workbook.rows, path, sheet, column, note), "row", sheet=sheet)
            for sheet in workbook.sheet_names(path)
        ]
    if suffix in (".parquet", ".pq") or _is_parquet(path):
        return [Table(str(path), partial(tables.parquet, path), "row")]
    start = json_rows.opening(path, encoding)
    is_table = suffix in (".csv", ".tsv", ".tab") or column.named is not None
    if is_table and not json_rows.looks_like_json(start):
        return [Table(str(path), partial(tables.delimited, path, suffix, encoding, column, note), has_lower_names=True)]
    return [Table(str(path), partial(json_rows.rows, path, suffix, encoding), has_header=False)]


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False
