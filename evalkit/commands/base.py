"""What a command is, and the one way from its options to its outputs, for the command line and for Python alike."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ..analysis.verdict import Reason
from ..config import evalscope
from ..config.build import Config
from ..config.common import ConfigFileSettings
from ..config.inputs import inputs_of, paths_in
from ..config.layers import with_file
from ..config.merging import chosen_plugins, merge, unknown_option
from ..config.output import DatabaseSettings, OutputSettings, RunSettings, database_path, local_database
from ..config.settings import PerfSettings, Settings
from ..errors import EvalkitError
from ..files.output import check_outputs, discard_verdicts, is_console, replacing
from ..plugin import registry
from ..plugin.options import Option, Options
from ..postgres_url import is_postgres
from ..redact import Redactor
from ..report.terminal import Terminal, standard_output
from . import COMMANDS, load

if TYPE_CHECKING:  # these are slow to import, and `--help` needs none of them
    from ..load.schedule import Load
    from ..results.runs import Runs
    from ..results.selection import Finder, Selection
    from ..run.runner import Runner

RUNS_HELP = "A run's id, a --name, latest, tag:KEY=VALUE, FILE.db or FILE.db:NAME. NAME~1 is the one before the latest."
G = TypeVar("G", bound=Options)


@dataclass
class Command:
    """A command. A subclass's docstring is its help."""

    name: str
    settings: ClassVar[Sequence[type[Options]]]  # the groups of options that it takes
    passed_over: ClassVar[Sequence[type[Options]]] = ()  # other groups, which a config file of perf's may have
    arguments: ClassVar[Sequence[str]] = ()  # those of them that are given by position
    common: ClassVar[Sequence[str]] = ()  # those that its help opens with
    reworded: ClassVar[Mapping[str, str]] = {}  # its own help for some
    api_options: ClassVar[Sequence[str]] = ()  # the options that it passes on to the API, if it takes only some
    cures: ClassVar[Mapping[str, str]] = {}  # what to do instead of giving another command's option
    plugin_kinds: ClassVar[Sequence[str]] = ()  # its help lists the built-in plugins of these kinds

    def run(self, call: "Call") -> "Runs":
        """Do its work, and return the result."""
        raise NotImplementedError

    def stored(self, selection: "Selection") -> "Runs | None":
        """Return the result that it gave when it made these runs, or None if that is not stored."""
        return None

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        """Return the kind and the name of each plugin that these options choose, and whose options it takes too."""
        return []

    def main(self, call: "Call") -> int:
        """Run it from the command line, and return the exit status."""
        with redirect_stdout(sys.stderr):  # plugins may print, and standard output is for results
            result = self.run(call)
        call.deliver(result)
        verdict, terminal = result.judgement, call.terminal
        if result.interrupted:
            terminal.message(
                "Interrupted." if call.has_lost_requests else "Interrupted. Every finished request is stored."
            )
            return 130
        if verdict.error or (verdict.exit_status and call.outputs.json != "-" and not sys.stdout.isatty()):
            terminal.message(f"evalkit: {verdict.error or verdict.message}")  # a log must say why it failed
        return verdict.exit_status

    def options(self, plugins: Iterable[tuple[str, str]] = ()) -> dict[str, Option]:
        """Return its options by name, with those of some plugins. Of two with one name, the first counts."""
        listed = [declared for group in self.settings for declared in group.declared().values()]
        listed += [registry.find("api", "openai").declared()[name] for name in self.api_options]
        for kind, plugin in plugins:
            title = f"{registry.FLAGS[kind]} {plugin}"
            listed += [replace(declared, group=title) for declared in registry.find(kind, plugin).declared().values()]
        options: dict[str, Option] = {}
        for declared in listed:
            options.setdefault(declared.name, declared)
        return options | {name: replace(options[name], help=text) for name, text in self.reworded.items()}

    def takes(self, group: type[Options]) -> bool:
        """Return whether it takes a group of options."""
        return any(issubclass(taken, group) for taken in self.settings)

    def built_in_plugins(self) -> list[tuple[str, str]]:
        """Return the kind and the name of each plugin that its help lists."""
        return [(kind, name) for kind in self.plugin_kinds for name in registry.names(kind, built_in_only=True)]

    def unknown(self, name: str, options: Mapping[str, Option], *, as_flag: bool) -> EvalkitError:
        """Return the error for an option that it does not take."""
        error = unknown_option(name, self.name, options, as_flag=as_flag)
        return EvalkitError(f"{error} {self.cures.get(name.replace('-', '_'), '')}".strip())


