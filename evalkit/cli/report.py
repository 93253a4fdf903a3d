"""`evalkit report`."""

from collections.abc import Sequence

from ..errors import EvalkitError
from ..report.terminal import Terminal
from ..settings import database_path
from .arguments import Parser, check_writable, replacing


def parser() -> Parser:
    made = Parser(
        "report", "Write one self-contained HTML page. Later RUNS are compared with the first.", "[RUNS ...] [OPTIONS]"
    )
    made.add_runs()
    made.add_argument("-o", "--output", default="report.html", metavar="FILE", help="Default: report.html.")
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    if given["output"].lower().endswith((".pdf", ".png", ".md", ".csv", ".json", ".docx", ".xlsx")):
        raise EvalkitError("A report is HTML. End --output in .html, and print it from a browser for a PDF.")
    check_writable(given["output"], "--output")

    from .. import results
    from ..report import page
    from ..store.database import Database

    groups, comparisons = {}, []
    with Database(database_path(given["db"]), note=terminal.note) as database:
        sides = {which: results.load_rows(database, which) for which in dict.fromkeys(given["runs"] or ["latest"])}
        for which, stored in sides.items():
            server = {item.run.id: results.server_series(database, item.run.id) for item in stored}
            label = f"run {which}" if which.isdigit() else which
            groups[which] = page.Group(label, stored, results.load_search(database, which), server)
        first, *others = groups
        for which in others:
            label = f"{groups[which].label} against {groups[first].label}"
            try:
                comparisons.append((label, results.comparison(database, sides, first, which)))
            except EvalkitError as error:
                terminal.message(f"No comparison of {label}. {error}")
    with replacing(given["output"]) as path:
        path.write_text(terminal.redactor.text(page.render(list(groups.values()), comparisons)), encoding="utf-8")
    terminal.message(f"Wrote {given['output']}.")
    return 0
