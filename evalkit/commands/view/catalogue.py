"""The commands of a database, each with its verdict and its main results, for the list of runs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ...analysis.run import Run
from ...report.cells import tags_text
from ...results.selection import Selection
from ...results.summaries import analysis_version, summaries_of
from ...store.queries import is_id
from ...store.rows import InvocationRow, RunRow
from ...store.store import CommandState, Store
from ..base import result_of

KINDS = ("load test", "sweep", "search", "eval", "A/B test", "tuning", "fidelity", "check", "profile", "import")
_KIND_OF = {"perf": "load test", "ab": "A/B test", "tune": "tuning"}
_AT_ONCE = 25  # commands whose summaries are read together


class Outcome(NamedTuple):
    """What a command's result says in a row."""

    verdict: str | None
    message: str
    main_run: Run | None = None
    numbers: Sequence[tuple[str, str]] = ()  # in its place


@dataclass
class Entry:
    """One command. It has no `outcome` until it has been judged."""

    command: InvocationRow
    rows: list[RunRow]
    state: CommandState
    outcome: Outcome | None = None

    @property
    def name(self) -> str | None:
        return self.rows[0].name

    @property
    def is_running(self) -> bool:
        return any(run.is_running for run in self.state.runs.values())

    @property
    def is_summarized(self) -> bool:
        """Whether it can be judged without reading requests."""
        is_current = all(run.summary_version == analysis_version() for run in self.state.runs.values())
        return is_current and self.kind != "A/B test" and (self.kind != "eval" or len(self.rows) == 1)

    @cached_property
    def kind(self) -> str:
        """One of `KINDS`."""
        command = self.command.command or self.rows[0].kind
        if command == "perf" and "search" in (self.command.config or {}):
            return "search"
        return "sweep" if command == "perf" and self.rows[-1].step else _KIND_OF.get(command, command)

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys(run.model for run in self.rows if run.model))

    @cached_property
    def tags(self) -> dict[str, str]:
        """The tags that all of its runs have."""
        first, *others = (run.tags or {} for run in self.rows)
        return {key: value for key, value in first.items() if all(tags.get(key) == value for tags in others)}

    @cached_property
    def _text(self) -> str:
        texts = ((run.name, run.model, run.dataset, tags_text(run.tags or {})) for run in self.rows)
        return " ".join({"run", self.kind, *(text for of_run in texts for text in of_run if text)}).casefold()

    def matches(self, words: Sequence[str]) -> bool:
        """Return whether each word is in its name, kind, model, dataset, tags or URL. A number is a run's id."""
        return all(
            int(word) in self.state.runs
            if is_id(word)
            else word in self._text or any(word in (run.url or "").casefold() for run in self.rows)
            for word in words
        )


class Catalogue:
    """Every command of a database that has runs. What has been read is kept until the command changes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[int, Entry] = {}

    def entries(self) -> list[Entry]:
        """Return the commands as they are now, the latest first."""
        states = self._store.states()
        entries = {key: entry for key, entry in self._entries.items() if entry.state == states.get(key)}
        for command, rows in self._store.commands(sorted(states.keys() - entries.keys())):
            entries |= {command.id: Entry(command, rows, states[command.id])} if rows else {}
        self._entries = entries
        return sorted(entries.values(), key=lambda entry: (entry.command.started_at, entry.command.id), reverse=True)

    def judge(self, entries: Sequence[Entry], seconds: float, *, is_patient: bool) -> None:
        """Judge commands as `show` does, for about so long. Only if it `is_patient` are any requests read."""
        deadline, waiting = time.monotonic() + seconds, [entry for entry in entries if not entry.outcome]
        quick = (entry for entry in waiting if entry.is_summarized)
        while time.monotonic() < deadline and (batch := list(islice(quick, _AT_ONCE))):
            runs = iter(summaries_of(self._store, [run for entry in batch for run in entry.rows]))
            for entry in batch:
                entry.outcome = _outcome(self._selection(entry).summarized_as(list(islice(runs, len(entry.rows)))))
        for entry in (entry for entry in waiting if is_patient and not entry.outcome):
            # A running one is never known for long, so it must not use up the others' time.
            began = time.monotonic()
            if began < deadline or entry.is_running:
                entry.outcome = _outcome(self._selection(entry))
            deadline += (time.monotonic() - began) * entry.is_running

    def _selection(self, entry: Entry) -> Selection:
        return Selection.of_command(self._store, entry.command, entry.rows)


def _outcome(selection: Selection) -> Outcome:
    try:
        result = result_of(selection)
        numbers = () if (run := result.main_run) else result.presentation().numbers
    except Exception as error:  # one command must not cost the whole list; its own page gives the error
        return Outcome("error", str(error))
    return Outcome(result.verdict, result.judgement.message, run, numbers)
