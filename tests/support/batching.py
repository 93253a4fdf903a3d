"""Servers that batch, in simulated time. The real planners, schedule, pacer, stop rules and summaries run on them.

Only the sockets are left out, so an hour of load takes a second or two.
"""

from dataclasses import dataclass, replace
from itertools import count
from random import Random
from types import SimpleNamespace

import msgspec
import numpy as np

from evalkit.analysis.run_data import RunData
from evalkit.analysis.summary import summarize
from evalkit.commands.profile.measure import fitted_profile
from evalkit.commands.profile.plan import Budget, Profiler
from evalkit.config.settings import PerfSettings
from evalkit.load.conversation import PlannedTurns
from evalkit.load.feeder import Prompt
from evalkit.load.messages import Network
from evalkit.plugin import Target, Turn
from evalkit.prediction.execution import SimulatedRun, as_rows
from evalkit.prediction.tokens import Sequences
from evalkit.run.loads import listed_loads
from evalkit.run.planners import choose_planner
from evalkit.run.planners.base import CutShort
from evalkit.store.rows import RunRow
from evalkit.workload.base import Workload
from evalkit.workload.token_counter import TokenCounter
from evalkit_plugins.apis.openai import OpenAI
from evalkit_server.engine_model import Profile, Scheduler, Sequence
from tests.support.simulated import pattern, unexplained

SLO = ["ttft<=1s", "tpot<=80ms"]
USUAL_BUDGET = Budget(300, 5_000_000, 1280)


@dataclass(frozen=True, eq=False)
class Server:
    """An engine with its workload, whose lengths are uniform in these ranges."""

    profile: Profile
    inputs: tuple[int, int]
    outputs: tuple[int, int]

    def changed(self, **costs):
        return replace(self, profile=msgspec.structs.replace(self.profile, **costs))

    def slower(self, factor):
        return replace(self, profile=self.profile.slower(factor))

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


class _Lengths(Workload):
    """A server's workload, as prompts that have only a length."""

    counter = TokenCounter(None, chat=True)
    counter.is_sent = False  # so a profile's prompts are not drawn word by word

    def __init__(self, server, random, facts):
        self.server, self.random, self.facts = server, random, facts

    def prompts(self, run_index):
        while sequence := self.server.sequence(self.random):
            yield Prompt(PlannedTurns([Turn("", sequence.output_tokens, sequence.prompt_tokens)]))


def target(replicas=1, context_length=None):
    """A target that no request reaches."""
    network, asked = Network(("http://server",) * replicas, "direct"), Target("/v1", "model")
    return SimpleNamespace(network=network, api=OpenAI(), api_target=lambda _=0: asked, context_length=context_length)


class Bench:
    """Follows planners as the runner does. `speed(time)` is a factor on every step, for a machine that drifts."""

    tells_cached_tokens = False  # few servers do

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

    @unexplained()
    def profile(self, engine, budget=USUAL_BUDGET):
        """Returns the profile that `evalkit profile` makes of an engine."""
        step = replace(pattern(), target=target(context_length=engine.longest_request))
        step.workload.counter = _Lengths.counter
        profiler = Profiler(step, budget, lambda run: self.data[run.id].rows)
        runs, _ = self.follow(profiler.plan(), lambda _: Server(engine, (), ()), {})
        return fitted_profile(profiler, step, [stored.run for stored in runs])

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
        if step.target is None:  # a pattern, which has no prompts of its own
            step = replace(step, target=target(), workload=_Lengths(server, lengths, step.workload.facts))
        done = SimulatedRun(step, server.profile, Sequences(), run_id, lambda at: self._speed(began + at))
        self.now += done.clock.now + 0.2
        rows = self._rows.setdefault(run_id, [])
        sitting, first_seq = (rows[-1].sitting + 1, len(rows)) if rows else (0, 0)
        for seq, row in enumerate(done.rows, first_seq):
            row.seq, row.sitting = seq, sitting
            row.queue_time, row.cached_tokens = None, row.cached_tokens if self.tells_cached_tokens else None
            row.due_time, row.start_time, row.end_time = (
                began + at for at in (row.due_time, row.start_time, row.end_time)
            )
            rows.append(row)
        place = {"id": run_id, "invocation_id": command, "step": step.index, "repeat": step.repeat, "started_at": began}
        load = {"concurrency": step.load.concurrency, "rate": step.load.rate, "stop_reason": done.stop_reason}
        config = config | {"stages": list(map(str, step.load.stages))} if step.load.stages else config
        run = RunRow(
            kind="perf", status="complete", clock="kernel", url="http://server", config=config, **place, **load
        )
        table = as_rows(rows)
        self.data[run_id] = RunData(summarize(run, table), table, config)
        return self.data[run_id].run
