"""A measuring command from its start to its end: its signals, store, workers and trackers, and its stored verdict."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ..config.build import Config
from ..config.output import database_path, local_database
from ..config.settings import Settings
from ..errors import EvalkitError
from ..load.pool import Pool, ray_cluster
from ..load.schedule import Load
from ..postgres_url import is_postgres
from ..report.terminal import Terminal
from ..store.store import Store
from ..target.server import full_url
from ..tracking.trackers import Trackers
from .copying import check_destination
from .runner import Runner
from .signals import Signals
from .workers import worker_count

if TYPE_CHECKING:  # with NumPy, which the first request need not wait for
    from ..results.runs import Runs

R = TypeVar("R", bound="Runs")


@contextmanager
def invocation(
    command: str,
    config: Config[Settings],
    criteria: dict[str, Any],
    terminal: Terminal,
    first_load: Load | None,
    earlier_id: int | None = None,
    other_urls: Sequence[str] = (),
) -> Iterator[Runner]:
    """Store the start of a command, and yield its runner. Without a `first_load`, no worker is started ahead.

    `earlier_id` is that of a stored command to add to. `other_urls` are those of a second server that it will load.
    """
    settings = config.settings
    urls = [*map(full_url, settings.url or ["127.0.0.1"]), *other_urls]
    with Signals() as signals, Store(local_database(settings.db), create=True, note=terminal.note) as store:
        # Stored before anything can fail, so that a gate knows of a command that made no run.
        invocation_id = earlier_id or store.add_invocation(config.redacted, command=command, criteria=criteria)
        if settings.db and is_postgres(settings.db):
            check_destination(settings.db, store, terminal)
        elif is_postgres(database_path(settings.db)):
            terminal.note(f"EVALKIT_DB is PostgreSQL, so runs go to {store.name}. As --db, it would get a copy.")
        with (
            ray_cluster(settings.ray, urls) if settings.ray else nullcontext() as launch_remote,
            closing(Pool(launch_remote)) as pool,
            Trackers(config.trackers, store, terminal) as trackers,
        ):
            if first_load:  # the workers start up while the workload is prepared
                pool.start(worker_count(settings, first_load))
            yield Runner(config, invocation_id, store, pool, trackers, terminal, signals)
        if not signals.received:
            from ..results.summaries import refresh_summaries

            refresh_summaries(store)


def start_trackers(runner: Runner, model: str | None) -> None:
    """Start the command's run in each tracker."""
    name = runner.config.settings.name or f"{model}_{time.strftime('%Y%m%d_%H%M%S')}"
    runner.trackers.start(name, {"model": model, **runner.config.redacted})


def conclude(runner: Runner, result: R, **columns: Any) -> R:
    """Store a command's verdict, with any other `columns` of its row. Then tell the trackers, and return the result."""
    columns = {"criteria": result.judgement.criteria, "verdict": result.judgement.without_sentences()} | columns
    if runner.signals.received:
        result.mark_unfinished()
        columns["verdict"] = None
    with suppress(EvalkitError):  # a full disk has been reported
        runner.store.update_invocation(runner.invocation_id, **columns)
    for run in runner.runs:
        runner.track(run)
    runner.trackers.finish(result)
    result.interrupted = runner.signals.received
    return result
