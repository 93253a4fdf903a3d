"""`evalkit report`."""

from collections.abc import Sequence

from ..config.results import database_path
from ..config.sizing import SizingSettings
from ..errors import EvalkitError
from ..files.output import check_writable, replacing
from ..report.terminal import Terminal
from .arguments import Parser


def parser() -> Parser:
    about = "Write one self-contained HTML page. Two RUNS are a baseline and a candidate; more are ranked."
    made = Parser("report", about, "[RUNS ...] [OPTIONS]")
    made.add_runs()
    made.add_argument("-o", "--output", default="report.html", metavar="FILE", help="Default: report.html.")
    made.add_options(SizingSettings.declared().values(), "options")
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    if given["output"].lower().endswith((".pdf", ".png", ".md", ".csv", ".json", ".docx", ".xlsx")):
        raise EvalkitError("A report is HTML. End --output in .html, and print it from a browser for a PDF.")
    check_writable(given["output"], "--output")

    from ..results.reporting import report_of
    from ..results.selection import Finder

    finder = Finder(database_path(given["db"]), terminal.note)
    selections = [finder.select(which) for which in dict.fromkeys(given["runs"] or ["latest"])]
    text = report_of(selections, given, terminal.message)
    with replacing(given["output"]) as path:
        path.write_text(terminal.redactor.text(text), encoding="utf-8")
    terminal.message(f"Wrote {given['output']}.")
    return 0
