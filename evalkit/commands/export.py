"""`evalkit export`."""

import io
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ..config.build import build_trackers
from ..config.common import PluginSettings
from ..config.merging import chosen_trackers, load_plugins
from ..config.output import DatabaseSettings, TrackerSettings, database_path
from ..errors import EvalkitError
from ..files.output import replacing
from ..plugin.options import Options, option
from ..postgres_url import is_postgres, shown
from ..report.terminal import Terminal, standard_output
from ..store.rows import RunRow
from .base import RUNS_HELP, Call, Command, result_of

if TYPE_CHECKING:
    from ..results.selection import Finder, Selection
    from ..store.store import Store


class ExportSettings(Options):
    """Which runs to write, where, and as what."""

    runs: tuple[str, ...] = option(("latest",), f"{RUNS_HELP} Default: latest.", metavar="RUNS")
    output: str | None = option(
        None,
        "A .csv, .jsonl, .parquet or .db file, or a postgresql:// URL; for a profile, a .json file. Default: CSV on "
        "standard output.",
        metavar="FILE",
        short="-o",
    )
    table: Literal["runs", "requests", "scores", "windows"] = option(
        "runs", "A row for each run, request, scored sample or window of time."
    )
    format: Literal["csv", "jsonl", "parquet"] | None = option(None, "Default: the file's extension decides.")


class Export(Command):
    """Write stored runs to a table or a database, or send them to a tracker.

    examples:
      evalkit export before after --output runs.csv
      evalkit export before --table requests --output requests.parquet
      evalkit export before --output before.db     a database with only these runs
      evalkit export h100 --output h100.json       a profile, for predict and serve
      evalkit export before --visualizer wandb
    """

    settings = (ExportSettings, TrackerSettings, PluginSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("output", "table", "visualizer")
    plugin_kinds = ("tracker",)

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        load_plugins(given)
        return [("tracker", name) for name in chosen_trackers(given)]

    def main(self, call: Call) -> int:
        from ..tracking.trackers import Trackers

        settings, terminal, sent = call.settings(ExportSettings), call.terminal, True
        trackers = build_trackers(call.values | {"visualizer": chosen_trackers(call.values)}, call.redactor)
        output = settings.output or ""
        is_copy = is_postgres(output) or (output.lower().endswith(".db") and not settings.format)
        finder = call.finder(None if is_copy else output)
        selections = [finder.select_all(word) for word in dict.fromkeys(settings.runs)]
        if is_copy:
            _copy(selections, settings, terminal)
        elif output.lower().endswith(".json") and selections[0].invocation.command == "profile" and not settings.format:
            _write_profile(finder, settings, terminal)
        elif output or not trackers:
            _write(selections, settings, terminal)
        for selection in selections if trackers else ():
            runs = result_of(selection)
            with Trackers(trackers, selection.store, terminal) as session:
                session.start(runs[0].name or f"{runs[0].model}_{runs[0].id}", selection.config())
                for stored in runs:
                    session.replay(stored)
                sent &= session.finish(runs)
        return 0 if sent else 1


def _by_store(selections: Sequence["Selection"]) -> list[tuple["Store", list[RunRow]]]:
    """Return the selected runs of each database. A run that was selected twice is there once."""
    stores = {selection.store.name: selection.store for selection in selections}
    rows = {(selection.store.name, row.id): row for selection in selections for row in selection.rows}
    return [(store, [row for (name, _), row in rows.items() if name == store.name]) for store in stores.values()]


def _copy(selections: Sequence["Selection"], settings: ExportSettings, terminal: Terminal) -> None:
    from ..results.sharing import EVERY_ATTEMPT, copy_runs, describe_copy, require_other

    if settings.format or settings.table != "runs":
        raise EvalkitError(f"A database gets whole runs. Leave out {'--format' if settings.format else '--table'}.")
    if doubt := next(filter(None, (chosen.superseded() for chosen in selections if not chosen.is_whole_file)), None):
        raise EvalkitError(doubt)  # a gate elsewhere would take the older runs for the new ones
    location = database_path(settings.output)
    for selection in selections:
        require_other(selection.store, location)
    whole_files = {selection.store.name for selection in selections if selection.is_whole_file}
    for store, rows in _by_store(selections):
        attempts = EVERY_ATTEMPT if store.name in whole_files else ()
        added, updated, known = copy_runs(store, rows, location, terminal.note, attempts)
        terminal.message(describe_copy(added, updated, len(known), "Wrote", f" to {shown(location)}"))


def _write_profile(finder: "Finder", settings: ExportSettings, terminal: Terminal) -> None:
    from ..prediction.server_profile import find_profile

    if len(settings.runs) > 1 or settings.table != "runs":
        raise EvalkitError("A .json file holds one profile, and no table. Name one, and leave out --table.")
    document = terminal.redactor.strings(find_profile(settings.runs[0], finder).to_dict())
    with replacing(settings.output or "") as path:
        path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    terminal.message(f"Wrote {settings.output}.")


def _write(selections: Sequence["Selection"], settings: ExportSettings, terminal: Terminal) -> None:
    from ..results import export
    from ..results.summaries import summaries_of

    output = settings.output or "-"
    kind = export.format_of(output, settings.format)
    rows: Iterable[dict[str, Any]]
    if settings.table == "runs":
        rows = [export.run_row(run) for store, runs in _by_store(selections) for run in summaries_of(store, runs)]
        columns = list(rows[0])
    elif settings.table == "windows":
        rows = export.window_rows((store, run.id) for store, runs in _by_store(selections) for run in runs)
        columns = list(rows[0]) if rows else ["run_id"]
    else:
        read = export.request_rows if settings.table == "requests" else export.score_rows
        rows = (row for store, runs in _by_store(selections) for row in read(store, [run.id for run in runs]))
        columns = list(export.REQUEST_TYPES) if settings.table == "requests" else export.SCORE_COLUMNS
    rows = map(terminal.redactor.strings, rows)
    if output == "-":
        if settings.table in ("requests", "scores") and kind == "csv" and sys.stdout.isatty():
            raise EvalkitError("Prompts and outputs may hold control codes. Name a file with --output.")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as in a file, whatever the console's own encoding
        with standard_output() as stream:
            export.write_text(rows, columns, kind, stream)
        return
    with replacing(output) as path:
        if kind == "parquet":
            export.write_parquet(rows, path, requests=settings.table == "requests")
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                export.write_text(rows, columns, kind, file)
    terminal.message(f"Wrote {output}.")


COMMAND = Export
