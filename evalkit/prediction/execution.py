"""Runs one step on the engine model. The feeder, the pacer and the stop rules are those of a real run."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import numpy as np

from evalkit_server.engine_model import Profile, Sequence

from ..analysis.rows import COLUMNS, Rows
from ..analysis.values import Floats
from ..errors import EvalkitError
from ..load.exchange import Exchange
from ..load.feeder import Feeder, Pending
from ..load.messages import Expired, Job, Report, Started
from ..load.pacer import Pacer
from ..load.record import Choice, Failure, Record
from ..plugin import Api, Request, Target, Turn
from ..run.executor import begin_order
from ..run.request_rows import add_place
from ..run.step import Step
from ..store.rows import RequestRow
from .engine import Clock, SimulatedEngine, Speed, Stream
from .server_profile import Extent
from .tokens import WORD, Sequences

MOST_REQUESTS = 200_000  # in one run
_AHEAD = 16  # jobs that wait at the pacer
TOO_LARGE = (
    f"A prediction takes up to {MOST_REQUESTS:,} requests at one load. Lower --number, --duration or the load; for a "
    "search, --max-level."
)


class _Unwritten(Api):
    """An API whose requests have no body, since nothing reads one."""

    def request(self, turn: Turn, target: Target) -> Request:
        return Request("")


class _Exchange:
    """One request on its way through an engine. It stands in for the `Exchange` that reads a socket."""

    def __init__(self, run: "SimulatedRun", record: Record, done: Callable[[Any], None]) -> None:
        self.record, self.freed = record, 0.0
        self._run, self._done = run, done

    def start(self, engine: SimulatedEngine) -> None:
        self.record.written, self._engine = self._run.clock.now, engine
        self.stream = engine.send(self._run.sequence_of(self.record), self._end)

    def start_overtime(self, seconds: float) -> None:
        """Do nothing, since a simulated reply always ends."""

    def abandon_in(self, seconds: float) -> None:
        self._run.clock.call_later(seconds, self._abandon)

    def output_times(self) -> list[float]:
        times: list[float] = self._times().tolist()
        return times

    def _times(self) -> Floats:
        return self._engine.event_times(self.stream) - (self.record.written or 0.0)

    def _abandon(self) -> None:
        if not self.record.choices:
            self._engine.cancel(self.stream)
            self.record.failure = Failure("abandoned", "abandoned by the client")
            self._end()

    def _end(self) -> None:
        record, tokens = self.record, self.stream.sequence.output_tokens
        times = self._times().tobytes()
        record.choices = [Choice(times, None, None, "length", WORD * tokens, 1, "", [], [], {}, [], None, False)]
        record.streamed, record.usage = True, {"completion": tokens}
        record.ended = self.freed = self._run.clock.now
        self._run.ended[id(record)] = self.stream
        self._done(self)


class _Pacer(Pacer):
    """The pacer, on a run's clock. Its heartbeat only opens slots and ends the run, so it can be slow."""

    _slow_heartbeat = 0.5

    def __init__(self, run: "SimulatedRun", step: Step, tell: Callable[[Report], None]) -> None:
        plan = begin_order(step, 0, 1, watched=False)
        super().__init__(plan, _Unwritten(), cast(Any, run.engines), cast(Any, self), tell, cast(Any, run.clock))
        self._run = run

    def stalls(self) -> tuple[()]:
        """Stand in for the reader, which never stalls here."""
        return ()

    def send(self, *jobs: Job) -> None:
        for job in jobs:
            self.add(job)

    def _clock(self) -> float:
        return self._run.clock.now

    def _make_exchange(self, request: Request, record: Record) -> Exchange:
        return cast(Exchange, _Exchange(self._run, record, self._finished))


