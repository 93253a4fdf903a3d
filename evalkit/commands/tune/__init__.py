"""`evalkit tune`."""

from dataclasses import MISSING
from typing import TYPE_CHECKING

import msgspec

from ...config.common import ConfigFileSettings
from ...config.load import SteadyLoadSettings
from ...config.output import RecordingSettings, SizingSettings, VerdictOutputSettings
from ...config.settings import EvalSettings, PerfSettings, TuneSettings
from ...config.target import TargetSettings
from ...config.workload import DatasetSettings
from ...plugin.options import option
from ..base import Call, LoadCommand

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class TuneFileSettings(ConfigFileSettings):
    """The file of a tuning, and the stored tuning that it continues."""

    config: str = option(MISSING, "The command, the grid and the workload. Flags override it.", metavar="FILE")
    resume: str | None = option(
        None, "Try only the settings that are left, or that failed.", metavar="NAME", bare="latest"
    )


class Tune(LoadCommand):
    """Start a server with each setting of a grid, load-test it, and rank the
    settings by goodput per GPU.

    FILE is YAML, TOML or JSON. It takes the options below, a command and a grid:
      command: llama-server -m {weights} -np {slots} --host 127.0.0.1 --port {port}
      grid: {weights: [q8.gguf, q4.gguf], slots: [1, 4, 8]}
      slo: ["ttft<=800ms"]
      max_kl: 0.01                      optional: fidelity to the first setting
      min_score: 0.8                    optional: the lowest score on the eval below
      eval: {task: gsm8k, limit: 200}   or max_perplexity, with task: perplexity
    """

    settings = (
        *(TuneFileSettings, TuneSettings, TargetSettings, DatasetSettings, SteadyLoadSettings),
        *(SizingSettings, RecordingSettings, VerdictOutputSettings),
    )
    arguments = ("config",)
    common = ("dry_run", "resume", "name", "json")
    cures = {
        name: f"Write it as `eval: {{{name}: ...}}`."
        for name in EvalSettings.declared().keys() - PerfSettings.declared().keys()
    } | {"stages": "Settings are ranked by capacity, which stages do not show. Give them to `evalkit perf`."}

    def run(self, call: Call) -> "Runs":
        from .measure import run_tune
        from .plan import build_plan

        resume = TuneFileSettings.build(call.values | {"config": ""}).resume  # from Python, there may be no file
        return run_tune(call, build_plan(call), resume)

    def stored(self, selection: "Selection") -> "Runs | None":
        from ...analysis.ranking import Ranking
        from .result import Tuning

        if "tune" not in selection.findings:
            return None
        ranking = msgspec.convert(selection.findings["tune"], Ranking)
        return Tuning(selection.store, selection.runs, ranking, selection.criteria, selection.sizing_options)


COMMAND = Tune
