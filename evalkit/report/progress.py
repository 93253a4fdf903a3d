"""The sink that shows progress: one line that is redrawn on a terminal, and a line now and then elsewhere."""

import math
import time
from collections.abc import Iterator

from ..analysis.run import describe_load
from ..load.record import Record
from ..load.schedule import Load
from ..store.rows import RequestRow
from .tally import Tally
from .terminal import Terminal

_REDRAW, _PLAIN_EVERY = 0.2, 5.0


class Progress:
    def __init__(self, terminal: Terminal, load: Load, rate_unit: str) -> None:
        self._terminal, self._load, self._tally = terminal, load, Tally()
        self._label = describe_load(load.concurrency, load.rate, rate_unit)
        self._done = 0  # conversations, which are what the load's number counts
        self._warmup = math.inf if load.build_up else load.warmup
        self._began, self._measuring_since = time.time(), math.inf
        self._drawn = 0.0 if terminal.live else self._began

    def add(self, row: RequestRow, record: Record) -> None:
        self._tally.add(row)
        if row.warmup:
            self._warmup -= 1
        else:
            self._measuring_since = min(self._measuring_since, row.due_time or math.inf)
            self._done += record.last

    def tick(self) -> None:
        now, terminal, load = time.time(), self._terminal, self._load
        if terminal.quiet or now - self._drawn < (_REDRAW if terminal.live else _PLAIN_EVERY):
            return
        self._drawn = now
        elapsed = max(now - (self._measuring_since if self._tally.ended else self._began), 1e-3)
        text = "  ".join(self._parts(now, elapsed))
        if not terminal.live:
            terminal.status(f"{self._label}: {text}")
            return
        fraction = max(self._done / (load.number or math.inf), elapsed / (load.duration or math.inf))
        width = max(5, min(24, terminal.width - len(self._label) - len(text) - 6))
        terminal.draw(f"{self._label} [{'#' * round(min(fraction, 1) * width):-<{width}}] {text}")

    def _parts(self, now: float, elapsed: float) -> Iterator[str]:
        tally, number = self._tally, self._load.number
        yield f"{self._done:,}/{number:,}" if number else f"{self._done:,} done"
        yield f"{now - self._began:.0f} s"
        if self._warmup > 0 and not tally.ended:
            yield "warming up"
        if tally.failed:
            yield f"{tally.failed:,} failed"
        if tally.tokens:
            yield f"{tally.tokens / elapsed:,.0f} tok/s"
        if tally.recent_ttft is not None:
            yield f"TTFT {tally.recent_ttft * 1e3:,.0f} ms"

    def close(self) -> None:
        self._terminal.draw("")
