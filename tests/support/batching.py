"""Servers that batch, in simulated time. The real planners, schedule, pacer, stop rules and summaries run on them.

Only the sockets are left out, so an hour of load takes a second or two.
"""

import heapq
from array import array
from dataclasses import dataclass, replace
from itertools import count
from operator import attrgetter
from random import Random
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from evalkit.analysis.rows import COLUMNS, Rows
from evalkit.analysis.run_data import RunData
from evalkit.analysis.summary import summarize
from evalkit.config.settings import PerfSettings
from evalkit.load import pacer
from evalkit.load.messages import Begin, Expired, Job, Started
from evalkit.load.record import Choice, Record
from evalkit.load.schedule import Pause
from evalkit.run.loads import listed_loads
from evalkit.run.planners import choose_planner
from evalkit.run.planners.base import CutShort
from evalkit.store.rows import RequestRow, RunRow
from evalkit_server.engine_model import Profile, Scheduler, Sequence
from tests.support.simulated import pattern

SLO = ["ttft<=1s", "tpot<=80ms"]
_NETWORK = 0.0005  # seconds, so that a slot's next request misses the step that begins as its last one ends
_AHEAD = 64  # jobs that wait at the pacer
_VALUES = attrgetter(*COLUMNS)


@dataclass(frozen=True)
class Server:
    """An engine with its workload, whose lengths are uniform in these ranges."""

    profile: Profile
    inputs: tuple[int, int]
    outputs: tuple[int, int]

    def changed(self, **costs):
        return replace(self, profile=msgspec.structs.replace(self.profile, **costs))

    def slower(self, factor):
        costs = ("step_ms", "ms_per_sequence", "ms_per_context_token", "ms_per_prefill_token")
        return self.changed(**{name: factor * getattr(self.profile, name) for name in costs})

    def sequence(self, random):
        return Sequence(random.randint(*self.inputs), random.randint(*self.outputs))


def _profile(step, sequence, context, prefill, **limits):
    return Profile(
        step_ms=step, ms_per_sequence=sequence, ms_per_context_token=context, ms_per_prefill_token=prefill, **limits
    )


A = Server(_profile(30, 0.3, 0, 0.1, prefill_chunk=512, max_sequences=32), (100, 900), (100, 200))
K = Server(_profile(30, 0.3, 0, 0.1, prefill_chunk=512, kv_tokens=12_000), (50, 250), (100, 250))
G = Server(_profile(10, 0.05, 0.0002, 0.05), (200, 1000), (200, 400))
D = Server(_profile(30, 0.15, 0, 0.15), (512, 512), (64, 64))


