"""Stores imported runs, each only once."""

from collections import Counter
from pathlib import Path

from .. import results
from ..analysis import summary
from ..redact import Redactor
from ..store import queries
from ..store.database import Database
from . import evalscope


def import_folder(folder: Path, db: str, name: str | None, redactor: Redactor) -> tuple[list[int], int]:
    """All or nothing. Returns the new runs' ids, and how many runs were there already."""
    found = [evalscope.read(path, redactor) for path in evalscope.find(folder)]
    found.sort(
        key=lambda item: (item.run["started_at"], item.parent, item.run["rate"] or 0, item.run["concurrency"] or 0)
    )
    added: list[int] = []
    invocations: dict[Path, int] = {}
    steps: Counter[Path] = Counter()
    with Database(db, create=True) as database, database.writing() as connection:
        known = {run["source_hash"] for run in queries.all_runs(connection)}
        for item in found:
            if item.run["source_hash"] in known:
                continue
            known.add(item.run["source_hash"])
            command = folder if name else item.parent  # a name must cover all that it was given for
            if command not in invocations:
                invocations[command] = queries.add_invocation(connection, item.run["config"])
            place = {"invocation_id": invocations[command], "step": steps[command], "repeat": 0}
            steps[command] += 1
            run_id = queries.add_run(
                connection, **item.run | place | {"name": name or item.run["name"], "process": None}
            )
            queries.add_requests(connection, run_id, item.requests)
            run = results.summarize(connection, queries.find_runs(connection, run_id)[0])
            queries.set_metrics(connection, run_id, summary.flatten(run))
            added.append(run_id)
    return added, len(found) - len(added)
