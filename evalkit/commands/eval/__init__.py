"""`evalkit eval`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...config.build import build_config
from ...config.common import ConfigFileSettings
from ...config.evalscope import renamed
from ...config.layers import with_file
from ...config.merging import chosen_plugins, merge
from ...config.output import OutputSettings
from ...config.settings import EvalSettings
from ...config.target import TargetSettings
from ...plugin.options import Options, option
from ..base import Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class EarlierSettings(Options):
    """The stored runs that an eval adds to."""

    resume: str | None = option(None, "Finish a stopped run, with its stored settings.", metavar="RUN", group="task")
    rescore: str | None = option(
        None, "Score a run's stored replies again, with no server.", metavar="RUN", group="task"
    )


class Eval(Command):
    """Score a server's answers, and measure its speed in the same run.

    examples:
      evalkit eval --url URL --task gsm8k --limit 200 --parallel 16
      evalkit eval --url URL --task qa --dataset-path own.csv --match contains
      evalkit eval --url URL --task ifeval bfcl my_task.toml
      evalkit eval --url URL --task mmlu --parallel 1 32   does load change answers?
      evalkit eval --resume latest                         finish a stopped run
    """

    settings = (EvalSettings, EarlierSettings, OutputSettings, ConfigFileSettings)
    common = (
        *("url", "model", "api_key", "task", "dataset_path", "limit"),
        *("parallel", "max_tokens", "min_score", "name", "json"),
    )
    reworded = {
        "output_tokens": "The same as --max-tokens, but a list is a sweep.",
        "max_tokens": "The most tokens in a reply. Default: 2,048, and up to 32,768 for a reply that needs them.",
        "prompt_column": "The column or key that holds the question.",
        "seed": "The seed of --limit, few-shot examples and arrivals. It is also sent to the server.",
    }
    cures = {"number": "Use --limit.", "dataset": "Use --task."}
    plugin_kinds = ("task", "api", "tracker")

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        from .earlier import Earlier

        values = {name: value for name, value in with_file(given).items() if name not in ("dataset", "scenario")}
        earlier = Earlier.find(values)
        return chosen_plugins(merge(renamed(earlier.options() if earlier else values), EvalSettings))

    def run(self, call: Call) -> "Runs":
        from .earlier import Earlier

        earlier = Earlier.find(call.without())
        if earlier and earlier.action == "resume":  # the server's are needed only if samples are left to send
            earlier.require_secrets(but=TargetSettings.declared())
        config = build_config(renamed(earlier.options() if earlier else call.without()), call.redactor, EvalSettings)
        call.protect([config])

        from .measure import run_eval

        return run_eval(call, config, earlier)

    def stored(self, selection: "Selection") -> "Runs":
        from .result import EvalResult

        is_one_server = len({run.invocation_id for run in selection.rows}) == 1 and not selection.mixes_servers
        return EvalResult(
            selection.runs, selection.criteria, selection.options, selection.store if is_one_server else None
        )


COMMAND = Eval
