"""The stored runs that a word names, in the usual database or in a file of its own."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from ..analysis.comparison.changes import UnderLoad
from ..analysis.comparison.sides import SIDE_TAG, ab_id, options_in
from ..analysis.paired_scores import under_load
from ..analysis.ranking import Ranking
from ..analysis.run import Run, Search
from ..analysis.run_data import RunData
from ..analysis.sizing import sizing
from ..commands.fidelity.judgement import Fidelity
from ..config.command_line import rate_search
from ..config.roles import without_role
from ..config.sizing import assumed_by
from ..errors import EvalkitError
from ..postgres_url import is_postgres
from ..store.queries import is_id
from ..store.rows import RunRow
from ..store.store import Store
from .runs import Runs
from .summaries import data_of, summaries_of
from .tuned import tuned

Which = str | int | os.PathLike[str]
_IN_A_FILE = re.compile(r"(.+?\.(?:db|sqlite3?))(?::(.+))?", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    store: Store
    rows: Sequence[RunRow]
    word: str  # within that store
    label: str  # for people
    is_whole_file: bool = False

    @cached_property
    def is_one_command(self) -> bool:
        """Whether these are all the runs of one command, and not picked from it."""
        return not is_id(self.word) and self.ids == [run.id for run in self.store.runs_of(self.rows[0].invocation_id)]

    @property
    def ids(self) -> list[int]:
        return [run.id for run in self.rows]

    @cached_property
    def data(self) -> list[RunData]:
        return [data_of(self.store, run.id) for run in self.rows]

    @cached_property
    def findings(self) -> dict[str, Any]:
        """What their command concluded, if it was one of `fidelity`, `check` or `tune`."""
        return self.store.invocation(self.rows[0].invocation_id).findings or {}

    @property
    def fidelity(self) -> Fidelity | None:
        return msgspec.convert(self.findings["fidelity"], Fidelity) if "fidelity" in self.findings else None

    @property
    def ab_sides(self) -> dict[str, list[RunRow]]:
        """The runs of `a` and of `b`, if it has both sides of an `ab`."""
        sides = {name: [run for run in self.rows if (run.tags or {}).get(SIDE_TAG) == name] for name in "ab"}
        return sides if all(sides.values()) and ab_id(self.rows[0].config) else {}

    @property
    def mixes_settings(self) -> bool:
        """Whether it has several of a tuning's servers, whose runs would pass for repeats of one."""
        return "tune" in self.findings and len({str(run.tags) for run in self.rows}) > 1

    def runs(self, given: Mapping[str, Any] | None = None) -> Runs:
        """Their summaries and conclusions. `given` are sizing options, which override those stored with the runs."""
        runs, search = summaries_of(self.store, self.rows), self.search()
        if "tune" in self.findings and self.is_one_command:
            return tuned(self.store, runs, msgspec.convert(self.findings["tune"], Ranking), given or {})
        of_one = len({run.invocation_id for run in runs}) == 1 and not self.mixes_settings
        options = self.rows[-1].config or {}
        assumed = assumed_by(options, given or {})
        sized = sizing(runs, search, assumed, rate_search({**options, **assumed._asdict()}))
        return Runs(runs, search=search, under_load=load_effect(self.store, runs) if of_one else None, sizing=sized)

    def search(self) -> Search | None:
        search = self.store.invocation(self.rows[0].invocation_id).search if self.is_one_command else None
        return msgspec.convert(search, Search) if search else None

    def config(self) -> dict[str, Any]:
        """The options that repeat a run or a command."""
        run = self.rows[0]
        config = self.store.invocation(run.invocation_id).config if self.is_one_command else run.config
        return without_role(options_in(config), "local")

    def superseded(self) -> str | None:
        """A warning if a name, a tag or `latest` stands for older runs because its last command made none."""
        word, run = self.word.removesuffix("~0"), self.rows[-1]

        def fits(options: dict[str, Any]) -> bool:
            tags = (f"tag:{key}={value}" for key, value in options.get("tag", {}).items())
            return word in ("latest", options.get("name"), *tags)

        later = self.store.later_invocation(run.invocation_id, fits)
        if later is None:
            return None
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(later.started_at))
        return f"{word} is an older run ({run.id}): the command of {when} made none. Run it again, or give a run's id."

    def missing_repeats(self) -> str | None:
        """A blocker if the command died between two repeats, each of which is complete."""
        planned = self.config().get("repeat", 1)
        if (made := sum(run.step == self.rows[-1].step for run in self.rows)) >= planned:
            return None
        return f"{self.word} stopped after {made} of its {planned} repeats. Run it again."


def split_file(word: str) -> tuple[str, str | None] | None:
    """`FILE.db:NAME` as its two parts."""
    match = _IN_A_FILE.fullmatch(word)
    return (match[1], match[2]) if match else None


class Finder:
    """The usual database is opened only if a word needs it."""

    def __init__(self, location: str, note: Callable[[str], None] = lambda _: None) -> None:
        self._location, self._note = location, note

    @cached_property
    def store(self) -> Store:
        return Store(self._location, note=self._note)

    def select(self, which: Which, *, every: bool = False) -> Selection:
        """Of the latest command that the word fits, or of `every` one."""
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
        """As `select`, but a file without a name stands for all of its runs."""
        file = self.file_in(str(which))
        is_whole_file = bool(file and not file[1])
        return replace(self.select(which, every=is_whole_file), is_whole_file=is_whole_file)

    def file_in(self, word: str) -> tuple[str, str | None] | None:
        """The file that a word names, and the word within it."""
        if is_postgres(word) or not (found := split_file(word)):
            return None
        if is_postgres(self._location) or os.path.exists(self._location):
            with suppress(EvalkitError):
                if any(self.store.has_name(name) for name in {word, word.partition("~")[0]}):
                    return None
        if os.path.isfile(os.path.expanduser(found[0])):
            return found
        if word.startswith("tag:"):
            return None
        raise EvalkitError(f"There is no run or file {found[0]!r}. `evalkit export --output` writes such a file.")


def load_effect(store: Store, runs: Sequence[Run]) -> UnderLoad | None:
    from .comparing import with_flips

    if sum(run.accuracy is not None for run in runs) < 2:
        return None
    if (effect := under_load([(run, store.scores(run.id)) for run in runs])) is None:
        return None
    levels = []
    for level in effect.levels:
        pair = with_flips(level.accuracy, (store, level.baseline_runs), (store, level.candidate_runs))
        levels.append(msgspec.structs.replace(level, accuracy=pair))
    return msgspec.structs.replace(effect, levels=levels)
