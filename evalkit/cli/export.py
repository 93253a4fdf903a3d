"""`evalkit export`."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from .. import config
from ..errors import EvalkitError
from ..options import Options, option
from ..report.terminal import Terminal
from ..settings import Settings, database_path
from .arguments import Parser, check_writable, replacing
from .plugin_flags import add_plugin_options, choosing_flags

if TYPE_CHECKING:
    from ..store.database import Database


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
    chosen = config.merge(choosing_flags(words, Settings, ["visualizer", "plugin"]), Settings, whole=False)
    given = parser(chosen).read(words)
    flags, trackers = _Flags.build(given), config.build_trackers(given | chosen, terminal.redactor)

    from .. import results
    from ..store.database import Database
    from ..tracking.session import Trackers

    names, sent = list(dict.fromkeys(given["runs"] or ["latest"])), True
    with Database(database_path(given["db"]), note=terminal.note) as database:
        if flags.output or not trackers:
            _write(database, names, flags, terminal)
        for which in names if trackers else ():
            runs = results.load(database, which)
            with Trackers(trackers, database, terminal) as session:
                session.start(runs[0].name or f"{runs[0].model}_{runs[0].id}", results.load_config(database, which))
                for stored in runs:
                    session.replay(stored)
                sent &= session.finish(runs)
    return 0 if sent else 1


def _write(database: "Database", names: Sequence[str], flags: _Flags, terminal: Terminal) -> None:
    from .. import results
    from ..store import schema
    from ..transfer import export

    output = flags.output or "-"
    kind = export.format_of(output, flags.format)
    check_writable(output, "--output")
    runs = {run.id: run for which in names for run in results.load(database, which)}
    rows: Iterable[dict[str, Any]]
    if flags.table == "requests":
        rows, columns = export.request_rows(database, runs), schema.requests.columns.keys()
    elif flags.table == "scores":
        rows, columns = results.scored_replies(database, runs), results.SCORE_COLUMNS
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
