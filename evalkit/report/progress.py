"""The live view: a few lines that are redrawn on a terminal, and one line now and then elsewhere."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..analysis.metrics import METRICS
from ..analysis.run import describe_load
from ..load.record import Record
from ..load.schedule import Load
from ..store.rows import RequestRow
from .cells import clock, number
from .live_window import LiveWindow
from .terminal import Terminal

if TYPE_CHECKING:
    from .live_slo import LiveSlo

_REDRAW, _PLAIN_EVERY = 0.25, 5.0
_WINDOW = 5.0
_BAR = 20


class Progress:
    def __init__(self, terminal: Terminal, load: Load, rate_unit: str, slos: Sequence["LiveSlo"] = ()) -> None:
        self.window = LiveWindow()
        self._terminal, self._load, self._slos = terminal, load, slos
        self._label = describe_load(load.concurrency, load.rate, rate_unit)
        self._done = 0  # conversations, which are what the load's number counts
        self._warmup = math.inf if load.build_up or load.ramp_up else load.warmup
        self._generates = True
        self._began, self._measuring_since = time.time(), math.inf
        self._drawn = self._began

    def add(self, row: RequestRow, record: Record) -> None:
        self.window.add_row(row)
        self._generates &= row.inputs is None
        for slo in self._slos:
            slo.add(row)
        if row.warmup:
            self._warmup -= 1
        else:
            self._measuring_since = min(self._measuring_since, row.due_time or math.inf)
            self._done += record.last

    def tick(self) -> None:
        now, terminal = time.time(), self._terminal
        if now - self._drawn < (_REDRAW if terminal.live else _PLAIN_EVERY):
            return
        self._drawn, values = now, self.window.values(now - _WINDOW)
        done = f"{self._done:,}/{self._load.number:,}" if self._load.number else f"{self._done:,} done"
        progress = ", ".join([done, clock(now - self._began), *self._ahead(now)])
        rest = [self._flow(values), self._waits(values), self._health()]
        if not terminal.live:
            terminal.status("; ".join([f"{self._label}: {progress}", *filter(None, rest)]))
            return
        width = max(5, min(_BAR, terminal.width - len(self._label) - len(progress) - 5))
        bar = f"[{'#' * round(self._fraction(now) * width):-<{width}}]"
        rest[1] = f"last {_WINDOW:g} s: {rest[1] or 'no output'}"
        terminal.draw(f"{self._label} {bar} {progress}", *(f"  {line}" for line in rest))

    def _measured_seconds(self, now: float) -> float:
        if self._measuring_since < math.inf:
            return now - self._measuring_since
        return 0.0 if self._warmup > 0 else now - self._began

    def _fraction(self, now: float) -> float:
        load = self._load
        return min(
            1, max(self._done / (load.number or math.inf), self._measured_seconds(now) / (load.duration or math.inf))
        )

    def _ahead(self, now: float) -> list[str]:
        if self._warmup > 0 and not self.window.ended:
            return ["warming up"]
        if not (fraction := self._fraction(now)):
            return []
        return [f"{clock(self._measured_seconds(now) * (1 / fraction - 1))} left" if fraction < 1 else "finishing"]

    def _flow(self, values: Mapping[str, float]) -> str:
        output = f"{number(values['throughput.output_tokens'])} {'tokens' if self._generates else 'inputs'}/s"
        if not self.window.knows_tokens:
            output = f"about {output}"
        return f"{values['in_flight']:,} in flight, {output}, {number(values['throughput.requests'])} requests/s"

    def _waits(self, values: Mapping[str, float]) -> str:
        shown = [metric for metric in ("ttft", "itl") if f"{metric}.p50" in values] or ["latency"]
        parts = []
        for name in shown:
            if f"{name}.p50" in values:
                median, tail = (number(values[f"{name}.{stat}"], 1e3) for stat in ("p50", "p99"))
                parts.append(f"{METRICS[name].label} p50 {median}, p99 {tail} ms")
        return "; ".join(parts)

    def _health(self) -> str:
        errors = f"{self.window.failed:,} failed"
        judged = [problems for slo in self._slos if (problems := slo.problems()) is not None]
        if not judged:
            return errors
        problems = [problem for own in judged for problem in own]
        return f"{errors}, SLO FAILING: {', '.join(problems)}" if problems else f"{errors}, SLO met so far"

    def close(self) -> None:
        self._terminal.draw()
