"""The `evalkit` command line."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..commands import COMMANDS, TOPICS, load
from ..errors import EvalkitError, suggest
from ..version import VERSION

if TYPE_CHECKING:
    from ..report.terminal import Terminal

_HELP = """\
usage: evalkit COMMAND [OPTIONS]

Load-test and evaluate LLM servers.

{commands}
To begin: evalkit perf --url http://127.0.0.1:8000
`evalkit COMMAND --help` describes a command. --debug shows tracebacks.
For the tab key in bash, zsh or fish: eval "$(evalkit --completion bash)\""""


def _help() -> str:
    lines = []
    for title, commands in TOPICS.items():
        lines += [f"{title}:", *(f"  {name:10}{summary}" for name, summary in commands.items()), ""]
    return _HELP.format(commands="\n".join(lines))


def _prepare_streams() -> None:
    """Make sure that the console takes any text, and that no socket gets the number of a closed stream."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _run(name: str, words: Sequence[str], terminal: "Terminal") -> int:
    if name == "serve":  # the server is a package of its own, with its own flags
        importlib.import_module("evalkit_server.command").main(words)
        return 0

    from ..commands.base import calling
    from .parser import naming_options, read_words

    command = load(name)
    with calling(command, lambda: read_words(command, words), naming_options(command, words), terminal) as call:
        return command.main(call)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if "_ARGCOMPLETE" in os.environ:
        from .completion import complete

        complete()
    _prepare_streams()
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
    from ..report.terminal import Terminal, standard_output

    terminal = Terminal(Redactor())
    for word in rest:
        terminal.redactor.database(word.partition("=")[2] if word.startswith("-") else word)
    try:
        if command.partition("=")[0] == "--completion":
            from .completion import script

            with standard_output() as stream:
                print(script(command.partition("=")[2] or "".join(rest)), file=stream)
            return 0
        if command not in COMMANDS:
            name = command.partition("=")[0]
            raise EvalkitError(f"There is no command {name}.{suggest(name, COMMANDS) or ' See `evalkit --help`.'}")
        return _run(command, rest, terminal)
    except KeyboardInterrupt:
        terminal.message("Interrupted.")
        return 130
    except Exception as error:
        if debug:
            import traceback

            terminal.message(terminal.redactor.error(traceback.format_exc()))
        if isinstance(error, EvalkitError):
            terminal.message(f"evalkit: {error}")
            return 2
        terminal.message(f"evalkit: unexpected {type(error).__name__}: {error}\nRun again with --debug to see where.")
        return 1
