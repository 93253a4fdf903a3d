"""The `evalkit` command. Each subcommand is a module that is imported only when it runs."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from ..errors import EvalkitError, suggest
from ..version import VERSION

_GROUPS = {
    "Measure speed and capacity": {
        "perf": "Load-test a server, or find the highest load within an SLO",
        "tune": "Find the server settings with the most goodput per GPU",
    },
    "Test correctness": {
        "eval": "Score a server's answers on a benchmark or your own data",
        "fidelity": "Test whether a server is still the same model",
        "check": "Test whether an endpoint follows OpenAI's chat API",
    },
    "Catch regressions": {
        "ab": "Compare two running servers, in alternating blocks",
        "compare": "Compare stored runs, and pass or fail the change",
        "history": "Show a benchmark over time, and where a change began",
    },
    "Read and share results": {
        "runs": "List or delete stored runs",
        "show": "Show a stored run's results or settings",
        "report": "Write an HTML report",
        "export": "Write runs to a table, a database or a tracker",
        "import": "Read runs from another database, or from evalscope",
    },
    "Other": {
        "serve": "Serve a Hugging Face model, or a simulated one",
        "plugins": "List the APIs, datasets, tasks, scorers, checks and trackers",
    },
}
COMMANDS = [name for commands in _GROUPS.values() for name in commands]

_HELP = """\
usage: evalkit COMMAND [OPTIONS]

Load-test and evaluate LLM servers.

{commands}
To begin: evalkit perf --url http://127.0.0.1:8000
`evalkit COMMAND --help` describes a command. --debug shows tracebacks."""


def _help() -> str:
    lines = []
    for title, commands in _GROUPS.items():
        lines += [f"{title}:", *(f"  {name:10}{summary}" for name, summary in commands.items()), ""]
    return _HELP.format(commands="\n".join(lines))


def _replace_closed_streams() -> None:
    """Otherwise the next socket or file would take a closed stream's number, and be written to as the console."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def main(arguments: Sequence[str] | None = None) -> int:
    _replace_closed_streams()
    words = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in words
    command, *rest = [word for word in words if word != "--debug"] or [""]
    if command == "--version":
        print(f"evalkit {VERSION}")
        return 0
    if command in ("", "-h", "--help", "help"):
        print(_help())
        return 0 if command else 2

    gc.set_threshold(50_000)  # the usual 700 has the collector take a tenth of the start-up

    from ..redact import Redactor
    from ..report.terminal import Terminal

    terminal = Terminal(Redactor())
    for word in rest:
        terminal.redactor.database(word.partition("=")[2] if word.startswith("-") else word)
    try:
        if command not in COMMANDS:
            name = command.partition("=")[0]
            raise EvalkitError(f"There is no command {name}.{suggest(name, COMMANDS) or ' See `evalkit --help`.'}")
        return int(importlib.import_module(f"{__name__}.{command}").run(rest, terminal))
    except KeyboardInterrupt:
        terminal.message("Interrupted.")
        return 130
    except BrokenPipeError:  # a reader such as `head` has left
        sys.stdout = sys.stderr
        return 0
    except Exception as error:
        if debug:
            import traceback

            terminal.message(terminal.redactor.error(traceback.format_exc()))
        if isinstance(error, EvalkitError):
            terminal.message(f"evalkit: {error}")
            return 2
        terminal.message(f"evalkit: unexpected {type(error).__name__}: {error}\nRun again with --debug to see where.")
        return 1
