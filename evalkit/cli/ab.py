"""`evalkit ab`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from ..compat import flags
from ..config.ab import build_ab
from ..config.gate import GateSettings
from ..config.settings import PerfSettings
from ..config.sides import SideSettings
from ..errors import EvalkitError
from ..files.output import check_writable
from ..report.terminal import Terminal
from . import measuring, perf
from .arguments import Parser, write_json
from .plugin_flags import add_plugin_options

_DESCRIPTION = """\
Send the same requests to two servers in alternating blocks, until it is settled whether B is worse than A.

It takes the workload and load options of `evalkit perf`. --number is the most requests for each side.

example:
  evalkit ab http://old:8000 http://new:8000 --parallel 8 --ignore-eos --strict"""
_COMMON = ("model", "api_key", "parallel", "rate", "max_duration", "junit", "name")


def parser(chosen: Mapping[str, Any] | None = None) -> Parser:
    made = Parser("ab", _DESCRIPTION, "URL_A URL_B [OPTIONS]", conflict_handler="resolve")
    made.add_argument("urls", nargs="*", metavar="URL_A URL_B", help="The baseline, and the candidate.")
    declared = PerfSettings.declared()
    made.add_hidden(own for name, own in declared.items() if name not in _COMMON)
    add_plugin_options(made, chosen or {})
    made.add_options([*(declared[name] for name in _COMMON), *SideSettings.declared().values()], "options")
    made.add_json()
    made.add_argument("--config", metavar="FILE", help="Options from YAML, TOML or JSON. Flags win.")
    made.add_options(GateSettings.declared().values())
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
    settings = config.sides[0].settings
    check_writable(json_path)
    terminal.quiet = settings.quiet

    from ..run.ab import run_ab
    from . import gating

    with redirect_stdout(sys.stderr):
        found, runs = run_ab(config, terminal)
    if found is None:
        return measuring.conclude(lambda: runs, terminal, json_path)
    gating.show(found, config.gate, terminal, json_path)
    if json_path:
        write_json(found.to_dict(), json_path)
    return measuring.trouble(runs, terminal) or gating.exit_status(found, config.gate)
