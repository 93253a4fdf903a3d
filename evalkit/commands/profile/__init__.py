"""`evalkit profile`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...config.build import build_config
from ...config.common import TIME, ConfigFileSettings, PluginSettings
from ...config.layers import with_file
from ...config.merging import load_plugins
from ...config.output import RunSettings, VerdictOutputSettings
from ...config.settings import PerfSettings
from ...config.target import TargetSettings
from ...errors import EvalkitError
from ...plugin.options import Options, option
from ..base import Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class BudgetSettings(Options):
    """What a profile may spend."""

    max_duration: float = option(
        300.0, "Size the loads to end within this time. Default: 5m.", **TIME | {"minimum": 5, "maximum": 86400}
    )
    max_total_tokens: int = option(
        5_000_000, "The most tokens to spend, in and out together.", metavar="N", minimum=20_000, maximum=10**9
    )
    max_parallel: int = option(1280, "The most requests to send at once.", metavar="N", minimum=2, maximum=8192)


class PlanSettings(Options):
    """How its prompts are counted, and whether they are sent."""

    tokenizer_path: str | None = option(
        None, "The tokenizer: a folder, or a name on a hub. Default: the model's name.", metavar="PATH"
    )
    dry_run: bool = option(False, "Show the parts, and the most time and tokens that each takes. Send nothing.")


class ProfileServer(Command):
    """Fit a model of the engine to one server, for `evalkit predict`. It loads the
    server to its limits, so use one that nobody else is using.

    examples:
      evalkit profile --url URL --name h100
      evalkit predict h100 --search rate --slo "ttft<=1s" --scenario chat
      evalkit export h100 --output h100.json
    """

    settings = (
        *(TargetSettings, BudgetSettings, PlanSettings, RunSettings),
        *(VerdictOutputSettings, PluginSettings, ConfigFileSettings),
    )
    common = ("url", "name", "model", "api_key", "max_duration", "max_total_tokens", "dry_run", "json")
    reworded = {"url": "The server: a base URL, a /v1 URL or a full one.", "name": "The name to predict by."}
    api_options = ("extra_args",)
    cures = dict.fromkeys(
        ["parallel", "rate", "number", "duration", "input_tokens", "output_tokens", "dataset_path", "slo"],
        "A profile chooses its own loads. Give yours to `evalkit predict`.",
    )

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        load_plugins(with_file(given))
        return []

    def run(self, call: Call) -> "Runs":
        config = build_config(call.without(BudgetSettings), call.redactor, PerfSettings)
        if len(config.settings.url) > 1:
            raise EvalkitError("A profile is of one replica. Give one --url, and `evalkit predict` --replicas.")
        call.protect([config])

        from .measure import run_profile

        return run_profile(call, config, call.settings(BudgetSettings))

    def stored(self, selection: "Selection") -> "Runs":
        from ...prediction.server_profile import stored_profile
        from .result import Profiled

        profile = stored_profile(selection.runs[0].name or str(selection.ids[0]), selection.findings)
        return Profiled(selection.runs, profile, selection.findings.get("obstacle"))


COMMAND = ProfileServer
