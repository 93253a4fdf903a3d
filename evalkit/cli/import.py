"""`evalkit import`."""

from collections.abc import Sequence
from pathlib import Path

from ..config.results import ResultSettings, database_path
from ..errors import EvalkitError
from ..files.output import check_outputs
from ..postgres_url import is_postgres, refuse_garbled
from ..report.terminal import Terminal
from .arguments import Parser

_DESCRIPTION = """\
Read runs from another database, or the results of `evalscope perf`. No run is
added twice.

examples:
  evalkit import baseline.db
  evalkit import outputs/ --name old"""


def parser() -> Parser:
    made = Parser("import", _DESCRIPTION, "FILE.db|FOLDER [OPTIONS]", ["name", "db"])
    made.add_argument(
        "folder",
        metavar="FOLDER",
        help="FILE.db, FILE.db:NAME or a postgresql:// URL; or any folder above evalscope's results.",
    )
    made.add_shared("name", "db")
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    name = ResultSettings.build({"name": given["name"]}).name
    source, location = given["folder"], database_path(given["db"])
    check_outputs({}, location)

    from ..commands.import_.evalscope import import_folder
    from ..report.tables import transferred
    from ..results.selection import split_file
    from ..results.sharing import copy_runs, require_other
    from ..store.sqlite import is_ours
    from ..store.store import Store

    path = Path(source).expanduser()
    file, word = (None if path.exists() or is_postgres(source) else split_file(source)) or (source, None)
    refuse_garbled(file)
    if not (is_postgres(source) or word or is_ours(path)):
        added, known = import_folder(path, location, name, terminal.redactor)
        terminal.result(transferred(added, [], known, "Imported"))
        return 0
    if name:
        raise EvalkitError("evalkit's own runs keep their names. Leave out --name.")
    with Store(database_path(file), note=terminal.note) as store:
        require_other(store, location)
        copied = copy_runs(store, store.runs(word), location, terminal.note, is_whole=word is None)
    terminal.result(transferred(copied.added, copied.updated, len(copied.known), "Imported"))
    return 0
