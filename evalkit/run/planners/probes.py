"""A search's probes: each is one run at one load, made long enough to judge that load."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ...analysis.run import Run, describe_load, sustained
from ...analysis.slo import Slo
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ...workload.dataset import DatasetWorkload
from ..judged_classes import judged_classes
from ..loads import load_for
from ..step import Step
from ..stop_rules.base import MakeStopRule
from . import probe_size
from .base import CutShort, Note, Planner

_LONG_ENOUGH = 0.75  # the fraction of the needed duration at which a probe is not repeated
_MIN_REQUESTS_PER_CLASS = 5
_USUAL_PROBES = 8  # in a search, before its answer is confirmed


def _about(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{round(seconds / 60)} minutes"


class Probes:
    """Runs probes and keeps their results. A `value` is the concurrency, rate or trace speed that is searched."""

    def __init__(self, settings: PerfSettings, pattern: Step, note: Note) -> None:
        self.settings, self.pattern, self._note = settings, pattern, note
        self.by_rate = settings.search != "parallel"  # a trace's speed is a rate too, in units of the trace's own
        self.user_sized = bool(settings.number or settings.duration)
        self.runs: list[Run] = []
        self.passed: dict[float, Run] = {}  # by value
        self.failed: dict[float, Run] = {}
        self.pace = probe_size.Pace()
        self._announced_seconds = 0.0  # a probe's duration, as the user was last told

    def run(self, value: float, min_requests: int = 0) -> Planner[bool]:
        """Returns whether the load passed. Only a confirming run has `min_requests`."""
        load = self._open_load(value, min_requests) if self.by_rate else self._closed_load(value, min_requests)
        if min_requests:
            seconds = self._total_seconds(load) if self.by_rate else self._closed_seconds(value, min_requests)
            self._note(f"Confirming {self.describe(value)} takes about {_about(seconds)}.")
        workload = self.pattern.workload
        if load.times and isinstance(workload, DatasetWorkload):
            workload = DatasetWorkload(workload.source, workload.lengths, value, lap=load.times.count)
        rules = (*self.pattern.stop_rules, *self._early_stops(load))
        try:
            run = yield replace(self.pattern, workload=workload, load=load, stop_rules=rules, index=len(self.runs))
        except CutShort as stop:
            if stop.run and stop.run.slo and stop.run.slo.judged and not stop.run.slo.passed:
                self.passed.pop(value, None)  # its short probe passed, but the longer run was failing
            raise
        self.runs.append(run)
        assert run.slo
        if run.slo.error or (run.slo.unmeasured and not self.passed):  # no other load could be judged either
            self.passed.clear()
            raise CutShort(None)
        if self.by_rate and self._was_too_short(value, load, run):
            return (yield from self.run(value, min_requests))
        if not (self.by_rate or min_requests):
            self._announce_duration(run.duration or 0)
        self.passed.pop(value, None)
        (self.passed if run.slo.passed else self.failed)[value] = run
        return run.slo.passed

    def forget_passes_above(self, highest: float) -> None:
        self.passed = {value: run for value, run in self.passed.items() if value <= highest}

    def rate_at(self, value: float) -> float:
        """The arrival rate of a probe, in a search on rate or speed."""
        replay = self.pattern.load.times
        return replace(replay, speed=value).rate if replay else value

    def describe(self, value: float) -> str:
        if self.pattern.load.times:
            return f"{value:g} times the trace's speed"
        unit = self.runs[-1].rate_unit
        return describe_load(None, value, unit) if self.by_rate else describe_load(int(value), None, unit)

    @cached_property
    def _classes(self) -> dict[str, dict[str, Any]]:
        return judged_classes(self.pattern.workload.facts(), self.settings)

    @property
    def _min_arrivals(self) -> int:
        """Enough for the rarest class of traffic to have some requests to be judged by."""
        rarest = min((own.get("fraction", 1) for own in self._classes.values()), default=1)
        return math.ceil(_MIN_REQUESTS_PER_CLASS / rarest) if rarest < 1 else 0

    def _closed_load(self, value: float, min_requests: int) -> Load:
        usual = max(10, 4 * int(value), min_requests, self._min_arrivals)
        return load_for(self.settings, int(value), None, next(iter(self.settings.number), None), usual)

    def _open_load(self, value: float, min_requests: int = 0) -> Load:
        if self.pattern.load.times:
            return probe_size.replay_at(self.pattern.load, float(value), self.pace, min_requests)
        multi_turn = self.pattern.workload.has_conversations
        return probe_size.load_at(self.settings, float(value), self.pace, min_requests, self._min_arrivals, multi_turn)

    def _early_stops(self, load: Load) -> list[MakeStopRule]:
        from ..stop_rules.slo import OfOneClass, SloEarlyStop

        most = probe_size.most_requests(load, self.pace)
        if not self._classes:
            return [partial(SloEarlyStop, self.settings.slos, self.settings.attainment, most)]
        rules: list[MakeStopRule] = []
        for name, own in self._classes.items():
            rule = partial(SloEarlyStop, list(map(Slo.parse, own["slo"])), own["slo_attainment"], most)
            rules.append(partial(OfOneClass, name, own.get("fraction", 1), rule))
        return rules

    def _was_too_short(self, value: float, load: Load, run: Run) -> bool:
        """Updates `pace` from the run, and says whether the probe must be repeated for longer.

        Requests that missed the SLO fail the load however short the probe was.
        """
        assert run.slo
        pace_was_unknown = not self.pace.latency
        if run.slo.passed or pace_was_unknown:
            self.pace = self.pace.seen_in(run)
        needed = self._open_load(value)
        self._announce_duration(self._total_seconds(needed))
        if load.times and needed.number == load.number:  # it would be the same probe again
            return False
        still_building_up = pace_was_unknown and run.slo.queue_growing and not run.stop_reason
        is_short = probe_size.seconds_of(load) < _LONG_ENOUGH * self.pace.seconds
        lacked_build_up = pace_was_unknown and self.pace.turns > 1
        return (is_short or lacked_build_up) and (run.slo.passed or still_building_up)

    def _total_seconds(self, load: Load) -> float:
        return load.ramp_up + self.pace.build_up + probe_size.seconds_of(load) + self.pace.latency

    def _closed_seconds(self, value: float, requests: int) -> float:
        """For a concurrency that has passed."""
        return requests / (sustained(self.passed[value]).requests or 1)

    def _announce_duration(self, seconds: float) -> None:
        """Tells the user how long the search will take: once, and again if the probes turn out far longer."""
        threshold = max(3 * self._announced_seconds, 60) if self._announced_seconds else 0
        if seconds > threshold:
            self._announced_seconds = seconds
            why = ", so that a backlog has time to show" if self.by_rate else ""
            whole = _about(_USUAL_PROBES * seconds)
            then = "" if self.user_sized else ", and then a much longer run to confirm its answer"
            self._note(f"A probe takes about {_about(seconds)}{why}. Expect the search to take about {whole}{then}.")
