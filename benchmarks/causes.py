"""How often `explain` names a cause that was planted in the engine model, and how near it is to the engine's record."""

from itertools import product

from evalkit.analysis.run import CAUSES
from tests.support.causes import HEALTHY, PAIRS, PLANTED, PROFILES, planted_limit, play, record_of

from .verdicts import Verdicts

TRIALS = list(product(PROFILES.values(), range(20)))


def limit_error(explanation, scene):
    """As a fraction; 1 for a limit that is missed or of the wrong kind."""
    (kind, value), limit = planted_limit(scene), explanation.limit
    return abs(limit.value / value - 1) if limit and limit.kind == kind else 1.0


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
            told, truth = data.run.explanation.to_dict(), record_of(made)
            errors.append(100 * max(abs(told[wait][cause] - truth[wait][cause]) for wait in truth for cause in CAUSES))
        median = sorted(errors)[len(errors) // 2]
        verdicts.at_most(f"{name}: points from the record, {median:.1f} at the median and at worst", max(errors), 15)
    verdicts.exit()


if __name__ == "__main__":
    main()
