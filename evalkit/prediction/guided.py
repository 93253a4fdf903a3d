"""A search of a real server that starts at the answer which its profile predicts."""

import math
from dataclasses import replace

from evalkit_server.engine_model import Profile

from ..analysis.capacity import work_rate
from ..analysis.run import Run
from ..analysis.slo_result import Search
from ..config.settings import PerfSettings
from ..run.planners.base import Note, Planner
from ..run.planners.probes import SHORT, ProbeSize, SearchProbes
from ..run.planners.search import Searcher
from ..run.step import Step
from .predictor import Predictor, quiet

_TRIES = 2  # the second with the profile's times scaled to those of the first
# The server is like the model if its mean TPOT, its TTFT p95 and its throughput in overload, each over the model's for
# the same arrivals, keep within these. A faster server gets more room, since the answer is then on the safe side.
_ALIKE_TPOT, _MOST_TTFT, _ALIKE_THROUGHPUT = (0.92, 1.04), 1.25, 0.96
_MOST_RESCALED = 1.5  # the factor in TPOT beyond which the profile is given up
# Its requests are in confirming runs. One burst can make a hundred misses, so a third of this passes overloads by luck.
_LONG_TRIAL = ProbeSize(45, 180)
_HEADROOM, _MOST_LOWERED = 1.04, 5  # times the answer must hold in that trial; and how often it is lowered until then
_WELL_ABOVE = 1.75  # times the answer; even a short probe should fail there


class GuidedSearcher(Searcher):
    """A search whose short probes and long trial are simulated, if a run shows the server to be like its model.

    Otherwise it goes on as any search does, from where that run was.
    """

    def __init__(
        self,
        settings: PerfSettings,
        pattern: Step,
        note: Note,
        predictor: Predictor,
        model: Step,
        predicted: tuple[Search, Run | None],
    ) -> None:
        """`model` is the same pattern among the predictor's steps, and `predicted` its answer with that one's run."""
        self._predictor, self._model = predictor, model
        answer, self._predicted = predicted
        self._is_limited = answer.limit == "server"
        super().__init__(settings, pattern, note, answer.best)

    def find(self) -> Planner[None]:
        probes = self.probes
        probes.announces = False
        if self._is_limited and probes.by_rate and not probes.user_sized and (yield from self._confirm_the_model()):
            return
        probes.announces = True
        if probes.runs:
            self._note("The server is not as its profile says, so the search goes on without it.")
        yield from super().find()

    def _confirm_the_model(self) -> Planner[bool]:
        """Return whether the server passes at the predicted answer with the predicted times, and fails well above."""
        probes, engine, predicted, value = self.probes, self._predictor.engine, self._predicted, self.start
        for _ in range(_TRIES):
            if not (value and predicted):
                return False
            probes.pace, size = probes.pace.seen_in(predicted), self.confirming_size(predicted)
            if not (value := self._safe(engine, value, size)) or value >= min(probes.failed, default=math.inf):
                return False
            passes = yield from probes.run(value, size)
            run = probes.runs[-1]
            tpot, ttft = _ratios(run, self._modelled(engine, value, size, run.step))
            if _ALIKE_TPOT[0] <= tpot <= _ALIKE_TPOT[1] or run.stop_reason:
                is_alike = passes and ttft <= _MOST_TTFT
                if not (is_alike and (yield from self._saturates_alike(engine, value))):
                    return False
                probes.forget_passes_above(value)
                self.confirm(value, "Its margin was set on the profile, whose times the server bore out.")
                return True
            if not 1 / _MOST_RESCALED < tpot < _MOST_RESCALED:
                return False
            engine = self._rescaled(engine, tpot, value, size, run)
            answer, predicted = self._predictor.search_again(self._model, engine, value)
            value = answer.best
        return False

    def _safe(self, engine: Profile, value: float, confirming: ProbeSize) -> float | None:
        """Return the rate, lowered until a little more holds on the model, in a far longer trial than a real one."""
        size = ProbeSize(_LONG_TRIAL.requests * confirming.requests, _LONG_TRIAL.service_times)
        for _ in range(_MOST_LOWERED):
            if self._modelled(engine, float(f"{_HEADROOM * value:.3g}"), size, 0).passed:
                return value
            value = float(f"{value / _HEADROOM:.3g}")
        return None

    def _saturates_alike(self, engine: Profile, value: float) -> Planner[bool]:
        """Return whether an overload fails, and gets the model's throughput. A lower limit shows only there."""
        probes, above = self.probes, float(f"{min(_WELL_ABOVE * value, self.highest_allowed()):.3g}")
        if above <= value or (yield from probes.run(above)):
            return False
        limits = (run.explanation.limit for run in probes.runs if run.explanation)
        if any(limit and limit.kind == "sequences" and limit.value < engine.max_sequences for limit in limits):
            return False  # a few sequences fewer cost less throughput than so short a run can show
        run = probes.runs[-1]
        return work_rate(run) >= _ALIKE_THROUGHPUT * work_rate(self._modelled(engine, above, SHORT, run.step))

    def _modelled(self, engine: Profile, value: float, size: ProbeSize, index: int) -> Run:
        """Return a probe as an engine would serve it. With a real probe's index, it has that one's arrivals."""
        probes = SearchProbes(self._predictor.config.settings, replace(self._model, index=index), quiet)
        probes.pace, probes.cuts_short = self.probes.pace, size == SHORT
        return self._predictor.follow(probes.run(value, size), engine)[0][-1].run

    def _rescaled(self, engine: Profile, ratio: float, value: float, size: ProbeSize, run: Run) -> Profile:
        """Return the engine with the factor on its times that gives the run's TPOT. Under load, TPOT magnifies one."""
        tried = ratio**0.5
        left, _ = _ratios(run, self._modelled(engine.slower(tried), value, size, run.step))
        part = (ratio - 1) / (ratio - left) if ratio != left else 1.0
        return engine.slower(tried ** min(max(part, 0.0), 2.0))


def _ratios(run: Run, modelled: Run) -> tuple[float, float]:
    """Return a run's mean TPOT and its TTFT p95, each over the model's. They are 0 if it has none."""
    if not (run.tpot and run.ttft and modelled.tpot and modelled.ttft):
        return 0.0, 0.0
    return run.tpot.mean / modelled.tpot.mean, run.ttft.p95 / modelled.ttft.p95
