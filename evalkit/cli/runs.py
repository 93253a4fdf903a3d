"""`evalkit runs`."""

from collections.abc import Sequence

from ..report.terminal import Terminal
from ..settings import database_path
from .arguments import Parser


def parser() -> Parser:
    made = Parser("runs", "List the stored runs, oldest first. TTFT is the median.")
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)

    from .. import results
    from ..report import tables
    from ..store.database import Database

    with Database(database_path(given["db"])) as database:
        terminal.result(tables.listing(results.listing(database)))
    return 0
