"""`evalkit predict`."""

from dataclasses import MISSING
from typing import TYPE_CHECKING

from ...config.common import ConfigFileSettings
from ...config.load import PerfLoadSettings, SloGateSettings
from ...config.output import DatabaseSettings, OutputSettings, ProgressSettings, RecordingSettings, SizingSettings
from ...config.target import TargetSettings
from ...config.workload import DatasetSettings
from ...plugin.options import Options, option
from ..base import Call, LoadCommand

if TYPE_CHECKING:
    from ...results.runs import Runs


class PredictSettings(Options):
    """The profile, and how many such servers there are."""

    profile: str = option(MISSING, "The --name of a profile, or an exported one's file.", metavar="PROFILE")
    replicas: int = option(1, "Predict this many such servers, used round-robin.", metavar="N", minimum=1, maximum=256)
    api: str | None = option(None, "The API plugin. Default: openai.", metavar="NAME")


class Predict(LoadCommand):
    """Predict what `evalkit perf` would measure, from a profile and with no server.

    examples:
      evalkit predict h100 --parallel 1 8 32 --input-tokens 1024
      evalkit predict h100 --search rate --slo "ttft<=1s" --scenario chat
      evalkit predict h100 --search rate --slo "ttft<=1s" --replicas 8
      evalkit predict h100.json --stages 60s:5 20s:15 120s:5 --slo "ttft<=1s"
    """

    settings = (
        *(PredictSettings, DatasetSettings, PerfLoadSettings, SloGateSettings, SizingSettings),
        *(DatabaseSettings, ProgressSettings, OutputSettings, ConfigFileSettings),
    )
    passed_over = (TargetSettings, RecordingSettings)
    arguments = ("profile",)
    common = ("parallel", "rate", "stages", "input_tokens", "output_tokens", "slo", "search", "replicas", "json")
    plugin_kinds = ("dataset",)
    reworded = {"fail_on_slo": "Exit with status 1 unless it is measured, as no prediction is; or never."}
    cures = dict.fromkeys(TargetSettings.declared(), "A prediction asks no server.") | dict.fromkeys(
        ["name", "tag", "visualizer", "store_text"], "A prediction is never stored or tracked. --json keeps it."
    )

    def run(self, call: Call) -> "Runs":
        from ...prediction.predictor import Predictor
        from ...prediction.server_profile import find_profile
        from .result import PredictedResult

        settings = call.settings(PredictSettings)
        profile = find_profile(settings.profile, call.finder())
        options = call.without(PredictSettings) | ({"api": settings.api} if settings.api else {})
        predictor = Predictor(profile, options, settings.replicas, call.redactor, call.terminal.note)
        call.protect([predictor.config])
        return PredictedResult(predictor.predict(), predictor.config)


COMMAND = Predict
