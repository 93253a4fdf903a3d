"""`--sweep`: doubles the concurrency up to saturation."""

import itertools
import math
from dataclasses import replace

from ...analysis import sweeps
from ...config.load import PerfLoadSettings
from ..loads import load_for
from ..step import Step
from ..workers import most_concurrency
from .base import Note, Planner, repeats

_FLAT = 1.1  # doubling the concurrency for less than this gain in throughput is saturation


def sweep(settings: PerfLoadSettings, steps: list[Step], note: Note) -> Planner[None]:
    best = 0.0
    for index in itertools.count():
        concurrency = 2**index
        load = load_for(settings, concurrency, None, next(iter(settings.number), None))
        if concurrency > min(settings.max_level, most_concurrency(settings, load), load.number or math.inf):
            note("The sweep reached the highest concurrency that its options allow, and throughput was still growing.")
            return
        runs = yield from repeats(replace(steps[0], load=load, index=index), settings.repeat)
        rate = sum(map(sweeps.work_rate, runs)) / len(runs)
        if any(run.requests.failed > run.requests.sent / 10 for run in runs):
            note(f"The sweep stopped at concurrency {concurrency}, where over a tenth of the requests failed.")
            return
        if rate < best * _FLAT:
            whose = "the client's" if any(run.warns("client_bound") for run in runs) else "the server's"
            note(f"The sweep stopped at concurrency {concurrency}, where {whose} throughput had stopped growing.")
            return
        best = rate
