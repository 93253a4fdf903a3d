"""`evalkit show`."""

from collections.abc import Sequence

from ..report.terminal import Terminal
from ..settings import database_path
from .arguments import Parser, check_writable, write_json


def parser() -> Parser:
    made = Parser("show", "Show a stored run's figures, or the settings that repeat it.", "[RUN] [OPTIONS]")
    made.add_argument(
        "run", nargs="?", default="latest", metavar="RUN", help="An id, a --name, or latest (the default)."
    )
    made.add_argument("--config", action="store_true", help="Print a file for `perf --config` instead.")
    made.add_json()
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    check_writable(given["json"])

    from .. import results
    from ..report import tables
    from ..store.database import Database

    with Database(database_path(given["db"])) as database:
        if given["config"]:
            write_json(results.load_config(database, given["run"]), given["json"] or "-")
            return 0
        runs = results.load(database, given["run"])
    if given["json"] != "-":
        terminal.result(tables.summary(runs, runs.search))
    if given["json"]:
        write_json(runs.to_dict(), given["json"])
    return 0
