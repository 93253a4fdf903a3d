"""`evalkit perf`."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import config, evalscope_flags
from ..report.terminal import Terminal
from ..settings import Settings
from . import measuring
from .arguments import Parser
from .plugin_flags import add_plugin_options, choosing_flags

_DESCRIPTION = """\
Load-test a server, and store every request.

examples:
  evalkit perf                      measure the bundled demo server
  evalkit perf --url URL            measure yours
  evalkit perf --url URL --parallel 1 8 32 --input-tokens 1024 --ignore-eos
  evalkit perf --url URL --rate 5 --duration 60 --dataset-path prompts.jsonl
  evalkit perf --url URL --search parallel --slo "ttft<=300ms" "tpot<=50ms\""""
_COMMON = (
    *("url", "model", "api_key", "parallel", "rate", "number", "duration"),
    *("input_tokens", "output_tokens", "dataset_path", "slo", "search", "name"),
)


def parser(chosen: Mapping[str, Any], *, with_built_ins: bool = False) -> Parser:
    made = measuring.parser(Settings, _DESCRIPTION, _COMMON)
    made.add_hidden(evalscope_flags.Flags.declared().values())
    add_plugin_options(made, chosen, ("api", "dataset", "tracker") if with_built_ins else ())
    return made


def read(words: Sequence[str]) -> dict[str, Any]:
    names = ["api", "scenario", "dataset", "dataset_path", "prompt", "plugin", "visualizer"]
    chosen = config.merge(choosing_flags(words, Settings, names), Settings, whole=False)
    return measuring.read(parser(chosen, with_built_ins=measuring.wants_help(words)), words, Settings, chosen)


def run(words: Sequence[str], terminal: Terminal) -> int:
    return measuring.run(words, terminal, Settings, lambda words: (read(words), None))
