"""`evalkit runs`."""

import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from fnmatch import fnmatch

from ..config.results import database_path
from ..errors import EvalkitError
from ..plugin.options import Options, option
from ..report.cells import plural
from ..report.terminal import Terminal
from ..store.rows import RunRow
from .arguments import Parser

_DESCRIPTION = """\
List the stored runs, oldest first, or delete some. TTFT is the median.

examples:
  evalkit runs --model llama --since 2026-01-01
  evalkit runs --name 'scratch*' --delete"""


def _moment(text: str, flag: str, *, end: bool) -> float:
    """With `end`, a date without a time means the end of that day."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise EvalkitError(f"{flag} takes a date such as 2026-01-31 or 2026-01-31T14:00, not {text!r}.") from None
    if end and len(text) <= len("2026-01-31"):
        moment += timedelta(days=1)
    return moment.timestamp()


class _Flags(Options):
    name: str | None = option(None, "Only runs of this name; * matches anything.", metavar="NAME")
    model: str | None = option(None, "Only models with this in their name.", metavar="TEXT")
    tag: dict[str, str] = option({}, "Only runs with all these tags.", metavar="KEY=VALUE")
    since: str | None = option(None, "Only runs from this local date or time on.", metavar="DATE")
    until: str | None = option(None, "Only runs up to this date or time, inclusive.", metavar="DATE")
    delete: bool = option(False, "Delete the listed runs, after asking.")
    yes: bool = option(False, "Delete without asking.", short="-y")

    def __post_init__(self) -> None:
        if empty := [name for name in ("name", "model", "since", "until") if getattr(self, name) == ""]:
            raise EvalkitError(f"--{empty[0]} is empty, and would match every run. Give a value, or leave it out.")

    def admit(self, run: RunRow) -> bool:
        name, started = run.name or "", run.started_at
        return (
            (self.name is None or self.name == name or ("*" in self.name and fnmatch(name, self.name)))
            and (self.model or "").lower() in (run.model or "").lower()
            and self.tag.items() <= (run.tags or {}).items()
            and (not self.since or started >= _moment(self.since, "--since", end=False))
            and (not self.until or started <= _moment(self.until, "--until", end=True))
        )


def parser() -> Parser:
    made = Parser("runs", _DESCRIPTION, "[RUNS ...] [OPTIONS]", ["name", "model", "tag", "since", "delete"])
    made.add_runs("every run")
    made.add_options(_Flags.declared().values())
    made.add_shared("db")
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    flags = _Flags.build(given)

    from ..report import tables
    from ..results.dependents import dependents
    from ..results.selection import Finder
    from ..results.summaries import summaries_of
    from ..store.queries import require_over

    finder = Finder(database_path(given["db"]), terminal.note)
    selections = [finder.select_all(which) for which in given["runs"]]
    if len({chosen.store.name for chosen in selections}) > 1:
        raise EvalkitError("Ids belong to their database, so list one database at a time.")
    named = {run_id for chosen in selections for run_id in chosen.ids}
    with selections[0].store if selections else finder.store as store:
        listed = [row for row in store.runs() if (not named or row.id in named) and flags.admit(row)]
        if not listed:
            terminal.message("No run matches.")
            return 0
        terminal.result(tables.listing(summaries_of(store, listed)))
        if flags.delete:
            count = plural(len(listed), "run")
            require_over(listed)
            for sentence in dependents(store, listed):
                terminal.message(sentence)
            if not flags.yes:
                terminal.message(f"Delete {count} for good? [y/N]")
                if not (answer := sys.stdin.readline()):
                    raise EvalkitError("No answer came, so nothing was deleted. In a script, add --yes.")
                if answer.strip().lower() not in ("y", "yes"):
                    terminal.message("Nothing was deleted.")
                    return 0
            store.delete_runs(listed)
            terminal.message(f"Deleted {count}.")
    return 0
