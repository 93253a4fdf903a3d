"""Reads the cells of a table of requests, as programs and spreadsheets write them."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from ...files.fields import nested
from .reading import PER_SECOND, unix_unit

_EMPTY = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "<na>", "\\n"))
_SWITCHES = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_YEAR_FIRST = re.compile(r"\d{4}[-/]\d|\d{8}T")
_LARGEST = 2**53  # of the whole numbers that analysis holds exactly


def is_empty(cell: Any) -> bool:
    """Return whether a cell holds no value."""
    return cell is None or cell != cell or (type(cell) is str and len(cell) < 5 and cell.lower() in _EMPTY)


def switch(cell: Any) -> bool:
    """Read true or false."""
    if (value := _SWITCHES.get(str(cell).lower().removesuffix(".0"))) is None:
        raise ValueError("is neither true nor false")
    return value


class Numbers:
    """Reads one table's numbers. Each method raises a ValueError that says what the cell is."""

    def __init__(self, time_unit: str | None) -> None:
        self._per_second = PER_SECOND[time_unit or "s"]
        self._has_decimal_commas = False
        self.has_dates: bool | None = None  # whether its times are dates or Unix times, and not counted from a start

    def number(self, cell: Any) -> float:
        try:
            number = math.nan if type(cell) is bool else float(cell)
        except (ValueError, TypeError, OverflowError):
            number = self._with_comma(cell) if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell) else math.nan
        if not math.isfinite(number):
            raise ValueError("is not a plain number")
        return number

    def _with_comma(self, text: str) -> float:
        self._has_decimal_commas |= not _THOUSANDS.fullmatch(text)
        if not self._has_decimal_commas:
            raise ValueError("may have a decimal comma or thousands; write it with a decimal point alone")
        return float(text.replace(",", "."))

    def count(self, cell: Any) -> int:
        if isinstance(cell, str) and not cell.isdecimal() and _THOUSANDS.fullmatch(cell):
            if cell[-4:] in (".000", ",000") and cell[-4] == (".", ",")[self._has_decimal_commas]:
                raise ValueError("may have decimals or thousands; write it with digits alone")
            if cell[-4] != (".", ",")[self._has_decimal_commas]:
                cell = re.sub(r"\D", "", cell)
        if not (number := self.number(cell)).is_integer() or not 0 <= number <= _LARGEST:
            raise ValueError("is not a count")
        return int(number)

    def seconds(self, cell: Any) -> float:
        return self.number(cell) / self._per_second

    def gaps(self, cell: Any) -> list[float]:
        """Read a list of durations, which a cell of text holds as JSON."""
        if not isinstance(values := nested(cell), list):
            raise ValueError("is not a list such as [0.02, 0.03]")
        if self._per_second == 1 and set(map(type, values)) <= {float, int}:
            return values
        try:
            return list(map(self.seconds, values))
        except ValueError:
            raise ValueError("holds something other than numbers") from None

    def time(self, cell: Any) -> float:
        """Read a date, a Unix time in any unit, or a time since some start. A date without a zone is in UTC."""
        if isinstance(cell, str) and _YEAR_FIRST.match(cell):
            try:
                cell = datetime.fromisoformat(cell.removesuffix(" UTC").replace("/", "-"))
            except ValueError:
                raise ValueError("is not a date such as 2026-02-03T09:00:00.5Z") from None
        if isinstance(cell, datetime):
            is_date, seconds = True, (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
        else:
            try:
                number = self.number(cell)
            except ValueError:
                raise ValueError("is neither a plain number nor a date such as 2026-02-03T09:00:00.5Z") from None
            unit = unix_unit(number)
            if unit and PER_SECOND[unit] * 10**3 < self._per_second:  # a few seconds, in a small unit
                unit = None
            is_date, seconds = unit is not None, number / (PER_SECOND[unit] if unit else self._per_second)
        if seconds < 0:
            raise ValueError("is negative")
        if self.has_dates is None:
            self.has_dates = is_date
        if is_date != self.has_dates:
            raise ValueError(f"is {'a' if is_date else 'no'} date or Unix time, unlike the first row's")
        return seconds
