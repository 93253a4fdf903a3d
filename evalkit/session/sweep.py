"""`--sweep`: doubles the concurrency up to saturation."""

import math

from ..analysis import targets
from . import plan
from .runner import Runner

_FLAT = 1.1  # doubling the streams for less than this gain in throughput is saturation


def sweep(runner: Runner) -> str:
    """Returns why it stopped."""
    settings, parallel, best = runner.settings, 1, 0.0
    while True:
        level = plan.level_for(settings, parallel, None, next(iter(settings.number), None))
        if parallel > min(settings.max_level, plan.most_streams(settings, level), level.number or math.inf):
            return "The sweep reached the highest level that its options allow, and throughput was still growing."
        runs = runner.step(plan.Step(level, settings.lengths[0]))
        rate = sum(map(targets.work_rate, runs)) / len(runs)
        if any(run.requests.failed > run.requests.sent / 10 for run in runs):
            return f"The sweep stopped at {parallel} streams, where over a tenth of the requests failed."
        if rate < best * _FLAT:
            whose = "the client's" if any(run.warns("client_bound") for run in runs) else "the server's"
            return f"The sweep stopped at {parallel} streams, where {whose} throughput had stopped growing."
        parallel, best = parallel * 2, rate
