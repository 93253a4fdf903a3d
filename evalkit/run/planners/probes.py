"""A search's probes: each is one run at one load, made long enough to judge that load."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...analysis.load_names import describe_load, rate_unit
from ...analysis.run import Run
from ...analysis.slo import Slo
from ...config.settings import PerfSettings
from ...load.schedule import SERVICE_TIMES_TO_FILL, Load
from ...report.cells import about
from ...workload.dataset import DatasetWorkload
from ..loads import load_for, replaying
from ..step import Step
from ..stop_rules.base import MakeStopRule
from .base import CannotJudge, Note, Planner

_MIN_SECONDS = 3  # of a probe at a rate
_LATENCIES, _BUILD_UPS = 8, 2  # a replay lasts at least this many times the latency, and the build-up
_TTFTS_PER_TURN = 5  # long enough for an overload of 3% to raise a conversation's waits by a tenth

_LONG_ENOUGH = 0.75  # the fraction of the needed duration at which a replay is not repeated
_MIN_REQUESTS_PER_CLASS = 5
_USUAL_PROBES = 8  # in a search, before its answer is confirmed


class ProbeSize(NamedTuple):
    """The least that a probe measures. A short burst passes at any rate, as no backlog can show."""

    requests: int = 10
    service_times: float = 3


SHORT = ProbeSize()


@dataclass(frozen=True)
class Pace:
    """The workload's timing without queueing, as the runs so far have shown it. Times are in seconds."""

    latency: float = 0.0
    build_up: float = 0.0  # until the number of requests in flight is steady
    min_ttft: float = 0.0  # the lowest TTFT
    turns: float = 1.0  # per conversation

    @property
    def seconds(self) -> float:
        """How long a replay must be measured for, after its build-up."""
        return max(_LATENCIES * self.latency, _BUILD_UPS * self.build_up, _TTFTS_PER_TURN * self.turns * self.min_ttft)

    def seen_in(self, run: Run) -> "Pace":
        """Return the pace with what this run has shown."""
        pace, conversations = self, run.conversations
        for part in run.parts:  # a slow class hides in the statistics of all
            if part.latency is None:
                continue
            # The lowest TTFT plus the decode time leaves out queueing, which would stretch the next probe.
            min_ttft = (part.ttft or part.latency).min
            latency = part.latency.p50 - (part.ttft.p50 - min_ttft if part.ttft else 0)
            build_up = part.conversations.build_up if part.conversations else latency
            pace = Pace(
                max(pace.latency, latency),
                max(pace.build_up, build_up),
                max(pace.min_ttft, min_ttft),
                conversations.turns if conversations else 1.0,
            )
        return pace


def _replay_at(first: Load, speed: float, pace: Pace, size: ProbeSize) -> Load:
    """Return the requests of the `first` probe at another speed, repeated until they last as long as a probe must."""
    assert first.times
    replay = replace(first.times, speed=speed)
    seconds = max(pace.seconds + pace.build_up, first.duration or _MIN_SECONDS)
    wanted = max(size.requests, 0.95 * seconds * replay.rate)
    laps = math.ceil((wanted + first.warmup) / replay.count)
    return replaying(replace(replay, laps=laps), first.concurrency, None, first.warmup)


def _ended_before_its_conversations(run: Run) -> bool:
    """Return whether a probe met the SLO, but was sized by its first conversations, which were the short ones."""
    return bool(run.conversations and run.slo and not run.slo.missed and run.blockers == ["not_built_up"])


