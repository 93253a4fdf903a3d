"""`--search`: the highest concurrency, rate or speed of a trace that meets the SLO."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from ...analysis.run import Run, Search, describe_load
from ...analysis.slo import Slo, requests_to_confirm
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ...report import slo_verdict
from ...workload.dataset import DatasetWorkload
from ..judged_classes import judged_classes
from ..loads import load_for
from ..step import Step
from ..stop_rules.base import MakeStopRule
from ..workers import most_concurrency
from . import probe_size
from .base import CutShort, Note, Planner

_RATE_PRECISION = 0.05
_RATE_MARGIN = 0.05  # a probe cannot show a smaller overload, which in the end builds any backlog
_LOWEST_RATE = 0.05
_LONG_ENOUGH = 0.75  # of the length that a probe turns out to have needed
_LEAST_OF_A_CLASS = 5
_USUAL_PROBES = 10  # with the confirming run counted twice


def _about(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{round(seconds / 60)} minutes"


def search(settings: PerfSettings, steps: list[Step], note: Note) -> Planner[Search]:
    return concluded(Searcher(settings, steps[0], note))


def concluded(searcher: "Searcher") -> Planner[Search]:
    try:
        yield from searcher.run()
    except CutShort as stop:
        if stop.run:
            searcher.runs.append(stop.run)
        return searcher.result(finished=False)
    return searcher.result(finished=True)


@dataclass
class Searcher:
    settings: PerfSettings
    pattern: Step
    note: Note
    runs: list[Run] = field(default_factory=list)
    passed: dict[float, Run] = field(default_factory=dict)
    failed: dict[float, Run] = field(default_factory=dict)
    _pace: probe_size.Pace = field(default_factory=probe_size.Pace)
    _foretold: float = 0.0  # the length of a probe, as the user was last told
    _backed_off: bool = False

    @property
    def _by_rate(self) -> bool:
        """A trace's speed is a rate too, in units of the trace's own."""
        return self.settings.search != "parallel"

    @cached_property
    def _classes(self) -> dict[str, dict[str, Any]]:
        return judged_classes(self.pattern.workload.facts(), self.settings)

    @property
    def _least_arrivals(self) -> int:
        """So that the rarest class has some requests to be judged by."""
        rarest = min((own.get("fraction", 1) for own in self._classes.values()), default=1)
        return math.ceil(_LEAST_OF_A_CLASS / rarest) if rarest < 1 else 0

    def _rate_at(self, value: float) -> float:
        replay = self.pattern.load.times
        return replace(replay, speed=value).rate if replay else value

    def _open_load(self, value: float, at_least: int = 0) -> Load:
        if self.pattern.load.times:
            return probe_size.replay_at(self.pattern.load, value, self._pace, at_least)
        talks = self.pattern.workload.has_conversations
        return probe_size.load_at(self.settings, value, self._pace, at_least, self._least_arrivals, talks)

    @property
    def _highest(self) -> float:
        settings = self.settings
        if self._by_rate:
            return settings.max_level
        # With fewer requests than its concurrency, a load would pass without having been tried.
        most = min(settings.max_level, *settings.number, math.inf)
        return max(1, int(min(most, most_concurrency(settings, load_for(settings, int(most), None, None)))))

    def run(self) -> Planner[None]:
        yield from self._narrow()
        if self._by_rate and self._needs_confirming():
            yield from self._confirm_rate()
            return
        while self.passed and not self._user_sized and self._needs_confirming():
            if (yield from self._probe(max(self.passed), self._to_confirm())):
                return
            yield from self._narrow()

    def _needs_confirming(self) -> bool:
        return True

    @property
    def _user_sized(self) -> bool:
        return bool(self.settings.number or self.settings.duration)

    def _narrow(self) -> Planner[None]:
        while (value := self._next_load()) is not None:
            yield from self._probe(value)

    def _to_confirm(self) -> int:
        """The requests of the confirming run, or 0 to keep the user's size."""
        if self._user_sized:
            return 0
        best = self.passed[max(self.passed)]
        needed = [requests_to_confirm(self.settings.attainment)]
        for own in best.by_class.values():
            if own.slo and own.slo.targets:  # each needs that many of its own
                needed.append(math.ceil(requests_to_confirm(own.slo.required) * best.requests.sent / own.slo.judged))
        return max(*needed, 0 if self.pattern.load.times else 2 * best.requests.sent)

    def _confirm_rate(self) -> Planner[None]:
        """Tries a rate a margin below the highest that passed. The margin doubles after each failure."""
        if not self.passed or (self._user_sized and not self.failed):
            return
        rate, margin = max(self.passed), _RATE_MARGIN if self.failed else 0.0
        needed = self._to_confirm()
        rate = min(rate, self._most_served())
        while True:
            if margin:
                rate, self._backed_off = float(f"{rate * (1 - margin):.3g}"), True
            passes = yield from self._probe(rate, needed)
            self.passed = {value: run for value, run in self.passed.items() if value <= rate}
            if passes:
                return
            if rate < _LOWEST_RATE or self.failed[rate].peak_in_flight <= 1:  # a lower rate will not help
                self.passed.clear()
                return
            margin = min(0.5, 2 * margin or _RATE_MARGIN)

    def _most_served(self) -> float:
        """The highest rate that the server was seen to complete, once a probe has overloaded it.

        A conversation that waits sends its next turn later, so an overload can take minutes to show as a backlog.
        """
        overloaded = [run for run in self.failed.values() if run.slo and run.slo.queue_growing]
        if not any(run.steady_throughput for run in overloaded):
            return math.inf
        served = [run.steady_throughput.requests or 0 for run in self.runs if run.steady_throughput]
        return max(served) / self._pace.turns / self._rate_at(1)

    def _next_load(self) -> float | None:
        settings = self.settings
        low, high = max(self.passed, default=None), min(self.failed, default=None)
        if high is None:
            if low is None:
                replay, given = self.pattern.load.times, settings.rate if self._by_rate else settings.parallel
                return min(replay.speed if replay else next(iter(given), 1), self._highest)
            return min(2 * low, self._highest) if low < self._highest else None
        if not self._by_rate:
            return ((low or 0) + high) // 2 if high - (low or 0) > 1 else None
        if low is None:
            # If even a lone request misses, a lower rate will not help.
            return high / 2 if high / 2 >= _LOWEST_RATE and self.failed[high].peak_in_flight > 1 else None
        return float(f"{(low + high) / 2:.4g}") if high - low > _RATE_PRECISION * low else None

    def _probe(self, value: float, at_least: int = 0) -> Planner[bool]:
        settings, workload = self.settings, self.pattern.workload
        if self._by_rate:
            load = self._open_load(float(value), at_least)
        else:
            usual = max(10, 4 * int(value), at_least, self._least_arrivals)
            load = load_for(settings, int(value), None, next(iter(settings.number), None), usual)
        if at_least and self._by_rate:
            self.note(f"Confirming {self._named(value)} takes about {_about(self._length(load))}.")
        if load.times and isinstance(workload, DatasetWorkload):
            workload = DatasetWorkload(workload.source, workload.lengths, value, lap=load.times.count)
        rules = (*self.pattern.stop_rules, *self._early_stops(load))
        run = yield replace(self.pattern, workload=workload, load=load, stop_rules=rules, index=len(self.runs))
        self.runs.append(run)
        assert run.slo
        if run.slo.error or (run.slo.unmeasured and not self.passed):  # no other load would be judged either
            self.passed.clear()
            raise CutShort(None)
        if self._by_rate and self._was_too_brief(value, load, run):
            return (yield from self._probe(value, at_least))
        if not self._by_rate:
            self._foretell(run.duration or 0)
        self.passed.pop(value, None)
        (self.passed if run.slo.passed else self.failed)[value] = run
        return run.slo.passed

    def _early_stops(self, load: Load) -> list[MakeStopRule]:
        from ..stop_rules.slo import OfOneClass, SloEarlyStop

        most = probe_size.most_requests(load, self._pace)
        if not self._classes:
            return [partial(SloEarlyStop, self.settings.slos, self.settings.attainment, most)]
        rules: list[MakeStopRule] = []
        for name, own in self._classes.items():
            rule = partial(SloEarlyStop, list(map(Slo.parse, own["slo"])), own["slo_attainment"], most)
            rules.append(partial(OfOneClass, name, own.get("fraction", 1), rule))
        return rules

    def _was_too_brief(self, value: float, load: Load, run: Run) -> bool:
        """Learns the workload's pace from the run. Requests that missed the SLO are a failure at any length."""
        assert run.slo
        unsized = not self._pace.latency
        if run.slo.passed or unsized:
            self._pace = self._pace.seen_in(run)
        self._foretell(self._length(self._open_load(value)))
        still_building = unsized and run.slo.queue_growing and not run.stop_reason
        brief = probe_size.seconds_of(load) < _LONG_ENOUGH * self._pace.seconds or (unsized and self._pace.turns > 1)
        if load.times and self._open_load(value).number == load.number:  # it would be the same probe again
            return False
        return brief and (run.slo.passed or still_building)

    def _length(self, load: Load) -> float:
        return load.ramp_up + self._pace.build_up + probe_size.seconds_of(load) + self._pace.latency

    def _foretell(self, seconds: float) -> None:
        """Tells the user how long the search will take: once, and again if the probes turn out far longer."""
        if seconds > max(3 * self._foretold, 0 if self._foretold == 0 else 60):
            self._foretold = seconds
            why = ", so that a backlog has time to show" if self._by_rate else ""
            whole = _about(_USUAL_PROBES * seconds)
            self.note(f"A probe takes about {_about(seconds)}{why}. Expect the search to take about {whole}.")

    def _named(self, value: float) -> str:
        if self.pattern.load.times:
            return f"{value:g} times the trace's speed"
        unit = self.runs[-1].rate_unit
        return describe_load(None, value, unit) if self._by_rate else describe_load(int(value), None, unit)

    def _limit(self) -> str:
        if not self.failed:
            return "max_level"
        return "client" if self.failed[min(self.failed)].warns("client_bound") else "server"

    def _limiting_classes(self) -> dict[str, str]:
        """Those that failed at the lowest load that failed, each with its verdict."""
        failed = [value for value in self.failed if value > max(self.passed, default=0)]
        classes = self.failed[min(failed)].by_class if failed else {}
        return {name: slo_verdict.reasons(own.slo) for name, own in classes.items() if own.slo and not own.slo.passed}

    def _about_classes(self) -> str:
        if not (limiting := self._limiting_classes()):
            return ""
        load = self._named(min(value for value in self.failed if value > max(self.passed, default=0)))
        reasons = "; ".join(f"in {name}, {reason}" for name, reason in limiting.items())
        noun = "class" if len(limiting) == 1 else "classes"
        return f" It is limited by the {noun} {' and '.join(limiting)}. At {load}: {reasons}."

    def result(self, finished: bool) -> Search:
        variable, runs = self.settings.search or "", self.runs
        limit = self._limit() if finished else None
        unit = runs[-1].rate_unit if runs and self._by_rate else None
        limiting = list(self._limiting_classes())
        if not self.passed:
            message = self._why_none(limit) + self._about_classes()
            return Search(variable, None, None, False, None, limit, message, unit, None, limiting)
        best = max(self.passed)
        run = self.passed[best]
        assert run.slo
        sure, requests = run.slo.confidence, None
        if self._by_rate:
            requests = self._rate_at(best) * (run.conversations.turns if run.conversations else 1)
        message = f"The highest load that passes is {self._named(best)}"
        if self._by_rate and (run.conversations or self.pattern.load.times):
            message += f", which is {requests:.3g} requests/s"
        if sure is None:
            message += f" (run {run.id}), judged on the statistics of {run.slo.judged:,} requests."
        elif run.by_class:
            message += (
                f" (run {run.id}): {run.slo.met:,} of {run.slo.judged:,} requests met the SLOs of their classes, which "
                f"gives each class at least {math.floor(sure * 100)}% confidence of its attainment."
            )
        else:
            message += (
                f" (run {run.id}): {run.slo.met:,} of {run.slo.judged:,} requests met {', '.join(run.slo.targets)}, "
                f"which gives {math.floor(sure * 100)}% confidence that {run.slo.required * 100:g}% do."
            )
        message += self._about_classes()
        if self._backed_off and finished:
            message += (
                " It keeps a margin below the highest probe that passed, since a slight overload is slow to show."
            )
        if sure is not None and sure < 0.95 and self._user_sized:
            message += " Without --number and --duration, a longer run confirms it."
        message += {
            None: " The search stopped early, so the true limit may be higher or lower.",
            "max_level": " No higher load was allowed; raise --max-level, --number or the limit on open files.",
            "client": " The client was saturated above it, so the limit may be the client's; add --workers to check.",
            "server": "",
        }[limit]
        confirmed = finished and (sure or 0) >= 0.95
        return Search(
            variable,
            best if self._by_rate else int(best),
            run.id,
            confirmed,
            sure,
            limit,
            message,
            unit,
            requests,
            limiting,
        )

    def _why_none(self, limit: str | None) -> str:
        last = self.runs[-1].slo if self.runs else None
        if last and last.unmeasured:
            return f"The search stopped, since {', '.join(last.unmeasured)} could not be measured. See the warnings."
        if limit is None:
            return "The search stopped before any load passed."
        message = f"No load passes: even {self._named(min(self.failed))} missed the SLO."
        if limit == "client":
            message += " The client was the bottleneck there, so the server may do better."
        return message
