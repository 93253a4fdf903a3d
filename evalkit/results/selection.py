"""The stored runs that a word names: an id, the name of an invocation, or `latest`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ..analysis.changes import Comparison, UnderLoad
from ..analysis.compare import compare
from ..analysis.run import Run, Search
from ..analysis.run_data import RunData
from ..analysis.under_load import under_load
from ..config.roles import named, without_role
from ..store.store import Store
from .runs import Runs
from .summaries import data_of, summaries_of

Which = str | int


def _is_id(which: Which) -> bool:
    return str(which).isdigit()


def load(store: Store, which: Which) -> Runs:
    runs = summaries_of(store, store.runs(which))
    return Runs(runs, search=load_search(store, which), under_load=load_effect(store, runs))


def load_data(store: Store, which: Which) -> list[RunData]:
    return [data_of(store, run.id) for run in store.runs(which)]


def load_effect(store: Store, runs: Sequence[Run]) -> UnderLoad | None:
    if sum(run.accuracy is not None for run in runs) < 2:
        return None
    return under_load([(run, store.scores(run.id)) for run in runs])


def load_search(store: Store, which: Which) -> Search | None:
    if _is_id(which):
        return None
    search = store.invocation(store.runs(which)[0].invocation_id).search
    return msgspec.convert(search, Search) if search else None


def load_config(store: Store, which: Which) -> dict[str, Any]:
    """The options that repeat a run or an invocation."""
    run = store.runs(which)[0]
    config = run.config if _is_id(which) else store.invocation(run.invocation_id).config
    return without_role(config or {}, "local")


def server_series(store: Store, run_id: int) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for sample in store.server_samples(run_id):
        series.setdefault(sample.metric, []).append((sample.time, sample.value))
    return series


def superseded(store: Store, which: Which) -> str | None:
    """A warning if a name, or `latest`, stands for older runs because its last command made none."""
    if _is_id(which):
        return None
    run = store.runs(which)[0]
    later = store.later_invocation(None if which == "latest" else str(which), run.invocation_id)
    if later is None:
        return None
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(later.started_at))
    return f"{which} is an older run ({run.id}): the command of {when} made none. Run it again, or give a run's id."


def _missing_repeats(store: Store, which: Which, runs: Sequence[RunData]) -> str | None:
    """A blocker if the command died between two repeats, each of which is complete."""
    planned = load_config(store, which).get("repeat", 1)
    if (made := sum(data.run.step == runs[-1].run.step for data in runs)) >= planned:
        return None
    return f"{which} stopped after {made} of its {planned} repeats. Run it again."


def compare_named(
    store: Store,
    sides: Mapping[str, Sequence[RunData]],
    baseline: str,
    candidate: str,
    threshold: float = 0.05,
    gated: Sequence[str] = (),
) -> Comparison:
    """Compares the runs that two words name. `sides` has the runs for each word."""
    doubts = [superseded(store, baseline), superseded(store, candidate)]
    doubts.append(_missing_repeats(store, candidate, sides[candidate]))
    # Two searches try different loads. What matters is that the candidate's ended, and at no lower an answer.
    before, after = load_search(store, baseline), load_search(store, candidate)
    as_good = bool(before and after and after.limit and (after.best or 0) >= (before.best or 0) * (1 - threshold))
    blockers = list(filter(None, doubts))
    return compare(sides[baseline], sides[candidate], threshold, gated, blockers, not as_good, named("incidental"))
