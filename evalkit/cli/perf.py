"""`evalkit perf`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from .. import config, evalscope_flags, registry
from ..report.terminal import Terminal
from ..settings import Settings
from .arguments import Parser, check_writable, write_json
from .plugin_flags import add_plugin_options, choose_plugins

_DESCRIPTION = """\
Load-test a server, and store every request.

examples:
  evalkit perf                      measure the bundled demo server
  evalkit perf --url URL            measure yours
  evalkit perf --url URL --parallel 1 8 32 --input-tokens 1024 --ignore-eos
  evalkit perf --url URL --rate 5 --duration 60 --dataset-path prompts.jsonl
  evalkit perf --url URL --search parallel --slo "ttft<=300ms" "tpot<=50ms\""""


def parser(chosen: Mapping[str, Any], *, with_built_ins: bool = False) -> Parser:
    made = Parser("perf", _DESCRIPTION)
    made.add_argument("--config", metavar="FILE", help="Options from YAML, TOML or JSON. Flags win.")
    made.add_json()
    made.add_argument("--debug", action="store_true", help="Show tracebacks.")
    made.add_options(Settings.declared().values())
    made.add_hidden(evalscope_flags.Flags.declared().values())
    add_plugin_options(made, chosen, registry.KINDS if with_built_ins else ())
    return made


def read(words: Sequence[str]) -> dict[str, Any]:
    chosen = choose_plugins(words, ["api", "scenario", "dataset", "dataset_path", "prompt", "plugin", "visualizer"])
    declared = config.declared_options(chosen)
    full = parser(chosen, with_built_ins=not {"-h", "--help"}.isdisjoint(words))
    given = full.read(words, lambda flag: config.unknown_option(flag[2:], declared, as_flag=True))
    del given["debug"]
    return given


def run(words: Sequence[str], terminal: Terminal) -> int:
    with redirect_stdout(sys.stdout if {"-h", "--help"} & set(words) else sys.stderr):  # plugins may print
        given = read(words)
        json_path = given.pop("json")
        built = config.Config.build(given, terminal.redactor)
        check_writable(json_path)
        terminal.quiet = built.settings.quiet

        from .. import results
        from ..report import tables
        from ..session import invocation

        runs = invocation.run(built, terminal)
    if runs or runs.plan:
        say = terminal.message if json_path == "-" else terminal.result
        say(tables.plan(runs.plan) if runs.plan else tables.summary(runs, runs.search))
    if json_path:
        write_json(runs.to_dict(), json_path)
    if runs.interrupted:
        terminal.message("Interrupted. Every finished request is stored.")
        return 130
    results.require_judged(runs)
    for problem in runs.problems:
        terminal.message(f"evalkit: {problem}")
    return 1 if runs.problems else 0
