"""Planners: generators that yield steps, and are sent the summary of each."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from ...analysis.capacity import reached_its_load, saturation, work_rate
from ...config.load import PerfLoadSettings
from ...config.settings import PerfSettings
from ..loads import load_for, reachable_concurrency
from ..step import Step
from ..workers import most_concurrency
from .base import Note, Planner, each_step, repeats
from .search import search


def sweep(settings: PerfLoadSettings, steps: list[Step], note: Note) -> Planner[None]:
    """Plan `--sweep`, which doubles the concurrency until throughput saturates."""
    rates: dict[float, float] = {}
    for index in itertools.count():
        concurrency = 2**index
        load = load_for(settings, concurrency, None, next(iter(settings.number), None))
        if concurrency > min(settings.max_level, most_concurrency(settings, load), reachable_concurrency(settings)):
            note("The sweep reached the highest concurrency that its options allow, and throughput was still growing.")
            return
        runs = yield from repeats(replace(steps[0], load=load, index=index), settings.repeat)
        if all(map(reached_its_load, runs)):
            rates[concurrency] = fmean(map(work_rate, runs))
        if any(run.requests.failed > run.requests.sent / 10 for run in runs):
            note(f"The sweep stopped at concurrency {concurrency}, where over a tenth of the requests failed.")
            return
        if any("level_not_reached" in run.blockers for run in runs):
            note(f"The sweep stopped at concurrency {concurrency}, which it could not keep up. See the warnings.")
            return
        if saturation(rates):
            whose = "the client's" if any(run.warns("client_bound") for run in runs) else "the server's"
            note(f"The sweep stopped at concurrency {concurrency}, where {whose} throughput had stopped growing.")
            return


# Each planner, after the condition on the settings that chooses it.
_PLANNERS: list[tuple[Callable[[PerfSettings], object], Callable[[PerfSettings, list[Step], Note], Planner[Any]]]] = [
    (lambda settings: settings.search, search),
    (lambda settings: settings.sweep, sweep),
]


def choose_planner(settings: PerfSettings, steps: list[Step], note: Note) -> Planner[Any]:
    """Return the planner that the settings ask for. It may take the listed `steps` as they are, or as a pattern."""
    for wanted, planner in _PLANNERS:
        if wanted(settings):
            return planner(settings, steps, note)
    return each_step(steps, settings.repeat)
