"""A search of a real server that starts at the answer which its profile predicts."""

from dataclasses import replace

from evalkit_server.engine_model import Profile

from ..analysis.run import Run, Search
from ..config.settings import PerfSettings
from ..run.planners.base import Note, Planner
from ..run.planners.probes import Probes, ProbeSize
from ..run.planners.search import Searcher
from ..run.step import Step
from .predictor import Predictor

_TRIES = 2  # the second with the profile's times scaled to those of the first
# The server is like the model if its times over the model's lie between these.
_ALIKE_TPOT, _ALIKE_TTFT = (0.92, 1.04), (0.0, 1.25)
_MOST_RESCALED = 1.5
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
        self._predictor, self._model, self._note = predictor, model, note
        answer, self._predicted = predicted
        self._is_limited = answer.limit == "server"
        super().__init__(settings, pattern, note, answer.best)

    def find(self) -> Planner[None]:
        probes = self.probes
        if self._is_limited and probes.by_rate and not probes.user_sized and (yield from self._confirm_the_model()):
            return
        if probes.runs:
            self._note("The server is not as its profile says, so the search goes on without it.")
        yield from super().find()

    def _confirm_the_model(self) -> Planner[bool]:
        """Return whether the server passes at the predicted answer with the predicted times, and fails well above."""
        probes, engine, predicted, value = self.probes, self._predictor.engine, self._predicted, self.start
        for _ in range(_TRIES):
            if not (value and predicted) or value >= min(probes.failed, default=value + 1):
                return False
            probes.pace, size = probes.pace.seen_in(predicted), self.confirming_size(predicted)
            passes = yield from probes.run(value, size)
            run = probes.runs[-1]
            tpot, ttft = _ratios(run, self._modelled(engine, value, size, run))
            if _ALIKE_TPOT[0] <= tpot <= _ALIKE_TPOT[1] or run.stop_reason:
                is_alike = passes and _ALIKE_TTFT[0] <= ttft <= _ALIKE_TTFT[1]
                return is_alike and (yield from self._fails_well_above(value))
            if not 1 / _MOST_RESCALED < tpot < _MOST_RESCALED:
                return False
            engine = self._rescaled(engine, tpot, value, size, run)
            answer, predicted = self._predictor.search_again(self._model, engine, value)
            value = answer.best
        return False

    def _fails_well_above(self, value: float) -> Planner[bool]:
        above = float(f"{min(_WELL_ABOVE * value, self.highest_allowed()):.3g}")
        if not self.probes.failed and (above <= value or (yield from self.probes.run(above))):
            return False
        self.probes.forget_passes_above(value)
        self.confirm(value, "Its margin was set on the profile, whose times that run bore out.")
        return True

    def _modelled(self, engine: Profile, value: float, size: ProbeSize, run: Run) -> Run:
        """Return a probe as an engine would have served it. With the run's index, it has the run's arrivals."""
        probes = Probes(self._predictor.config.settings, replace(self._model, index=run.step), lambda _: None)
        probes.pace, probes.stops_early = self.probes.pace, False
        return self._predictor.follow(probes.run(value, size), engine)[0][-1].run

    def _rescaled(self, engine: Profile, ratio: float, value: float, size: ProbeSize, run: Run) -> Profile:
        """Return the engine with the factor on its times that gives the run's TPOT. Under load, TPOT magnifies one."""
        tried = ratio**0.5
        left, _ = _ratios(run, self._modelled(engine.slower(tried), value, size, run))
        part = (ratio - 1) / (ratio - left) if ratio != left else 1.0
        return engine.slower(tried ** min(max(part, 0.0), 2.0))


def _ratios(run: Run, modelled: Run) -> tuple[float, float]:
    """Return a run's mean TPOT and its TTFT p90, each over the model's. They are 0 if it has none."""
    if not (run.tpot and run.ttft and modelled.tpot and modelled.ttft):
        return 0.0, 0.0
    return run.tpot.mean / modelled.tpot.mean, run.ttft.p90 / modelled.ttft.p90
