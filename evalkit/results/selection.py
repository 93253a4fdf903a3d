"""The stored runs that a word names, in the usual database or in a file of its own."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..analysis.load_names import id_list
from ..analysis.run import Run
from ..analysis.run_data import RunData
from ..analysis.searches import LengthSearch, Searched, from_stored
from ..analysis.slo import Slo
from ..analysis.slo_result import Search
from ..config.stored import without_role
from ..errors import EvalkitError
from ..postgres_url import is_postgres
from ..report.cells import date_and_time
from ..store.queries import is_id
from ..store.rows import InvocationRow, RunRow
from ..store.store import Store
from .summaries import data_of, summaries_of, under_slo

Which = str | int | os.PathLike[str]
_WITH_OTHER_VERDICTS = ("ab", "tune", "profile")
_IN_A_FILE = re.compile(r"(.+?\.(?:db|sqlite3?))(?::(.+))?", re.DOTALL | re.IGNORECASE)


def asked_lengths(run: RunRow) -> str:
    """Return the lengths in a run's options, as a key."""
    return str([(run.config or {}).get(name) for name in ("input_tokens", "output_tokens")])


@dataclass(frozen=True)
class Selection:
    """The stored runs that one word names."""

    store: Store
    rows: Sequence[RunRow]
    word: str  # within that store
    label: str  # for people
    is_whole_file: bool = False
    sizing_options: Mapping[str, Any] = field(default_factory=dict)  # they override those stored with the runs
    slos: Sequence[str] = ()  # to judge the runs by, in place of their own

    @classmethod
    def of_command(cls, store: Store, command: InvocationRow, rows: Sequence[RunRow]) -> "Selection":
        """Return all the runs of a command that has been read already."""
        word = f"run {id_list([run.id for run in rows], most=2)}"
        selection = cls(store, rows, word, f"{rows[0].name} ({word})" if rows[0].name else word)
        vars(selection).update(invocation=command, is_whole=True)
        return selection

    def summarized_as(self, runs: Sequence[Run]) -> "Selection":
        """Return it, with summaries that are at hand."""
        vars(self).update(runs=list(runs))
        return self

    def judged_by(self, texts: Sequence[str]) -> "Selection":
        """Return it under other SLOs, as `--slo` gives them. Its own, or none, change nothing."""
        slos = list(dict.fromkeys(str(Slo.parse(text)) for text in texts))
        stored = ({str(Slo.parse(text)) for text in (run.config or {}).get("slo", ())} for run in self.rows)
        are_stored = all(of_run == set(slos) for of_run in stored) and not any(run.classes for run in self.rows)
        return replace(self, slos=slos) if slos and not are_stored else self

    @cached_property
    def invocation(self) -> InvocationRow:
        """The command that made the first of its runs."""
        return self.store.invocation(self.rows[0].invocation_id)

    @cached_property
    def is_whole(self) -> bool:
        """Whether these are all the runs of one command."""
        return self.ids == [run.id for run in self.store.runs_of(self.invocation.id)]

    @property
    def is_one_command(self) -> bool:
        """Whether its word names a whole command, and does not pick a run from it."""
        return self.is_whole and not is_id(self.word)

    @property
    def takes_slos(self) -> bool:
        """Whether its result is that of loads on one server, which any SLO can judge."""
        is_load = all(run.kind in ("perf", "eval", "imported", "profile") for run in self.rows)
        return is_load and not (
            self.mixes_servers or (self.is_whole and self.invocation.command in _WITH_OTHER_VERDICTS)
        )

    @property
    def is_exploratory(self) -> bool:
        """Whether its runs lasted only as long as another question needed, as a search's probes do."""
        return self.invocation.command in _WITH_OTHER_VERDICTS or "search" in (self.invocation.config or {})

    @property
    def ids(self) -> list[int]:
        """The ids of its runs."""
        return [run.id for run in self.rows]

    @cached_property
    def runs(self) -> list[Run]:
        """The summaries of its runs."""
        if self.slos:
            return [under_slo(self.store, run_id, self.slos) for run_id in self.ids]
        return summaries_of(self.store, self.rows)

    @cached_property
    def data(self) -> list[RunData]:
        """Its runs with all of their requests."""
        return [data_of(self.store, run.id) for run in self.rows]

    @property
    def findings(self) -> dict[str, Any]:
        """What their command found that its rows do not show."""
        return self.invocation.findings or {}

    @property
    def criteria(self) -> dict[str, Any]:
        """What their command judged them by. Where that is not stored, its options say."""
        return (self.invocation.config or {}) | (self.invocation.criteria or {})

    @property
    def options(self) -> dict[str, Any]:
        """The options of its last run, under any sizing options that are given now."""
        return {**(self.rows[-1].config or {}), **self.sizing_options}

    @property
    def mixes_servers(self) -> bool:
        """Whether one command tagged these runs differently. They would pass for repeats on one server."""
        commands = {run.invocation_id for run in self.rows}
        return len({(run.invocation_id, str(run.tags)) for run in self.rows}) > len(commands)

    @cached_property
    def searched(self) -> Searched | None:
        """What their command's `--search` concluded. That holds only for its own SLO."""
        search = self.invocation.search
        return from_stored(search) if search and self.is_whole and not self.slos else None

    @property
    def search(self) -> Search | None:
        """The answer of their command's search, if it made only one."""
        return self.searched if isinstance(self.searched, Search) else None

    @property
    def searches(self) -> list[LengthSearch]:
        """The answers of their command's searches, if it made one at each of several lengths."""
        return [search.settled(self.runs) for search in self.searched] if isinstance(self.searched, list) else []

    def by_search(self) -> list[list[RunRow]]:
        """Return its runs in groups, one for each command, or for each of a command's searches.

        It goes by the lengths in the runs' options, since a command that was killed has stored no searches.
        """
        commands = map(self.store.invocation, {run.invocation_id for run in self.rows})
        searching = {one.id for one in commands if one.command == "perf" and "search" in (one.config or {})}
        groups: dict[tuple[int, str], list[RunRow]] = {}
        for run in self.rows:
            lengths = asked_lengths(run) if run.invocation_id in searching else ""
            groups.setdefault((run.invocation_id, lengths), []).append(run)
        return list(groups.values())

    def config(self) -> dict[str, Any]:
        """Return the options that repeat a run or a command."""
        return without_role((self.invocation if self.is_one_command else self.rows[0]).config or {}, "local")

    def superseded(self) -> str | None:
        """Return a warning if a name, a tag or `latest` stands for older runs because its last command made none."""
        word, run = self.word.removesuffix("~0"), self.rows[-1]
        if not (word == "latest" or word.startswith("tag:") or any(row.name == word for row in self.rows)):
            return None

        def fits(options: dict[str, Any]) -> bool:
            tags = (f"tag:{key}={value}" for key, value in options.get("tag", {}).items())
            return word in ("latest", options.get("name"), *tags)

        later = self.store.later_invocation(run.invocation_id, fits)
        if later is None:
            return None
        when = date_and_time(later.started_at)
        return f"{word} is an older run ({run.id}): the command of {when} made none. Run it again, or give a run's id."

    def missing_repeats(self) -> str | None:
        """Return a blocker if the command died between two repeats, each of which is complete."""
        planned = self.config().get("repeat", 1)
        if (made := sum(run.step == self.rows[-1].step for run in self.rows)) >= planned:
            return None
        return f"{self.word} stopped after {made} of its {planned} repeats. Run it again."