class SearchProbes:
    """Runs probes and keeps their results. A `value` is the concurrency, rate or trace speed that is searched."""

    def __init__(self, settings: PerfSettings, pattern: Step, note: Note) -> None:
        self.settings, self.pattern, self._note = settings, pattern, note
        self.by_rate = settings.search != "parallel"  # a trace's speed is a rate too, in units of the trace's own
        self.has_random_arrivals = settings.search == "rate" and settings.arrival_shape is not None
        self.user_sized = bool(settings.number or settings.duration)
        self.runs: list[Run] = []
        self.passed: dict[float, Run] = {}  # by value
        self.failed: dict[float, Run] = {}
        self.tried: dict[float, Run] = {}  # each value's last run, which is never forgotten
        self.pace = Pace()
        self.announces = True  # how long the search will take
        self.cuts_short = True  # whether a probe ends once it can no longer pass
        self._announced_seconds = 0.0  # a probe's duration, as the user was last told
        self._classes = pattern.workload.facts().judged_classes(settings)
        # Even the rarest traffic class must have some requests to be judged by.
        rarest = min((spec.get("fraction", 1) for spec in self._classes.values()), default=1)
        self._min_arrivals = math.ceil(_MIN_REQUESTS_PER_CLASS / rarest) if rarest < 1 else 0

    def run(self, value: float, size: ProbeSize = SHORT) -> Planner[bool]:
        """Try a load, and return whether it passed."""
        if size != SHORT:
            self._note(f"A longer run at {self.describe(value)} takes about {about(self._seconds(value, size))}.")
        run = yield from self._measure(value, size)
        if self._was_too_short(value, size, run) or (run.warns("client_bound") and not run.passed):
            run = yield from self._measure(value, size)  # a failure that was the client's says nothing of the server
        if _ended_before_its_conversations(run) and not (self.user_sized or self.pattern.load.times):
            run = yield from self._measure(value, size._replace(service_times=2 * size.service_times))
        if size == SHORT and self.announces:
            self._announce_duration(self._seconds(value, size))
        self.passed.pop(value, None)
        self.tried[value] = (self.passed if run.passed else self.failed)[value] = run
        return run.passed

    def _measure(self, value: float, size: ProbeSize) -> Planner[Run]:
        load, workload = self._load(value, size), self.pattern.workload
        if load.times and isinstance(workload, DatasetWorkload):
            workload = DatasetWorkload(workload.source, workload.lengths, value, lap=load.times.count)
        rules = (*self.pattern.stop_rules, *(self._early_stops() if self.cuts_short else ()))
        index = self.pattern.index + len(self.runs)
        run = yield replace(self.pattern, workload=workload, load=load, stop_rules=rules, index=index)
        self.runs.append(run)
        assert run.slo
        is_flattered = bool(run.flattered_by)
        if run.slo.error or ((run.slo.unmeasured or is_flattered) and not self.passed):  # no load could be judged
            self.passed.clear()
            raise CannotJudge(None)
        return run

    def forget_passes_above(self, highest: float) -> None:
        self.passed = {value: run for value, run in self.passed.items() if value <= highest}

    def rate_at(self, value: float) -> float:
        """Return the arrival rate of a probe, in a search on rate or speed."""
        replay = self.pattern.load.times
        return replace(replay, speed=value).rate if replay else value

    def describe(self, value: float) -> str:
        """Return a value as a load in words."""
        if self.pattern.load.times:
            return f"{value:g} times the trace's speed"
        unit = self.runs[-1].rate_unit if self.runs else rate_unit(self.pattern.workload.has_conversations)
        return describe_load(None, value, unit) if self.by_rate else describe_load(int(value), None, unit)

    def _load(self, value: float, size: ProbeSize) -> Load:
        if self.pattern.load.times:
            return _replay_at(self.pattern.load, float(value), self.pace, size)
        settings, turns, number = self.settings, self.pace.turns, next(iter(self.settings.number), None)
        if self.by_rate:  # it lasts as long as the user asks, or longer
            requests = max(size.requests, math.ceil(self._min_arrivals * turns))
            least = max(SHORT.requests, math.ceil(requests / turns), math.ceil(value * _MIN_SECONDS))
            load = load_for(settings, next(iter(settings.parallel), None), float(value), number, least)
            load = replace(load, fills=True, service_times=size.service_times)
        else:
            load = load_for(settings, int(value), None, number, max(4 * int(value), size.requests, self._min_arrivals))
        # A short probe only points the way, so it may end on a server that is emptying.
        return replace(load, cools_down=False) if size == SHORT and not self.user_sized else load

    def _early_stops(self) -> list[MakeStopRule]:
        from ..stop_rules.early import SloEarlyStop  # with NumPy

        if not self._classes:
            return [partial(SloEarlyStop, self.settings.slos, self.settings.slo_attainment)]
        rules: list[MakeStopRule] = []
        for name, spec in self._classes.items():
            slos, fraction = list(map(Slo.parse, spec["slo"])), spec.get("fraction", 1)
            rules.append(partial(SloEarlyStop, slos, spec["slo_attainment"], traffic_class=name, fraction=fraction))
        return rules

    def _was_too_short(self, value: float, size: ProbeSize, run: Run) -> bool:
        """Update `pace` from the run, and return whether it was a replay that must be repeated for longer.

        Requests that missed the SLO fail the load however short the probe was.
        """
        assert run.slo
        load, was_unknown = self._load(value, size), not self.pace.latency
        may_pass = not run.stop_reason and (run.slo.passed or was_unknown or "not_built_up" in run.blockers)
        if may_pass or was_unknown:
            self.pace = self.pace.seen_in(run)
        if not load.times or self._load(value, size).number == load.number:
            return False
        return may_pass and load.seconds < _LONG_ENOUGH * self.pace.seconds

    def _seconds(self, value: float, size: ProbeSize) -> float:
        """Return about how long a run at this load will take."""
        load, pace = self._load(value, size), self.pace
        if load.rate:
            measured = max(load.seconds, load.service_times * pace.build_up)
            return load.ramp_up + load.fills * SERVICE_TIMES_TO_FILL * pace.build_up + measured + pace.latency
        per_second = (self.passed.get(value) or self.runs[-1]).throughput.requests or math.inf
        return load.duration or (load.warmup + (load.number or 0) * pace.turns + load.cooldown) / per_second

    def _announce_duration(self, seconds: float) -> None:
        """Tell the user how long the search will take: once, and again if the probes turn out far longer."""
        threshold = max(3 * self._announced_seconds, 60) if self._announced_seconds else 0
        if seconds > threshold:
            self._announced_seconds = seconds
            why = ", so that a backlog has time to show" if self.by_rate else ""
            whole = about(_USUAL_PROBES * seconds)
            then = "" if self.user_sized else " Longer runs then confirm the answer."
            self._note(f"A probe takes about {about(seconds)}{why}.\nAll of them take about {whole}.{then}")