class LoadCommand(Command):
    """A command that sends a load test's workloads."""

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        values = evalscope.renamed(with_file(given))
        values.pop("task", None)  # which is then refused as unknown
        return chosen_plugins(merge(values, PerfSettings))


class Call:
    """One use of a command: its options, as flags, a config file or keywords gave them, and where its output goes."""

    def __init__(self, command: Command, given: Mapping[str, Any], terminal: Terminal) -> None:
        self.command, self.terminal, self.redactor = command, terminal, terminal.redactor
        self.given = {name: value for name, value in given.items() if value is not None and value != []}
        self.has_begun = False  # whether the database knows of it
        self.has_lost_requests = False
        self.at_end = ExitStack()  # what follows its outputs, however it ends
        options = command.options()
        self.values = with_file(self.given) if command.takes(ConfigFileSettings) else dict(self.given)
        unused = {name for group in command.passed_over for name in group.declared()} - {*options, *self.given}
        self.values = {name: value for name, value in self.values.items() if name not in unused}
        if isinstance(command, LoadCommand):
            self.values = evalscope.translated(self.values, terminal.note)
        if self.values.keys() - options.keys():
            options = command.options(command.plugins(self.values))
        if name := min(self.values.keys() - options.keys(), default=None):
            raise command.unknown(name, options, as_flag=False)
        self.outputs = OutputSettings.build(self.values)

    def settings(self, group: type[G]) -> G:
        """Return one group of its settings."""
        return group.build(self.values)

    def without(self, *groups: type[Options]) -> dict[str, Any]:
        """Return its options without those of some groups, and without its outputs. What is left makes runs."""
        dropped = {name for group in groups for name in group.declared()} | OutputSettings.declared().keys()
        return {name: value for name, value in self.values.items() if name not in dropped}

    def protect(self, configs: Sequence[Config[Settings]], **more_inputs: Any) -> None:
        """Refuse outputs that would replace an input or one another. A command calls this before it measures."""
        self.terminal.quiet = configs[0].settings.quiet
        self._check_outputs(local_database(configs[0].settings.db), inputs_of(self.given | more_inputs, configs), None)

    def finder(self, output: str | None = None) -> "Finder":
        """Return the way to stored runs. No output, such as this `--output`, may replace a file that one was sent."""
        from ..results.selection import Finder

        finder = Finder(database_path(self.settings(DatabaseSettings).db), self.terminal.note)
        inputs = list(paths_in({name: self.values.get(name) for name in ("plugin", "profile")}))
        if any(
            os.path.isfile(os.path.expanduser(path or "")) for path in (output, self.outputs.json, self.outputs.junit)
        ):
            with suppress(EvalkitError):  # the command itself says what is wrong with a database
                for run in {(run.invocation_id, run.dataset): run for run in finder.store.runs()}.values():
                    inputs += [(f"{flag} of run {run.id}", path) for flag, path in paths_in(run.config or {})]
        self._check_outputs(finder.location, inputs, output)
        return finder

    def _check_outputs(self, database: str, inputs: Iterable[tuple[str, str]], output: str | None) -> None:
        check_outputs(
            {"--json": self.outputs.json, "--junit": self.outputs.junit, "--output": output}, database, inputs
        )
        discard_verdicts(self.outputs.json, self.outputs.junit)

    @contextmanager
    def measuring(
        self, config: Config[Settings], criteria: dict[str, Any], first_load: "Load | None", **details: Any
    ) -> Iterator["Runner"]:
        """Store the command with its criteria, and yield its runner. `details` are for `invocation`."""
        from ..run.invocation import invocation

        self.has_begun = True
        copy_at_end = self.sharing(config)
        with invocation(self.command.name, config, criteria, self.terminal, first_load, **details) as runner:
            copy_at_end(runner.invocation_id)
            yield runner
            self.has_lost_requests = runner.has_lost_requests

    def sharing(self, config: Config[Settings]) -> Callable[[int], None]:
        """Return what has a stored command copied at the call's end, if its --db is PostgreSQL."""
        if not is_postgres(url := config.settings.db or ""):
            return lambda _: None
        from ..run.copying import FinalCopy

        return self.at_end.enter_context(FinalCopy(url, self.terminal)).choose

    def show(self, text: str) -> None:
        """Print a result. It goes to standard error if the JSON takes standard output."""
        (self.terminal.message if self.outputs.json == "-" else self.terminal.result)(text)

    def write_page(self, page: str, output: str) -> None:
        """Write an HTML page, redacted."""
        with replacing(output) as path:
            path.write_text(self.redactor.text(page), encoding="utf-8")
        self.terminal.message(f"Wrote {output}.")

    def deliver(self, result: "Runs", *, prints: bool = True) -> None:
        """Print a result, and write the files that were asked for."""
        from ..report.junit import write_junit
        from ..report.presentation import as_markdown, as_text

        if prints:
            render = as_markdown if self.outputs.markdown else as_text
            self.show(render(result.presentation(all_percentiles=self.outputs.all_percentiles)))
        if self.outputs.junit and result.plan is None:  # a dry run has tested nothing
            title = f"evalkit {result.command or self.command.name}"
            write_junit(self.outputs.junit, title, result.judgement, self.redactor)
        if self.outputs.json:
            write_json(result.to_dict(), self.outputs.json)


