"""The live view: a few lines that are redrawn on a terminal, and one line now and then elsewhere."""

import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..analysis.load_names import describe_load
from ..analysis.metrics import METRICS
from ..load.messages import Pulse
from ..load.record import Record
from ..load.schedule import Replay, Schedule
from ..load.stages import edges_of
from ..store.rows import RequestRow
from .cells import about, clock, number
from .terminal import Terminal

if TYPE_CHECKING:
    from .live_slo import LiveSlo

_REDRAW, _PLAIN_EVERY = 0.25, 5.0  # seconds, on a terminal and elsewhere
_WINDOW = 5.0  # the seconds that its rates and waits cover
_BAR = 20


class Progress:
    """The sink that shows how a run is going."""

    def __init__(self, terminal: Terminal, schedule: Schedule, rate_unit: str, slos: Sequence["LiveSlo"] = ()) -> None:
        self.window = LiveWindow()
        self._terminal, self._schedule, self._slos, load = terminal, schedule, slos, schedule.load
        self._tells_its_length = load.fills and load.cools_down  # a search's probes have been told of
        self._label = describe_load(load.concurrency, load.rate, rate_unit, load.stages)
        self._rate_unit = rate_unit
        self._done = 0  # conversations, which are what the load's number counts
        self._unmeasured = self._failed_unmeasured = 0
        self._generates = True
        self._began, self._measuring_since = time.time(), math.inf
        self._drawn = self._began

    def add(self, row: RequestRow, record: Record) -> None:
        self.window.add_row(row)
        self._generates &= row.inputs is None
        for slo in self._slos:
            slo.add(row)
        if row.warmup:
            self._unmeasured += 1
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
        label, rest = self._load_at(now), [self._flow(values), self._waits(values), self._health()]
        if not terminal.live:
            terminal.status("; ".join([f"{label}: {progress}", *filter(None, rest)]))
            return
        bar = f"[{'#' * round(self._fraction(now) * _BAR):-<{_BAR}}]"
        rest[1] = f"last {_WINDOW:g} s: {rest[1] or 'no output'}"
        terminal.draw(f"{label} {bar} {progress}", *(f"  {line}" for line in rest))

    def _load_at(self, now: float) -> str:
        """Return the load in words. Of stages, it is the one that is going on."""
        if not (stages := self._schedule.load.stages):
            return self._label
        seconds = self._measured_seconds(now)
        place = min(bisect_right(edges_of(stages), seconds), len(stages))
        rate = describe_load(None, stages[place - 1].rate, self._rate_unit) if stages[place - 1].rate else "a pause"
        return f"stage {place}/{len(stages)}, {rate}" if seconds else rate

    def _measured_seconds(self, now: float) -> float:
        if (start := self._schedule.measured_from) is not None:
            return max(0.0, now - self._began - start)
        return max(0.0, now - self._measuring_since)

    def _fraction(self, now: float) -> float:
        """Return how much of the time that is measured has passed."""
        load, seconds = self._schedule.load, self._measured_seconds(now)
        if load.times:
            fraction = self._fraction_replayed(load.times, seconds)
        elif load.stages or (load.rate and not load.concurrency):
            fraction = seconds / load.seconds
        else:
            fraction = self._done / (load.number or math.inf)
        return min(1, max(fraction, seconds / (load.duration or math.inf)))

    def _fraction_replayed(self, replay: Replay, seconds: float) -> float:
        """Return how much of a trace has passed: by its own times, or by count while `--parallel` holds it back."""
        load, arrivals = self._schedule.load, replay.count * replay.laps
        start = replay.due(load.warmup)
        fraction = seconds / max(replay.due(arrivals - 1) - start, 1e-9)
        first_unsent = load.warmup + self._done + (load.concurrency or arrivals)
        if self._done and first_unsent < arrivals and replay.due(first_unsent) < start + seconds:
            return min(fraction, self._done / (arrivals - load.warmup))
        return fraction

    def _ahead(self, now: float) -> list[str]:
        if not (fraction := self._fraction(now)):
            load = self._schedule.load
            return [f"warming up ({self._unmeasured:,} done)"] if load.warmup or load.ramp_up or load.fills else []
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
        problems = [problem for of_one_slo in judged for problem in of_one_slo]
        return f"{errors}, SLO FAILING: {', '.join(problems)}" if problems else f"{errors}, SLO met so far"

    def close(self) -> None:
        self._terminal.draw()


def _percentiles(metric: str, values: Sequence[float]) -> dict[str, float]:
    ordered = sorted(values)
    places = {"p50": 0.5, "p99": 0.99, "max": 1.0} if ordered else {}
    return {f"{metric}.{stat}": ordered[round(place * (len(ordered) - 1))] for stat, place in places.items()}


class LiveWindow:
    """The last few seconds of a run that is going on, under the names of a stored run's windows."""

    def __init__(self) -> None:
        self.ended = self.failed = 0  # of the measured requests, since the run began
        self._began = time.time()
        self._pulses: deque[tuple[float, int, Pulse]] = deque()  # the receive loop appends to it
        self._rows: deque[tuple[float, str, float | None, int]] = deque()
        self._in_flight: dict[int, int] = {}
        self._tokens = self._events = 0

    @property
    def knows_tokens(self) -> bool:
        """Whether it counts tokens. Until a request has ended, an event is taken for one token."""
        return bool(self._events or self.ended)

    def add_pulse(self, worker: int, pulse: Pulse) -> None:
        self._pulses.append((time.time(), worker, pulse))

    def add_row(self, row: RequestRow) -> None:
        if not row.warmup:
            self.ended += 1
            self.failed += row.status == "failed"
        work = (row.completion_tokens or row.inputs or 0) if row.status == "ok" else 0
        if work and row.output_events:  # the pulses have had its events
            self._tokens, self._events, work = self._tokens + work, self._events + row.output_events, 0
        self._rows.append((time.time(), row.status, row.latency, work))

    def values(self, since: float) -> dict[str, float]:
        """Return the metrics of the time from `since` on, and forget what came before."""
        for entries in (self._pulses, self._rows):
            while entries and entries[0][0] < since:
                entries.popleft()
        by_worker: dict[int, list[Pulse]] = {}
        for _, worker, pulse in self._pulses.copy():
            by_worker.setdefault(worker, []).append(pulse)
            self._in_flight[worker] = pulse.in_flight
        pulses = [pulse for recent in by_worker.values() for pulse in recent]
        events = sum(sum(p.events for p in recent) / sum(p.seconds for p in recent) for recent in by_worker.values())
        seconds = max(time.time() - max(since, self._began), 1e-3)
        unstreamed = sum(work for *_, work in self._rows) / seconds
        metrics = {
            "in_flight": sum(self._in_flight.values()),
            "throughput.output_tokens": events * (self._tokens / self._events if self._events else 1) + unstreamed,
            "throughput.requests": sum(status == "ok" for _, status, *_ in self._rows) / seconds,
            "errors": sum(status == "failed" for _, status, *_ in self._rows),
            **_percentiles("ttft", [ttft for pulse in pulses for ttft in pulse.ttfts]),
            **_percentiles("itl", [gap for pulse in pulses for gap in pulse.gaps]),
            **_percentiles("latency", [latency for _, _, latency, _ in self._rows if latency is not None]),
        }
        if "itl.max" in metrics:  # the gaps are a sample, and the longest is exact
            metrics["itl.max"] = max(pulse.longest_gap or 0.0 for pulse in pulses)
        return metrics
