"""The search for one setting's best load."""

from ...analysis.capacity import capacity_at_load, saturation, work_rate
from ...analysis.ranking import WITHIN_DRIFT
from ...config.settings import PerfSettings
from ...run.planners.search import Searcher
from ...run.step import Step

_SATURATED_AT = 4  # times the knee's concurrency: a server may gain nothing at twice that, and much at four times
_DROPPED_PRECISION = 1.25  # a dropped setting's highest load is found to within this factor


class GoodputSearcher(Searcher):
    """A search that looks for goodput, and gives up on a setting that cannot win."""

    def __init__(self, settings: PerfSettings, pattern: Step, to_beat: float = 0.0) -> None:
        """`to_beat` is the leader's goodput, scaled to this setting's number of GPUs."""
        super().__init__(settings, pattern, note=lambda _: None)
        self._to_beat = to_beat
        self.dropped = False

    def stops_early(self) -> bool:
        if self._is_saturated():
            return True
        if self.probes.passed and self.probes.failed:
            headroom = min(self.probes.failed) / max(self.probes.passed)
            if headroom <= _DROPPED_PRECISION and self._cannot_win(headroom):
                self.dropped = True
                return True
        return False

    def after_narrowing(self) -> None:
        if knee := self._knee():  # a higher concurrency would only add queueing
            self.probes.forget_passes_above(knee)
        self.dropped = self.dropped or self._cannot_win(headroom=1)

    def needs_confirming(self) -> bool:
        return not self.dropped

    def _cannot_win(self, headroom: float) -> bool:
        """Return whether it stays behind even if its load, and so its goodput, grows by the factor `headroom`."""
        if not (passed := self.probes.passed):
            return False
        goodput = capacity_at_load([passed[max(passed)]], searched=True).goodput
        return goodput * headroom < WITHIN_DRIFT * self._to_beat

    def _knee(self) -> float | None:
        passed = {} if self.probes.by_rate else self.probes.passed
        return saturation({value: work_rate(run) for value, run in passed.items()})

    def _is_saturated(self) -> bool:
        if not (knee := self._knee()):
            return False
        beyond_knee = max(self.probes.passed) / knee
        return beyond_knee >= _SATURATED_AT or (beyond_knee >= 2 and bool(self.probes.failed))
