"""What the commands that send requests share: their flags, and the way from a command line to an exit status."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

from ..config.build import Config, S, build_config
from ..config.evalscope import own_options
from ..config.inputs import protect_inputs
from ..config.merging import declared_options
from ..config.settings import PerfSettings, Settings
from ..config.unknown import unknown_option
from ..report.terminal import Terminal
from ..run.attempts import noted_if_refused
from .arguments import Parser, write_json
from .plugin_flags import choosing_flags

if TYPE_CHECKING:
    from ..results.runs import Runs


def wants_help(words: Sequence[str]) -> bool:
    return not {"-h", "--help"}.isdisjoint(words)


def parser(kind: type[Settings], description: str, common: Sequence[str]) -> Parser:
    made = Parser(kind.command, description, common=common)
    made.add_options(kind.declared().values())
    made.add_json()
    made.add_config()
    return made


def add_perf_options(made: Parser, shown: Sequence[str]) -> None:
    """For a command that takes the options of `perf`, and describes only some. It prints no percentile table."""
    declared = PerfSettings.declared()
    made.add_hidden(own for name, own in declared.items() if name not in (*shown, "all_percentiles"))
    made.add_shared(*shown)


def read(full: Parser, words: Sequence[str], kind: type[Settings], chosen: Mapping[str, Any]) -> dict[str, Any]:
    declared = declared_options(chosen, kind)
    return full.read(words, lambda flag: unknown_option(flag[2:], kind, declared, as_flag=True))


@contextmanager
def reading(words: Sequence[str], terminal: Terminal, kind: type[Settings]) -> Iterator[None]:
    """Wraps the reading of a command line. If it is refused, the database records the failed attempt."""
    named = partial(choosing_flags, words, kind, ["name", "db", "dry_run"], "--resume", "--rescore")
    # Plugins may print, and standard output is for results.
    with redirect_stdout(sys.stdout if wants_help(words) else sys.stderr), noted_if_refused(named, terminal.redactor):
        yield


def configure(
    given: dict[str, Any], terminal: Terminal, kind: type[S], resumed: Mapping[str, Any] | None = None
) -> tuple[Config[S], str | None]:
    """Return the command's config, and the path of `--json`. `resumed` is `given` over a stored run's options."""
    json_path = given.pop("json", None)
    config = build_config(own_options(resumed or given, kind, terminal.note), terminal.redactor, kind)
    protect_inputs(given, [config], json_path)
    terminal.quiet = config.settings.quiet
    return config, json_path


def conclude(
    measure: Callable[[], "Runs"], terminal: Terminal, json_path: str | None, all_percentiles: bool = False
) -> int:
    """Measure, show the results, and return the exit status."""
    from ..results.console import as_text
    from ..results.runs import require_judged

    with redirect_stdout(sys.stderr):
        runs = measure()
    if runs or runs.plan or runs.tune:
        say = terminal.message if json_path == "-" else terminal.result
        say(as_text(runs, all_percentiles))
    if json_path:
        write_json(runs.to_dict(), json_path)
    if not (runs.interrupted or runs.tune):
        require_judged(runs)
    return trouble(runs, terminal)


def trouble(runs: "Runs", terminal: Terminal) -> int:
    """Says what went wrong with the runs, and returns the exit status for it."""
    if runs.interrupted:
        terminal.message("Interrupted. Every finished request is stored.")
        return 130
    for problem in runs.problems:
        terminal.message(f"evalkit: {problem}")
    return 1 if runs.problems else 0
