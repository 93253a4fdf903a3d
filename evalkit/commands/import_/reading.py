"""What the readers of all tools' files share: the command's options, and the way from requests to a run."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from ...files.reader import FileReader
from ...files.text import open_text
from ...redact import Redactor
from ...store.rows import RequestRow, RunRow
from ...store.store import ImportedRun
from .spool import Spool

T = TypeVar("T")
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NOT_SPACE = re.compile(r"\S")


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


def rate_of(value: Any) -> float | None:
    """Return a request rate, or None for the infinity or the word by which a tool says that it had none."""
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None
