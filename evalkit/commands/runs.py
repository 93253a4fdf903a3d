"""`evalkit runs`."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from fnmatch import fnmatch
from typing import TYPE_CHECKING

from ..analysis.load_names import id_list
from ..analysis.metrics import metric_of
from ..analysis.run import Run, server_of
from ..config.output import DatabaseSettings, JsonSettings
from ..errors import EvalkitError
from ..plugin.options import Options, option
from ..report.cells import aligned, clip, load_cell, plural, short_unit, tags_text
from ..report.terminal import Terminal
from ..store.rows import SCORING, InvocationRow, RunRow
from .base import RUNS_HELP, Call, Command, write_json

if TYPE_CHECKING:
    from ..store.store import Store


_TEXTS = ("Started", "Name or model", "Kind", "Status", "Tags")  # the other columns are numbers
_RESULTS: dict[str | None, str] = {"tune": "tuning", "fidelity": "fidelity test", "ab": "A/B test"}


def _moment(text: str, flag: str, *, end: bool) -> float:
    """Return a date as Unix time. With `end`, a date without a time means the end of that day."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise EvalkitError(f"{flag} takes a date such as 2026-01-31 or 2026-01-31T14:00, not {text!r}.") from None
    if end and len(text) <= len("2026-01-31"):
        moment += timedelta(days=1)
    return moment.timestamp()


class ListSettings(Options):
    """Which runs to list, and whether to delete them."""

    runs: tuple[str, ...] = option((), f"{RUNS_HELP} Default: every run.", metavar="RUNS")
    name: str | None = option(None, "Only runs of this name; * matches anything.", metavar="NAME")
    model: str | None = option(None, "Only models with this in their name.", metavar="TEXT")
    tag: dict[str, str] = option({}, "Only runs with all these tags.", metavar="KEY=VALUE")
    since: str | None = option(None, "Only runs from this local date or time on.", metavar="DATE")
    until: str | None = option(None, "Only runs up to this date or time, inclusive.", metavar="DATE")
    sort: str | None = option(
        None,
        "Sort by started, name, model, kind, throughput, score, perplexity, or a statistic such as ttft.p99. The best "
        "or the latest is first, unless you add :asc or :desc.",
        metavar="KEY",
    )
    limit: int | None = option(None, "Only the latest N; with --sort, the first N.", metavar="N", minimum=1)
    delete: bool = option(False, "Delete the listed runs, after asking.")
    yes: bool = option(False, "Delete without asking.", short="-y")

    def __post_init__(self) -> None:
        if empty := [name for name in ("name", "model", "since", "until") if getattr(self, name) == ""]:
            raise EvalkitError(f"--{empty[0]} is empty, and would match every run. Give a value, or leave it out.")

    def admit(self, run: RunRow) -> bool:
        """Return whether a run passes the filters."""
        name, started = run.name or "", run.started_at
        return (
            (self.name is None or self.name == name or ("*" in self.name and fnmatch(name, self.name)))
            and (self.model or "").lower() in (run.model or "").lower()
            and self.tag.items() <= (run.tags or {}).items()
            and (not self.since or started >= _moment(self.since, "--since", end=False))
            and (not self.until or started <= _moment(self.until, "--until", end=True))
        )