@contextmanager
def calling(
    command: Command, read: Callable[[], Mapping[str, Any]], names: Mapping[str, Any], terminal: Terminal
) -> Iterator[Call]:
    """Yield the call of a command with the options that `read` gives.

    `names` has at least its name, its database and its outputs, which are needed even if it is refused.
    """
    call = None
    try:
        call = Call(command, read(), terminal)
        with call.at_end:
            yield call
    except EvalkitError:
        if not (call and call.has_begun):
            with suppress(EvalkitError, TypeError):
                _leave_no_pass(command, names, terminal.redactor)
        raise


def _leave_no_pass(command: Command, given: Mapping[str, Any], redactor: Redactor) -> None:
    """Remove a refused command's earlier outputs, and store its name, so that no older result is taken for its own."""
    with suppress(EvalkitError):  # the config file may be what was refused
        given = with_file(given) if command.takes(ConfigFileSettings) else given
    discard_verdicts(given.get("json"), given.get("junit"))
    starts_runs = command.takes(RunSettings) and not any(given.get(name) for name in ("dry_run", "resume", "rescore"))
    if starts_runs and given.get("name") and os.path.isfile(path := local_database(given.get("db"))):
        from ..store.store import Store

        with Store(path) as store:
            store.add_invocation({"name": redactor.text(str(given["name"]))}, command=command.name)


def result_of(selection: "Selection") -> "Runs":
    """Return the result of stored runs: their command's if they are all of its, or else a load test's or an eval's."""
    command = selection.invocation.command if selection.is_whole else None
    if selection.slos and not selection.takes_slos:
        raise EvalkitError(
            f"An SLO judges a load test or an eval, which {selection.label} is not. Name one of those, or one run of "
            "an A/B test or a tuning by its id."
        )
    result = load(command).stored(selection) if command in COMMANDS else None
    if result is None:
        command = "eval" if selection.rows[0].kind == "eval" else "perf"
        result = load(command).stored(selection)
    assert result is not None
    result.command = command
    if running := [run.id for run in selection.rows if run.status == "running"]:
        result.mark_running(running[0])
    elif selection.is_whole and selection.invocation.verdict is None:
        result.mark_unfinished()
    if selection.slos and selection.is_exploratory:
        result.mark_exploratory()
    if result.verdict == "pass" and (doubt := selection.superseded()):
        result.judgement = result.judgement.with_faults([Reason("latest", "inconclusive", doubt)])
    return result


def write_json(document: Any, path: str) -> None:
    """Write JSON to a file, or for `-` to standard output. The reader of a pipe may leave before its end."""
    text = json.dumps(document, indent=2, allow_nan=False) + "\n"
    try:
        if path == "-":
            with standard_output() as stream:
                stream.write(text)
        else:
            with suppress(BrokenPipeError), Path(path).expanduser().open("a" if is_console(path) else "w") as file:
                file.write(text)
    except OSError as error:
        raise EvalkitError(
            f"--json {path} cannot be written: {error.strerror}. `evalkit show --json` gives it later."
        ) from error
