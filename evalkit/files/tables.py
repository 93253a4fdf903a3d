"""Reads rows from CSV, TSV and Parquet files, and from the sheets of Excel workbooks."""

import csv
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

from ..errors import BadRowError, EvalkitError
from . import layouts
from .fields import Column, key_of
from .text import MAX_LINE, NumberedRows, open_text, opening

_HEAD_LINES = 30  # how many lines are searched for the header
_SAMPLE_ROWS = 5  # how many rows must fit a layout that has no header
_SEPARATORS = ",\t;|"
_NO_NAME = re.compile(r"(^|\s)\d+$|[.?!]$|(\s\S+){4}")  # of a column

_Records = Iterator[tuple[int, list[str] | BadRowError]]  # each with its first line's number

MAX_UNPACKED = 512 * 2**20
_PAST_THE_LAST_ROW = 2**20 + 1
_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^][]*\]')  # the parts of a number format that do not shape the value


def _header_rank(rows: Mapping[int, list[str]], at: int, column: Column) -> tuple[bool, bool, int, int]:
    """Return a sort key that is lowest for the likeliest header. A title above it seldom fills several cells."""
    so_far = (line for line in rows if line <= at)  # no header lies below data
    names_prompt = _prompt_places(rows[at], column) and not any(_is_data(rows, line, column) for line in so_far)
    return not names_prompt, _filled(rows[at]) < 2, at, -len(rows[at])


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _prompt_places(cells: Sequence[str], column: Column) -> set[int]:
    """Return the places in a row that hold a prompt's name."""
    keys = list(map(key_of, cells))
    names = column.candidates(keys)
    return {place for place, key in enumerate(keys) if key in names}


def _is_data(rows: Mapping[int, list[str]], at: int, column: Column) -> bool:
    """Return whether a row with a prompt's name in it is data, as where a column of kinds says "question" or "text".

    It lies right below a row that is as wide. That may be a title, so it must also hold a number or a sentence, unless
    other rows have such a word in the same column.
    """
    places = _prompt_places(rows[at], column)
    if not places or column.named is not None or _filled(rows.get(at - 1, ())) < _filled(rows[at]):
        return False
    others = (cells for cells in rows.values() if cells != rows[at])
    return any(map(_NO_NAME.search, rows[at])) or any(places & _prompt_places(cells, column) for cells in others)


def _named_rows(header: Sequence[str], records: _Records, too_wide: str) -> NumberedRows:
    """Turn records into dicts. Empty rows are skipped, and so are repeats of the header and Markdown's fence."""
    names = [key_of(cell) for cell in header]
    doubled = {name for name in names if name and names.count(name) > 1}
    for line, cells in records:
        if isinstance(cells, BadRowError):
            yield line, cells
        elif len(cells) > len(names) and any(cells[len(names) :]):
            yield line, BadRowError(too_wide)
        elif (
            any(cells)
            and cells != ["```"]
            and (cells[0].lower() != names[0] or [key_of(cell) for cell in cells] != names)
        ):
            row: dict[str, Any] = dict(zip(names, cells, strict=False))
            if len(cells) < len(names):
                row = dict.fromkeys(names, "") | row
            for name in doubled:  # a duplicate column becomes a list, so that no value is silently lost
                row[name] = [cell for key, cell in zip(names, cells, strict=False) if key == name]
            yield line, row


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(lines: Sequence[str], separators: str, column: Column) -> tuple[int, str]:
    """Return the header's line index, and the separator."""
    ranks = []
    for index, separator in enumerate(separators):
        rows = {at: next(_cells([line], separator), []) for at, line in enumerate(lines)}
        ranks += [(_header_rank(rows, at, column), index) for at in rows]
    (lacks_prompt, _, at, _), index = min(ranks)
    if not lacks_prompt:
        return at, separators[index]
    at = next((at for at, line in enumerate(lines) if line.strip(separators + " ")), 0)
    return at, max(separators, key=lambda separator: lines[at].count(separator))


