"""`perf --profile`: what a profile predicts of a load test, and the search that starts there."""

from typing import Any

from ...config.output import RecordingSettings
from ...config.settings import PerfSettings
from ...config.target import TargetSettings
from ...prediction.guided import GuidedSearcher
from ...prediction.predictor import Predictor, quiet
from ...prediction.server_profile import find_profile
from ...prediction.workloads import require_text_generation
from ...run.planners import choose_planner
from ...run.planners.base import Note, Planner
from ...run.planners.search import search
from ...run.step import Step
from ...target.server import TargetServer
from ..base import Call
from . import GuideSettings


class Guide:
    """The prediction of a load test. It is made before anything is sent, so one that fails costs no run."""

    def __init__(self, call: Call, word: str, target: TargetServer) -> None:
        require_text_generation(target)
        self._profile = find_profile(word, call.finder())
        options = call.without(GuideSettings, TargetSettings, RecordingSettings)
        options |= {} if target.api.starts_server else {"api": target.settings.api}
        self._predictor = Predictor(self._profile, options, len(target.network.urls), call.redactor, quiet)
        self._predicted = self._predictor.predict()
        self.prediction = self._predicted.prediction

    def planner(self, settings: PerfSettings, steps: list[Step], note: Note) -> Planner[Any]:
        """Return the planner of the real steps, which are those of the prediction, one for one."""
        measured, model = self._profile.measured, steps[0].target.model
        if measured and measured.model != model:
            note(f"The profile {self._profile.name} is of {measured.model}, and this server has {model}.")
        if not settings.search:
            return choose_planner(settings, steps, note)
        expected = zip(self._predictor.steps, self._predicted.answers, strict=True)
        return search(
            settings, steps, note, lambda step: GuidedSearcher(settings, step, note, self._predictor, *next(expected))
        )
