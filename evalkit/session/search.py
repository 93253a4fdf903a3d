"""Chooses levels one after another: `--sweep` up to saturation, and `--search` for the highest that passes."""

import math
from dataclasses import dataclass, field, replace

from ..analysis import targets
from ..analysis.figures import Run, Search, level_name
from . import plan
from .runner import Runner, Stopped

_FLAT = 1.1  # doubling the streams for less than this gain in throughput is saturation
_RATE_PRECISION = 0.05
_LOWEST_RATE = 0.05
_PROBE_SECONDS, _PROBE_LATENCIES = 3, 6  # a probe at a rate must outlast its filling, to show a queue


def sweep(runner: Runner) -> str:
    """Returns why it stopped."""
    settings, parallel, best = runner.settings, 1, 0.0
    while True:
        level = plan.level_for(settings, parallel, None, next(iter(settings.number), None))
        if parallel > min(settings.max_level, plan.most_streams(settings, level), level.number or math.inf):
            return "The sweep reached the highest level that its options allow, and throughput was still growing."
        runs = runner.step(plan.Step(level, settings.lengths[0]))
        rate = sum(map(targets.work_rate, runs)) / len(runs)
        if any(run.requests.failed > run.requests.sent / 10 for run in runs):
            return f"The sweep stopped at {parallel} streams, where over a tenth of the requests failed."
        if rate < best * _FLAT:
            whose = "the client's" if any(run.warns("client_bound") for run in runs) else "the server's"
            return f"The sweep stopped at {parallel} streams, where {whose} throughput had stopped growing."
        parallel, best = parallel * 2, rate


@dataclass
class Searcher:
    runner: Runner
    passed: dict[float, Run] = field(default_factory=dict)
    failed: dict[float, Run] = field(default_factory=dict)
    confirmed: float | None = None
    _latency: float = 0.0  # the longest median of a passing probe

    @property
    def _by_rate(self) -> bool:
        return self.runner.settings.search == "rate"

    @property
    def _highest(self) -> float:
        settings = self.runner.settings
        if self._by_rate:
            return settings.max_level
        # With fewer requests than streams, a level would pass without having been tried.
        most = min(settings.max_level, *settings.number, math.inf)
        return max(1, int(min(most, plan.most_streams(settings, plan.level_for(settings, int(most), None, None)))))

    def run(self) -> None:
        settings = self.runner.settings
        while self.confirmed is None:
            while (level := self._next_level()) is not None:
                self._probe(level)
            if not self.passed:
                return
            best, needed = max(self.passed), targets.requests_to_confirm(settings.attainment)
            user_sized = settings.number or settings.duration
            if user_sized or self._probe(best, at_least=max(needed, 2 * self.passed[best].requests.sent)):
                self.confirmed = best

    def _next_level(self) -> float | None:
        settings = self.runner.settings
        low, high = max(self.passed, default=None), min(self.failed, default=None)
        if high is None:
            if low is None:
                return min(next(iter(settings.rate if self._by_rate else settings.parallel), 1), self._highest)
            return min(2 * low, self._highest) if low < self._highest else None
        if not self._by_rate:
            return ((low or 0) + high) // 2 if high - (low or 0) > 1 else None
        if low is None:
            # If even a lone request misses, a lower rate will not help.
            return high / 2 if high / 2 >= _LOWEST_RATE and self.failed[high].peak_in_flight > 1 else None
        return float(f"{(low + high) / 2:.4g}") if high - low > _RATE_PRECISION * low else None

    def _probe(self, value: float, at_least: int = 0) -> bool:
        settings = self.runner.settings
        number = next(iter(settings.number), None)
        if self._by_rate:
            # Whatever size the user asks, a burst that fits the server's batch would pass at any rate.
            seconds = _PROBE_LATENCIES * self._latency
            size = max(10, math.ceil(value * _PROBE_SECONDS), at_least)
            level = plan.level_for(settings, next(iter(settings.parallel), None), float(value), number, size)
            number, duration = level.number and max(level.number, math.ceil(value * seconds)), level.duration
            level = replace(level, number=number, duration=duration and max(duration, seconds))
        else:
            level = plan.level_for(settings, int(value), None, number, max(10, 4 * int(value), at_least))
        (run,) = self.runner.step(plan.Step(level, settings.lengths[0]), give_up_early=True)
        assert run.slo
        if run.slo.error:
            self.passed.clear()
            raise Stopped
        if self._by_rate and run.slo.passed and run.latency:
            too_brief = run.requests.sent / value < _PROBE_LATENCIES / 2 * run.latency.p50
            would_be_longer = run.latency.p50 > self._latency
            self._latency = max(self._latency, run.latency.p50)
            if too_brief and would_be_longer:
                return self._probe(value, at_least)
        self.passed.pop(value, None)
        (self.passed if run.slo.passed else self.failed)[value] = run
        return run.slo.passed

    def _named(self, value: float) -> str:
        return level_name(None, value) if self._by_rate else level_name(int(value), None)

    def result(self, finished: bool) -> Search:
        variable = self.runner.settings.search or ""
        above = self.failed[min(self.failed)] if self.failed else None
        limit = (
            None
            if not finished
            else "max_level"
            if above is None
            else "client"
            if above.warns("client_bound")
            else "server"
        )
        if not self.passed:
            message = f"No level passes: even {self._named(min(self.failed))} missed the targets." if finished else ""
            message += " The client was the bottleneck there, so the server may do better." * (limit == "client")
            return Search(
                variable, None, None, False, None, limit, message or "The search stopped before any level passed."
            )
        best = max(self.passed)
        run = self.passed[best]
        assert run.slo
        sure = run.slo.confidence
        message = f"The highest level that passes is {self._named(best)} (run {run.id})"
        message += (
            f", judged on the statistics of {run.slo.judged:,} requests."
            if sure is None
            else f": {run.slo.met:,} of {run.slo.judged:,} requests met {', '.join(run.slo.targets)}, which gives "
            f"{math.floor(sure * 100)}% confidence that {run.slo.required * 100:g}% do."
        )
        if sure is not None and sure < 0.95 and (self.runner.settings.number or self.runner.settings.duration):
            message += " Without --number and --duration, a longer run confirms it."
        message += {
            None: " The search stopped early, so a higher level may pass.",
            "max_level": " No higher level was allowed; raise --max-level, --number or the limit on open files.",
            "client": " The client was strained above it, so the limit may be the client's; add --workers to check.",
            "server": "",
        }[limit]
        return Search(
            variable,
            best if self._by_rate else int(best),
            run.id,
            finished and (sure or 0) >= 0.95,
            sure,
            limit,
            message,
        )