class SimulatedRun:
    """One step, run to its end on an engine for each of its target's replicas. It is its stop rules' `RunView`."""

    def __init__(
        self, step: Step, profile: Profile, sequences: Sequences, run_index: int = 0, speed: Speed | None = None
    ) -> None:
        """`speed` is for an engine that is not steady."""
        self.clock, self.schedule, self.rows = Clock(), step.schedule(), list[RequestRow]()
        self.stop_reason: str | None = None
        self.ended: dict[int, Stream] = {}  # by the id of its record, which the pacer may hold back for a while
        target, replicas = step.target, range(len(step.target.network.urls))
        self.engines = [SimulatedEngine(profile, self.clock, speed) for _ in replicas]
        self._step, self._profile, self._sequences, self._longest = step, profile, sequences, 0
        self._is_paused = self._is_expired = self._may_hit = False
        self._pacer = _Pacer(self, step, self._on_report)
        targets = [target.api_target(replica) for replica in replicas]
        self._feeder = Feeder(self.schedule, step.workload.prompts(run_index), _Unwritten(), targets, [self._pacer])
        self._rules = [make(self) for make in step.stop_rules]
        self._feed()
        self._pacer.go(0.0)
        self.clock.run(lambda: self._is_expired or (not self._feeder.pending and self._feeder.finished))
        self.rows.sort(key=attrgetter("seq"))

    @property
    def planned_requests(self) -> int | None:
        return None if self._feeder.has_conversations else self.schedule.load.number

    def has_in_flight(self, due_before: float) -> bool:
        return self._feeder.has_in_flight(due_before)

    @property
    def extent(self) -> Extent:
        """The most that any one engine was given."""
        sequences, tokens = (max(map(attrgetter(name), self.engines)) for name in ("most_sequences", "most_tokens"))
        return Extent(sequences, tokens, self._longest)

    def sequence_of(self, record: Record) -> Sequence:
        """Return the sequence of a request that has just been announced."""
        job, workload = self._feeder.pending[record.job], self._step.workload
        turn = (job.sub_agents[record.agent] if record.agent else job).turn.whole
        ahead = self._feeder.pending.values() if record.job < _AHEAD else [job]
        self._may_hit = self._may_hit or any(map(_may_share, ahead))
        counter = workload.class_counters.get(turn.traffic_class or "", workload.counter)
        sequence = self._sequences.of(turn, counter, with_keys=self._may_hit and self._profile.prefix_cache)
        self._longest = max(self._longest, sequence.prompt_tokens + sequence.output_tokens)
        if (most := self._profile.longest_request) and self._longest > most:
            raise EvalkitError(
                f"A request has {sequence.prompt_tokens:,} tokens in and {sequence.output_tokens:,} out, and the "
                f"profiled server takes at most {most:,} together. Shorten them (a trace by --input-scale and "
                "--output-scale), or profile a server with a longer context."
            )
        return sequence

    def _feed(self, is_resumed: bool = False) -> None:
        self._is_paused &= not is_resumed
        if not self._is_paused and (until := self._feeder.fill(_AHEAD)) is not None:
            self._is_paused = True
            self.clock.call_later(max(0.0, until - self.clock.now), self._feed, True)

    def _on_report(self, report: Report) -> None:
        match report:
            case Started():
                self._feeder.started(report)
                self.clock.call_soon(self._feed)
            case Record():
                self._on_record(report)
            case Expired():
                self._is_expired = True

    def _on_record(self, record: Record) -> None:
        self.rows.append(row := _row(self._feeder.take(record), record, self.ended.pop(id(record))))
        if len(self.rows) > MOST_REQUESTS:
            raise EvalkitError(TOO_LARGE)
        for rule in self._rules:
            if (reason := rule.observe(row)) and not self.stop_reason:
                self.stop_reason = reason.text
                self._pacer.drain()


def _may_share(job: Pending) -> bool:
    """Return whether a prompt may open as another does. Random ones share nothing unless their dataset says so."""
    opening = job.prompt.turns[0]
    return bool(opening.shared_tokens or not opening.tokens or job.prompt.script.may_continue)


def as_rows(rows: list[RequestRow]) -> Rows:
    """Return requests as a summary reads them."""
    return Rows.of(len(rows), [list(map(attrgetter(*COLUMNS), rows))] if rows else [])


def _row(sent: Pending, record: Record, stream: Stream) -> RequestRow:
    times, turn, sequence = np.frombuffer(record.choices[0].times), sent.turn.whole, stream.sequence
    gaps, tokens, cached = times[1:] - times[:-1], sequence.output_tokens, sequence.cached_tokens or 0
    row = RequestRow(
        status="abandoned" if record.failure else "ok",
        sitting=0,
        model=turn.model,
        label=turn.label,
        traffic_class=turn.traffic_class,
        sub_agent=turn.sub_agent,
        abandon_after=turn.abandon_after,
        prompt_tokens=sequence.prompt_tokens,
        prompt_token_source="usage",
        cached_tokens=cached,
        shared_tokens=max(cached, turn.shared_tokens),
        output_events=len(times),
        inter_token_latencies=gaps.astype("<f4").tobytes(),
        ttft=float(times[0]) if len(times) else None,
        max_itl=float(gaps.max()) if len(gaps) else None,
    )
    add_place(row, sent, record)
    if not record.failure:
        row.latency, row.time_to_answer, row.queue_time = float(times[-1]), row.ttft, stream.queue_time
        row.tpot = float(times[-1] - times[0]) / (tokens - 1) if len(gaps) else None
        row.completion_tokens, row.token_source, row.output_characters = tokens, "usage", len(WORD) * tokens
        row.finish_reason, row.buffered = "length", False
    return row
