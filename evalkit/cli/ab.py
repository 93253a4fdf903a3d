"""`evalkit ab`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from ..config import evalscope as flags
from ..config.ab import AbSettings, build_ab
from ..config.gate import GateSettings
from ..config.inputs import protect_inputs
from ..config.settings import PerfSettings
from ..config.sides import SideSettings
from ..errors import EvalkitError
from ..report.terminal import Terminal
from . import measuring, perf
from .arguments import Parser, write_json
from .plugin_flags import add_plugin_options

_DESCRIPTION = """\
Send the same requests to two servers in alternating blocks, until it is clear
whether B is slower than A. It exits with 1 unless B passes.

It also takes the workload and load options of `evalkit perf`. There, --number
and --duration are limits for each side.

example:
  evalkit ab http://old:8000 http://new:8000 --parallel 8"""
_COMMON = ("parallel", "rate", "threshold", "max_duration", "name", "json")
_SHOWN = ("parallel", "rate", "name", "model", "api_key", "junit")  # of the options of `perf`


def parser(chosen: Mapping[str, Any] | None = None) -> Parser:
    made = Parser("ab", _DESCRIPTION, "URL_A URL_B [OPTIONS]", _COMMON)
    made.add_argument("urls", nargs="*", metavar="URL_A URL_B", help="The baseline, and the candidate.")
    measuring.add_perf_options(made, _SHOWN)
    add_plugin_options(made, chosen or {})
    for settings in (AbSettings, SideSettings, GateSettings):
        made.add_options(settings.declared().values())
    made.add_json()
    made.add_config()
    return made


def _read(words: Sequence[str]) -> tuple[tuple[str, str], dict[str, Any]]:
    chosen = {} if measuring.wants_help(words) else perf.chosen_plugins(words)
    given = parser(chosen).read(words)
    urls = given.pop("urls")
    if len(urls) != 2:
        raise EvalkitError("ab takes two URLs, before its options: evalkit ab URL_A URL_B [OPTIONS]")
    return (urls[0], urls[1]), given


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, PerfSettings):
        urls, given = _read(words)
        json_path = given.pop("json")
        config = build_ab(urls, flags.own_options(given, PerfSettings, terminal.note), terminal.redactor)
        protect_inputs(given, config.sides, json_path)
    terminal.quiet = config.sides[0].settings.quiet

    from ..commands.ab.measure import run_ab
    from . import gating

    with redirect_stdout(sys.stderr):
        found, runs = run_ab(config, terminal)
    if found is None:
        return measuring.conclude(lambda: runs, terminal, json_path)
    gating.show(found, config.gate, terminal, json_path)
    if json_path:
        write_json(found.to_dict(), json_path)
    return measuring.trouble(runs, terminal) or gating.exit_status(found, config.gate)
