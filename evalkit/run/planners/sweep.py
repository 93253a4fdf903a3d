"""`--sweep`: doubles the concurrency up to saturation."""

import itertools
from dataclasses import replace
from statistics import fmean

from ...analysis import sweeps
from ...config.load import PerfLoadSettings
from ..loads import load_for, reachable_concurrency
from ..step import Step
from ..workers import most_concurrency
from .base import Note, Planner, repeats


def sweep(settings: PerfLoadSettings, steps: list[Step], note: Note) -> Planner[None]:
    rates: dict[float, float] = {}
    for index in itertools.count():
        concurrency = 2**index
        load = load_for(settings, concurrency, None, next(iter(settings.number), None))
        if concurrency > min(settings.max_level, most_concurrency(settings, load), reachable_concurrency(settings)):
            note("The sweep reached the highest concurrency that its options allow, and throughput was still growing.")
            return
        runs = yield from repeats(replace(steps[0], load=load, index=index), settings.repeat)
        if all(map(sweeps.reached_its_load, runs)):
            rates[concurrency] = fmean(map(sweeps.work_rate, runs))
        if any(run.requests.failed > run.requests.sent / 10 for run in runs):
            note(f"The sweep stopped at concurrency {concurrency}, where over a tenth of the requests failed.")
            return
        if sweeps.saturation(rates):
            whose = "the client's" if any(run.warns("client_bound") for run in runs) else "the server's"
            note(f"The sweep stopped at concurrency {concurrency}, where {whose} throughput had stopped growing.")
            return
