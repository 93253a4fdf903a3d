"""What the commands share: a parser that makes flags from declared options, and the writing of `--json`."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..config.settings import Settings
from ..errors import EvalkitError, suggest
from ..plugin.options import Option

RUNS_HELP = "A run's id, a --name, latest, tag:KEY=VALUE, FILE.db or FILE.db:NAME. NAME~1 is the one before the latest."
_COMMON, _OTHER = "common options", "other options"


class Parser(argparse.ArgumentParser):
    """Its help opens with the options named in `common`, in that order. The others follow in their groups."""

    def __init__(
        self,
        command: str,
        description: str,
        usage: str = "[OPTIONS]",
        common: Sequence[str] = (),
        add_help: bool = True,
    ) -> None:
        super().__init__(
            f"evalkit {command}",
            f"%(prog)s {usage}",
            description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a later flag would break the scripts that used an abbreviation
            conflict_handler="resolve",  # a plugin's option may take the place of one of the core's
            add_help=False,
        )
        self._common = common
        if add_help:
            self.add_flag("-h", "--help", action="help", help="Show this help.")
            # `main` takes it off the command line, so it is here only to be described.
            self.add_flag("--debug", action="store_true", default=argparse.SUPPRESS, help="Show tracebacks.")

    def error(self, message: str) -> NoReturn:
        raise EvalkitError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        self._action_groups = self.groups()
        return super().format_help()

    def groups(self) -> list["argparse._ArgumentGroup"]:
        """In the order of the help."""
        first, last = [self._positionals, self._group(_COMMON)], self._group(_OTHER)
        first[1]._group_actions.sort(key=lambda action: self._common.index(action.dest))
        last._group_actions.sort(key=lambda action: action.dest in ("help", "debug"))
        return [*first, *(group for group in self._action_groups if group not in (*first, last)), last]

    def _group(self, title: str) -> "argparse._ArgumentGroup":
        return next((g for g in self._action_groups if g.title == title), None) or self.add_argument_group(title)

    def add_flag(self, *flags: str, group: str | None = None, **details: Any) -> None:
        is_common = flags[-1].removeprefix("--").replace("-", "_") in self._common
        self._group(_COMMON if is_common else group or _OTHER).add_argument(*flags, **details)

    def add_options(self, options: Iterable[Option], group: str | None = None) -> None:
        for option in options:
            text = describe(option).replace("%", "%%")
            self.add_flag(*_flags(option), group=group or option.group, dest=option.name, help=text, **_shape(option))

    def add_hidden(self, options: Iterable[Option]) -> None:
        for option in options:
            self.add_argument(*_flags(option), dest=option.name, help=argparse.SUPPRESS, **_shape(option))

    def add_shared(self, *names: str) -> None:
        """Options of `perf` and `eval`, for a command that has too few of them to need their groups."""
        self.add_options((Settings.declared()[name] for name in names), _OTHER)

    def add_runs(self, default: str = "latest") -> None:
        self.add_argument("runs", nargs="*", metavar="RUNS", help=f"{RUNS_HELP} Default: {default}.")

    def add_json(self) -> None:
        self.add_flag("--json", metavar="PATH", help="Write the results as JSON. Use - for standard output.")

    def add_config(self) -> None:
        self.add_flag(
            "--config", metavar="FILE", help="Read options from a YAML, TOML or JSON file. Flags override it."
        )

    def read(self, words: Sequence[str], unknown: Callable[[str], EvalkitError] | None = None) -> dict[str, Any]:
        """Stray words are never quoted, since one may be a key after a misspelt flag."""
        known, rest = self.parse_known_args(words)
        if flag := next((word.partition("=")[0] for word in rest if re.match(r"--?[A-Za-z]", word)), None):
            if unknown and flag.startswith("--"):
                raise unknown(flag)
            raise EvalkitError(
                f"There is no option {flag}.{suggest(flag, self._option_string_actions)} See `{self.prog} --help`."
            )
        if any("://" in word for word in rest) and "--url" in self._option_string_actions:
            raise EvalkitError("The server's address needs its flag: put --url before it.")
        if rest:
            self.error(f"{len(rest)} of the words belong to no option; quote a value that holds spaces")
        return vars(known)


def describe(option: Option) -> str:
    shown = isinstance(option.default, str | int | float) and not isinstance(option.default, bool) and option.default
    if not shown or "efault" in option.help:
        return option.help
    text = f"{shown:g}" if isinstance(shown, float) else str(shown)
    return f"{option.help} Default: {text.removesuffix('.')}.".strip()


class _ExtendOrBare(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *(values or [self.const])])


def _flags(option: Option) -> list[str]:
    return [option.short, option.flag] if option.short else [option.flag]


def _shape(option: Option) -> dict[str, Any]:
    """The keywords of `add_argument` that say which values the flag takes."""
    if option.kind is bool:
        plain = option.name.startswith("no_") or option.default is False
        return {"action": "store_true" if plain else argparse.BooleanOptionalAction, "default": None}
    metavar = option.metavar or "|".join(option.choices) or {int: "N", float: "X"}.get(option.kind, "VALUE")
    if option.bare and option.many:
        return {"metavar": metavar, "nargs": "*", "const": option.bare, "action": _ExtendOrBare}
    if option.bare:
        return {"metavar": metavar, "nargs": "?", "const": option.bare}
    return {"metavar": metavar} | ({"nargs": "+", "action": "extend"} if option.many else {})


def write_json(document: Any, path: str) -> None:
    text = json.dumps(document, indent=2, allow_nan=False) + "\n"
    try:
        if path == "-":
            sys.stdout.write(text)
            sys.stdout.flush()
        else:
            Path(path).expanduser().write_text(text)
    except BrokenPipeError:
        sys.stdout = sys.stderr  # the reader has left, and a last flush would fail again
    except OSError as error:
        raise EvalkitError(
            f"--json {path} cannot be written: {error.strerror}. `evalkit show --json` gives it later."
        ) from error
