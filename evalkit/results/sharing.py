"""Moves runs between databases, for `export` and `import`."""

from collections.abc import Callable, Sequence

from ..errors import EvalkitError
from ..store.rows import RunRow
from ..store.store import Store
from ..store.transfer import Transferred
from .summaries import analysis_version, store_summary


def copy_runs(source: Store, runs: Sequence[RunRow], location: str, note: Callable[[str], None]) -> Transferred:
    """Adds to what is at `location`. The summaries come afterwards, and any later copy makes up for a missing one."""
    over = [run.id for run in runs if run.status != "running"]
    if running := [str(run.id) for run in runs if run.status == "running"]:
        if not over:
            raise EvalkitError(f"Run {running[0]} is still running. Wait for its end.")
        note(f"Left out, as still running: run {', '.join(running)}.")
    with Store(location, create=True, note=note) as destination:
        if source.path and destination.path and source.path.samefile(destination.path):
            raise EvalkitError(f"The runs are in {destination.name} already. Name another database.")
        copied = destination.take_runs(source, over)
        ours = {*copied.added, *copied.updated, *copied.known}
        for run in destination.runs_without_summary(analysis_version()):
            if run.id in ours:
                store_summary(destination, run.id)
    return copied
