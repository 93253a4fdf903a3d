"""`--search`: the highest concurrency, rate or speed of a trace that meets the SLO.

It doubles the load until a probe fails, bisects, confirms the answer with a longer run, and then retries a failure.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from msgspec.structs import asdict

from ...analysis.run import Run
from ...analysis.searches import LengthSearch, Searched, lengths_name
from ...analysis.slo import requests_to_confirm
from ...analysis.slo_result import Search
from ...config.settings import PerfSettings
from ..loads import load_for, reachable_concurrency
from ..step import Step
from ..workers import most_concurrency
from .answer import CONFIRMED, answer_of
from .base import CannotJudge, CutShort, Note, Planner
from .probes import SHORT, ProbeSize, SearchProbes

# Bisecting ends within these fractions of a rate.
_RATE_PRECISION, _RANDOM_RATE_PRECISION = 0.05, 0.15  # a short probe of random arrivals can tell no more
_RATE_MARGIN = 0.05  # a smaller overload does not show within a probe, but builds a backlog in the long run
_CONCURRENCY_MARGIN = 0.03  # below a concurrency that only just passed
_LONGEST_STEP = 0.25  # down from a rate that failed a longer run
_SHORT_STEPS = 5  # before any is longer; a run that fails ends early, and a long step that passes is never taken back
_LOWEST_RATE = 0.05
_FIRST_STRIDE = 1.15  # from a load that is thought to be near the answer
_CONFIRMING_SERVICE_TIMES = 10  # as long as a run at a rate is measured by default
_AFTER_MISSES = 4  # times the requests of a confirming run; one miss in 300 leaves open whether 1% miss
# With random arrivals, misses come in bursts that are minutes apart, and counting enough of those would take hours. So
# a rate must pass a trial of this size, and the answer keeps a margin below it. `benchmarks/batching.py` tests both.
_TRIAL_SERVICE_TIMES, _TRIAL_CONFIRMATIONS = 30, 2
_BURST_MARGIN, _BURST_MARGIN_OF_ONE_IN_FLIGHT = 0.06, 0.2
_RETRY_ABOVE = 1.5  # times a random rate that failed, which might pass again by luck

MakeSearcher = Callable[[Step], "Searcher"]


def search(
    settings: PerfSettings, steps: list[Step], note: Note, make_searcher: MakeSearcher | None = None
) -> Planner[Searched]:
    """Plan `--search`, with each step as the pattern of one search. Several steps differ in their lengths."""
    make = make_searcher or (lambda pattern: Searcher(settings, pattern, note))
    return make(steps[0]).plan() if len(steps) == 1 else _at_each_length(settings, steps, note, make)


def _at_each_length(
    settings: PerfSettings, steps: list[Step], note: Note, make_searcher: MakeSearcher
) -> Planner[list[LengthSearch]]:
    """Search at each step's lengths in turn. Once a run is cut short, the rest are listed without an answer."""
    not_begun = Search(settings.search or "", None, None, False, None, None, "The search did not begin.")
    pairs = list(map(lengths_of, steps))  # now, so that data which lacks some length is refused before any run
    searches: list[LengthSearch] = []
    was_stopped = False
    for place, (step, lengths) in enumerate(zip(steps, pairs, strict=True), 1):
        answer, ids = not_begun, []
        if not was_stopped:
            note(f"Search {place} of {len(steps)} is at {lengths_name(**lengths)}.")
            searcher = make_searcher(replace(step, index=sum(len(earlier.runs) for earlier in searches)))
            answer = yield from searcher.plan()
            ids, was_stopped = [run.id for run in searcher.probes.runs], searcher.was_stopped
        searches.append(LengthSearch(**asdict(answer) | lengths, runs=ids))
    return searches


def lengths_of(step: Step) -> dict[str, Any]:
    """Return the lengths that a step asks for. Those that only filter a file's prompts are in its options alone."""
    facts = step.workload.facts()
    return {name: facts.options.get(name, getattr(facts, name)) for name in ("input_tokens", "output_tokens")}


def _is_in_doubt(run: Run) -> bool:
    """Return whether a run passed, but with misses that leave open whether a longer one would."""
    slo = run.slo
    return bool(slo and slo.confidence is not None and slo.confidence < CONFIRMED and slo.met < slo.judged)


