"""Completes a command line in the shell, with argcomplete."""

import argparse
import os
from importlib import import_module

import argcomplete

from ..commands import TOPICS, load
from ..errors import EvalkitError
from ..plugin import registry
from .parser import build_parser

_SHELLS = ("bash", "zsh", "fish")
_PLUGIN_KINDS = {"api": "api", "dataset": "dataset", "task": "task", "only": "check", "visualizer": "tracker"}


def script(shell: str) -> str:
    """Return the code that has a shell ask evalkit for completions."""
    if shell not in _SHELLS:
        raise EvalkitError(f"--completion takes a shell: {', '.join(_SHELLS)}.")
    return str(argcomplete.shellcode(["evalkit"], shell=shell))


def _parser_of(name: str) -> argparse.ArgumentParser:
    if name == "serve":
        served: argparse.ArgumentParser = import_module("evalkit_server.command").parser()
        return served
    command = load(name)
    options = command.options(command.built_in_plugins())
    parser = build_parser(command, options)
    for action in parser._actions:
        if action.dest in options and action.nargs != 0:
            kind = _PLUGIN_KINDS.get(action.dest)
            choices = registry.names(kind) if kind else options[action.dest].choices
            if choices or options[action.dest].kind in (int, float):  # any other value may be a file
                vars(action)["completer"] = argcomplete.ChoicesCompleter(choices)
    return parser


def complete() -> None:
    """Answer the shell, and end the process. Only the command that is being typed is loaded."""
    typed = os.environ["COMP_LINE"].split()[1:2]
    parser = argparse.ArgumentParser("evalkit", add_help=False)
    commands = parser.add_subparsers()
    for name, summary in (command for topic in TOPICS.values() for command in topic.items()):
        parents = [_parser_of(name)] if [name] == typed else []
        commands.add_parser(name, help=summary, parents=parents, add_help=False)
    argcomplete.autocomplete(parser, always_complete_options=False)
