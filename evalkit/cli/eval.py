"""`evalkit eval`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..commands.eval.earlier import Earlier
from ..config.settings import EvalSettings
from ..report.terminal import Terminal
from . import measuring
from .arguments import Parser
from .plugin_flags import add_plugin_options, choosing_flags, chosen_by

_DESCRIPTION = """\
Score a server's answers, and measure its speed in the same run.

examples:
  evalkit eval --url URL --task gsm8k --limit 200 --parallel 16
  evalkit eval --url URL --task qa --dataset-path own.csv --match contains
  evalkit eval --url URL --task ifeval bfcl my_task.toml
  evalkit eval --url URL --task mmlu --parallel 1 32   does load change answers?
  evalkit eval --resume latest                         finish a stopped run"""
_COMMON = (
    *("url", "model", "api_key", "task", "dataset_path", "limit"),
    *("parallel", "max_tokens", "min_score", "name", "json"),
)


def parser(chosen: Mapping[str, Any], *, with_built_ins: bool = False) -> Parser:
    made = measuring.parser(EvalSettings, _DESCRIPTION, _COMMON)
    made.add_flag("--resume", group="task", metavar="RUN", help="Finish a stopped run, with its stored settings.")
    made.add_flag("--rescore", group="task", metavar="RUN", help="Score a run's stored replies again, with no server.")
    add_plugin_options(made, chosen, ("task", "api", "tracker") if with_built_ins else ())
    return made


def read(words: Sequence[str]) -> tuple[dict[str, Any], Earlier | None]:
    first = choosing_flags(words, EvalSettings, ["api", "task", "plugin", "visualizer", "db"], "--resume", "--rescore")
    earlier = Earlier.find(first)
    chosen = chosen_by(earlier.options(secrets_needed=False) if earlier else first, EvalSettings)
    given = measuring.read(parser(chosen, with_built_ins=measuring.wants_help(words)), words, EvalSettings, chosen)
    return given, Earlier.find(given | {"json": None})


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, EvalSettings):
        given, earlier = read(words)
        config, json_path = measuring.configure(given, terminal, EvalSettings, earlier.options() if earlier else None)

    from ..commands.eval.measure import run_eval

    return measuring.conclude(
        lambda: run_eval(config, terminal, earlier), terminal, json_path, config.settings.all_percentiles
    )
