"""`evalkit import`."""

from dataclasses import MISSING
from pathlib import Path

from ...config.output import DatabaseSettings, NameSettings, database_path
from ...errors import EvalkitError
from ...plugin.options import option
from ...postgres_url import is_postgres, refuse_garbled
from ..base import Call, Command


class ImportSettings(NameSettings, DatabaseSettings):
    """Where the runs come from."""

    folder: str = option(
        MISSING,
        "FILE.db, FILE.db:NAME or a postgresql:// URL; or any folder above evalscope's results.",
        metavar="FOLDER",
    )


class Import(Command):
    """Read runs from another database, or the results of `evalscope perf`. No run is
    added twice.

    examples:
      evalkit import baseline.db
      evalkit import outputs/ --name old
    """

    settings = (ImportSettings,)
    arguments = ("folder",)
    common = ("name", "db")

    def main(self, call: Call) -> int:
        from ...results.selection import split_file
        from ...results.sharing import copy_runs, describe_copy, require_other
        from ...store.sqlite import is_ours
        from ...store.store import Store
        from .evalscope import import_folder

        settings, note = call.settings(ImportSettings), call.terminal.note
        source, path, location = settings.folder, Path(settings.folder).expanduser(), call.finder().location
        file, word = (None if path.exists() or is_postgres(source) else split_file(source)) or (source, None)
        refuse_garbled(file)
        if not (is_postgres(source) or word or is_ours(path)):
            added, known = import_folder(path, location, settings.name, call.redactor)
            call.show(describe_copy(added, [], known, "Imported"))
            return 0
        if settings.name:
            raise EvalkitError("evalkit's own runs keep their names. Leave out --name.")
        with Store(database_path(file), note=note) as store:
            require_other(store, location)
            copied = copy_runs(store, store.runs(word), location, note, is_whole=word is None)
        call.show(describe_copy(copied.added, copied.updated, len(copied.known), "Imported"))
        return 0


COMMAND = Import
