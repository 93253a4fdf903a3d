"""The live view: a few lines that are redrawn on a terminal, and one line now and then elsewhere."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..analysis.metrics import METRICS
from ..analysis.run import describe_load
from ..load.record import Record
from ..load.schedule import Schedule
from ..store.rows import RequestRow
from .cells import about, clock, number
from .live_window import LiveWindow
from .terminal import Terminal

if TYPE_CHECKING:
    from .live_slo import LiveSlo

_REDRAW, _PLAIN_EVERY = 0.25, 5.0
_WINDOW = 5.0
_BAR = 20


class Progress:
    def __init__(self, terminal: Terminal, schedule: Schedule, rate_unit: str, slos: Sequence["LiveSlo"] = ()) -> None:
        self.window = LiveWindow()
        self._terminal, self._schedule, self._slos, load = terminal, schedule, slos, schedule.load
        self._tells_its_length = load.fills and load.cools_down  # a search's probes have been told of
        self._label = describe_load(load.concurrency, load.rate, rate_unit)
        self._done = 0  # conversations, which are what the load's number counts
        self._failed_unmeasured = 0
        self._generates = True
        self._began, self._measuring_since = time.time(), math.inf
        self._drawn = self._began

    def add(self, row: RequestRow, record: Record) -> None:
        self.window.add_row(row)
        self._generates &= row.inputs is None
        for slo in self._slos:
            slo.add(row)
        if row.warmup:
            self._failed_unmeasured += row.status == "failed"
        else:
            self._measuring_since = min(self._measuring_since, row.due_time or math.inf)
            self._done += record.last

    def tick(self) -> None:
        now, terminal = time.time(), self._terminal
        if self._tells_its_length and (start := self._schedule.measured_from) is not None:
            self._tells_its_length, seconds = False, about(self._schedule.load.seconds)
            terminal.status(f"{self._label}: the warm-up ends after {about(start)}. Measuring takes about {seconds}.")
        if now - self._drawn < (_REDRAW if terminal.live else _PLAIN_EVERY):
            return
        self._drawn, values = now, self.window.values(now - _WINDOW)
        planned = None if self._schedule.filling else self._schedule.load.number
        done = f"{self._done:,}/{planned:,}" if planned else f"{self._done:,} done"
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
        if (start := self._schedule.measured_from) is not None:
            return max(0.0, now - self._began - start)
        return max(0.0, now - self._measuring_since)

    def _fraction(self, now: float) -> float:
        load = self._schedule.load
        if load.rate and not load.concurrency:
            return min(1, self._measured_seconds(now) / load.seconds)
        return min(
            1, max(self._done / (load.number or math.inf), self._measured_seconds(now) / (load.duration or math.inf))
        )

    def _ahead(self, now: float) -> list[str]:
        if not (fraction := self._fraction(now)):
            load = self._schedule.load
            return ["warming up"] if load.warmup or load.ramp_up or load.fills else []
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
        if self._failed_unmeasured:
            errors += f" (and {self._failed_unmeasured:,} that are not measured)"
        judged = [problems for slo in self._slos if (problems := slo.problems()) is not None]
        if not judged:
            return errors
        problems = [problem for own in judged for problem in own]
        return f"{errors}, SLO FAILING: {', '.join(problems)}" if problems else f"{errors}, SLO met so far"

    def close(self) -> None:
        self._terminal.draw()
