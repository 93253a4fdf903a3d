"""Engines with hidden settings, and `perf` and `predict` on them in simulated time."""

import math
from random import Random

from evalkit.prediction.guided import GuidedSearcher
from evalkit.prediction.predictor import Predictor
from evalkit.prediction.server_profile import ServerProfile
from evalkit.redact import Redactor
from evalkit.run.planners import choose_planner
from evalkit_server.engine_model import Profile
from tests.support.batching import Bench, Server

NOISE = 0.05  # the standard deviation of a step's length
_GUIDES = {}  # the latest one


def hidden_engine(seed):
    random = Random(f"hidden {seed}")

    def between(low, high):
        return math.exp(random.uniform(math.log(low), math.log(high)))

    return Profile(
        step_ms=between(5, 40),
        ms_per_sequence=between(0.02, 0.5),
        ms_per_context_token=between(2e-5, 4e-4),
        ms_per_prefill_token=between(0.015, 0.2),
        ms_per_prefill_pair=random.choice([0, between(5e-7, 5e-6)]),
        delay_ms=random.choice([0, between(2, 60)]),
        prefill_chunk=random.choice([256, 512, 1000, 2048, 8192]),
        prefill_first=random.random() < 0.25,
        plans_ahead=random.random() < 0.25,
        max_sequences=random.choice([4, 16, 32, 48, 64, 128, 256]),
        kv_tokens=random.choice([None, round(between(10_000, 60_000)), round(between(10_000, 400_000))]),
        reserves_output=float(random.random() < 0.3),
        max_model_len=random.choice([4096, 32_768, None]),
        prefix_cache=random.random() < 0.5,
        tokens_per_chunk=random.choice([1, 1, 1, 4]),
    )


def noisy_bench(seed=0):
    random = Random(f"noise {seed}")
    return Bench(seed, lambda _: random.gauss(1, NOISE))


def lengths_of(server):
    """The options for a server's workload."""
    return {"min_prompt_length": server.inputs[0], "max_prompt_length": server.inputs[1], "max_tokens": server.outputs}


def predictor(profile, replicas=1, **options):
    """`profile` may be a bare engine."""
    known = profile if isinstance(profile, ServerProfile) else ServerProfile("engine", profile, None)
    return Predictor(known, options, replicas, Redactor(), lambda _: None)


class _Guide:
    """A profile's side of guided searches. No server changes it, so it is simulated once for all of them."""

    def __init__(self, profile, options):
        self._predictor, self._trials = predictor(profile, **options), {}
        (self._answer,) = self._predictor.predict().answers

    def plan(self, settings, step):
        guide = self._predictor
        searcher = GuidedSearcher(settings, step, lambda _: None, guide, guide.steps[0], self._answer)
        long_trial = searcher._safe

        def remembered(*given):
            if (key := repr((given, searcher.probes.pace))) not in self._trials:
                self._trials[key] = long_trial(*given)
            return self._trials[key]

        searcher._safe = remembered
        return searcher.plan()


def measured(engine, bench, profile=None, **options):
    """Returns the runs of `perf` on an engine, and its conclusion. A search is guided by the `profile`, if any."""
    real = predictor(engine, **options)
    settings = real.config.settings
    planner = choose_planner(settings, real.steps, lambda _: None)
    if profile:
        if (key := repr((profile.engine, profile.measured, sorted(options.items())))) not in _GUIDES:
            _GUIDES.clear()  # each holds its prompts
            _GUIDES[key] = _Guide(profile, options)
        planner = _GUIDES[key].plan(settings, real.steps[0])
    stored, conclusion = bench.follow(planner, lambda _: Server(engine, (), ()), real.config.redacted)
    return [one.run for one in stored], conclusion
