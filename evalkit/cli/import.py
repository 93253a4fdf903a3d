"""`evalkit import`."""

from collections.abc import Sequence
from pathlib import Path

from ..config.results import ResultSettings, database_path
from ..config.settings import Settings
from ..report.cells import plural
from ..report.terminal import Terminal
from .arguments import Parser


def parser() -> Parser:
    made = Parser(
        "import", "Read the results of `evalscope perf`. A run that is there already is skipped.", "FOLDER [OPTIONS]"
    )
    made.add_argument("folder", metavar="FOLDER", help="One result folder, or any folder above several.")
    made.add_options([Settings.declared()["name"]], "options")
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    settings = ResultSettings.build(given)

    from ..compat.importing import import_folder

    added, known = import_folder(
        Path(given["folder"]).expanduser(), database_path(settings.db), settings.name, terminal.redactor
    )
    ids = f": {', '.join(map(str, added))}" if added else ""
    before = f" {known} had been imported before." if known else ""
    terminal.result(f"Imported {plural(len(added), 'run')}{ids}.{before}")
    return 0
