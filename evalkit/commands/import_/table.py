"""Reads a table whose columns are named as in evalkit's `requests`, such as an export or a gateway's log."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ...errors import BadRowError, EvalkitError
from ...files.fields import missing, nested
from ...files.reader import FileReader
from ...store.rows import RequestRow
from ...store.store import ImportedRun
from . import cells
from .reading import Reading, Spool
from .request_rows import DURATIONS, ROUNDING, TIMES, completed, conversation_number, error_text

_HEADER = ("latency", "start_time", "ttft")
_NOT_READ = ("run_id", "seq", "logprobs")
_STATUSES = {
    **dict.fromkeys(("ok", "success", "successful", "succeeded", "completed"), "ok"),
    **dict.fromkeys(("failed", "failure", "error", "errored", "timeout"), "failed"),
    **dict.fromkeys(("cancelled", "canceled"), "cancelled"),
    "abandoned": "abandoned",
}
_SLOW_REPLY, _SLOW_TOKEN = 30.0, 1.0  # seconds; where most requests exceed both, the times look like milliseconds
_SHEET_DAYS = (43831, 54789)  # the years 2020 to 2049, as a spreadsheet counts them
_MOST_RUNS = 1000  # with more, `run_id` probably names each request


def _has_latencies(names: Collection[str]) -> bool:
    ways = (("latency",), ("start_time", "end_time"), ("ttft", "inter_token_latencies"))
    return any(all(name in names for name in way) for way in ways)


def _as_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row whose header is in words, such as `start time`, under the columns' names."""
    return {name.replace(" ", "_"): cell for name, cell in fields.items()}


def _first_row(path: Path, reading: Reading) -> dict[str, Any]:
    reader = FileReader(None, reading.encoding, True, lambda _: None, scored=False)
    return next(reader.table(path, _as_columns, _HEADER))


def is_table(path: Path, reading: Reading) -> bool:
    """Return whether a file that was found in a folder has a row for each request."""
    with suppress(EvalkitError):
        first = _first_row(path, reading)
        return not isinstance(first.get("latency"), dict) and ("latency" in first or "ttft" in first)
    return False


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the table's run, or one for each of its `run_id`s."""
    first = _first_row(path, reading)
    if not (_has_latencies(first) or "start_time" in first):
        raise EvalkitError(
            f"{path} is not a table of requests: {missing(first, 'latency', None)}. Name its columns start_time, ttft, "
            "latency, prompt_tokens and completion_tokens.\nSummaries cannot be imported. To save each request, give "
            "vLLM --save-detailed, SGLang --output-details, aiperf --export-level records, or guidellm --output "
            "kind=json."
        )
    table, runs = _Table(reading), defaultdict[str, _Run](lambda: _Run(reading.spool()))
    for run_id, row in reading.rows(path, table.request, _HEADER):
        runs[run_id].add(row)
        if len(runs) > _MOST_RUNS:
            raise EvalkitError(f"{path} has over {_MOST_RUNS:,} values of 'run_id', each a run. Remove that column.")
    if table.unread:
        reading.note(f"{path}: these columns are not imported: {', '.join(name[:40] for name in table.unread)}.")
    for run in runs.values():
        if reading.time_unit is None:
            run.require_seconds(path, bool(table.numbers.has_dates), not cells.is_empty(first.get("end_time")))
        if run.spool.has_start_times and len(run.spool) > 2 and not run.has_fractions:
            reading.note(f"{path} has start times in whole seconds, which blurs which requests ran together.")
        yield reading.run(path, "table", run.spool, {"model": min(run.models) if len(run.models) == 1 else None})


@dataclass
class _Run:
    """One run's requests, with the signs that their times may be in another unit."""

    spool: Spool
    models: set[str] = field(default_factory=set)
    has_fractions: bool = False
    ok: int = 0
    slow: int = 0
    last_start: float = 0.0

    def add(self, row: RequestRow) -> None:
        self.spool.add(row)
        if row.model and len(self.models) < 2:
            self.models.add(row.model)
        if row.start_time:
            self.has_fractions |= not row.start_time.is_integer()
            self.last_start = max(self.last_start, row.start_time)
        if row.latency is not None:
            pace = row.tpot or row.latency / (row.completion_tokens or 1)
            self.ok += 1
            self.slow += row.latency > _SLOW_REPLY and pace > _SLOW_TOKEN

    def require_seconds(self, path: Path, has_dates: bool, has_ends: bool) -> None:
        """Refuse times that look like milliseconds or days. Dates at both ends of each request prove the unit."""
        if self.slow > self.ok / 2 and not (has_dates and has_ends):
            raise EvalkitError(
                f"The times in {path} look like milliseconds: as seconds, most requests took over {_SLOW_REPLY:g} s. "
                "Give --time-unit ms, or --time-unit s if they are seconds."
            )
        first = self.spool.first_start
        if _SHEET_DAYS[0] <= first < self.last_start < min(first + 31, _SHEET_DAYS[1]):
            raise EvalkitError(
                f"The start times in {path} look like a spreadsheet's dates, which count days. Format them as "
                "yyyy-mm-dd hh:mm:ss.000 and save the file again, or give --time-unit s if they are seconds."
            )


