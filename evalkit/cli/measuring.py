"""What `perf` and `eval` share: their flags, and the way from a command line to an exit status."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import config
from ..report.terminal import Terminal
from ..session.attempts import noted_if_refused
from ..settings import Settings
from .arguments import JSON_HELP, Parser, check_writable, write_json
from .plugin_flags import choosing_flags

if TYPE_CHECKING:
    from ..session.earlier import Earlier


def wants_help(words: Sequence[str]) -> bool:
    return not {"-h", "--help"}.isdisjoint(words)


def parser(kind: type[Settings], description: str, common: Sequence[str]) -> Parser:
    made, declared = Parser(kind.command, description, add_help=False), kind.declared()
    made.add_options((declared[name] for name in common), "common options")
    made.group("common options").add_argument("--json", metavar="PATH", help=JSON_HELP)
    made.add_options(option for name, option in declared.items() if name not in common)
    general = made.group("general")
    general.add_argument("--config", metavar="FILE", help="Options from YAML, TOML or JSON. Flags win.")
    general.add_argument("--debug", action="store_true", help="Show tracebacks.")
    general.add_argument("-h", "--help", action="help", help="Show this help.")
    return made


def read(full: Parser, words: Sequence[str], kind: type[Settings], chosen: Mapping[str, Any]) -> dict[str, Any]:
    declared = config.declared_options(chosen, kind)
    given = full.read(words, lambda flag: config.unknown_option(flag[2:], kind, declared, as_flag=True))
    del given["debug"]
    return given


def run(
    words: Sequence[str],
    terminal: Terminal,
    kind: type[Settings],
    read_words: Callable[[Sequence[str]], tuple[dict[str, Any], "Earlier | None"]],
) -> int:
    with redirect_stdout(sys.stdout if wants_help(words) else sys.stderr):  # plugins may print
        named = partial(choosing_flags, words, kind, ["name", "db", "dry_run"], "--resume", "--rescore")
        with noted_if_refused(named, terminal.redactor):
            given, earlier = read_words(words)
            json_path = given.pop("json", None)
            built = config.Config.build(given, terminal.redactor, kind)
            check_writable(json_path)
        terminal.quiet = built.settings.quiet

        from .. import results
        from ..report import tables
        from ..session import invocation

        runs = invocation.run(built, terminal, earlier)
    if runs or runs.plan:
        say = terminal.message if json_path == "-" else terminal.result
        say(tables.plan(runs.plan) if runs.plan else tables.summary(runs, runs.search, runs.under_load))
    if json_path:
        write_json(runs.to_dict(), json_path)
    if runs.interrupted:
        terminal.message("Interrupted. Every finished request is stored.")
        return 130
    results.require_judged(runs)
    for problem in runs.problems:
        terminal.message(f"evalkit: {problem}")
    return 1 if runs.problems else 0
