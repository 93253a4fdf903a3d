"""Compares stored runs: two selections, or one over time."""

import json
from collections.abc import Sequence

import msgspec

from ..analysis.comparison.changes import Comparison, Flip, LevelChanges, Paired
from ..analysis.comparison.compare import compare, require_known
from ..analysis.comparison.shifts import History, history
from ..config.gate import Criteria
from ..config.roles import named
from ..errors import EvalkitError
from ..report.scores import question_in
from ..store.rows import RequestRow, StoredScore, question_of
from ..store.store import Store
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


_MOST = 50  # each way

_Reply = tuple[StoredScore, RequestRow]


def with_flips(pair: Paired, baseline: tuple[Store, Sequence[int]], candidate: tuple[Store, Sequence[int]]) -> Paired:
    """Of several replies to a question, it shows the two that differ most."""
    shown = dict.fromkeys(pair.lost[:_MOST], "worse") | dict.fromkeys(pair.gained[:_MOST], "better")
    if not shown:
        return pair
    before, after = (_replies(store, run_ids, shown) for store, run_ids in (baseline, candidate))
    flips = []
    for key, way in shown.items():
        was, now = (max, min) if way == "worse" else (min, max)
        (_, earlier), (score, later) = was(before[key], key=_score), now(after[key], key=_score)
        question = later.prompt or earlier.prompt
        replies = _text(earlier), _text(later)
        flips.append(Flip(key, way, question and question_in(question), score.reference, *replies, score.explanation))
    return msgspec.structs.replace(pair, flips=flips)


def _replies(store: Store, run_ids: Sequence[int], wanted: dict[str, str]) -> dict[str, list[_Reply]]:
    found: dict[str, list[_Reply]] = {key: [] for key in wanted}
    for run_id in run_ids:
        for score, request in store.scored_requests(run_id):
            if question_of(score.sample_id) in found and not score.unscored:
                found[question_of(score.sample_id)].append((score, request))
    return found


def _score(reply: _Reply) -> float:
    return reply[0].score


def _text(request: RequestRow) -> str | None:
    if request.error:
        return f"(failed: {request.error})"
    calls = json.dumps(request.tool_calls, ensure_ascii=False) if request.tool_calls else None
    return "\n".join(filter(None, [request.output, calls])) or request.output
