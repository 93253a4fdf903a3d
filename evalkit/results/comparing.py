"""Compares stored runs: two selections, or one over time."""

import msgspec

from ..analysis.changes import Comparison, LevelChanges
from ..analysis.compare import compare, require_known
from ..analysis.history import History, history
from ..config.gate import Criteria
from ..config.roles import named
from ..errors import EvalkitError
from .flips import with_flips
from .selection import Selection
from .summaries import summaries_of


def _require_one_setting(*selections: Selection) -> None:
    if mixed := [chosen for chosen in selections if chosen.mixes_settings]:
        raise EvalkitError(
            f"{mixed[0].label} has several settings of a tuning. Name one run, by the id in its ranking."
        )


def compare_selected(baseline: Selection, candidate: Selection, criteria: Criteria) -> Comparison:
    _require_one_setting(baseline, candidate)
    doubts = [baseline.superseded(), candidate.superseded(), candidate.missing_repeats()]
    # Two searches try different loads. What matters is that the candidate's ended, and at no lower an answer.
    before, after = baseline.search(), candidate.search()
    least = (before.best or 0) * (1 - criteria.threshold) if before else 0
    as_good = bool(before and after and after.limit and (after.best or 0) >= least)
    earlier = baseline.data
    if len({stored.run.invocation_id for stored in earlier}) > 1:  # one bad night must not spoil a week's baseline
        earlier = [
            stored for stored in earlier if stored.run.status == "complete" and stored.run.requests.ok
        ] or earlier
    found = compare(
        earlier,
        candidate.data,
        criteria.threshold,
        criteria.metrics,
        list(filter(None, doubts)),
        not as_good,
        named("incidental"),
        strict=criteria.strict,
        max_drop=criteria.max_drop,
    )
    levels = [_with_flips(level, baseline, candidate) for level in found.levels]
    return msgspec.structs.replace(found, baseline=baseline.label, candidate=candidate.label, levels=levels)


def _with_flips(level: LevelChanges, baseline: Selection, candidate: Selection) -> LevelChanges:
    if level.accuracy is None:
        return level
    sides = (baseline.store, level.baseline_runs), (candidate.store, level.candidate_runs)
    return msgspec.structs.replace(level, accuracy=with_flips(level.accuracy, *sides))


def history_of(chosen: Selection, criteria: Criteria) -> History:
    require_known(criteria.metrics)
    _require_one_setting(chosen)
    return history(chosen.label, summaries_of(chosen.store, chosen.rows), criteria.metrics, criteria.threshold)