def delimited_rows(
    path: Path, suffix: str, encoding: str | None, column: Column, note: Callable[[str], None]
) -> NumberedRows:
    """Yield the rows of a CSV or TSV file, after finding its separator and its header."""
    csv.field_size_limit(MAX_LINE)
    if not opening(path, encoding):
        return
    with open_text(path, encoding) as file:
        head = [line.rstrip("\n") for line in islice(file.lines(), _HEAD_LINES)]
    stated = re.fullmatch(r'"?sep=(.)"?', head[0].strip(" "))
    separators = stated[1] if stated else "\t" + _SEPARATORS if suffix in (".tsv", ".tab") else _SEPARATORS
    header: Sequence[str] | BadRowError | None = None
    skip = 1 if stated else 0
    for separator in separators:
        with open_text(path, encoding) as file:
            first_records = list(islice(_cells(islice(file.lines(), skip, 10 * _HEAD_LINES), separator), _SAMPLE_ROWS))
        if header := layouts.implied_header(first_records, column):
            break
    else:
        skip, separator = _find_header(head, separators, column)
    with open_text(path, encoding) as file:
        records = _records(islice(file.lines(), skip, None), separator, skip + 1, lambda text: note(f"{path}, {text}"))
        header = header or next(records, (0, []))[1]
        if isinstance(header, BadRowError):
            raise EvalkitError(f"{path}, line {skip + 1}: {header}. Fix the header.")
        too_wide = f"it has more cells than the header; quote text that holds {separator!r}"
        yield from _named_rows(header, records, too_wide)


def _records(lines: Iterator[str], separator: str, first_line: int, note: Callable[[str], None]) -> _Records:
    """Yield the cells of each record. A quote that would merge whole rows is text in a TSV, and a bad row in a CSV."""
    raw: list[str] = []  # the lines of the current record
    opened: list[str] = []

    def remembered() -> Iterator[str]:
        """Yield the current record's first line, and as many more as the CSV reader asks for."""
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
            fix = "remove it, or if this is one multi-line cell, save the table as .xlsx"
            yield line, BadRowError(f"its quote closes only on line {last}, which would merge those rows; {fix}")
        else:
            if merged and isinstance(cells, list) and not told:
                told = True
                note(f"lines {line} to {last}, are read as one row. If they are several, fix the quote that opens it.")
            yield line, cells


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Return whether lines that a quote joins are really separate rows, because each has exactly `width` cells."""
    if any('""' in line for line in lines):  # only a program that quotes its cells doubles a quote
        return False
    if separator == "\t":
        return all(line.count("\t") == width - 1 for line in lines)
    # Two lines of prose or code may have a comma each by chance. Ignore commas before a space or in a number.
    between_cells = re.compile(re.escape(separator) + r"(?! )(?!(?<=\d,)\d{3}\b)")
    return len(lines) > 2 and all(len(between_cells.findall(line)) == width - 1 for line in lines)


def _batch_rows(batch: Any) -> list[Any]:
    """Return a batch's rows. A float32 goes by its text, or a right answer of 0.1 would be 0.10000000149."""
    columns = [each.cast("string").cast("float64") if each.type == "float32" else each for each in batch.columns]
    return list(batch.from_arrays(columns, batch.schema.names).to_pylist())


