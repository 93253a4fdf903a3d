"""Why a comparison cannot pass, although it shows no regression."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean

import numpy as np

from ...load.endings import LOOP
from ...plugin import PER_TOKEN
from ..load_names import load_name
from ..metrics import metric_of
from ..reply_origin import Sighting, is_same_model
from ..rows import Rows
from ..run import FLATTERED, Run, fraction_of_replies
from ..run_data import RunData
from . import Change, LoadChanges

FAILURES, SCORE, PERPLEXITY = "failure_share", "accuracy.score", "perplexity.per_token"
SCORES = (SCORE, PERPLEXITY)  # an eval has one of these, which is compared sample by sample
# The warnings under which a metric, or all of a kind, is not the server's.
_INVALIDATED_BY = {
    "buffered_stream": ("ttft", "time_to_answer", "tpot", "itl", "max_itl"),
    "usage_mismatch": ("tpot", "throughput.output_tokens"),
}
# Between two runs, a machine's drift or a restart can make an unchanged server up to this much slower or faster.
DRIFT = 1.3
RESOLUTION = 0.003  # seconds; a timer or a network moves one wait by this much, and no user notices
_NEGLIGIBLE_EMPTY, _NEGLIGIBLE_LOOPS = 0.005, 0.02  # of the replies

Pairs = Sequence[tuple[Sequence[Run], Sequence[Run]]]  # the baseline's and the candidate's runs at each load


def score_name(run: Run) -> str:
    """Return which of `SCORES` an eval has."""
    return PERPLEXITY if run.accuracy and run.accuracy.metric == PER_TOKEN else SCORE


def limit_of(name: str, baseline: float | None, threshold: float) -> float:
    """Return the relative change in a metric that matters: the threshold, or 3 ms of a single wait if that is more."""
    metric, _, stat = name.partition(".")
    adds_up = metric == "tpot" or (metric == "itl" and not (stat[0] == "p" and int(stat[1:]) >= 90))  # for every token
    if metric_of(name).unit != "seconds" or adds_up or not baseline or not threshold:
        return threshold
    return max(threshold, RESOLUTION / baseline)


def unmeasured(run: Run, name: str) -> str | None:
    """Return why a run's value of a metric is not the server's own, or None if it is."""
    for code, metrics in _INVALIDATED_BY.items():
        if (name in metrics or name.partition(".")[0] in metrics) and run.warns(code):
            return f"not measured in run {run.id}; see its warning {code}"
    return None


def _identity(run: Run) -> tuple[object, ...]:
    """Return what tells a run from any other. An id does not, as the sides may come from two databases."""
    return run.started_at, run.step, run.repeat, run.duration


def task_and_load(run: Run) -> str:
    """Return a run's load in words, after its task if it is an eval."""
    return f"{run.dataset} at {load_name(run)}" if run.accuracy else load_name(run)


def of_runs(pairs: Pairs, lacking: Sequence[Run], candidate: Sequence[Run]) -> Iterator[str]:
    """Yield each reason why these runs cannot vouch for the candidate, whatever they measured."""
    for one, other in pairs:
        if both := [run.id for run in one if _identity(run) in map(_identity, other)]:
            yield f"Run {min(both)} is on both sides. Name two different runs; `evalkit runs` lists them."
            break
    if lacking:
        loads = ", ".join(f"{task_and_load(run)} (run {run.id})" for run in lacking)
        yield f"The candidate has no run to compare with {loads}. Run it at those too, or compare single runs by id."
    for run in candidate:
        if run.status != "complete":
            yield f"Run {run.id} is unfinished ({run.status}). {'--resume it' if run.accuracy else 'Run it again'}."
    for run in (run for pair in pairs for side in pair for run in side):
        if not (run.requests.ok or run.requests.replayed):
            yield f"No request of run {run.id} succeeded."
        if run.accuracy and run.accuracy.unscored > run.accuracy.total / 10:
            yield f"Run {run.id} has too many replies without a verdict. See its warning unscored."
        yield from (flattery(run, code) for code in run.flattered_by if code != "prompt_truncated")
        if run.accuracy and run.accuracy.range:
            yield open_score(run)
    for run in (run for _, other in pairs for run in other if run.warns("prompt_truncated")):
        yield f"The server cut prompts of run {run.id}, so it had less to do. See its warning prompt_truncated."
    for run in (run for one, _ in pairs for run in one if run.warns("client_bound") and not run.accuracy):
        yield f"The client held run {run.id} back, which would hide a slower candidate. See its warning client_bound."


def flattery(run: Run, code: str) -> str:
    """Return the sentence for one of a run's `flattered_by`."""
    return f"In run {run.id}, {FLATTERED[code]}. See its warning {code}."


def open_score(run: Run) -> str:
    """Return the sentence for a run whose score is a range."""
    assert run.accuracy
    low, high = run.accuracy.range or (0, 0)
    return (
        f"Run {run.id} scores anywhere from {low:.1%} to {high:.1%}, as too many samples were cut off, failed or took "
        "too long to score. Its warnings have the cure."
    )


def less_work(pairs: Pairs, threshold: float) -> Iterator[str]:
    """Yield the ways in which the candidate wrote less than the baseline, or only looped, and so looks fast."""
    opening = "The candidate did less work:"
    for baseline, candidate in pairs:
        before, after = _mean_length(baseline), _mean_length(candidate)
        if before and after is not None and after < before * (1 - threshold):
            yield f"{opening} its replies have {after:,.0f} tokens on average, against {before:,.0f}."
        (was, had), (now, has) = (fraction_of_replies(side, "empty") for side in (baseline, candidate))
        if now - was > max(_NEGLIGIBLE_EMPTY, 2 * math.sqrt(was * (1 - was) * (1 / had + 1 / has))):
            yield f"{opening} {now:.1%} of its replies are empty, against {was:.1%}."
        if loops := more_loops(baseline, candidate):
            yield loops


