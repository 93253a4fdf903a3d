"""One setting's search. Unlike that of `perf`, it looks for goodput, and gives up on a setting that cannot win."""

from dataclasses import dataclass

from ..analysis import capacity
from ..analysis.sweeps import work_rate
from ..run.planners.base import Planner
from ..run.planners.search import Searcher

_NEARLY_ALL = 0.95
_FLAT_FOR = 4  # times the concurrency; a server may gain nothing from two streams, and much from four
_HOPELESS = 0.8  # of the leader's goodput
_ROUGHLY = 1.25  # how closely a hopeless setting's limit is found


@dataclass
class Contest(Searcher):
    to_beat: float = 0.0  # the leader's goodput, with as many GPUs as this setting has
    dropped: bool = False

    def _narrow(self) -> Planner[None]:
        yield from super()._narrow()
        if self._is_saturated() or self._is_past_its_peak():  # more streams would only wait longer
            self.passed = {value: run for value, run in self.passed.items() if value <= self._knee()}
        self.dropped = self.dropped or self._is_hopeless(at_best=1)

    def _needs_confirming(self) -> bool:
        return not self.dropped

    def _next_load(self) -> float | None:
        if self._is_saturated():
            return None
        if self.passed and self.failed:
            room = min(self.failed) / max(self.passed)
            if room <= _ROUGHLY and self._is_hopeless(at_best=room):
                self.dropped = True
                return None
        return super()._next_load()

    def _is_hopeless(self, at_best: float) -> bool:
        """Goodput grows at most in step with the load."""
        if not self.passed:
            return False
        goodput = capacity.at([self.passed[max(self.passed)]], searched=True).goodput
        return goodput * at_best < _HOPELESS * self.to_beat

    def _knee(self) -> float:
        most = max(map(work_rate, self.passed.values()))
        return min(value for value, run in self.passed.items() if work_rate(run) >= _NEARLY_ALL * most)

    def _is_past_its_peak(self) -> bool:
        if self._by_rate or not self.passed:
            return False
        return work_rate(self.passed[max(self.passed)]) < _NEARLY_ALL * max(map(work_rate, self.passed.values()))

    def _is_saturated(self) -> bool:
        if self._by_rate or not self.passed:
            return False
        reach = max(self.passed) / self._knee()
        return reach >= _FLAT_FOR or (reach >= 2 and bool(self.failed))