def long_run(server, rate=None, concurrency=None, requests=25_000, seed=0):
    """The truth, from the scheduler alone: each request's TTFT and TPOT, and the requests that ended in a second.

    The first and last tenths are left out.
    """
    scheduler, random = Scheduler(server.profile), Random(f"truth {seed}")
    now, due, arrived, first, ended = 0.0, 0.0, {}, {}, []
    while len(ended) < requests:
        if rate:
            now = max(now, due) if scheduler.is_idle else now
            while due <= now:
                scheduler.add(sequence := server.sequence(random))
                arrived[sequence], due = due, due + random.expovariate(rate)
        step = scheduler.step()
        # A closed loop's requests arrive just after the next step has begun. Its slots open over one reply.
        opened = concurrency and min(concurrency, 1 + concurrency * scheduler.steps // server.outputs[0])
        while concurrency and len(arrived) < opened:
            scheduler.add(sequence := server.sequence(random))
            arrived[sequence] = now
        now += step.seconds
        for sequence in step.started:
            first.setdefault(sequence, now)
        for sequence in step.finished:
            began = first.pop(sequence)
            ended.append((began - arrived.pop(sequence), (now - began) / (sequence.output_tokens - 1), now))
    ttft, tpot, ends = np.array(ended[requests // 10 : -requests // 10]).T
    return SimpleNamespace(ttft=ttft, tpot=tpot, throughput=(len(ends) - 1) / np.ptp(ends))


def attainment(server, rate, requests=25_000, seed=0):
    """Of `SLO`, in the long run."""
    truth = long_run(server, rate, requests=requests, seed=seed)
    return float(((truth.ttft <= 1) & (truth.tpot <= 0.08)).mean())


class _Exchange:
    def __init__(self, world, record, finished):
        self.world, self.record, self.finished, self.headers = world, record, finished, {}
        self.steps = []  # [first, end) of each stretch in which it got tokens; the last may be open

    def start(self, _):
        self.record.written = self.world.now
        self.world.call_later(_NETWORK, self.world.submit, self)

    def start_overtime(self, _):
        pass

    def output_times(self):
        ends = self.world.step_ends
        tokens = np.concatenate([[], *(ends[first:end] for first, end in self.steps)])
        size, is_whole = self.world.server.profile.tokens_per_chunk, self.record.choices
        last = tokens[-1:] if is_whole and (len(tokens) - 1) % size else []
        return np.append(tokens[::size], last) - self.record.written


class _Run:
    """One step: the pacer's event loop, the server, and the executor's part."""

    def __init__(self, step, server, lengths, speed):
        self.now, self.server, self.rows, self.step_ends = 0.0, server, [], array("d")
        self.stop_reason, self.schedule = None, step.schedule()
        self._lengths, self._speed, self._scheduler = lengths, speed, Scheduler(server.profile)
        self._timers, self._order, self._exchanges, self._sequences = [], count(), {}, {}
        self._arrivals, self._jobs, self._waiting, self._open = iter(self.schedule), count(), 0, 0
        self._is_stepping = self._is_paused = self._is_fed = self._is_expired = False
        self._rules, load = [make(self) for make in step.stop_rules], step.load
        ramp_up = 0.0 if load.rate else load.ramp_up
        plan = Begin(None, {}, None, 0, load.concurrency, load.duration, ramp_up, load.staggered, load.cooldown, 0)
        own = {"perf_counter": lambda: self.now, "asyncio": SimpleNamespace(get_running_loop=lambda: self)}
        own["Exchange"] = lambda api, network, request, record, origin, finished: _Exchange(self, record, finished)
        with mock.patch.multiple(pacer, _SLOW_HEARTBEAT=0.5, **own):
            self._pacer = pacer.Pacer(plan, None, [None], SimpleNamespace(stalls=tuple), self._report)
            self._feed()
            self._pacer.go(0.0)
            while not (self._is_expired or (self._is_fed and not self._open)):
                self.now, _, timer = heapq.heappop(self._timers)
                timer.call(*timer.arguments)

    @property
    def planned_requests(self):
        return self.schedule.load.number

    def call_later(self, delay, function, *arguments):
        heapq.heappush(self._timers, (self.now + delay, next(self._order), timer := _Timer(function, arguments)))
        return timer

    def call_soon(self, function):
        return self.call_later(0, function)

    def _feed(self, resumed=False):
        self._is_paused &= not resumed
        while not (self._is_paused or self._is_fed or self._waiting >= _AHEAD):
            if (arrival := next(self._arrivals, None)) is None:
                self._is_fed = True
            elif isinstance(arrival, Pause):
                self._is_paused = True
                self.call_later(max(0.0, arrival.until - self.now), self._feed, True)
            else:
                self._waiting, self._open = self._waiting + 1, self._open + 1
                self._sequences[job := next(self._jobs)] = self.server.sequence(self._lengths)
                self._pacer.add(Job(job, None, 0, arrival.warmup, arrival.due, deadline=arrival.deadline))

    def _report(self, report):
        filling = self.schedule.filling
        if isinstance(report, Started):
            self._waiting -= 1
            self.call_soon(self._feed)
            if filling:
                filling.started(report)
        elif isinstance(report, Record):
            self._open -= 1
            if filling:
                filling.ended(report)
            self.rows.append(row := self._row(report))
            if not self.stop_reason and (reason := next(filter(None, (own.observe(row) for own in self._rules)), None)):
                self.stop_reason = reason.text
                self._pacer.drain()
        self._is_expired |= isinstance(report, Expired)

    def _row(self, record):
        times, sequence = np.frombuffer(record.choices[0].times), self._sequences.pop(record.job)
        gaps, tokens = np.diff(times), sequence.output_tokens
        return RequestRow(
            seq=record.job,
            status="ok",
            warmup=record.warmup,
            due_time=record.due,
            start_time=record.written,
            end_time=record.ended,
            send_delay=record.written - record.due,
            slot_wait=record.slot_wait,
            connect_time=0.0,
            ttft=times[0],
            latency=times[-1],
            tpot=gaps.sum() / (tokens - 1) if len(gaps) else None,
            max_itl=gaps.max() if len(gaps) else None,
            inter_token_latencies=gaps.astype("<f4").tobytes(),
            output_events=len(times),
            output_characters=4 * tokens,
            prompt_tokens=sequence.prompt_tokens,
            completion_tokens=tokens,
            token_source="usage",
            prompt_token_source="usage",
            finish_reason="length",
            buffered=False,
        )

    def submit(self, exchange):
        self._exchanges[sequence := self._sequences[exchange.record.job]] = exchange
        self._scheduler.add(sequence)
        if not self._is_stepping:
            self._begin_step()

    def _begin_step(self):
        self._is_stepping = not self._scheduler.is_idle
        if self._is_stepping:
            step = self._scheduler.step()
            self.call_later(step.seconds * self._speed(self.now), self._end_step, step)

    def _end_step(self, step):
        index = len(self.step_ends)
        self.step_ends.append(self.now)
        for sequence in step.preempted:
            if (steps := self._exchanges[sequence].steps) and steps[-1][1] is None:
                steps[-1][1] = index
        for sequence in step.started:
            self._exchanges[sequence].steps.append([index, None])
        for sequence in step.finished:
            exchange = self._exchanges.pop(sequence)
            record, exchange.steps[-1][1] = exchange.record, index + 1
            record.choices = [Choice(b"", None, None, "length", "", 0, "", [], [], {}, [], None, False)]
            record.choices[0].times = exchange.output_times().tobytes()
            record.ended = exchange.freed = self.now
            record.streamed, record.usage = True, {"completion": sequence.output_tokens}
            exchange.finished(exchange)
        self._begin_step()


class _Timer:
    __slots__ = ("arguments", "call")

    def __init__(self, call, arguments):
        self.call, self.arguments = call, arguments

    def cancel(self):
        self.call, self.arguments = tuple, ()


class Bench:
    """Follows planners as the runner does. `speed(time)` is a factor on every step, for a machine that drifts."""

    def __init__(self, seed=0, speed=lambda _: 1.0):
        self.seed, self.now, self.data, self._speed = seed, 0.0, {}, speed
        self._rows, self._lengths, self._commands = {}, {}, count(1)

    def steps(self, settings):
        return [pattern(load, index, self.seed) for index, load in enumerate(listed_loads(settings))]

    def perf(self, server, **options):
        """Returns the runs' data, and the planner's conclusion."""
        settings = PerfSettings.build(options)
        planner = choose_planner(settings, self.steps(settings), lambda _: None)
        return self.follow(planner, lambda _: server, {"slo": settings.slo_texts})

    def follow(self, planner, server_of, config):
        command, ids = next(self._commands), {}
        try:
            step = next(planner)
            while True:
                run = self._execute(step, server_of(step), command, config)
                ids[run.id] = None
                step = planner.send(run)
        except StopIteration as end:
            return [self.data[run_id] for run_id in ids], end.value
        except CutShort:
            return [self.data[run_id] for run_id in ids], None

    def _execute(self, step, server, command, config):
        run_id, began = step.continues.id if step.continues else len(self.data) + 1, self.now
        lengths = self._lengths.setdefault(run_id, Random(f"{self.seed} lengths"))  # every run draws the same
        done = _Run(step, server, lengths, lambda at: self._speed(began + at))
        self.now += done.now + 0.2
        rows = self._rows.setdefault(run_id, [])
        sitting, first_seq = (rows[-1].sitting + 1, len(rows)) if rows else (0, 0)
        for seq, row in enumerate(sorted(done.rows, key=attrgetter("seq")), first_seq):
            row.seq, row.sitting = seq, sitting
            row.due_time, row.start_time, row.end_time = (
                began + at for at in (row.due_time, row.start_time, row.end_time)
            )
            rows.append(row)
        place = {"id": run_id, "invocation_id": command, "step": step.index, "repeat": step.repeat, "started_at": began}
        load = {"concurrency": step.load.concurrency, "rate": step.load.rate, "stop_reason": done.stop_reason}
        run = RunRow(
            kind="perf", status="complete", clock="kernel", url="http://server", config=config, **place, **load
        )
        table = Rows.of(len(rows), [list(map(_VALUES, rows))])
        self.data[run_id] = RunData(summarize(run, table), table, config)
        return self.data[run_id].run