def _mean_length(runs: Sequence[Run]) -> float | None:
    lengths = [run.completion_tokens for run in runs if run.completion_tokens]
    return fmean([one.mean for one in lengths], [one.count for one in lengths]) if lengths else None


def _far_worse(name: str, change: Change | None, threshold: float) -> bool:
    """Return whether a metric is worse by a factor of two, which must not pass for want of requests."""
    if metric_of(name).is_fraction or change is None or change.change is None:
        return False
    if abs(change.change) <= limit_of(name, change.baseline, threshold):
        return False
    return change.change < -0.5 if metric_of(name).better == "higher" else change.change > 1


def lacks_verdict(load: LoadChanges, name: str, gated: Sequence[str]) -> bool:
    """Return whether a gated metric has no verdict at a load. Among several tasks, each has only its own score."""
    if change := load.metrics.get(name):
        return change.verdict is None
    return not (name in SCORES and any(score in gated and score in load.metrics for score in SCORES))


def of_metrics(
    pairs: Pairs, levels: Sequence[LoadChanges], gated: Sequence[str], named: Sequence[str], threshold: float
) -> list[str]:
    """Return the gated metrics whose lack of a verdict blocks a pass.

    A metric that the user did not name may lack one if neither side has it, as without streaming, or if there are
    too few requests.
    """
    missing = []
    for (one, other), load in zip(pairs, levels, strict=True):
        for name in gated:
            change = load.metrics.get(name)
            if not lacks_verdict(load, name, gated):
                continue
            hidden = any(unmeasured(run, name) for run in (*one, *other))
            one_sided = change is not None and (change.baseline is None) != (change.candidate is None)
            if hidden or one_sided or name in named or name in SCORES or _far_worse(name, change, threshold):
                absent = "both sides must be evals" if name == SCORE and not one[0].accuracy else "neither side has it"
                size = f" changed by {change.change:+.0%}, and" if change and change.change and not hidden else ""
                missing.append(f"{name}{size} has no verdict: {change.note if change else absent}.")
    if missing:
        return missing
    if any(change.verdict for load in levels for name, change in load.metrics.items() if name in gated):
        return []
    return ["No gated metric has a verdict. Send more requests, or change --metric."]


def of_replies(baseline: Sequence[RunData], candidate: Sequence[RunData]) -> Iterator[str]:
    """Yield a sentence for each sign that one side's replies are not those of the model that the other has."""
    before, after = baseline[-1].run, candidate[0].run
    if before.model == after.model and _names_itself(before) and after.reply_models and not _names_itself(after):
        named = next(iter(after.reply_models))
        yield f"{before.model} answered the baseline, but the candidate's replies name {named}."
    for one, other in product(baseline, candidate):
        if count := _replayed(one, other):
            yield (
                f"Runs {one.run.id} and {other.run.id} have {count:,} replies with the same response ids, so a cache "
                "replayed them. Turn off the gateway's cache, or measure the server directly."
            )


def _names_itself(run: Run) -> bool:
    return any(is_same_model(run.model or "", named) for named in run.reply_models)


def _replayed(one: RunData, other: RunData) -> int:
    """Return how many replies of either run are copies of the other's."""
    ids, other_ids = (np.unique(side.rows.ok.known("response_id")) for side in (one, other))
    if min(len(ids), len(other_ids)) < 2:  # the server may have one id for every reply
        return 0
    shared = np.intersect1d(ids, other_ids)
    if one.run.url != other.run.url:  # two servers may each count their replies from 1
        shared = shared[shared > 0]
    first, second = (_sightings(side.rows.ok, shared) for side in (one, other))
    by_id = {reply.key: reply for reply in first}
    return sum(reply.copies(by_id[reply.key]) or by_id[reply.key].copies(reply) for reply in second)


def _sightings(rows: Rows, ids: np.ndarray) -> list[Sighting]:
    rows = rows.where(np.isin(rows["response_id"], ids))
    columns = [rows[name] for name in ("response_id", "output_characters", "start_time", "latency")]
    streaming = np.nan_to_num(rows["latency"] - rows["ttft"])
    return [Sighting(*row) for row in np.column_stack([*columns, streaming]).tolist()]


def more_loops(baseline: Sequence[Run], candidate: Sequence[Run]) -> str | None:
    """Return a sentence if far more of the candidate's replies loop than of the baseline's, or far more tightly.

    Forced lengths make sound models loop too, so only the baseline can show what is usual. Far more is over twice
    as many, by three standard errors. Far more tightly is nearly all of them, with twice the repeats.
    """
    usual, seen = (max(run.repetition or 0 for run in side) for side in (baseline, candidate))
    (was, had), (now, has) = (fraction_of_replies(side, "looped") for side in (baseline, candidate))
    opening = f"{now:.0%} of the candidate's replies loop on one token or phrase"
    cure = "A broken server does that, and speculative decoding then makes it look fast."
    if not usual:  # the baseline was stored without this measure
        return f"{opening}. {cure}" if any(run.warns("looping") for run in candidate) else None
    both = (was * had + now * has) / (had + has)
    if now - was > max(_NEGLIGIBLE_LOOPS, was, 3 * math.sqrt(both * (1 - both) * (1 / had + 1 / has))):
        return f"{opening}, against {was:.0%} of the baseline's. {cure}"
    is_tighter = now > 0.9 and seen > max(LOOP, 2 * usual)
    return f"{opening}, and with far less text in the loop than the baseline's. {cure}" if is_tighter else None
