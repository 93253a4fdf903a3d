"""The `evalkit` command. Each subcommand is a module that is imported only when it runs."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from ..errors import EvalkitError, suggest
from ..version import VERSION

COMMANDS = {
    "perf": "Load-test a server, and store every request",
    "eval": "Score a server's answers, at any load",
    "tune": "Find the server settings that serve the most within an SLO",
    "ab": "Compare two servers in alternating blocks, so that drift cancels",
    "fidelity": "Say whether a server is still the same model",
    "check": "Say whether an endpoint behaves as it should",
    "serve": "Serve a Hugging Face model, or a simulated one",
    "runs": "List the stored runs",
    "show": "Show a stored run's results or settings",
    "compare": "Say whether a difference between runs is real",
    "history": "Show metrics over time, and where a lasting change began",
    "report": "Write an HTML report",
    "export": "Write runs as a table or a database, or send them to a tracker",
    "import": "Read runs from another database, or evalscope's results",
    "plugins": "List the APIs, datasets, tasks, checks and trackers",
}

_HELP = """\
usage: evalkit COMMAND [OPTIONS]

Measure how fast LLM servers answer, and whether they are right.

{commands}

To begin: evalkit perf --url http://127.0.0.1:8000
`evalkit COMMAND --help` describes a command. --debug shows tracebacks."""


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
    if command in ("", "-h", "--help", "help", "--version"):
        listed = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
        print(f"evalkit {VERSION}" if command == "--version" else _HELP.format(commands=listed))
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