class ListRuns(Command):
    """List the stored runs, oldest first, or delete some. TTFT is the median, `in`
    marks inputs a second, and ~ a run too short for a steady throughput. If any run
    is not complete, each has its status.

    examples:
      evalkit runs --model llama --since 2026-01-01
      evalkit runs --sort throughput --limit 10
      evalkit runs --name 'scratch*' --delete
    """

    settings = (ListSettings, JsonSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("name", "model", "tag", "since", "sort", "limit", "json", "delete")

    def main(self, call: Call) -> int:
        from ..results.ordering import Order
        from ..results.summaries import summaries_of

        settings, finder = call.settings(ListSettings), call.finder()
        order = Order.parse(settings.sort) if settings.sort is not None else None
        selections = [finder.select_all(word) for word in settings.runs]
        if len({selection.store.name for selection in selections}) > 1:
            raise EvalkitError("Ids belong to their database, so list one database at a time.")
        named = {run_id for selection in selections for run_id in selection.ids}
        with selections[0].store if selections else finder.store as store:
            rows = {row.id: row for row in store.runs() if (not named or row.id in named) and settings.admit(row)}
            if order:
                runs = order.sorted(summaries_of(store, [*rows.values()]), order.value)[: settings.limit]
            else:  # by time, since a run of last week may have been imported today
                latest = sorted(rows.values(), key=lambda row: row.started_at)[-(settings.limit or len(rows)) :]
                runs = summaries_of(store, sorted(latest, key=lambda row: row.id))
            if not runs:
                call.terminal.message("No run matches.")
            elif call.outputs.json != "-" or settings.delete:
                call.show(_listing(runs, order.key if order and order.is_statistic else "ttft.p50"))
            if call.outputs.json:
                write_json({"runs": [run.to_dict() for run in runs]}, call.outputs.json)
            if settings.delete and runs:
                _delete(store, [rows[run.id] for run in runs], call.terminal, asks=not settings.yes)
        return 0


def _listing(runs: Sequence[Run], statistic: str) -> str:
    from ..report.perplexity import score_cell
    from ..report.tables import statistic_cell, throughput_cell

    is_scored, is_tagged = any(run.accuracy for run in runs), any(run.tags for run in runs)
    has_unfinished = any(run.status != "complete" for run in runs)
    heading = f"{'TTFT' if statistic == 'ttft.p50' else statistic} {metric_of(statistic).shown_unit}".strip()

    def cells(run: Run) -> dict[str, str]:
        name = run.name or (run.model or "").rstrip("/").rpartition("/")[2]
        throughput = throughput_cell(run, run.throughput.output_tokens if run.generates else run.throughput.inputs)
        row = {
            "Run": str(run.id),
            "Started": time.strftime("%m-%d %H:%M", time.localtime(run.started_at)),
            "Name or model": clip(name, 13 if is_scored or has_unfinished else 18),
            "Kind": run.kind,
            **({"Status": run.status} if has_unfinished else {}),
            "Load": load_cell(run.concurrency, run.rate, f" {short_unit(run)}", is_staged=bool(run.stages)),
            "OK": f"{run.requests.ok}/{run.requests.sent}",
            "Tok/s": throughput if run.generates else f"{throughput} in",
            heading: statistic_cell(run, statistic),
        }
        row |= {"Load": "-", "Tok/s": "-"} if run.kind == SCORING else {}
        row |= {"Score": score_cell(run)} if is_scored else {}
        return row | ({"Tags": clip(tags_text(run.tags), 200)} if is_tagged else {})

    rows = [list(cells(runs[0])), *(list(cells(run).values()) for run in runs)]
    return "\n".join(aligned(rows, left=[at for at, name in enumerate(rows[0]) if name in _TEXTS]))


def _delete(store: "Store", runs: Sequence[RunRow], terminal: Terminal, *, asks: bool) -> None:
    from ..store.queries import require_over

    require_over(runs)
    for sentence in _dependents(store, runs):
        terminal.message(sentence)
    if asks:
        terminal.message(f"Delete {plural(len(runs), 'run')} for good? [y/N]")
        if not (answer := sys.stdin.readline()):
            raise EvalkitError("No answer came, so nothing was deleted. In a script, add --yes.")
        if answer.strip().lower() not in ("y", "yes"):
            terminal.message("Nothing was deleted.")
            return
    store.delete_runs(runs)
    terminal.message(f"Deleted {plural(len(runs), 'run')}.")


def _is_a_side(command: InvocationRow, run: RunRow) -> bool:
    """Return whether a fidelity test names this run. The same id in another file is told apart by its server."""
    verdict = (command.findings or {}).get("fidelity")
    return any(
        at_load[f"{side}_run"] == run.id and at_load.get(f"{side}_server") in (None, "", server_of(run))
        for at_load in ([verdict, *verdict.get("levels", ())] if verdict else ())
        for side in ("reference", "candidate")
    )


def _dependents(store: "Store", deleted: Sequence[RunRow]) -> Iterator[str]:
    """Yield a sentence for each result that would stay in the database without a run that it rests on."""
    ids = {run.id for run in deleted}
    commands = {command.id: command for command in store.invocations_with("fidelity")}
    commands |= {command_id: store.invocation(command_id) for command_id in {run.invocation_id for run in deleted}}
    for command_id, command in sorted(commands.items()):
        lost = [run.id for run in deleted if run.invocation_id == command_id or _is_a_side(command, run)]
        left = [run for run in store.runs_of(command_id) if run.id not in ids] if lost else []
        if left and (result := "search" if command.search else _RESULTS.get(command.command)):
            yield (
                f"The {result} {left[0].name or f'of run {left[0].id}'} rests on run {id_list(lost)}, and cannot be "
                "judged again without that."
            )


COMMAND = ListRuns
