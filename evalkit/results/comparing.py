"""Compares stored runs: two selections, one over time, or an eval at its loads."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from ..analysis.comparison import Comparison, Criteria, Flip, LoadChanges, ScoresAtLoad, UnderLoad
from ..analysis.comparison.compare import compare, require_known
from ..analysis.comparison.shifts import History, history
from ..analysis.paired_scores import under_load
from ..analysis.run import Run
from ..analysis.searches import LengthSearch
from ..config.stored import names_with
from ..errors import EvalkitError
from ..report.dialogue import question_in, with_calls
from ..store.rows import RequestRow, StoredScore, question_of
from ..store.store import Store
from .selection import Selection, asked_lengths

_MOST_FLIPS = 50  # each way
_Reply = tuple[StoredScore, RequestRow]
L = TypeVar("L", LoadChanges, ScoresAtLoad)


def compare_selected(baseline: Selection, candidate: Selection, criteria: Criteria) -> Comparison:
    """Return the verdict on a candidate's stored runs against a baseline's."""
    for side in (baseline, candidate):
        if side.mixes_servers:
            raise EvalkitError(
                f"{side.label} has several settings of a tuning, or both sides of an `evalkit ab`. Name one, by its "
                "run id or as tag:side=b."
            )
        _require_matchable(side)
    doubts = [baseline.superseded(), candidate.superseded(), candidate.missing_repeats()]
    # Two searches try different loads. What matters is that both ended, and the candidate's at no lower an answer.
    before, after = baseline.search, candidate.search
    least = (before.best or 0) * (1 - criteria.threshold) if before else 0
    as_good = bool(before and before.limit and after and after.limit and (after.best or 0) >= least)
    if baseline.searches and candidate.searches:
        doubts += _shortfalls(baseline.searches, candidate.searches, criteria.threshold)
        as_good = True  # or else a blocker names the lengths, which says more than a list of loads
    earlier = baseline.data
    if len({data.run.invocation_id for data in earlier}) > 1:  # one bad night must not spoil a week's baseline
        earlier = [data for data in earlier if data.run.status == "complete" and data.run.requests.ok] or earlier
    blockers = list(filter(None, doubts))
    comparison = compare(earlier, candidate.data, criteria, blockers, not as_good, names_with("incidental"))
    return msgspec.structs.replace(
        comparison,
        subject=f"{candidate.label} against {baseline.label}",
        baseline=baseline.label,
        candidate=candidate.label,
        levels=[_with_flips(load, baseline.store, candidate.store) for load in comparison.levels],
    )


def _shortfalls(before: Sequence[LengthSearch], after: Sequence[LengthSearch], threshold: float) -> Iterator[str]:
    """Yield a blocker for each pair of the baseline's lengths at which the candidate is not shown to take as much."""
    by_lengths = {search.lengths: search for search in after}
    for old in before:
        new = by_lengths.get(old.lengths)
        if not (old.limit and new and new.limit):
            side = "candidate" if old.limit else "baseline"
            yield f"At {old.lengths}, the {side} has no search that ended. Run it again, or compare single runs by id."
        elif old.best and (new.best or 0) < old.best * (1 - threshold):
            answer = f"{new.best:g}" if new.best else "none"
            yield f"At {old.lengths}, the highest load that passes went from {old.best:g} to {answer}."


def _require_matchable(selection: Selection) -> None:
    """Refuse runs that cannot be matched with another command's by their loads and their lengths."""
    if len(selection.rows) > 1 and all(run.kind == "profile" for run in selection.rows):
        raise EvalkitError(
            f"{selection.label} is a profile, whose loads differ each time. Measure a load with `evalkit perf`, or "
            "give the same one to `evalkit predict` with each profile."
        )
    # Runs at several lengths would be taken for one if they were stored without those.
    asked = {(row.invocation_id, row.input_tokens, row.output_tokens, asked_lengths(row)) for row in selection.rows}
    if len({key[:-1] for key in asked}) < len(asked):
        raise EvalkitError(
            f"{selection.label} has runs at several lengths, which cannot be matched by those, since the data set its "
            "own. Name single runs by id, or give each length a command of its own."
        )


def load_effect(store: Store, runs: Sequence[Run]) -> UnderLoad | None:
    """Return how load changed the scores of one command's runs, if it asked a task at several loads."""
    if len(runs) < 2 or (effect := under_load([(run, store.scores(run.id)) for run in runs])) is None:
        return None
    return msgspec.structs.replace(effect, levels=[_with_flips(load, store, store) for load in effect.levels])


def history_of(selection: Selection, criteria: Criteria) -> History:
    """Return the history of the commands in a selection."""
    require_known(criteria.metrics)
    if "tune" in selection.findings and selection.mixes_servers:
        raise EvalkitError(f"{selection.label} has several settings of a tuning. Name one run, by its id.")
    _require_matchable(selection)
    return history(selection.label, selection.runs, criteria.metrics, criteria.threshold)


def _with_flips(load: L, baseline: Store, candidate: Store) -> L:
    """Add the questions whose score changed. Of several replies to one, it shows the two that differ most."""
    if (pair := load.accuracy) is None or pair.is_perplexity:
        return load
    shown = dict.fromkeys(pair.lost[:_MOST_FLIPS], "worse") | dict.fromkeys(pair.gained[:_MOST_FLIPS], "better")
    if not shown:
        return load
    before, after = _replies(baseline, load.baseline_runs, shown), _replies(candidate, load.candidate_runs, shown)
    flips = []
    for key, way in shown.items():
        was, now = (max, min) if way == "worse" else (min, max)
        (_, earlier), (score, later) = was(before[key], key=_score), now(after[key], key=_score)
        question = later.prompt or earlier.prompt
        replies = _text(earlier), _text(later)
        flips.append(Flip(key, way, question and question_in(question), score.reference, *replies, score.explanation))
    return msgspec.structs.replace(load, accuracy=msgspec.structs.replace(pair, flips=flips))


def _replies(store: Store, run_ids: Sequence[int], wanted: dict[str, str]) -> dict[str, list[_Reply]]:
    replies: dict[str, list[_Reply]] = {key: [] for key in wanted}
    for run_id in run_ids:
        for score, request in store.scored_requests(run_id):
            if question_of(score.sample_id) in replies and not score.unscored:
                replies[question_of(score.sample_id)].append((score, request))
    return replies


def _score(reply: _Reply) -> float:
    return reply[0].score


def _text(request: RequestRow) -> str | None:
    if request.error:
        return f"(failed: {request.error})"
    return with_calls(request.output, request.tool_calls) or request.output
