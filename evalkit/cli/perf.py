"""`evalkit perf`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config import evalscope as flags
from ..config.settings import PerfSettings
from ..report.terminal import Terminal
from . import measuring
from .arguments import Parser
from .plugin_flags import add_plugin_options, choosing_flags, chosen_by

_DESCRIPTION = """\
Load-test a server, and store every request's timings.

examples:
  evalkit perf                      measure the bundled demo server
  evalkit perf --url URL            measure yours
  evalkit perf --url URL --parallel 1 8 32 --input-tokens 1024
  evalkit perf --url URL --rate 5 --dataset-path prompts.jsonl
  evalkit perf --url URL --search rate --slo "ttft<=300ms" "tpot<=50ms\""""
_COMMON = (
    *("url", "model", "api_key", "parallel", "rate", "number", "duration"),
    *("input_tokens", "output_tokens", "dataset_path", "slo", "search", "name", "json"),
)


def parser(chosen: Mapping[str, Any], *, with_built_ins: bool = False) -> Parser:
    made = measuring.parser(PerfSettings, _DESCRIPTION, _COMMON)
    made.add_hidden(flags.Flags.declared().values())
    add_plugin_options(made, chosen, ("api", "dataset", "tracker") if with_built_ins else ())
    return made


def chosen_plugins(words: Sequence[str]) -> dict[str, Any]:
    names = ["api", "scenario", "classes", "dataset", "dataset_path", "prompt", "plugin", "visualizer"]
    columns = ["--prompt-column", "--encoding", "--time-column", "--input-column", "--output-column"]
    return chosen_by(choosing_flags(words, PerfSettings, names, *columns), PerfSettings)


def read(words: Sequence[str]) -> dict[str, Any]:
    chosen = chosen_plugins(words)
    return measuring.read(parser(chosen, with_built_ins=measuring.wants_help(words)), words, PerfSettings, chosen)


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, PerfSettings):
        config, json_path = measuring.configure(read(words), terminal, PerfSettings)

    from ..run.measurement import run_perf

    return measuring.conclude(lambda: run_perf(config, terminal), terminal, json_path, config.settings.all_percentiles)
