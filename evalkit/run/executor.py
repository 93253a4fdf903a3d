"""Runs one step: keeps the workers fed, turns their reports into rows, and decides when it is over.

The receive loop has a thread of its own. Sinks run in the caller's thread, where a plugin may use signals.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import msgspec

from ..load import messages, pool
from ..load.feeder import Feeder
from ..load.messages import Begin, Crashed, Drain, Expired, Go, Pulse, Ready, Stall, Started, Stop, Stopped
from ..load.record import Failure, Record
from ..load.schedule import part_of
from ..load.threads import give_way, in_background
from ..plugin import registry
from ..report.progress import Progress
from ..store.rows import RequestRow, StallRow
from ..tracking.trackers import LiveSeries
from .request_rows import RowMaker
from .sinks import Sink, StoreSink
from .step import Step
from .stop_rules.base import StopReason, StopRule

_TICK = 0.02
_BATCH_SECONDS, _LARGE_BATCH = 0.1, 100  # reports are read in batches, which costs less than waking for each
_SINK_TICK = 0.1
_STOP_SECONDS = 10
_MOST_AHEAD_CONNECTIONS = 1024

Watcher = Progress | LiveSeries  # the sinks that show a run while it goes on


def begin_order(step: Step, index: int, count: int, watched: bool) -> Begin:
    """Return the order that prepares worker `index` of `count` for a step."""
    load, target = step.load, step.target
    slots = part_of(load.concurrency, index, count) if load.concurrency else None
    wanted = [slots] if slots else []  # each is a limit on the connections to open ahead
    if load.number and not (load.ramp_up or load.fills):
        wanted.append(math.ceil((load.number + load.warmup) / count))
    if load.peak_rate:  # enough for one second of arrivals; more are opened when they are needed
        wanted += [math.ceil(1.1 * load.peak_rate / count) + 1, _MOST_AHEAD_CONNECTIONS]
    return Begin(
        api=registry.address(type(target.api)),
        api_options=target.api.changed(),
        network=msgspec.structs.replace(target.network, resend=load.retries is None),
        connections=min(wanted),
        slots=slots,
        duration=load.duration,
        ramp_up=0.0 if load.rate else load.ramp_up,  # an open loop's ramp is in its schedule
        staggered=load.staggered,
        cooldown=part_of(load.cooldown, index, count),
        retries=load.retries or 0,
        pulses=watched,
    )


class Executor(AbstractContextManager["Executor"]):
    """Runs one step on some workers. It is also the `RunView` of the step's stop rules."""

    def __init__(
        self, step: Step, links: Sequence[pool.Link], run_index: int, interrupted: Callable[[], bool], watched: bool
    ) -> None:
        """Workers send pulses only if the run is `watched`."""
        self.status = "complete"  # until it is interrupted or aborted
        self.stop_reason: str | None = None
        self.clock: str | None = None  # that timed the replies; a sandbox may have no timestamps though it is Linux
        self._step, self._links, self._interrupted = step, links, interrupted
        for index, link in enumerate(links):
            link.send(begin_order(step, index, len(links), watched))
        target, workload = step.target, step.workload
        replicas = [target.api_target(replica) for replica in range(len(target.network.urls))]
        self.schedule = step.schedule()
        self.feeder = Feeder(self.schedule, workload.prompts(run_index), target.api, replicas, links)
        self.feeder.start()
        self._waiting_for = set(links)
        self._busy: dict[pool.Link, float | None] = {}
        self._origin = self._unix_origin = 0.0
        self._rules: list[StopRule] = []
        self._finished: deque[tuple[RequestRow, Record]] = deque()  # on their way to the sinks
        self._exited = False

    def __exit__(self, *_: object) -> None:
        self._exited = True
        self.feeder.stop(wait=False)

    @property
    def planned_requests(self) -> int | None:
        return None if self.feeder.has_conversations else self.schedule.load.number

    def has_in_flight(self, due_before: float) -> bool:
        return self.feeder.has_in_flight(due_before - self._unix_origin)

    @property
    def undelivered(self) -> int:
        """The number of rows that no sink has had yet."""
        return len(self._finished)

    @property
    def reader(self) -> str | None:
        """The socket reader in use. It is "python" if any worker had to fall back to that."""
        readers = {link.reader for link in self._links if link.reader}
        return "python" if "python" in readers else next(iter(readers), None)

    @property
    def workers(self) -> list[dict[str, Any]]:
        return [
            {
                "host": link.host,
                "clock_offset": link.clock_offset,
                "clock_error": link.clock_error,
                "busy": self._busy.get(link),
            }
            for link in self._links
        ]

    def prepare(self) -> None:
        """Wait for the first requests, and only then connect: a server closes connections that idle."""
        while not (self.feeder.primed or self._must_stop()):
            self._receive(_TICK / 4)
        self._tell_all(messages.Connect())
        while self._waiting_for and not self._must_stop():
            self._receive(_TICK)

    def run(
        self,
        maker_of: Callable[[str | None], RowMaker],
        store_sink: StoreSink,
        watchers: Sequence[Watcher],
        on_stall: Callable[[StallRow], None],
    ) -> None:
        """Run the step, until the sinks have had every row. `maker_of` gives the row maker of a traffic class."""
        self._maker_of, self._watchers, self._on_stall = maker_of, watchers, on_stall
        self._rules = [make(self) for make in self._step.stop_rules]
        sinks: list[Sink] = [store_sink, *watchers]
        receiving = in_background(self._receive_all, "receiver")
        while not receiving.done() or self._has_work(store_sink):
            if not self._has_work(store_sink):
                wait([receiving], _SINK_TICK)
            self._deliver(sinks)
            self.tick(sinks)
        if store_sink.is_busy:
            self._must_stop()  # it was interrupted after its last reply
        receiving.result()

    def _has_work(self, store_sink: StoreSink) -> bool:
        return bool(self._finished) or (store_sink.is_busy and not self._interrupted())

    def tick(self, sinks: Sequence[Sink]) -> None:
        """Let the sinks do their periodic work, and abort the run if one has a problem."""
        for sink in sinks:
            if problem := sink.tick():
                self._abort(problem)

    def _deliver(self, sinks: Sequence[Sink]) -> None:
        until = perf_counter() + _SINK_TICK
        while self._finished and perf_counter() < until:
            for sink in sinks:
                sink.add(*self._finished[0])
            self._finished.popleft()

    def _receive_all(self) -> None:
        give_way()
        # The start lies a little ahead, so that workers on other machines get the order in time.
        lead = max(0.002 + 20 * link.clock_error for link in self._links)
        self._origin, self._unix_origin = perf_counter() + lead, time.time() + lead
        self._waiting_for, received = set(self._links), _LARGE_BATCH
        if not self._must_stop():
            for link in self._links:
                link.send(Go(self._origin + link.clock_offset))
            self.feeder.go(self._origin)
        while self._waiting_for and not (self._must_stop() or self.feeder.finished):
            # Wait longer to batch reports, except near the run's end or when so many come that the feeder would lag.
            time.sleep(_BATCH_SECONDS if received < _LARGE_BATCH < len(self.feeder.pending) else _TICK)
            received = self._receive(0.2)
        if not self._exited:
            for rule in self._rules:
                self._obey(rule.conclude())
            self._stop()

    def _on_record(self, record: Record) -> None:
        sent = self.feeder.take(record)
        if not record.failure and self.clock != "kernel":
            self.clock = "loop" if record.lag is None else "kernel"
        row = self._maker_of(sent.prompt.turns[0].traffic_class).row(sent, record, self._unix_origin)
        if record.last or record.agent or not record.failure:  # rules do not see a failed attempt that is retried
            for rule in self._rules:
                self._obey(rule.observe(row))
        self._finished.append((row, record))

    def _obey(self, reason: StopReason | None) -> None:
        if reason and reason.abort:
            self._abort(reason.text)
        elif reason and self.status == "complete" and not self.stop_reason:
            self.stop_reason = reason.text
            self._tell_all(Drain())

    def _abort(self, reason: str) -> None:
        if self.status == "complete":
            self.status, self.stop_reason = "aborted", reason

    def _must_stop(self) -> bool:
        if (self._exited or self._interrupted()) and self.status == "complete":
            self.status, self.stop_reason = "interrupted", None
        if self.feeder.error:
            self._abort(str(self.feeder.error))
        return self.status != "complete"

    def _tell_all(self, order: messages.Order) -> None:
        for link in self._links:
            link.send(order)

    def _receive(self, timeout: float) -> int:
        """Handle the reports that have come, and return how many there were."""
        reports = pool.poll(self._links, timeout)
        for link, report in reports:
            match report:
                case Record():
                    self._on_record(report)
                case Started():
                    self.feeder.started(report)
                case Stall():
                    at = self._unix_origin + report.at
                    self._on_stall(StallRow(worker=link.index, time=at, seconds=report.seconds))
                case Pulse():
                    for watcher in self._watchers:
                        watcher.window.add_pulse(link.index, report)
                case Ready():
                    link.host, link.reader = report.host, report.reader
                    self._waiting_for.discard(link)
                case Expired():
                    self._tell_all(Drain())  # a worker that has had no measured request has no deadline
                    self._waiting_for.discard(link)
                case Stopped():
                    self._busy[link] = report.busy
                case Crashed():
                    self._abort(f"worker {link.index} died: {report.message}")
        return len(reports)

    def _stop(self) -> None:
        self.feeder.stop(wait=self.status == "complete")
        self._tell_all(Stop())
        deadline = perf_counter() + _STOP_SECONDS
        while any(link.alive and link not in self._busy for link in self._links) and perf_counter() < deadline:
            self._receive(_TICK)
        for notice in self.feeder.in_flight():
            lost = Record(notice.job, notice.warmup, notice.due, ended=perf_counter() - self._origin, last=False)
            lost.turn, lost.attempt, lost.agent = notice.turn, notice.attempt, notice.agent
            lost.failure = Failure("cancelled", "its worker died")
            self._on_record(lost)
