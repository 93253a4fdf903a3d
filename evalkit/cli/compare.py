"""`evalkit compare`."""

from collections.abc import Sequence

from ..config.gate import GateSettings
from ..config.results import database_path
from ..config.settings import Settings
from ..files.output import check_writable, clear_junit
from ..report.terminal import Terminal
from .arguments import RUNS_HELP, Parser, write_json


def parser() -> Parser:
    made = Parser(
        "compare", "Say whether the difference between two sets of runs is real.", "BASELINE CANDIDATE [OPTIONS]"
    )
    made.add_argument("baseline", metavar="BASELINE", help=f"{RUNS_HELP} NAME~1..5 is the five before.")
    made.add_argument("candidate", metavar="CANDIDATE", help="Likewise.")
    made.add_options([*GateSettings.declared().values(), Settings.declared()["junit"]], "options")
    made.add_json()
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    gate = GateSettings.build(given)
    check_writable(given["json"])
    clear_junit(given["junit"])

    from ..report import junit
    from ..results.comparing import compare_selected
    from ..results.selection import Finder
    from . import gating

    finder = Finder(database_path(given["db"]), terminal.note)
    found = compare_selected(finder.select(given["baseline"]), finder.select(given["candidate"]), gate.criteria(given))
    gating.show(found, gate, terminal, given["json"])
    if given["json"]:
        write_json(found.to_dict(), given["json"])
    if given["junit"]:
        junit.write(given["junit"], "evalkit compare", list(junit.of_comparison(found)), terminal.redactor)
    return gating.exit_status(found, gate)
