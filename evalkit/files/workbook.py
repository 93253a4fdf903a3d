"""Rows from an Excel workbook's sheets, with each cell as the text that the sheet shows."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import EvalkitError
from . import layouts, tables
from .fields import Column
from .json_rows import Found

MAX_UNPACKED = 512 * 2**20


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no data
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise EvalkitError(f"{path} unpacks to over the limit of {MAX_UNPACKED >> 20} MiB. Save it as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
            yield book
    except EvalkitError:
        raise
    except Exception as error:  # the library passes on those of zip, XML and its own checks
        raise EvalkitError(f"{path} is not a readable workbook ({error}). Save it again, or as CSV.") from error


def sheet_names(path: Path) -> list[str]:
    """Of those that are not hidden."""
    with _opened(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        shown = cell.number_format or ""
        if "%" in shown and '"%"' not in shown and "\\%" not in shown:
            return f"{100 * value:.15g}%"
        if isinstance(value, int):
            return str(value).zfill(len(shown) if set(shown) == {"0"} else 0)
        return f"{value:.15g}"  # a sheet keeps 15 digits, and shows 0.1 + 0.2 as 0.3
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    return unescape(str(value)).replace("\r\n", "\n").strip()


def rows(path: Path, name: str, column: Column) -> Found:
    with _opened(path) as book:
        sheet = book[name]
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut the sheet short
        numbered = enumerate(([_text(cell) for cell in row] for row in sheet.iter_rows()), 1)
        filled = ((number, cells) for number, cells in numbered if any(cells))
        if not (head := list(islice(filled, tables.HEAD))):
            return
        if (header := layouts.implied_header([cells for _, cells in head[:5]], column)) is None:
            at = min(tables.header_rank(cells, at, column) for at, (_, cells) in enumerate(head))[2]
            header, head = head[at][1], head[at + 1 :]
        yield from tables.named_rows(header, chain(head, filled), "it has a cell to the right of the header's last")