def parquet_rows(path: Path) -> NumberedRows:
    """Yield the rows of a Parquet file, a batch at a time."""
    import pyarrow as arrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches: Iterator[Any] = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate(chain.from_iterable(map(_batch_rows, batches)), 1)
    except (arrow.ArrowException, OSError) as error:
        raise EvalkitError(f"{path} is not a readable Parquet file: {error}") from error


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # they are about styles and extensions, which hold no data
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise EvalkitError(f"{path} unpacks to over the limit of {MAX_UNPACKED >> 20} MiB. Save it as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
            yield book
    except EvalkitError:
        raise
    except Exception as error:  # openpyxl raises zip errors, XML errors and its own
        raise EvalkitError(f"{path} is not a readable workbook ({error}). Save it again, or as CSV.") from error


def sheet_names(path: Path) -> list[str]:
    """Return the names of the visible sheets."""
    with _workbook(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        shown = cell.number_format or ""
        if "%" in _LITERAL.sub("", shown):
            return f"{100 * value:.15g}%"
        if isinstance(value, int):
            return str(value).zfill(len(shown) if set(shown) == {"0"} else 0)
        return f"{value:.15g}"  # a sheet keeps 15 digits, and shows 0.1 + 0.2 as 0.3
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    return unescape(str(value)).replace("\r\n", "\n").strip()


def _is_displayed_differently(cell: Any, text: str) -> bool:
    """Return whether its format rounds the number, or writes the date in another way than `text` does."""
    shown = (cell.number_format or "General").lower().partition(";")[0]
    if isinstance(cell.value, date | time):
        return shown.replace("\\", "") != "yyyy-mm-dd" or len(text) != len("yyyy-mm-dd")
    shown = _LITERAL.sub("", shown)
    if type(cell.value) not in (int, float) or not re.search("[0#?]", shown):
        return False
    if re.search("[0#],(?![0#])", shown):  # it shows thousands or millions
        return True
    number, decimals = float(text.removesuffix("%")), len(re.findall("[0#?]", shown.partition(".")[2]))
    return round(number, decimals) != number


def _sheet_texts(sheet: Any, note: Callable[[str], None]) -> Iterator[list[str]]:
    told = False
    for row in sheet.iter_rows():
        texts = [_cell_text(cell) for cell in row]
        for cell, text in zip(row, texts, strict=True):
            if text and not told and _is_displayed_differently(cell, text):
                told = True
                note(
                    f"cell {cell.coordinate}, is read as {text}, and not as its format {cell.number_format} shows it. "
                    "The same goes for similar cells. To use the displayed value, store it as text."
                )
        yield texts


def _merged_downwards(sheet: Any) -> dict[int, dict[int, int]]:
    """Return the last row of each merged range, keyed by its first row and then its column index."""
    from openpyxl.worksheet.cell_range import CellRange

    merged: dict[int, dict[int, int]] = {}

    def element(tag: str, attributes: dict[str, str]) -> None:
        if tag.rpartition(":")[2] == "mergeCell":
            area = CellRange(attributes["ref"])
            merged.setdefault(area.min_row, {})[area.min_col - 1] = area.max_row

    # openpyxl gives merged cells only if it holds the whole workbook in memory.
    parser = expat.ParserCreate()
    parser.StartElementHandler = element
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return merged


def _with_merged_cells(records: Iterator[tuple[int, list[str]]], sheet: Any) -> _Records:
    """Copy a cell that is merged over several rows into each, since the file has it only in the first."""
    merged = _merged_downwards(sheet)
    carried: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for number, cells in records:
        carried = {at: (last, text) for at, (last, text) in carried.items() if number <= last}
        for at, (_, text) in carried.items():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = text
        carried |= {at: (last, cells[at]) for at, last in merged.get(number, {}).items() if at < len(cells)}
        yield number, cells


def _picture_rows(sheet: Any) -> list[int]:
    """Return the rows in which a picture begins. openpyxl gives these only if it holds the whole workbook in memory."""
    from openpyxl.packaging.relationship import get_dependents

    folder, _, name = sheet._worksheet_path.rpartition("/")
    archive, links = sheet.parent._archive, f"{folder}/_rels/{name}.rels"
    if links not in archive.namelist():
        return []
    drawings = (link.target for link in get_dependents(archive, links) if link.Type.endswith("/drawing"))
    anchors = (anchor for drawing in drawings for anchor in ElementTree.fromstring(archive.read(drawing)))
    starts = (anchor.findtext("{*}from/{*}row") for anchor in anchors if anchor.find(".//{*}pic") is not None)
    return [int(start) + 1 for start in starts if start]


def _with_pictures(named: NumberedRows, pictures: list[int]) -> NumberedRows:
    """Give a row a field for a picture that lies on it or on the empty rows below it, so that it is not overlooked."""
    for (number, row), (following, _) in pairwise(chain(named, [(_PAST_THE_LAST_ROW, None)])):
        if isinstance(row, dict) and any(number <= start < following for start in pictures):
            row["embedded picture"] = "picture"
        yield number, row


def sheet_rows(path: Path, name: str, column: Column, note: Callable[[str], None]) -> NumberedRows:
    """Yield the rows of a workbook's sheet, with each cell's value as text."""
    with _workbook(path) as book:
        sheet = book[name]
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut the sheet short
        numbered = enumerate(_sheet_texts(sheet, lambda text: note(f"{path}, sheet {name}, {text}")), 1)
        filled = ((number, cells) for number, cells in numbered if any(cells))
        if not (head := list(islice(filled, _HEAD_LINES))):
            return
        if (header := layouts.implied_header([cells for _, cells in head[:_SAMPLE_ROWS]], column)) is None:
            rows = dict(head)
            at = min(rows, key=lambda at: _header_rank(rows, at, column))
            header, head = rows[at], [(number, cells) for number, cells in head if number > at]
        records = _with_merged_cells(chain(head, filled), sheet)
        named = _named_rows(header, records, "it has a cell to the right of the header's last")
        yield from _with_pictures(named, _picture_rows(sheet))
