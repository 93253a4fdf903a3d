"""`evalkit report`."""

from collections.abc import Sequence

from ..config.gate import Criteria
from ..config.results import database_path
from ..errors import EvalkitError
from ..files.output import check_writable, replacing
from ..report.terminal import Terminal
from .arguments import Parser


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
    from ..results.comparing import compare_selected
    from ..results.selection import Finder, server_series

    finder = Finder(database_path(given["db"]), terminal.note)
    selections = [finder.select(which) for which in dict.fromkeys(given["runs"] or ["latest"])]
    groups, comparisons = [], []
    for chosen in selections:
        server = {run_id: server_series(chosen.store, run_id) for run_id in chosen.ids}
        groups.append(page.Group(chosen.label, chosen.data, chosen.search(), server))
    for chosen in selections[1:]:
        label = f"{chosen.label} against {selections[0].label}"
        try:
            comparisons.append((label, compare_selected(selections[0], chosen, Criteria())))
        except EvalkitError as error:
            terminal.message(f"No comparison of {label}. {error}")
    with replacing(given["output"]) as path:
        path.write_text(terminal.redactor.text(page.render(groups, comparisons)), encoding="utf-8")
    terminal.message(f"Wrote {given['output']}.")
    return 0
