"""Reads a command line into a command's options. Its flags and its help are made from those."""

import argparse
import inspect
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import MISSING
from typing import Any, NoReturn

from ..commands.base import Command
from ..config.evalscope import EvalscopeFlags
from ..errors import EvalkitError
from ..plugin.options import Option

_COMMON, _OTHER = "common options", "other options"
_ORDER = (_COMMON, "task", "judge", "two servers", "gate", "target", "load", "prompts", "conversations", "SLOs")
_LAST = ("sizing", "results", "network", "client")
_NAMING = ("name", "db", "config", "json", "junit", "dry_run", "resume", "rescore")
_CHOOSING = re.compile(r"--([\w-]+-(?:column|api-key))\b")  # the plugins' flags that can choose their plugin


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EvalkitError(f"{message}. See `{self.prog} --help`.")


class _ExtendOrBare(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *(values or [self.const])])


def read_words(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """Return the options in a command line. The chosen plugins decide which flags exist, so it is read twice."""
    choosing = {match[1].replace("-", "_"): "" for word in words if (match := _CHOOSING.match(word))}
    with redirect_stdout(sys.stderr):  # plugins may print
        plugins = command.plugins(choosing | _peek(command, words, command.options().keys()))
    if {"-h", "--help"} & set(words):
        plugins += command.built_in_plugins()
    parser = build_parser(command, options := command.options(plugins))
    given, rest = parser.parse_known_args(words)
    # Stray words are never quoted, since one may be a key after a misspelt flag.
    if flag := next((word.partition("=")[0] for word in rest if re.match(r"--?[A-Za-z]", word)), None):
        raise command.unknown(flag.lstrip("-"), options, as_flag=True)
    if any("://" in word for word in rest) and "url" in options:
        raise EvalkitError("The server's address needs its flag: put --url before it.")
    if rest:
        parser.error(f"{len(rest)} of the words belong to no option; quote a value that holds spaces")
    return vars(given)


def naming_options(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """Return what a command line says of its name, database and outputs, however wrong the rest of it is."""
    with suppress(EvalkitError):
        return _peek(command, words, _NAMING)
    return {}


def _peek(command: Command, words: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    parser = _Parser(f"evalkit {command.name}", add_help=False, allow_abbrev=False)
    for declared in command.options().values():
        if declared.name in names and declared.name not in command.arguments:
            parser.add_argument(*spellings(declared), dest=declared.name, **_shape(declared))
    given, rest = parser.parse_known_args(words)
    if "config" in command.arguments:
        given.config = next(filter(os.path.isfile, rest), None)
    return {name: value for name, value in vars(given).items() if value is not None}


def help_sections(command: Command, options: Mapping[str, Option]) -> dict[str, list[Option]]:
    """Return the flags by the heading that they have in the help, in its order. Some options only a file can hold."""
    sections: dict[str, list[Option]] = {title: [] for title in (*_ORDER, *_LAST)}
    sections[_COMMON] = [options[name] for name in command.common]
    for declared in options.values():
        if declared.name not in (*command.common, *command.arguments) and declared.kind is not Any:
            sections.setdefault(declared.group or _OTHER, []).append(declared)
    sections[_OTHER] = sections.pop(_OTHER, [])
    return sections


def build_parser(command: Command, options: Mapping[str, Option]) -> _Parser:
    """Return the parser of a command that takes these options."""
    arguments = [options[name] for name in command.arguments]
    parser = _Parser(
        f"evalkit {command.name}",
        " ".join(["%(prog)s", *map(usage, arguments), "[OPTIONS]"]),
        inspect.getdoc(command),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a later flag would break the scripts that used an abbreviation
        add_help=False,
    )
    for argument in arguments:
        count = "*" if argument.many else None if argument.default is MISSING else "?"
        parser.add_argument(argument.name, nargs=count, metavar=argument.metavar, help=describe(argument))
    for title, listed in help_sections(command, options).items():
        group = parser.add_argument_group(title)
        for declared in listed:
            text = argparse.SUPPRESS if declared.name in EvalscopeFlags.declared() else describe(declared)
            group.add_argument(
                *spellings(declared), dest=declared.name, help=text.replace("%", "%%"), **_shape(declared)
            )
    group.add_argument("-h", "--help", action="help", help="Show this help.")
    # `main` takes it off the command line, so it is here only to be described.
    group.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help="Show tracebacks.")
    return parser


def usage(argument: Option) -> str:
    """Return how the help writes an argument that is given by position."""
    if argument.default is MISSING:
        return str(argument.metavar)
    return f"[{argument.metavar} ...]" if argument.many else f"[{argument.metavar}]"


def describe(option: Option) -> str:
    """Return an option's help, with its default."""
    shown = isinstance(option.default, str | int | float) and not isinstance(option.default, bool) and option.default
    if not shown or "efault" in option.help:
        return option.help
    text = f"{shown:g}" if isinstance(shown, float) else str(shown)
    return f"{option.help} Default: {text.removesuffix('.')}.".strip()


def spellings(option: Option) -> list[str]:
    """Return an option's flags."""
    return [option.short, option.flag] if option.short else [option.flag]


def metavar_of(option: Option) -> str:
    """Return what the help calls an option's value."""
    return option.metavar or "|".join(option.choices) or {int: "N", float: "X"}.get(option.kind, "VALUE")


def _shape(option: Option) -> dict[str, Any]:
    """Return the keywords of `add_argument` that say which values a flag takes."""
    if option.kind is bool:
        plain = option.name.startswith("no_") or option.default is False
        return {"action": "store_true" if plain else argparse.BooleanOptionalAction, "default": None}
    metavar = metavar_of(option)
    if option.bare and option.many:
        return {"metavar": metavar, "nargs": "*", "const": option.bare, "action": _ExtendOrBare}
    if option.bare:
        return {"metavar": metavar, "nargs": "?", "const": option.bare}
    return {"metavar": metavar} | ({"nargs": "+", "action": "extend"} if option.many else {})
