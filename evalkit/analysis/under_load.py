"""Whether load changed an eval's answers."""

from collections.abc import Sequence

from .accuracy import Scores, paired
from .changes import LoadLevel, UnderLoad
from .run import Run
from .sweeps import load_of

_ORDER = ("worse", "better", "inconclusive", "same")  # the first that any load has is the verdict


def _message(level: LoadLevel) -> str:
    pair, where = level.accuracy, level.name
    if pair.verdict == "worse" and pair.unanswered > len(pair.lost) / 2:
        return (
            f"Load left {pair.unanswered:,} samples unanswered: the score dropped to {pair.candidate:.1%} at {where}."
        )
    if pair.verdict in ("worse", "better"):
        moved = "dropped" if pair.change < 0 else "rose"
        return (
            f"Load changed the answers: the score {moved} from {pair.baseline:.1%} to {pair.candidate:.1%} at {where}."
        )
    if pair.identical == 1 and not (pair.lost or pair.gained):
        return f"Load did not change the answers: all {pair.samples:,} are identical up to {where}."
    if pair.verdict == "same":
        what = "outputs differ" if (pair.identical or 0) < 1 else "requests failed"
        return f"Load did not change the score, though some {what} at {where}."
    return f"Load may have changed the score at {where}; more samples would tell."


def under_load(runs: Sequence[tuple[Run, Scores]]) -> UnderLoad | None:
    """Compares each load's scores with the lightest's. None unless some workload was scored at two loads."""
    workloads: dict[tuple[str | None, str | None], dict[tuple[float | None, int | None], list[tuple[Run, Scores]]]] = {}
    for run, scores in sorted(runs, key=lambda item: load_of(item[0])):
        if scores:
            by_load = workloads.setdefault((run.dataset, run.workload_hash), {})
            by_load.setdefault((run.rate, run.concurrency), []).append((run, scores))
    has_tasks = len({task for task, _ in workloads}) > 1
    pairs = [(lightest, other) for lightest, *others in (w.values() for w in workloads.values()) for other in others]
    levels = []
    for sides in pairs:
        before, after = ([row for _, scores in side for row in scores] for side in sides)
        if pair := paired(before, after, 1 - 0.05 / len(pairs)):
            heavy, ids = sides[1][0][0], [[run.id for run, _ in side] for side in sides]
            task = heavy.dataset if has_tasks else None
            levels.append(LoadLevel(heavy.concurrency, heavy.rate, ids[0], ids[1], pair, task=task))
    if not levels:
        return None
    telling = min(
        reversed(levels),
        key=lambda level: (
            _ORDER.index(level.accuracy.verdict),
            -abs(level.accuracy.change),
            level.accuracy.identical or 0,
        ),
    )
    return UnderLoad(telling.accuracy.verdict, _message(telling), levels)
