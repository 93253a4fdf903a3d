"""`evalkit import`."""

from dataclasses import MISSING
from pathlib import Path
from typing import Literal

from ...config.output import DatabaseSettings, NameSettings, database_path
from ...errors import EvalkitError
from ...files.text import require_encoding
from ...plugin.options import option
from ...postgres_url import is_postgres, refuse_garbled
from ..base import Call, Command


class ImportSettings(NameSettings, DatabaseSettings):
    """Where the runs come from."""

    source: str = option(
        MISSING,
        "FILE.db, FILE.db:NAME or a postgresql:// URL; or another tool's results, a table of requests, or a folder.",
        metavar="SOURCE",
    )
    time_unit: Literal["s", "ms", "us", "ns"] | None = option(
        None, "The unit of a table's times. Dates and Unix times show their own. Default: seconds."
    )
    encoding: str | None = option(
        None, "The file's encoding, if it is not UTF-8 and has no byte-order mark.", metavar="NAME"
    )
    skip_bad_rows: bool = option(False, "Leave out rows that cannot be read, instead of refusing the file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_encoding(self.encoding)


class Import(Command):
    """Read runs from another database, from a table of requests, or from the results
    of `vllm bench serve`, SGLang's benchmark, aiperf, guidellm or `evalscope perf`.
    No run is added twice.

    examples:
      evalkit import baseline.db
      evalkit import outputs/ --name old
      evalkit import gateway.csv --time-unit ms
    """

    settings = (ImportSettings,)
    arguments = ("source",)
    common = ("name", "db")

    def main(self, call: Call) -> int:
        from ...results.selection import split_file
        from ...results.sharing import EVERY_ATTEMPT, copy_runs, describe_copy, require_other
        from ...store.sqlite import is_ours
        from ...store.store import Store
        from .sources import import_files

        settings, note = call.settings(ImportSettings), call.terminal.note
        source, path, location = settings.source, Path(settings.source).expanduser(), call.finder().location
        file, word = (None if path.exists() or is_postgres(source) else split_file(source)) or (source, None)
        refuse_garbled(file)
        if not (is_postgres(source) or word or is_ours(path)):
            added, known = import_files(path, location, settings, call.redactor, note)
            call.show(describe_copy(added, [], known, "Imported"))
            return 0
        if settings.name:
            raise EvalkitError("evalkit's own runs keep their names. Leave out --name.")
        with Store(database_path(file), note=note) as store:
            require_other(store, location)
            copied = copy_runs(store, store.runs(word), location, note, EVERY_ATTEMPT if word is None else ())
        call.show(describe_copy(copied.added, copied.updated, len(copied.known), "Imported"))
        return 0


COMMAND = Import
