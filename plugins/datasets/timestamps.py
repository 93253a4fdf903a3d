"""The times in a trace: dates, Unix times, or numbers in some unit."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from evalkit.plugin import BadRowError, Context

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds", "dates": "dates"}
LONG_REPLAY = 3600  # seconds; a longer replay gets a note, as its unit may have been misread
_SHEET_DAYS = (43831, 54789)  # the years 2020 to 2049
_EPOCH = datetime(1970, 1, 1)


def seconds_since_1970(date: datetime) -> float:
    """Return a date's Unix time. One without a zone is in UTC, where no clock is ever put forward."""
    return date.timestamp() if date.tzinfo else (date - _EPOCH).total_seconds()


def as_date(text: str) -> datetime | None:
    """Parse an ISO 8601 date or one like it. None if the text is no date."""
    with suppress(ValueError):
        if re.fullmatch(r"20\d{12}", text):
            return datetime.strptime(text, "%Y%m%d%H%M%S")
        if re.match(r"\d{4}[-/]", text):
            date = datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-"))
            return date.replace(tzinfo=UTC) if text.endswith(" UTC") else date
        if "T" in text:
            return datetime.fromisoformat(text)
    return None


def stamp_of(value: Any, name: str) -> float | datetime:
    """Parse a cell as a date or a number. `name` is its column's, for the error."""
    if isinstance(value, datetime):
        return value
    if not isinstance(value, bool | list | dict | None):
        text = str(value).strip()
        if date := as_date(text):
            return date
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(text)):
                return number
    raise BadRowError(f"its {name!r} is neither a number nor a date such as 2024-02-03 09:00:00.5")


def unix_unit(stamp: float) -> str | None:
    """Return the unit that a Unix time from 2001 to 2096 shows by its size, or None for any other number."""
    return next((unit for unit, size in PER_SECOND.items() if 1e9 <= stamp / size < 4e9), None)


def warn_of_sheet_days(context: Context, first: float, last: float, unit: str) -> None:
    """Warn if the first and last times, as the file has them, look like a spreadsheet's dates."""
    if _SHEET_DAYS[0] <= first and last < min(first + 31, _SHEET_DAYS[1]):
        context.note(
            f"The timestamps are read as {UNIT_NAMES[unit]}, but look like a spreadsheet's dates, which count days. "
            "If they are, format them as yyyy-mm-dd hh:mm:ss.000 and save the file again."
        )


def duration_text(seconds: float) -> str:
    """Write a duration in seconds, minutes or hours."""
    if seconds >= 2 * LONG_REPLAY:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:,.1f} minutes" if seconds >= 120 else f"{seconds:.3g} s"


class TimeColumn:
    """Reads one column, whose first value says what all the others must be."""

    def __init__(self, name: str, unit: str | None) -> None:
        self.name, self.unit = name, unit  # the unit stays None for plain numbers, unless it was given
        self.is_unix = False
        self._bounds: tuple[float, float] | None = None
        self._decimal_commas = False

    def read(self, value: Any) -> float:
        """Return seconds for a date, and otherwise the number as it stands. The usual cases go first, for speed."""
        try:
            if self.unit == "dates":
                if value[4] == "-":
                    return seconds_since_1970(datetime.fromisoformat(value))
            elif self._bounds and self._bounds[0] <= (number := float(value)) < self._bounds[1]:
                return number
        except (ValueError, TypeError, LookupError, OverflowError):
            pass
        return self._read_slowly(value)

    def _read_slowly(self, value: Any) -> float:
        if isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
            self._decimal_commas |= not re.fullmatch(r"[1-9]\d{0,2},\d{3}", value)
            if not self._decimal_commas:
                raise BadRowError(
                    f"its {self.name!r}, {value}, may have a decimal comma or thousands; write it without"
                )
            value = value.replace(",", ".")
        stamp = stamp_of(value, self.name)
        if self._bounds is None:
            self._learn(stamp)
        assert self._bounds
        if isinstance(stamp, datetime) and self.unit == "dates":
            return seconds_since_1970(stamp)
        if isinstance(stamp, datetime) or not self._bounds[0] <= stamp < self._bounds[1]:
            raise BadRowError(f"its {self.name!r} is not of the same kind or size as the first row's")
        return stamp

    def _learn(self, first: float | datetime) -> None:
        if isinstance(first, datetime):
            self.unit, self._bounds = "dates", (0, 0)
        elif unit := unix_unit(first):
            self.is_unix, self.unit = self.unit in (None, unit), self.unit or unit
            self._bounds = (1e9 * PER_SECOND[unit], 4e9 * PER_SECOND[unit]) if self.is_unix else (0, math.inf)
        else:
            self._bounds = (-1e18, 1e18)
