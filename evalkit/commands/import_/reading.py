"""What the readers of all tools' files share: the command's options, and the way from requests to a run."""

import hashlib
import json
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import numpy as np

from ...errors import EvalkitError
from ...files.reader import FileReader
from ...files.text import open_text
from ...redact import Redactor
from ...store.rows import RequestRow, RunRow
from ...store.store import ImportedRun
from .request_rows import TIMES

T = TypeVar("T")
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NOT_SPACE = re.compile(r"\S")


class _Packed(RequestRow, array_like=True, kw_only=True, gc=False):
    """A row that is read from a list of its values."""


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Packed).decode


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


def _microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


class Spool:
    """One run's requests, kept in a temporary file so that there may be any number of them.

    Iterating gives them by their start times, each with its `seq`. The spools of one import share the file, and all are
    filled before any is read.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._times, self._places, self._sizes = array("d"), array("q"), array("q")
        self._timings = self._lengths = 0  # sums of hashes, which do not depend on the rows' order
        self.first_start, self.last_end = math.inf, -math.inf
        self.has_conversations = False
        self.shift = 0.0  # from the file's clock to Unix time

    def add(self, row: RequestRow) -> None:
        packed = _encode(msgspec.structs.astuple(row))
        try:
            self._places.append(self._file.tell())
            self._sizes.append(self._file.write(packed))
        except OSError as error:
            raise EvalkitError(
                f"The requests do not fit in a temporary file ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error
        sent = row.due_time if row.start_time is None else row.start_time
        self._times.append(math.inf if sent is None else sent)
        if row.start_time is not None and row.end_time is not None:
            self.first_start, self.last_end = min(self.first_start, row.start_time), max(self.last_end, row.end_time)
        self.has_conversations |= bool(row.turn)
        lengths = _hash(row.prompt_tokens, row.completion_tokens)
        times = map(_microseconds, (row.start_time, row.ttft, row.latency, row.max_itl, row.queue_time))
        self._lengths += lengths
        self._timings += _hash(row.status, lengths, *times)

    def __len__(self) -> int:
        return len(self._times)

    @property
    def has_start_times(self) -> bool:
        return math.isfinite(self.first_start)

    @property
    def source_hash(self) -> str:
        """A hash that is the same for the same requests, in any order and any format."""
        return f"{self._timings % 2**64:016x}"

    @property
    def workload_hash(self) -> str:
        """A hash that is the same for runs whose prompts and replies had the same lengths."""
        return f"{self._lengths % 2**64:016x}"

    def __iter__(self) -> Iterator[RequestRow]:
        for seq, index in enumerate(map(int, np.argsort(self._times, kind="stable"))):
            self._file.seek(self._places[index])
            row = _decode(self._file.read(self._sizes[index]))
            row.seq = seq
            for name in TIMES if self.shift else ():
                if (time := getattr(row, name)) is not None:
                    setattr(row, name, time + self.shift)
            yield row


@dataclass
class Reading:
    """One reading of other tools' files."""

    redactor: Redactor
    note: Callable[[str], None]
    spool_file: IO[bytes]
    encoding: str | None
    skip_bad_rows: bool
    time_unit: str | None
    left_out: list[str] = field(default_factory=list)  # why each result that lacks its requests is not imported

    def spool(self, rows: Iterable[RequestRow] = ()) -> Spool:
        """Return a spool for one run, with these requests in it."""
        spool = Spool(self.spool_file)
        for row in rows:
            spool.add(row)
        return spool

    def rows(self, path: Path, parse: Callable[[dict[str, Any]], T], columns: Sequence[str] = ()) -> Iterator[T]:
        """Yield what `parse` makes of each row of a table. Its header is the line that has one of `columns`."""
        return FileReader(None, self.encoding, self.skip_bad_rows, self.note, scored=False).table(path, parse, columns)

    def documents(self, path: Path) -> Iterator[Any]:
        """Yield each JSON value of a file. One holds a whole run, so it may be far above the limit for a row."""
        with open_text(path, self.encoding) as file:
            text, end = file.read(-1), 0
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            yield from value if isinstance(value, list) else [value]

    def run(self, path: Path, tool: str, spool: Spool, settings: Mapping[str, Any], **columns: Any) -> ImportedRun:
        """Return a run with these requests and `columns`. Of the tool's options, only `settings` are kept."""
        config = self.redactor.fields({name: value for name, value in settings.items() if value is not None})
        columns = {"source_hash": spool.source_hash, "workload_hash": spool.workload_hash} | columns
        columns |= {name: str(config[name]) for name in ("api", "url", "model", "dataset") if name in config}
        run = RunRow(kind="imported", status="complete", config={"tool": tool, **config}, **columns)
        run.name = self.redactor.text(run.name) if run.name else None
        start = spool.first_start + spool.shift
        run.started_at = run.started_at or (start if unix_unit(start) == "s" else path.stat().st_mtime)
        if spool.has_conversations:  # evalkit's rate would count conversations, and theirs counts requests
            run.rate = None
        if len(spool) and not spool.has_start_times:
            self.note(f"{path} has no start times, so nothing shows which of its requests ran together.")
        return ImportedRun(run, spool, path)


def unix_unit(stamp: float) -> str | None:
    """Return the unit that a Unix time of this century shows by its size, or None for any other number."""
    return next((unit for unit, size in PER_SECOND.items() if 1e9 <= stamp / size < 4e9), None)


def positive(value: Any) -> float | None:
    """Return a rate or a concurrency, or None for the infinity, -1 or word by which a tool says that it had none."""
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None
