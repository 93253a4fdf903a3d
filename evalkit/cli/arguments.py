"""What the commands share: flags made from declared options, `--db` and `--json`."""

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

JSON_HELP = "Write the results as JSON; - is standard output."
RUNS_HELP = "An id, a --name, latest, tag:KEY=VALUE, FILE.db or FILE.db:NAME. NAME~1 is the one before."


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str = "[OPTIONS]", **more: Any) -> None:
        # No abbreviations: a later flag would break the scripts that use them.
        super().__init__(
            f"evalkit {command}",
            f"%(prog)s {usage}",
            description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **more,
        )

    def error(self, message: str) -> NoReturn:
        raise EvalkitError(f"{message}. See `{self.prog} --help`.")

    def group(self, title: str) -> "argparse._ArgumentGroup":
        return next((g for g in self._action_groups if g.title == title), None) or self.add_argument_group(title)

    def add_options(self, options: Iterable[Option], title: str | None = None) -> None:
        for option in options:
            flags = [flag for flag in (option.short, option.flag) if flag]
            self.group(title or option.group or "options").add_argument(
                *flags, dest=option.name, default=None, help=describe(option).replace("%", "%%"), **_shape(option)
            )

    def add_hidden(self, options: Iterable[Option]) -> None:
        for option in options:
            flags = [flag for flag in (option.short, option.flag) if flag]
            self.add_argument(*flags, dest=option.name, default=None, help=argparse.SUPPRESS, **_shape(option))

    def add_db(self) -> None:
        self.add_options([Settings.declared()["db"]], "options")

    def add_runs(self, default: str = "latest") -> None:
        self.add_argument("runs", nargs="*", metavar="RUNS", help=f"{RUNS_HELP} Default: {default}.")

    def add_json(self) -> None:
        self.add_argument("--json", metavar="PATH", help=JSON_HELP)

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


def _shape(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        plain = option.name.startswith("no_") or option.default is False
        return {"action": "store_true" if plain else argparse.BooleanOptionalAction}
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
