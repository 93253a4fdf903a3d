"""Rows from CSV, TSV and Parquet files."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import BadRowError, EvalkitError, need
from . import layouts
from .fields import Column, key_of
from .json_rows import Found, opening
from .text import MAX_LINE, open_text

HEAD = 30  # how many lines are searched for the header
_SEPARATORS = ",\t;|"

Records = Iterator[tuple[int, list[str] | BadRowError]]  # each with its first line's number


def header_rank(cells: Sequence[str], at: int, column: Column) -> tuple[bool, bool, int, int]:
    """A sort key that is lowest for the likeliest header. A title above the header seldom fills several cells."""
    filled = sum(map(bool, cells))
    return not column.candidates(map(key_of, cells)), filled < 2, at, -len(cells)


def named_rows(header: Sequence[str], records: Records, too_wide: str) -> Found:
    """Turn records into dicts. Empty rows are skipped, and so are repeats of the header in concatenated files."""
    names = [key_of(cell) for cell in header]
    doubled = {name for name in names if name and names.count(name) > 1}
    for line, cells in records:
        if isinstance(cells, BadRowError):
            yield line, cells
        elif len(cells) > len(names) and any(cells[len(names) :]):
            yield line, BadRowError(too_wide)
        elif any(cells) and (cells[0].lower() != names[0] or [key_of(cell) for cell in cells] != names):
            row: dict[str, Any] = dict(zip(names, cells, strict=False))
            if len(cells) < len(names):
                row = dict.fromkeys(names, "") | row
            for name in doubled:  # a duplicate column becomes a list, so that no value is silently lost
                row[name] = [cell for key, cell in zip(names, cells, strict=False) if key == name]
            yield line, row


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(lines: Sequence[str], separators: str, column: Column) -> tuple[int, str]:
    """The header's line index, and the separator."""
    found = [
        (header_rank(next(_cells([line], separator), []), at, column), separators.index(separator))
        for at, line in enumerate(lines)
        for separator in separators
    ]
    (lacks_prompt, _, at, _), index = min(found)
    if not lacks_prompt:
        return at, separators[index]
    at = next((at for at, line in enumerate(lines) if line.strip(separators + " ")), 0)
    return at, max(separators, key=lambda separator: lines[at].count(separator))


def delimited(path: Path, suffix: str, encoding: str | None, column: Column, note: Callable[[str], None]) -> Found:
    csv.field_size_limit(MAX_LINE)
    if not opening(path, encoding):
        return
    with open_text(path, encoding) as file:
        head = [line.rstrip("\n") for line in islice(file.lines(), HEAD)]
    stated = re.fullmatch(r'"?sep=(.)"?', head[0].strip(" "))
    separators = stated[1] if stated else "\t" + _SEPARATORS if suffix in (".tsv", ".tab") else _SEPARATORS
    header: Sequence[str] | BadRowError | None = None
    for separator in separators:
        with open_text(path, encoding) as file:
            skip = 1 if stated else 0
            first_records = list(islice(_cells(islice(file.lines(), skip, 10 * HEAD), separator), 5))
        if header := layouts.implied_header(first_records, column):
            break
    else:
        skip, separator = _find_header(head, separators, column)
    with open_text(path, encoding) as file:
        records = _records(islice(file.lines(), skip, None), separator, skip + 1, lambda text: note(f"{path}, {text}"))
        header = header or next(records, (0, []))[1]
        if isinstance(header, BadRowError):
            raise EvalkitError(f"{path}, line {skip + 1}: {header}. Fix the header.")
        yield from named_rows(
            header, records, f"it has more cells than the header; quote text that holds {separator!r}"
        )


def _records(lines: Iterator[str], separator: str, first_line: int, note: Callable[[str], None]) -> Records:
    raw: list[str] = []  # the lines of the current record
    opened: list[str] = []

    def remembered() -> Iterator[str]:
        """The current record's first line, and as many more as the CSV reader asks for."""
        quotes = 0
        while (line := opened.pop() if opened else next(lines, None)) is not None:
            quotes = (quotes if raw else 0) + line.count('"')
            raw.append(line)
            closed = quotes % 2 == 0 and line.endswith(" \n")
            yield line.rstrip(" \n") + "\n" if closed else line  # a space after the last quote is harmless

    reader = csv.reader(remembered(), delimiter=separator, strict=True, skipinitialspace=True)
    width, told, last = 0, False, first_line - 1
    for first in lines:
        line = last = last + 1
        cells: list[str] | BadRowError
        if '"' not in first and separator != " ":  # the fast path, for nearly every line of a large log
            cells = list(map(str.strip, first.split(separator)))
            width = width or len(cells)
            yield line, cells
            continue
        raw.clear()
        opened.append(first)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            reach = f", and span the lines up to {line + len(raw) - 1}" if len(raw) > 1 else ""
            cells = BadRowError(f"its quotes do not match ({error}){reach}")
        width = width or (len(cells) if isinstance(cells, list) else 0)
        separators = [text.count(separator) for text in raw if text.strip()]
        merged = len(separators) > 1 and min(separators) >= width - 1 > 0  # each line could be a row of its own
        last = line + len(raw) - 1
        surely_merged = merged and _are_rows(raw, separator, width)
        if separator == "\t" and (surely_merged or (len(raw) == 1 and isinstance(cells, BadRowError))):
            # Scripts write TSV with no quoting at all.
            if surely_merged:
                note(f"line {line}, opens a quote. It is taken as text, and each line up to {last} as a row.")
            yield from enumerate(([cell.strip() for cell in text.split("\t")] for text in raw), line)
        elif surely_merged and isinstance(cells, list):
            yield (
                line,
                BadRowError(
                    f"its quote closes only on line {last}, which would merge those rows; remove it, or if this is "
                    "one multi-line cell, save the table as .xlsx"
                ),
            )
        else:
            if merged and isinstance(cells, list) and not told:
                told = True
                note(f"lines {line} to {last}, are read as one row. If they are several, fix the quote that opens it.")
            yield line, cells


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether lines that a quote joins are really separate rows, because each has exactly `width` cells."""
    if any('""' in line for line in lines):  # only a program that quotes its cells doubles a quote
        return False
    if separator == "\t":
        return all(line.count("\t") == width - 1 for line in lines)
    # Two lines of prose or code may have a comma each by chance. Ignore commas before a space or in a number.
    between_cells = re.compile(re.escape(separator) + r"(?! )(?!(?<=\d,)\d{3}\b)")
    return len(lines) > 2 and all(len(between_cells.findall(line)) == width - 1 for line in lines)


def parquet(path: Path) -> Found:
    arrow, module = need("pyarrow", "parquet"), need("pyarrow.parquet", "parquet")
    try:
        with module.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches: Iterator[Any] = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except (arrow.ArrowException, OSError) as error:
        raise EvalkitError(f"{path} is not a readable Parquet file: {error}") from error