class _Table:
    """Turns one table's rows into requests."""

    def __init__(self, reading: Reading) -> None:
        self._redactor = reading.redactor
        self.numbers = numbers = cells.Numbers(reading.time_unit)
        self.unread: dict[str, None] = {}  # the first few columns that `requests` lacks
        self._has_starts: bool | None = None
        by_type: dict[Any, Callable[[Any], Any]] = {
            int | None: numbers.count,
            float | None: numbers.number,
            bool: cells.switch,
            bool | None: cells.switch,
            str | None: lambda cell: self._redactor.text(str(cell)),
        }
        self._readers = {
            column.name: by_type.get(column.type, partial(self._json, column.type))
            for column in msgspec.structs.fields(RequestRow)
            if column.name not in _NOT_READ
        }
        self._readers |= dict.fromkeys(DURATIONS, numbers.seconds) | dict.fromkeys(TIMES, numbers.time)
        self._readers |= {name: partial(self._place, {}) for name in ("replica", "worker")}
        self._readers |= {"status": str, "error": str, "conversation": self._conversation}
        self._readers |= {"inter_token_latencies": numbers.gaps, "tokens_per_event": self._tokens_per_event}

    def request(self, fields: dict[str, Any]) -> tuple[str, RequestRow]:
        """Return a row's `run_id` and its request."""
        fields, values = _as_columns(fields), {}
        for name, cell in fields.items():
            if (reader := self._readers.get(name)) is None:
                if name and name not in _NOT_READ and len(self.unread) < 20:
                    self.unread[name] = None
            elif not cells.is_empty(cell):
                try:
                    values[name] = reader(cell)
                except ValueError as error:
                    shown = error_text(str(cell), self._redactor)[:40]
                    raise BadRowError(f"its {name!r}, {shown}, {error}") from None
        status = _status(values)
        if "latency" not in fields and not _has_latencies(values) and status == "ok":
            raise missing(fields, "latency", None)
        gaps = values.pop("inter_token_latencies", None)
        row = RequestRow(status=status, **values)
        row.ttft = row.ttft or None  # logs have 0 for a reply that was not streamed
        if row.error:  # it may quote a key that is in a column of its own
            redactor = self._redactor.knowing(())
            redactor.fields({name: cell for name, cell in fields.items() if name not in self._readers})
            row.error = error_text(row.error, redactor)
        _require_in_time(row)
        row = completed(row, _later_gaps(row, gaps) if gaps else gaps)
        self._require_like_the_others(row)
        return "" if cells.is_empty(run_id := fields.get("run_id")) else str(run_id), row

    def _require_like_the_others(self, row: RequestRow) -> None:
        """Refuse start times for only some requests, from which the throughput would come out wrong."""
        if row.status != "ok":
            return
        if self._has_starts is None:
            self._has_starts = row.start_time is not None
        if self._has_starts != (row.start_time is not None):
            raise BadRowError(f"it has {'no' if self._has_starts else 'a'} 'start_time', unlike the first request")

    def _json(self, kind: Any, cell: Any) -> Any:
        try:
            return self._redactor.knowing(()).fields(msgspec.convert(nested(cell), kind))
        except msgspec.ValidationError:
            raise ValueError("is not the JSON that evalkit keeps in that column") from None

    def _place(self, places: dict[str, int], cell: Any) -> int:
        """Return the number of a replica or a worker. Those with names are numbered as they appear."""
        if (name := str(cell)) not in places:
            is_free = name.isdecimal() and len(name) < 10 and int(name) not in places.values()
            places[name] = int(name) if is_free else max(places.values(), default=-1) + 1
        return places[name]

    def _conversation(self, cell: Any) -> int:
        try:
            return self.numbers.count(cell)
        except ValueError:
            return conversation_number(cell)

    def _tokens_per_event(self, cell: Any) -> bytes:
        try:
            return struct.pack(f"<{len(counts := nested(cell))}I", *counts)
        except (struct.error, TypeError):
            raise ValueError("is not a list of counts") from None


def _status(values: dict[str, Any]) -> str:
    """Take the status out of a row's values. It may be a word or an HTTP status, or follow from an error."""
    word = values.pop("status", "").strip().lower()
    if len(code := word.removesuffix(".0")) == 3 and code.isdecimal():
        values["http_status"], word = int(code), ""
    if not word:
        has_failed = "error" in values or "error_kind" in values or not 200 <= values.get("http_status", 200) < 300
        return "failed" if has_failed else "ok"
    if word not in _STATUSES:
        raise BadRowError(f"its 'status', {word[:40]}, is not ok, failed, cancelled, abandoned or an HTTP status")
    return _STATUSES[word]


def _require_in_time(row: RequestRow) -> None:
    """Refuse a latency that does not fit between a request's start and end, which may be in whole seconds."""
    if row.start_time is None or row.end_time is None or row.latency is None:
        return
    if row.latency > (seconds := row.end_time - row.start_time) * 1.1 + 1:
        raise BadRowError(
            f"its 'latency' is {row.latency:g} s, but it ended {seconds:g} s after its start; if the table is in "
            "milliseconds, give --time-unit ms"
        )


def _later_gaps(row: RequestRow, gaps: list[float]) -> list[float]:
    """Return the gaps after the first output, and refuse any that do not fit in the latency."""
    if row.latency is None or row.buffered is not None:  # evalkit's own has the gaps of several choices end to end
        return gaps
    ttft, total, slack = row.ttft or 0.0, sum(gaps), 0.02 * row.latency + ROUNDING * (len(gaps) + 1) / 2
    if ttft and abs(gaps[0] - ttft) <= ROUNDING and abs(total - row.latency) < ttft / 2:
        gaps, total = gaps[1:], total - gaps[0]  # the list opens with the TTFT
    if ttft <= row.latency and ttft + total > row.latency + slack:
        raise BadRowError(
            f"its gaps add up to {total:g} s, but only {row.latency - ttft:g} s lie between its 'ttft' and its "
            "'latency'; all three must be in the same unit"
        )
    return gaps
