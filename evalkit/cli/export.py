"""`evalkit export`."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ..config.build import build_trackers
from ..config.results import database_path
from ..config.settings import PerfSettings, Settings
from ..errors import EvalkitError
from ..plugin.options import Options, option
from ..report.terminal import Terminal
from .arguments import Parser, check_writable, replacing
from .plugin_flags import add_plugin_options, choosing_flags, chosen_by

if TYPE_CHECKING:
    from ..store.store import Store


class _Flags(Options):
    output: str | None = option(
        None, "A .csv, .jsonl or .parquet file. Default: CSV on standard output.", metavar="FILE", short="-o"
    )
    table: Literal["runs", "requests", "scores"] = option("runs", "A row for each run, request or scored sample.")
    format: Literal["csv", "jsonl", "parquet"] | None = option(None, "Default: by the file's extension.")


def parser(chosen: Mapping[str, Any] | None = None) -> Parser:
    made = Parser("export", "Write stored runs as a table, or send them to a tracker.", "[RUNS ...] [OPTIONS]")
    made.add_runs()
    made.add_options(_Flags.declared().values())
    made.add_options((Settings.declared()[name] for name in ("visualizer", "plugin", "db")), "options")
    add_plugin_options(made, {"visualizer": (chosen or {}).get("visualizer", ())}, built_in=["tracker"])
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    chosen = chosen_by(choosing_flags(words, PerfSettings, ["visualizer", "plugin"]), PerfSettings)
    given = parser(chosen).read(words)
    flags, trackers = _Flags.build(given), build_trackers(given | chosen, terminal.redactor)

    from ..results import selection
    from ..store.store import Store
    from ..tracking.trackers import Trackers

    names, sent = list(dict.fromkeys(given["runs"] or ["latest"])), True
    with Store(database_path(given["db"]), note=terminal.note) as store:
        if flags.output or not trackers:
            _write(store, names, flags, terminal)
        for which in names if trackers else ():
            runs = selection.load(store, which)
            with Trackers(trackers, store, terminal) as session:
                session.start(runs[0].name or f"{runs[0].model}_{runs[0].id}", selection.load_config(store, which))
                for stored in runs:
                    session.replay(stored)
                sent &= session.finish(runs)
    return 0 if sent else 1


def _write(store: "Store", names: Sequence[str], flags: _Flags, terminal: Terminal) -> None:
    from ..results import export, selection

    output = flags.output or "-"
    kind = export.format_of(output, flags.format)
    check_writable(output, "--output")
    runs = {run.id: run for which in names for run in selection.load(store, which)}
    rows: Iterable[dict[str, Any]]
    if flags.table == "requests":
        rows, columns = export.request_rows(store, runs), list(export.REQUEST_TYPES)
    elif flags.table == "scores":
        rows, columns = export.score_rows(store, runs), export.SCORE_COLUMNS
    else:
        rows, columns = map(export.run_row, runs.values()), list(export.run_row(runs[min(runs)]))
    rows = map(terminal.redactor.strings, rows)
    if output == "-":
        if flags.table != "runs" and kind == "csv" and sys.stdout.isatty():
            raise EvalkitError("Prompts and outputs may hold control codes. Name a file with --output.")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as in a file, whatever the console's own encoding
        export.write_text(rows, columns, kind, sys.stdout)
        return
    with replacing(output) as path:
        if kind == "parquet":
            export.write_parquet(rows, path, requests=flags.table == "requests")
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                export.write_text(rows, columns, kind, file)
    terminal.message(f"Wrote {output}.")
