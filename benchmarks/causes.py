"""How often `explain` names a cause that was planted in the engine model, and how near it is to the engine's record."""

from collections import Counter
from itertools import product
from random import Random

from msgspec.structs import replace

from evalkit.analysis.causes import CAUSES
from tests.support.causes import (
    HEALTHY,
    PAIRS,
    PLANTED,
    PROFILES,
    Scene,
    planted_limit,
    play,
    record_of,
    rows_of,
    serve,
)
from tests.support.simulated import stored

from .verdicts import Verdicts

TRIALS = list(product(PROFILES.values(), range(20)))


def limit_error(explanation, scene):
    """As a fraction; 1 for a limit that is missed or of the wrong kind."""
    (kind, value), limit = planted_limit(scene), explanation.limit
    return abs(limit.value / value - 1) if limit and limit.kind == kind else 1.0


def points_off(explanation, truth):
    return 100 * max(abs(getattr(explanation, wait)[cause] - truth[wait][cause]) for wait in truth for cause in CAUSES)


def random_load(seed):
    """An engine and a load, drawn at random. Half have a limit, which the load may not reach."""
    random = Random(f"load {seed}")
    profile = replace(random.choice(list(PROFILES.values())), prefill_chunk=random.choice([256, 512, 2048, 8192]))
    sizes, streams = (random.choice([64, 256, 1000, 3000]), random.choice([16, 64, 150])), random.choice([4, 12, 32])
    spreads = random.choice([(0, 0), (0.5, 0), (0.5, 0.5), (0.5, 0.5)])
    limits = random.choice([{}, {}, {"max_sequences": streams}, {"kv_tokens": streams * sum(sizes)}])
    each = (profile.step_ms / streams + profile.ms_per_sequence) * sizes[1] + profile.ms_per_prefill_token * sizes[0]
    load = random.choice([{"concurrency": 2 * streams}, {"rate": random.choice([0.7, 1.4]) * 1e3 / each}])

    def lengths(draw):
        return [round(size * draw.uniform(1 - by, 1 + by)) for size, by in zip(sizes, spreads, strict=True)]

    noise = random.choice([0.01, 0.03, 0.1])
    return serve(replace(profile, **limits), lengths, seed, 160, noise=noise, **load), Scene(lengths, 0, limits=limits)


def on_random_loads(verdicts, count=400):
    views = {"gaps": {}, "no gaps": {"gaps": False}, "4 tokens a chunk": {"tokens_per_chunk": 4}}
    outcomes = {view: Counter() for view in views}
    for seed in range(count):
        made, scene = random_load(seed)
        truth = record_of(made)
        for view, seen in views.items():
            explanation = stored(rows_of(made, **seen)).run.explanation
            if not scene.limits:
                outcome = "false limit" if explanation.limit else "rightly none"
            elif not explanation.limit:
                outcome = "missed" if truth["ttft"]["queue"] > 0.5 else "rightly none"
            elif limit_error(explanation, scene) > 0.1:
                outcome = "other kind, said to be unsure" if "kind_of_limit" in explanation.unseen else "wrong"
            else:
                outcome = "within 10%"
            outcomes[view][outcome] += 1
            if view == "gaps":
                outcomes[view]["(fractions within 15 points)"] += points_off(explanation, truth) <= 15
    for view, counts in outcomes.items():
        verdicts.holds(f"{count} random loads, {view}: no false limit", not counts["false limit"], str(dict(counts)))


def main():
    """The server's own times are hidden throughout."""
    verdicts = Verdicts()
    for name, (scene, wait, cause) in PLANTED.items():
        explanations = [play(scene, *trial)[0].run.explanation for trial in TRIALS]
        missed = sum(explanation.slow[wait].cause != cause for explanation in explanations)
        verdicts.at_most(f"{name}: {cause} is not first, of {len(TRIALS)}", missed, 0.05 * len(TRIALS))
        if scene.limits:
            verdicts.at_most(f"{name}: the limit's worst error", max(limit_error(e, scene) for e in explanations), 0.1)
        else:
            verdicts.at_most(f"{name}: false limits", sum(bool(e.limit) for e in explanations), 0)
    for (name, scene), gaps in product(HEALTHY.items(), (True, False)):
        limits = sum(bool(play(scene, *trial, gaps=gaps)[0].run.explanation.limit) for trial in TRIALS)
        verdicts.at_most(f"healthy, {name}, {'with' if gaps else 'without'} gaps: false limits", limits, 0)
    for name, scene in PAIRS.items():
        errors = []
        for trial in TRIALS:
            data, made = play(scene, *trial)
            errors.append(points_off(data.run.explanation, record_of(made)))
        median = sorted(errors)[len(errors) // 2]
        verdicts.at_most(f"{name}: points from the record, {median:.1f} at the median and at worst", max(errors), 15)
    on_random_loads(verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
