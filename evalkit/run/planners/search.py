"""`--search`: the highest concurrency, rate or speed of a trace that meets the SLO.

It doubles the load until a probe fails, bisects, confirms the answer with a longer run, and then retries a failure.
"""

import math

from ...analysis.run import Search
from ...analysis.slo import requests_to_confirm
from ...config.settings import PerfSettings
from ..loads import load_for
from ..step import Step
from ..workers import most_concurrency
from .base import CutShort, Note, Planner
from .probes import Probes
from .search_result import search_result

_RATE_PRECISION = 0.05
_RATE_MARGIN = 0.05  # a smaller overload does not show within a probe, but builds a backlog in the long run
_LOWEST_RATE = 0.05


def search(settings: PerfSettings, steps: list[Step], note: Note) -> Planner[Search]:
    return Searcher(settings, steps[0], note).plan()


class Searcher:
    """Chooses each probe's load. A subclass may override `stops_early`, `after_narrowing` and `needs_confirming`."""

    def __init__(self, settings: PerfSettings, pattern: Step, note: Note) -> None:
        self.probes = Probes(settings, pattern, note)
        self._settings = settings
        self._has_margin = False
        self._confirmed: float | None = None
        self._failed_a_long_run = False

    def plan(self) -> Planner[Search]:
        try:
            yield from self._narrow_and_confirm()
            if (value := self._failure_to_retry()) and (yield from self.probes.run(value)):
                self.probes.failed.clear()  # whatever disturbed that probe may have failed the others too
                self._has_margin = False
                yield from self._narrow_and_confirm()
        except CutShort as stop:
            if stop.run:
                self.probes.runs.append(stop.run)
            return search_result(self.probes, finished=False, has_margin=self._has_margin)
        return search_result(self.probes, finished=True, has_margin=self._has_margin)

    def stops_early(self) -> bool:
        """Whether to stop doubling and bisecting. It is asked before each load is chosen."""
        return False

    def after_narrowing(self) -> None:
        """Called when doubling and bisecting end, before the highest load that passed is confirmed."""

    def needs_confirming(self) -> bool:
        return True

    def _narrow_and_confirm(self) -> Planner[None]:
        yield from self._narrow()
        yield from self._confirm_rate() if self.probes.by_rate else self._confirm_concurrency()

    def _failure_to_retry(self) -> float | None:
        """A few slow requests fail a probe, so a passing disturbance can set the limit far too low.

        The retry follows the confirming run, which gives the disturbance time to end.
        """
        probes = self.probes
        if self._confirmed is None or self._failed_a_long_run or probes.user_sized or not probes.failed:
            return None
        if probes.by_rate:
            return max(probes.failed)  # a rate just over the limit often passes a probe by luck
        return self._confirmed + 1 if self._confirmed + 1 in probes.failed else None

    def _narrow(self) -> Planner[None]:
        while not self.stops_early() and (value := self._next_value()) is not None:
            yield from self.probes.run(value)
        self.after_narrowing()

    def _next_value(self) -> float | None:
        probes = self.probes
        low, high = max(probes.passed, default=None), min(probes.failed, default=None)
        if high is None:
            highest = self._highest_allowed()
            if low is None:
                return min(self._first_value(), highest)
            return min(2 * low, highest) if low < highest else None
        if not probes.by_rate:
            return ((low or 0) + high) // 2 if high - (low or 0) > 1 else None
        if low is None:
            # If even a lone request misses, a lower rate will not help.
            return high / 2 if high / 2 >= _LOWEST_RATE and probes.failed[high].peak_in_flight > 1 else None
        return float(f"{(low + high) / 2:.4g}") if high - low > _RATE_PRECISION * low else None

    def _first_value(self) -> float:
        if replay := self.probes.pattern.load.times:
            return replay.speed
        return next(iter(self._settings.rate if self.probes.by_rate else self._settings.parallel), 1)

    def _highest_allowed(self) -> float:
        settings = self._settings
        if self.probes.by_rate:
            return settings.max_level
        # With fewer requests than its concurrency, a load would pass without having been tried.
        most = min(settings.max_level, *settings.number, math.inf)
        return max(1, int(min(most, most_concurrency(settings, load_for(settings, int(most), None, None)))))

    def _requests_to_confirm(self) -> int:
        """The size of the confirming run, or 0 to keep the user's size."""
        probes = self.probes
        if probes.user_sized:
            return 0
        best = probes.passed[max(probes.passed)]
        needed = [requests_to_confirm(self._settings.attainment)]
        for own in best.by_class.values():
            if own.slo and own.slo.targets:  # each class needs that many requests of its own
                needed.append(math.ceil(requests_to_confirm(own.slo.required) * best.requests.sent / own.slo.judged))
        if not probes.pattern.load.times:
            needed.append(2 * best.requests.sent)
        return max(needed)

    def _confirm_concurrency(self) -> Planner[None]:
        """If the longer run fails, the search goes on below it."""
        probes = self.probes
        while probes.passed and not probes.user_sized and self.needs_confirming():
            value = max(probes.passed)
            if value == self._confirmed or (yield from probes.run(value, self._requests_to_confirm())):
                self._confirmed = value
                return
            self._failed_a_long_run = True
            yield from self._narrow()

    def _confirm_rate(self) -> Planner[None]:
        """Tries a rate a margin below the highest that passed. The margin doubles after each failure."""
        probes = self.probes
        if not (probes.passed and self.needs_confirming()) or (probes.user_sized and not probes.failed):
            return
        rate = min(max(probes.passed), self._highest_completed())
        margin = _RATE_MARGIN if probes.failed else 0.0
        needed = self._requests_to_confirm()
        while True:
            if margin:
                rate, self._has_margin = float(f"{rate * (1 - margin):.3g}"), True
            passes = yield from probes.run(rate, needed)
            probes.forget_passes_above(rate)
            if passes:
                self._confirmed = rate
                return
            self._failed_a_long_run = True
            if rate < _LOWEST_RATE or probes.failed[rate].peak_in_flight <= 1:  # a lower rate will not help
                probes.passed.clear()
                return
            margin = min(0.5, 2 * margin or _RATE_MARGIN)

    def _highest_completed(self) -> float:
        """The highest rate that the server was seen to complete, once a probe has overloaded it.

        A conversation that waits sends its next turn later, so an overload can take minutes to show as a backlog.
        """
        probes = self.probes
        overloaded = [run for run in probes.failed.values() if run.slo and run.slo.queue_growing]
        if not any(run.steady_throughput for run in overloaded):
            return math.inf
        completed = [run.steady_throughput.requests or 0 for run in probes.runs if run.steady_throughput]
        return max(completed) / probes.pace.turns / probes.rate_at(1)
