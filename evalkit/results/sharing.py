"""Moves runs between databases, for `export`, `import` and a command that measures into PostgreSQL."""

import os
from collections.abc import Callable, Container, Sequence

from ..analysis.load_names import id_list
from ..errors import EvalkitError
from ..report.cells import plural
from ..store.rows import RunRow
from ..store.store import Store
from ..store.transfer import Transferred
from .summaries import analysis_version, store_summary

EVERY_ATTEMPT = range(2**63)


def require_other(source: Store, location: str) -> None:
    """Reject a copy of a file into itself, before opening it to write would change it."""
    if source.path and os.path.exists(location) and source.path.samefile(location):
        raise EvalkitError(f"The runs are in {location} already. Name another database.")


def copy_runs(
    source: Store, runs: Sequence[RunRow], location: str, note: Callable[[str], None], attempts: Container[int]
) -> Transferred:
    """Add runs to the database at `location`. `attempts` are ids of commands to add if they made no run.

    The summaries come afterwards, and any later copy makes up for a missing one.
    """
    over = [run.id for run in runs if run.status != "running"]
    if running := [run.id for run in runs if run.status == "running"]:
        if not over:
            raise EvalkitError(f"Run {running[0]} is still running. Wait for its end.")
        note(f"Left out, as still running: run {id_list(running)}.")
    with Store(location, create=True, note=note) as destination:
        copied = destination.take_runs(source, over, attempts)
        ours = {*copied.added, *copied.updated, *copied.known}
        for run in destination.runs_without_summary(analysis_version()):
            if run.id in ours:
                store_summary(destination, run.id)
    return copied


def describe_copy(added: Sequence[int], updated: Sequence[int], known: int, verb: str, place: str = "") -> str:
    """Return what a copy did, in sentences."""
    ids = f": {id_list(added)}" if added else ""
    sentences = [f"{verb} {plural(len(added), 'run')}{place}{ids}."]
    if updated:
        sentences.append(f"Brought up to date: run {id_list(updated)}.")
    if known:
        sentences.append(f"{known} had been imported before.")
    return " ".join(sentences)
