"""`evalkit report`."""

from collections.abc import Sequence

from ..config.results import database_path
from ..errors import EvalkitError
from ..report.terminal import Terminal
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

    from ..report import page
    from ..results import selection
    from ..store.store import Store

    groups, comparisons = {}, []
    with Store(database_path(given["db"]), note=terminal.note) as store:
        sides = {which: selection.load_data(store, which) for which in dict.fromkeys(given["runs"] or ["latest"])}
        for which, stored in sides.items():
            server = {item.run.id: selection.server_series(store, item.run.id) for item in stored}
            label = f"run {which}" if which.isdigit() else which
            groups[which] = page.Group(label, stored, selection.load_search(store, which), server)
        first, *others = groups
        for which in others:
            label = f"{groups[which].label} against {groups[first].label}"
            try:
                comparisons.append((label, selection.compare_named(store, sides, first, which)))
            except EvalkitError as error:
                terminal.message(f"No comparison of {label}. {error}")
    with replacing(given["output"]) as path:
        path.write_text(terminal.redactor.text(page.render(list(groups.values()), comparisons)), encoding="utf-8")
    terminal.message(f"Wrote {given['output']}.")
    return 0
