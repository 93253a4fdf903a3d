"""What every measuring command holds from its start to its end: signals, the store, workers and trackers."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..analysis.run import Search
from ..analysis.sizing import sizing
from ..config.build import Config
from ..config.command_line import rate_search
from ..config.results import database_path, local_database
from ..config.settings import Settings
from ..errors import EvalkitError
from ..files.output import clear_junit
from ..load.schedule import Load
from ..postgres_url import is_postgres
from ..report.terminal import Terminal
from ..results.runs import Runs
from ..store.store import Store
from ..target.server import full_url
from ..tracking.trackers import Trackers
from .planners.base import Planner
from .runner import Runner
from .signals import Signals
from .workers import worker_count, worker_pool


@contextmanager
def invocation(
    config: Config[Settings],
    terminal: Terminal,
    first_load: Load,
    earlier_id: int | None = None,
    other_urls: Sequence[str] = (),
) -> Iterator[Runner]:
    """Open an invocation, and yield its runner.

    `earlier_id` is that of a stored one to add to. `other_urls` are those of a second server that it will load.
    """
    settings = config.settings
    urls = [*map(full_url, settings.url or ["127.0.0.1"]), *other_urls]
    clear_junit(settings.junit)
    with Signals() as signals, Store(local_database(settings.db), create=True, note=terminal.note) as store:
        if is_postgres(database_path(settings.db)):
            terminal.note(f"EVALKIT_DB is PostgreSQL, so runs go to {store.name}. `evalkit import` copies them over.")
        # Stored before anything can fail, so that a gate knows of a command that made no run.
        invocation_id = earlier_id or store.add_invocation(config.redacted)
        with worker_pool(settings.ray, urls) as pool, Trackers(config.trackers, store, terminal) as trackers:
            pool.start(worker_count(settings, first_load))  # the workers start up while the workload is prepared
            yield Runner(config, invocation_id, store, pool, trackers, terminal, signals)
        if not signals.received:
            from ..results.summaries import refresh_summaries

            refresh_summaries(store)


def run_planner(
    runner: Runner,
    planner: Planner[Search | None],
    model: str | None,
    min_score: float | None = None,
    own_verdict: bool = False,
) -> Runs:
    """Follows the planner and reports to the trackers. With `own_verdict`, the caller judges and writes JUnit."""
    config, store = runner.config, runner.store
    name = config.settings.name or f"{model}_{time.strftime('%Y%m%d_%H%M%S')}"
    runner.trackers.start(name, {"model": model, **config.redacted})
    search = runner.follow(planner)
    for run in runner.runs:
        runner.track(run)
    if search:
        with suppress(EvalkitError):  # a full disk has been reported
            store.set_search(runner.invocation_id, search.to_dict())
    from ..results.selection import load_effect

    effect = load_effect(store, runner.runs)
    gated = False if own_verdict else config.settings.fail_on_slo
    runs = Runs(runner.runs, search=search, under_load=effect, gated=gated, min_score=min_score)
    runs.sizing = sizing(runs, search, config.settings.assumed, rate_search(config.redacted))
    runner.trackers.finish(runs)
    runs.interrupted = runner.signals.received
    if config.settings.junit and not own_verdict:
        from ..report import junit

        cases = junit.of_runs(runs, search, [*runs.problems, *(["It was interrupted."] if runs.interrupted else [])])
        junit.write(config.settings.junit, f"evalkit {config.settings.command}", list(cases), config.redactor)
    return runs
