"""`evalkit fidelity`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from ..config.fidelity import build_fidelity, declared
from ..config.inputs import protect_inputs
from ..config.layers import with_file
from ..config.settings import PerfSettings
from ..report.terminal import Terminal
from . import measuring
from .arguments import Parser, write_json

_DESCRIPTION = """\
Test whether a server is still the same model, from its log probabilities.
It needs no labelled data.

examples:
  evalkit fidelity URL_A URL_B
  evalkit fidelity URL --name bf16      record a reference
  evalkit fidelity bf16 URL             compare a server with it
  evalkit fidelity URL --parallel 1 32  measure the effect of batching alone"""
_COMMON = ("max_kl", "name", "number", "parallel", "dataset_path", "json")


def parser() -> Parser:
    made = Parser("fidelity", _DESCRIPTION, "REFERENCE [CANDIDATE] [OPTIONS]", _COMMON)
    made.add_argument("reference", metavar="REFERENCE", help="A URL, or a stored run of this command.")
    made.add_argument("candidate", nargs="?", metavar="CANDIDATE", help="The URL or the stored run to compare with it.")
    made.add_options(declared().values())
    made.add_config()
    made.add_json()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, PerfSettings):
        given = parser().read(words)
        sides = list(filter(None, [given.pop("reference"), given.pop("candidate")]))
        json_path = given.pop("json")
        config = build_fidelity(sides, with_file(given), terminal.redactor)
        protect_inputs(given, [side.config for side in config.sides], json_path)
    terminal.quiet = config.sides[0].config.settings.quiet

    from ..commands.fidelity.measure import run_fidelity
    from ..report import fidelity

    with redirect_stdout(sys.stderr):
        found, runs = result = run_fidelity(config, terminal)
    say = terminal.message if json_path == "-" else terminal.result
    if found:
        say(fidelity.as_text(found))
    elif not (runs.interrupted or runs.problems):
        word = runs[0].name or runs[0].id
        failed = f", and {runs[0].requests.failed} failures," if runs[0].requests.failed else ""
        say(f"Recorded {runs[0].requests.ok} replies{failed} as run {runs[0].id}. Next: evalkit fidelity {word} URL")
    if json_path:
        write_json(result.to_dict(), json_path)
    return measuring.trouble(runs, terminal) or int(bool(found and found.verdict != "pass"))