class Searcher:
    """Chooses each probe's load. A subclass may override `find`, or the three hooks that follow it."""

    def __init__(self, settings: PerfSettings, pattern: Step, note: Note, start: float | None = None) -> None:
        """`start` is a load that is thought to be near the answer."""
        self.probes, self.start = SearchProbes(settings, pattern, note), start
        self.was_stopped = False  # by a run that was interrupted or aborted, after which no step may follow
        self._settings, self._note = settings, note
        self._is_random = self.probes.has_random_arrivals
        self._margin_kept = ""  # a sentence, if the answer keeps a margin below the limit
        self._confirmed: float | None = None
        self._failed_a_long_run = False

    def plan(self) -> Planner[Search]:
        """Run the probes, and return the search's result, also if it is cut short."""
        try:
            yield from self.find()
        except CutShort as stop:
            self.was_stopped = not isinstance(stop, CannotJudge)
            if stop.run:
                self.probes.runs.append(stop.run)
            return answer_of(self.probes, finished=False)
        had_a_long_run = self._confirmed is not None and not self.probes.user_sized
        return answer_of(self.probes, finished=True, margin=self._margin_kept, had_a_long_run=had_a_long_run)

    def find(self) -> Planner[None]:
        """Run probes until the highest that has passed is the answer."""
        yield from self._narrow_and_confirm()
        if (value := self._failure_to_retry()) and (yield from self.probes.run(value)):
            self._note(f"It passes at {self.probes.describe(value)} after all, so the search goes on.")
            self.probes.failed.clear()  # whatever disturbed that probe may have failed the others too
            yield from self._narrow_and_confirm()

    def stops_narrowing(self) -> bool:
        """Return whether to stop doubling and bisecting. It is asked before each load is chosen."""
        return False

    def after_narrowing(self) -> None:
        """Adjust the probes' results once doubling and bisecting end, before the highest pass is confirmed."""

    def needs_confirming(self) -> bool:
        return True

    def confirm(self, value: float | None, margin: str = "") -> None:
        """Take a load as confirmed by a long run. `margin` says how it stays below the limit."""
        self._confirmed, self._margin_kept = value, margin

    def _narrow_and_confirm(self) -> Planner[None]:
        yield from self._narrow()
        yield from self._confirm_rate() if self.probes.by_rate else self._confirm_concurrency()

    def _failure_to_retry(self) -> float | None:
        """Return a failed load to try again, since a passing disturbance can set the limit far too low.

        A few slow requests fail a probe. The retry follows the confirming run, which gives the disturbance time to end.
        """
        probes = self.probes
        if self._confirmed is None or self._failed_a_long_run or probes.user_sized or not probes.failed:
            return None
        if probes.by_rate:
            beyond_luck = min(probes.failed) * (_RETRY_ABOVE if self._is_random else 1)
            return min(max(beyond_luck, *probes.failed), self.highest_allowed())
        return self._confirmed + 1 if self._confirmed + 1 in probes.failed else None

    def _narrow(self) -> Planner[None]:
        while not self.stops_narrowing() and (value := self._next_value()) is not None:
            yield from self.probes.run(value)
        self.after_narrowing()

    def _next_value(self) -> float | None:
        probes = self.probes
        low, high = max(probes.passed, default=None), min(probes.failed, default=None)
        # From a good start the first steps are short. Each is the square of the one before, up to a doubling.
        stride = min(2.0, _FIRST_STRIDE**2 ** min(len(probes.runs) - 1, 8)) if self.start else 2
        if high is None:
            highest = self.highest_allowed()
            if low is None:
                return min(self._first_value(), highest)
            return min(self._times(low, stride), highest) if low < highest else None
        if low is None and stride < 2 and (probes.by_rate or high > 1):
            return self._times(high, 1 / stride)
        if not probes.by_rate:
            return ((low or 0) + high) // 2 if high - (low or 0) > 1 else None
        if low is None:
            # If even a lone request misses, a lower rate will not help.
            return high / 2 if high / 2 >= _LOWEST_RATE and probes.failed[high].peak_in_flight > 1 else None
        precision = _RANDOM_RATE_PRECISION if self._is_random else _RATE_PRECISION
        return float(f"{(low + high) / 2:.4g}") if high - low > precision * low else None

    def _times(self, value: float, factor: float) -> float:
        if self.probes.by_rate:
            return value * factor if factor == 2 else float(f"{value * factor:.3g}")
        return math.ceil(value * factor) if factor > 1 else math.floor(value * factor)

    def _first_value(self) -> float:
        if self.start:
            return self.start
        if replay := self.probes.pattern.load.times:
            return replay.speed
        return next(iter(self._settings.rate if self.probes.by_rate else self._settings.parallel), 1)

    def highest_allowed(self) -> float:
        """Return the highest load that the options allow."""
        settings = self._settings
        if self.probes.by_rate:
            return settings.max_level
        most = min(settings.max_level, reachable_concurrency(settings))
        return max(1, int(min(most, most_concurrency(settings, load_for(settings, int(most), None, None)))))

    def confirming_size(self, best: Run) -> ProbeSize:
        """Return the size of a run that confirms the load of this one."""
        probes = self.probes
        if probes.user_sized:
            return SHORT
        needed = [requests_to_confirm(self._settings.slo_attainment)]
        for part in best.by_class.values():
            if part.slo and part.slo.targets:  # each class needs that many requests of its own
                needed.append(math.ceil(requests_to_confirm(part.slo.required) * best.requests.sent / part.slo.judged))
        if not probes.by_rate:
            needed.append(2 * best.requests.sent)
        return ProbeSize(max(needed), _CONFIRMING_SERVICE_TIMES)

    def _confirm_concurrency(self) -> Planner[None]:
        """Confirm the highest concurrency that passed. If the longer run fails, the search goes on below it."""
        probes, has_stepped_down = self.probes, False
        while probes.passed and not probes.user_sized and self.needs_confirming():
            size = self.confirming_size(probes.passed[value := max(probes.passed)])
            if value == self._confirmed:
                return
            passes = yield from probes.run(value, size)
            if passes and _is_in_doubt(probes.passed[value]) and value > 1 and not has_stepped_down:
                value, has_stepped_down = value - math.ceil(_CONCURRENCY_MARGIN * value), True
                self._failed_a_long_run = True
                passes = yield from probes.run(value, size)
                probes.forget_passes_above(value)
            if passes and _is_in_doubt(probes.passed[value]):  # its misses may have nothing to do with the load
                passes = yield from probes.run(value, size._replace(requests=_AFTER_MISSES * size.requests))
            if passes:
                self._confirmed = value
                return
            self._failed_a_long_run = True
            yield from self._narrow()

    def _confirm_rate(self) -> Planner[None]:
        """Confirm a rate that lies a margin below the highest that passed."""
        probes = self.probes
        if not (probes.passed and self.needs_confirming()) or (probes.user_sized and not probes.failed):
            return
        best = probes.passed[max(probes.passed)]
        size, margin = self.confirming_size(best), self._margin(best)
        rate: float | None = min(max(probes.passed), self._highest_completed())
        if rate and self._is_random and not probes.user_sized:
            trial = ProbeSize(_TRIAL_CONFIRMATIONS * size.requests, _TRIAL_SERVICE_TIMES)
            self._note("Two longer runs must pass. After each that fails, a lower rate is tried.")
            rate = yield from self._descend(rate * (1 - margin / 2) if probes.failed else rate, margin * 2 / 3, trial)
            if not probes.failed:  # it is the highest that is allowed
                self._confirmed = rate
                return
        if rate:
            is_limited = bool(probes.failed)
            value = yield from self._descend(rate * (1 - margin) if is_limited else rate, margin, size)
            why = "misses come in bursts" if self._is_random else "a slight overload is slow to show"
            gap = 1 - (value or 0) / rate
            below = f"It stays {gap:.0%} below a load that the server also kept up with, since {why}."
            self.confirm(value, below if is_limited else "")

    def _margin(self, run: Run) -> float:
        """Return the fraction by which the answer stays below a rate that passed.

        The number in flight varies by about its root, so bursts matter more to a server that holds few requests.
        """
        if not self._is_random:
            return _RATE_MARGIN
        in_flight = (run.request_rate or 0) * (run.latency.mean if run.latency else 0)
        irregularity = 1 / math.sqrt(max(1.0, in_flight * (self._settings.arrival_shape or 1)))
        return _BURST_MARGIN + _BURST_MARGIN_OF_ONE_IN_FLIGHT * irregularity

    def _descend(self, rate: float, step: float, size: ProbeSize) -> Planner[float | None]:
        """Return the first rate that passes, from this one down. Only after several failures do the steps grow."""
        probes = self.probes
        for failures in count():
            rate = float(f"{rate:.3g}")
            passes = yield from probes.run(rate, size)
            probes.forget_passes_above(rate)
            if passes:
                break
            self._failed_a_long_run = True
            if rate < _LOWEST_RATE or probes.failed[rate].peak_in_flight <= 1:  # a lower rate will not help
                probes.passed.clear()
                return None
            rate *= 1 - min(_LONGEST_STEP, step * 2 ** max(0, failures + 1 - _SHORT_STEPS))
        return rate

    def _highest_completed(self) -> float:
        """Return the highest rate that the server was seen to complete, once a probe has overloaded it.

        A conversation that waits sends its next turn later, so an overload can take minutes to show as a backlog.
        """
        probes = self.probes
        overloaded = [run for run in probes.failed.values() if run.slo and run.slo.queue_growing]
        if not any(run.steady_throughput for run in overloaded):
            return math.inf
        completed = [run.steady_throughput.requests or 0 for run in probes.runs if run.steady_throughput]
        return max(completed) / probes.pace.turns / probes.rate_at(1)
