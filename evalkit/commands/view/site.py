"""What the viewer serves: its databases, their runs' addresses, and what it keeps of them between two pages."""

import re
import secrets
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlencode

from ...analysis.run import Run
from ...errors import EvalkitError
from ...report.terminal import Terminal
from ...results.export import score_rows
from ...results.reader import RunReader
from ...results.selection import Finder, Selection, split_file
from ...results.summaries import analysis_version, summaries_of, under_slo
from ...store.rows import Json
from ...store.store import RunState, Store
from .catalogue import Catalogue

# In an address, 7 is a run, c7 the command that made it, and 1.7 a run of the second database. w0 is the first of the
# command line's RUNS, if that is neither.
_REFERENCE = re.compile(r"(?:([0-9]{1,3})\.)?([cw]?)([0-9]{1,17})")


class Database:
    """One of the viewer's databases. Whatever it keeps of a run is kept by that run's state."""

    def __init__(self, store: Store, place: int) -> None:
        self.store, self.place, self.catalogue = store, place, Catalogue(store)
        self.name = Path(store.name).name if store.path else store.name
        self._reader = lru_cache(2)(lambda run_id, _: RunReader(store, run_id))
        self._samples = lru_cache(2)(lambda run_id, _: score_rows(store, [run_id]))
        self._summary = lru_cache(256)(self._read_summary)

    def reference(self, run_id: int, *, of_command: bool = False) -> str:
        """Return how an address names a run, or the command that made it."""
        return f"{f'{self.place}.' if self.place else ''}{'c' * of_command}{run_id}"

    def _state(self, run_id: int) -> RunState | None:
        return next((command.runs[run_id] for command in self.store.states(run_id).values()), None)

    def reader(self, run_id: int) -> RunReader:
        return self._reader(run_id, self._state(run_id))

    def samples(self, run_id: int) -> list[Json]:
        """Return an eval's scores, each with its prompt and reply."""
        return self._samples(run_id, self._state(run_id))

    def _read_summary(self, run_id: int, slos: tuple[str, ...], _: RunState | None) -> Run:
        if not slos:
            return summaries_of(self.store, self.store.runs(run_id))[0]
        if self.store.outline(run_id, analysis_version()):  # a large run is about to be read whole
            self._reader.cache_clear()
        return under_slo(self.store, run_id, slos)

    def summarized(self, selection: Selection) -> Selection:
        """Return a selection of its runs, with their summaries."""
        slos = tuple(selection.slos)
        return selection.summarized_as([self._summary(run, slos, self._state(run)) for run in selection.ids])


class Site:
    """The viewer. It reads only the databases that its command line names, and each of its addresses has its token."""

    def __init__(self, finder: Finder, words: Sequence[str], terminal: Terminal) -> None:
        self.token, self.terminal = secrets.token_urlsafe(16), terminal
        self.databases: list[Database] = []
        self._given = [finder.select(word) for word in words]
        for store in [selection.store for selection in self._given] or [finder.store]:
            if not any(database.store.name == store.name for database in self.databases):
                self.databases.append(Database(store, len(self.databases)))
        for doubt in filter(None, (selection.superseded() for selection in self._given)):
            terminal.note(doubt)
        references = [self._reference_of(place) for place in range(len(words))]
        if len(words) > 1:
            self.opening = self.url("compare", of=references)
        elif words and not (finder.file_in(words[0]) and split_file(words[0]) == (words[0], None)):
            self.opening = self.url(f"runs/{references[0]}")
        else:
            self.opening = self.url("")
            self.databases[0].catalogue.entries()

    def url(self, path: str, **query: object) -> str:
        """Return the address of a page. Empty values are left out of its query."""
        encoded = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
        return f"/{self.token}/{path}{'?' if encoded else ''}{encoded}"

    def version(self) -> str:
        """Return what changes whenever a run does."""
        return f"{zlib.crc32(repr([database.store.states() for database in self.databases]).encode()):08x}"

    def _database_of(self, selection: Selection) -> Database:
        return next(database for database in self.databases if database.store.name == selection.store.name)

    def _reference_of(self, place: int) -> str:
        selection = self._given[place]
        if len(selection.rows) > 1 and not selection.is_whole:
            return f"w{place}"
        return self._database_of(selection).reference(selection.ids[0], of_command=selection.is_one_command)

    def select(self, reference: str) -> tuple[Database, Selection]:
        """Return the runs that an address names, as they are now."""
        match = _REFERENCE.fullmatch(reference)
        place, form, number = (int(match[1] or 0), match[2], int(match[3])) if match else (0, "", 0)
        if not match or place >= len(self.databases) or (form == "w" and number >= len(self._given)):
            raise EvalkitError("This address names no run. Choose one from the list.")
        database = self._database_of(self._given[number]) if form == "w" else self.databases[place]
        store = database.store
        if form == "w":
            rows = [row for run_id in self._given[number].ids for row in store.runs(run_id)]
            return database, Selection(store, rows, self._given[number].word, self._given[number].label)
        (run,) = store.runs(number)
        if form == "c":
            return database, Selection.of_command(store, *store.commands([run.invocation_id])[0])
        label = f"{run.name} (run {number})" if run.name else f"run {number}"
        return database, Selection(store, [run], str(number), label)
