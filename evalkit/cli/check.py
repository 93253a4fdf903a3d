"""`evalkit check`."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from ..config.check import build_check, declared
from ..config.inputs import protect_inputs
from ..config.layers import with_file
from ..config.settings import PerfSettings
from ..report.terminal import Terminal, wrap
from .arguments import Parser, write_json
from .plugin_flags import choosing_flags

_DESCRIPTION = """\
Test whether an endpoint follows OpenAI's chat API, in about sixty small
requests.

examples:
  evalkit check --url URL
  evalkit check --url URL --skip tools json_schema"""
_COMMON = ("url", "model", "api_key", "only", "skip", "json")


def parser(plugin_files: Any = ()) -> Parser:
    made = Parser("check", _DESCRIPTION, "--url URL [OPTIONS]", _COMMON)
    made.add_options(declared(plugin_files).values())
    made.add_config()
    made.add_json()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    files = with_file(choosing_flags(words, PerfSettings, ["plugin"])).get("plugin")
    given = parser(files).read(words)
    json_path = given.pop("json")
    config = build_check(with_file(given), terminal.redactor)
    protect_inputs(given, [config.target], json_path)
    terminal.quiet = config.target.settings.quiet

    from ..commands.check.measure import run_checks

    with redirect_stdout(sys.stderr):
        checked = run_checks(config, terminal)
    failed = [check.name for check in checked.checks if check.result == "fail"]
    counts = ", ".join(f"{n} {result}" for result, n in Counter(check.result for check in checked.checks).items())
    verdict = f"FAIL: {', '.join(failed)}" if failed else "No check failed"
    lines = [wrap(f"{verdict} ({counts}). The requests are in run {checked.run_id}."), ""]
    width = max(len(check.name) for check in checked.checks) + 2
    for check in checked.checks:
        word = "FAIL" if check.result == "fail" else check.result
        lines.append(wrap(check.evidence, " " * (width + 13), f"{check.name:{width}}{word:13}"))
    (terminal.message if json_path == "-" else terminal.result)("\n".join(lines))
    if json_path:
        write_json(checked.to_dict(), json_path)
    return int(bool(failed))
