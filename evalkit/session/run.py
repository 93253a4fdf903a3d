"""One run: keeps the workers fed, turns their reports into rows, and decides when it is over."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import msgspec

from .. import registry
from ..config import Config
from ..eval_settings import EvalSettings
from ..load import messages, pool
from ..load.feeder import Feeder
from ..load.level import Level, share_of
from ..load.messages import Begin, Crashed, Drain, Expired, Go, Network, Ready, Stall, Started, Stop, Stopped
from ..record import Failure, Record
from ..report.progress import Progress
from ..store.writer import Writer
from ..workload.source import Prompt
from .request_rows import RowMaker
from .signals import Signals
from .stops import Failures, Hopeless

_TICK = 0.02  # reports are read in batches, which costs less than waking for each
_STOP_SECONDS = 10
_MOST_AHEAD_CONNECTIONS = 1024


@dataclass
class Outcome:
    status: str = "complete"
    reason: str | None = None


def begin_order(config: Config, network: Network, level: Level, stagger: int, index: int, count: int) -> Begin:
    retries = config.settings.retries if isinstance(config.settings, EvalSettings) else None
    slots = share_of(level.parallel, index, count) if level.parallel else None
    wanted = [math.ceil((level.number + level.warmup) / count)] if level.number and not level.ramp_up else []
    if level.peak_rate:  # a second's worth; a busier server will need more, opened as requests fall due
        wanted += [math.ceil(1.1 * level.peak_rate / count) + 1, _MOST_AHEAD_CONNECTIONS]
    return Begin(
        api=registry.address(type(config.api)),
        api_options=config.api.changed(),
        network=msgspec.structs.replace(network, resend=retries is None),  # an eval stores each attempt
        connections=min([*wanted, slots] if slots else wanted),
        slots=slots,
        duration=level.duration,
        ramp_up=0.0 if level.rate else level.ramp_up,  # an open loop's ramp is in its schedule
        stagger=stagger if level.staggered else 0,
        retries=retries or 0,
        built_up=level.ramp_up + level.build_up,
    )


class Execution:
    def __init__(self, links: Sequence[pool.Link], feeder: Feeder[Prompt], signals: Signals) -> None:
        self.outcome = Outcome()
        self._links, self._feeder, self._signals = links, feeder, signals
        self._waiting_for = set(links)
        self._busy: dict[pool.Link, float | None] = {}
        self._origin = 0.0
        self._on_record: Callable[[Record], None] = lambda _: None
        self._on_stall: Callable[[pool.Link, Stall], None] = lambda *_: None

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
        while not (self._feeder.primed or self._must_stop()):
            self._receive(_TICK / 4)
        self._tell_all(messages.Connect())
        while self._waiting_for and not self._must_stop():
            self._receive(_TICK)

    def run(
        self,
        maker: Callable[[float], RowMaker],
        writer: Writer,
        keep: Callable[[dict[str, Any], Record], None],
        progress: Progress,
        failures: Failures,
        hopeless: Hopeless | None,
    ) -> None:
        # Other machines need a moment to hear of the start.
        lead = max(0.002 + 20 * link.clock_error for link in self._links)
        self._origin, unix_origin = perf_counter() + lead, time.time() + lead
        rows = maker(unix_origin)

        def on_record(record: Record) -> None:
            row = rows.row(self._feeder.take(record), record)
            if record.last or not record.failure:  # an attempt that is tried again decides nothing
                failures.add(row)
            progress.add(row, record.last)
            if hopeless and hopeless.add(row) and not self.outcome.reason:
                self.outcome.reason = "ended early: too many requests had missed the SLO"
                self._tell_all(Drain())
            keep(row, record)

        self._on_record = on_record
        self._on_stall = lambda link, stall: writer.add_stall(
            {"worker": link.index, "time": unix_origin + stall.at, "seconds": stall.seconds}
        )
        self._waiting_for = set(self._links)
        if not self._must_stop():
            for link in self._links:
                link.send(Go(self._origin + link.clock_offset))
        while self._waiting_for and not (self._must_stop() or self._feeder.finished):
            time.sleep(_TICK)
            self._receive(0.2)
            progress.draw()
            if writer.error:
                self.abort(f"the database takes no more rows ({writer.error})")
            self._check_failures(failures, unix_origin, final=False)
        self._check_failures(failures, unix_origin, final=True)
        self._stop()

    def abort(self, reason: str) -> None:
        if self.outcome.status == "complete":
            self.outcome = Outcome("aborted", reason)

    def _check_failures(self, failures: Failures, unix_origin: float, final: bool) -> None:
        gone = failures.server_gone(final)
        if gone:
            # A server that has held a stream all through the streak is alive, and merely refuses new connections.
            began = failures.streak_began - unix_origin
            if any(due < began + 0.05 for due in self._feeder.started_dues()):
                gone = None
        if reason := gone or failures.too_many(final):
            self.abort(reason)

    def _must_stop(self) -> bool:
        if self._signals.received and self.outcome.status == "complete":
            self.outcome = Outcome("interrupted")
        if self._feeder.error:
            self.abort(str(self._feeder.error))
        return self.outcome.status != "complete"

    def _tell_all(self, order: messages.Order) -> None:
        for link in self._links:
            link.send(order)

    def _receive(self, timeout: float) -> None:
        for link, report in pool.poll(self._links, timeout):
            match report:
                case Record():
                    self._on_record(report)
                case Started():
                    self._feeder.started(report)
                case Stall():
                    self._on_stall(link, report)
                case Ready():
                    link.host = report.host
                    self._waiting_for.discard(link)
                case Expired():
                    self._tell_all(Drain())  # a worker that has had no measured request has no deadline
                    self._waiting_for.discard(link)
                case Stopped():
                    self._busy[link] = report.busy
                case Crashed():
                    self.abort(f"worker {link.index} died: {report.message}")

    def _stop(self) -> None:
        self._feeder.stop(wait=self.outcome.status == "complete")
        self._tell_all(Stop())
        deadline = perf_counter() + _STOP_SECONDS
        while any(link.alive and link not in self._busy for link in self._links) and perf_counter() < deadline:
            self._receive(_TICK)
        lost = Failure("cancelled", "its worker died")
        for pending in list(self._feeder.pending.values()):
            if notice := pending.started:
                ended = perf_counter() - self._origin
                self._on_record(
                    Record(
                        notice.job,
                        notice.warmup,
                        notice.due,
                        ended,
                        failure=lost,
                        turn=notice.turn,
                        attempt=notice.attempt,
                    )
                )