def split_file(word: str) -> tuple[str, str | None] | None:
    """Return the two parts of `FILE.db:NAME`, or None for any other word."""
    match = _IN_A_FILE.fullmatch(word)
    return (match[1], match[2]) if match else None


class Finder:
    """Finds the runs that words name. The usual database is opened only if a word needs it."""

    def __init__(self, location: str, note: Callable[[str], None] = lambda _: None) -> None:
        self.location, self._note = location, note

    @cached_property
    def store(self) -> Store:
        return Store(self.location, note=self._note)

    def select(self, which: Which, *, every: bool = False) -> Selection:
        """Return the runs of the latest command that a word fits, or of `every` one."""
        given = os.fspath(which) if isinstance(which, os.PathLike) else str(which)
        if file := self.file_in(given):
            store, word = Store(os.path.expanduser(file[0]), note=self._note), file[1] or "latest"
        else:
            store, word = self.store, given
        rows = store.runs(word, every=every)
        label = f"run {given}" if is_id(given) else given
        if rows[0].name and not every and (is_id(given) or given.startswith("latest")):
            label = f"{rows[0].name} ({label})"
        return Selection(store, rows, word, label)

    def select_all(self, which: Which) -> Selection:
        """Return the same as `select`, except that a file without a name stands for all of its runs."""
        file = self.file_in(str(which))
        is_whole_file = bool(file and not file[1])
        return replace(self.select(which, every=is_whole_file), is_whole_file=is_whole_file)

    def file_in(self, word: str) -> tuple[str, str | None] | None:
        """Return the file that a word names, and the word within it."""
        if is_postgres(word) or not (parts := split_file(word)):
            return None
        if is_postgres(self.location) or os.path.exists(self.location):
            with suppress(EvalkitError):
                if any(self.store.has_name(name) for name in {word, word.partition("~")[0]}):
                    return None
        if os.path.isfile(os.path.expanduser(parts[0])):
            return parts
        if word.startswith("tag:"):
            return None
        raise EvalkitError(f"There is no run or file {parts[0]!r}. `evalkit export --output` writes such a file.")
