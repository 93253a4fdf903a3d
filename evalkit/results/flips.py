"""The questions whose score changed between two sides, with what each side replied."""

import json
from collections.abc import Sequence

import msgspec

from ..analysis.changes import Flip, Paired
from ..report.stored_prompts import question_in
from ..store.rows import RequestRow, StoredScore, question_of
from ..store.store import Store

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
