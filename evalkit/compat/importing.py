"""Imports evalscope's runs into the database, skipping those that are already there."""

from pathlib import Path

import msgspec

from ..redact import Redactor
from ..results.summaries import store_summary
from ..store.store import Store
from . import result_files


def import_folder(folder: Path, db: str, name: str | None, redactor: Redactor) -> tuple[list[int], int]:
    """Imports every run or none. Returns the new runs' ids, and how many runs were there already."""
    found = [result_files.read(path, redactor) for path in result_files.find(folder)]
    found.sort(key=lambda item: (item.run.started_at, item.command, item.run.rate or 0, item.run.concurrency or 0))
    if name:  # group the runs as one command, so that the name selects them all
        found = [item._replace(run=msgspec.structs.replace(item.run, name=name), command=folder) for item in found]
    with Store(db, create=True) as store:
        added = store.import_runs(found)
        for run_id in added:
            store_summary(store, run_id)
    return added, len(found) - len(added)
