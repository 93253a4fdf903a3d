"""Several settings, or named sets of runs, ranked by their goodput for each GPU."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace

from . import intervals
from .capacity import Capacity, capacity_at_load, first_to_miss, load_of, may_take_more
from .causes import Limit
from .comparison.gate import DRIFT, more_loops
from .comparison.sides import Side
from .json_struct import JsonStruct
from .load_names import describe_load
from .run import Run
from .run_data import RunData
from .verdict import Decision, Reason, Verdict, decide

RANKED, DROPPED, REJECTED, MISSED, FAILED, NOT_RUN = "ranked", "dropped", "rejected", "missed_slo", "failed", "not_run"
_CAN_WIN = (RANKED, DROPPED)
_ORDER = {RANKED: 0, DROPPED: 0, REJECTED: 1, MISSED: 2, FAILED: 3, NOT_RUN: 4}
_LEAST_LEAD = 0.05  # as in `compare`; no interval within a run shows how two starts of one server differ
_LEAST_LEAD_BY_RATE = 0.10  # a search finds a rate to 5%, and keeps a margin of 5%
_LIKE_LENGTHS = 1.1  # the factor between the replies' mean lengths, beyond which they may decide the order
WITHIN_DRIFT = 1 / DRIFT  # of the leader's goodput; a setting that has this much may be the better one


class Entry(JsonStruct, frozen=True, kw_only=True):
    """One setting or set of runs in a ranking, at the load where it did best."""

    name: str
    setting: dict[str, Any] = {}
    status: str
    rank: int | None = None  # only of those that could win
    reason: str | None = None  # why it cannot
    goodput_per_gpu: float | None = None  # requests a second
    tokens_per_gpu: float | None = None
    tokens_per_user: float | None = None  # a second, at the median
    ttft_p99: float | None = None
    output_tokens: float | None = None  # of a request, on average
    noise: float | None = None  # half the goodput's 95% interval, as a fraction
    gpus: int = 1
    concurrency: int | None = None
    rate: float | None = None
    rate_unit: str = "requests"
    run: int | None = None  # at that load
    runs: list[int] = []
    may_take_more: bool = False  # it passed the highest load that was tried
    cause: str | None = None  # of the misses at the lightest load that missed the SLO
    limit: Limit | None = None  # that made requests queue there
    kl: float | None = None
    score: float | None = None
    perplexity: float | None = None
    log: str | None = None  # its end, if the server failed
    rematch: list[float] = []  # its requests a second for each GPU in each round, if it was a close leader
    rounds: list[int] = []  # the runs of that rematch; its results are the mean of those at its load

    @property
    def load(self) -> str:
        return describe_load(self.concurrency, self.rate, self.rate_unit)


class Ranking(JsonStruct, frozen=True):
    """Entries in order of their goodput for each GPU, with the winner and any that tie with it."""

    best: dict[str, Any] | None  # the winner's setting
    tied: list[str]  # the names of those that the winner leads by no more than the noise
    message: str
    ranking: list[Entry]

    @property
    def winner(self) -> Entry | None:
        return None if self.best is None else self.ranking[0]

    @property
    def deciding_runs(self) -> list[int]:
        """The runs of the first two, whose warnings bear on the answer."""
        return [entry.run for entry in self.ranking[:2] if entry.rank and entry.run]


def _goodput(entry: Entry) -> float:
    return entry.goodput_per_gpu or 0.0


def goodput_to_beat(entries: Iterable[Entry]) -> float:
    """Return the highest goodput for each GPU among the entries that were measured in full."""
    return max((_goodput(entry) for entry in entries if entry.status == RANKED), default=0)


def close_leaders(entries: Iterable[Entry]) -> list[Entry]:
    """Return the settings that drift could have put in the wrong order, the leader first. None if it is alone."""
    ranked = sorted((entry for entry in entries if entry.status == RANKED), key=_goodput, reverse=True)
    close = [entry for entry in ranked if _goodput(entry) >= WITHIN_DRIFT * _goodput(ranked[0])]
    is_a_tie_anyway = bool(close and close[0].rate) and all(_is_tie(close[0], entry) for entry in close)
    return close if len(close) > 1 and not is_a_tie_anyway else []


def _wins_rematch(leader: Entry, other: Entry) -> bool:
    """Return whether the leader was ahead round by round, by more than chance would give."""
    ratios = np.log(np.maximum(leader.rematch, 1e-9) / np.maximum(other.rematch, 1e-9))
    by_chance = intervals.half_width(intervals.of_mean(ratios), 0.95)
    return bool(ratios.mean() > by_chance or ratios.min() > math.log(DRIFT))


def _is_tie(leader: Entry, other: Entry) -> bool:
    if leader.rematch and other.rematch and not _wins_rematch(leader, other):
        return True
    least = _LEAST_LEAD_BY_RATE if leader.rate else _LEAST_LEAD
    return _goodput(leader) <= _goodput(other) * (1 + max(least, math.hypot(leader.noise or 0, other.noise or 0)))


def _lead(leader: Entry, other: Entry) -> float:
    return _goodput(leader) / (_goodput(other) or math.inf) - 1


def _caveats(leader: Entry, entries: Sequence[Entry]) -> list[str]:
    caveats = []
    rejected = [entry for entry in entries if entry.status == REJECTED]
    if faster := [entry for entry in rejected if _lead(entry, leader) > 0 and not _is_tie(entry, leader)]:
        caveats.append(f"{faster[0].name} is {_lead(faster[0], leader):.0%} faster, but is rejected.")
    if unspent := [entry.name for entry in entries if entry.rank and entry.may_take_more]:
        whose = "All" if len(unspent) == sum(bool(entry.rank) for entry in entries) > 1 else " and ".join(unspent)
        caveats.append(f"{whose} passed the highest load that was tried, so a higher one may change the order.")
    lengths = [entry.output_tokens for entry in entries if entry.rank and entry.output_tokens]
    if lengths and max(lengths) > _LIKE_LENGTHS * min(lengths):
        caveats.append(
            f"Replies range from {min(lengths):,.0f} to {max(lengths):,.0f} tokens on average, "
            "and short ones are quicker. --ignore-eos evens that out."
        )
    return caveats


def _outcome(contenders: Sequence[Entry], tied: Sequence[Entry]) -> str:
    leader = contenders[0]
    result = f"{leader.goodput_per_gpu:.3g} requests/s for each GPU"
    if not leader.rate:
        result += f" at {leader.load}"
    if tied:
        others = " and ".join(entry.name for entry in tied)
        return f"It is a tie. {leader.name} has {result}, and its lead over {others} is too small to count."
    if len(contenders) == 1 or not _goodput(contenders[1]):
        return f"{leader.name} wins, with {result}. No other qualifies."
    return f"{leader.name} wins, with {result}: {_lead(leader, contenders[1]):.0%} ahead of {contenders[1].name}."


def rank(entries: Sequence[Entry], doubt: str | None = None) -> Ranking:
    """Rank entries. With a `doubt`, which says why they cannot be compared, none wins."""
    ordered = sorted(entries, key=lambda entry: (_ORDER[entry.status], not entry.rematch, -_goodput(entry)))
    ordered = [replace(one, rank=place if one.status in _CAN_WIN else None) for place, one in enumerate(ordered, 1)]
    contenders = [entry for entry in ordered if entry.rank]
    if doubt or not contenders:
        return Ranking(None, [], f"There is no winner, since {doubt or 'none qualifies.'}", ordered)
    tied = [entry for entry in contenders[1:] if _is_tie(contenders[0], entry)]
    message = " ".join([_outcome(contenders, tied), *_caveats(contenders[0], ordered)])
    return Ranking(contenders[0].setting, [entry.name for entry in tied], message, ordered)


def _noise(runs: Sequence[RunData]) -> float | None:
    """Return half the goodput's interval: between three repeats or more, or else within the runs. A rate has none."""
    if not runs or runs[0].run.rate:
        return None
    side, name = Side(runs, same_schedule=False), "throughput.requests"
    values = side.values(name)
    is_between = len(values) >= 3 and min(values) > 0
    spread = intervals.of_mean(np.log(values)) if is_between else intervals.spread_of(side.resampled(name))
    return math.expm1(intervals.half_width(spread, 0.95)) if spread else None


def _missed(name: str, tried: Sequence[Run], gpus: int) -> Entry:
    """Return the entry of runs that passed at no load. It shows the lightest, where they came nearest."""
    missed = Entry(name=name, status=MISSED, reason="No load passed.", gpus=gpus)
    if any(run.stages for run in tried):
        return replace(missed, reason="A run with --stages shows no capacity.")
    if not (usable := [run for run in tried if run.throughput.requests]):
        return missed
    lightest = capacity_at_load([min(reversed(usable), key=load_of)])
    shown = entry(name, lightest, tried, (), gpus)
    return replace(shown, status=MISSED, reason=missed.reason, may_take_more=False)


def without_loops(entries: Sequence[Entry], runs: Mapping[str, Sequence[Run]]) -> list[Entry]:
    """Return the entries, with those rejected whose replies loop far more than the soundest one's.

    `runs` has those of each entry, by its name.
    """
    contenders = [one for one in entries if one.status in _CAN_WIN]
    ranked = {one.name: run for one in contenders for run in runs[one.name] if run.id == one.run}
    measured = [run for run in ranked.values() if run.repetition]
    soundest = min(measured, key=lambda run: run.repetition or 0, default=None)
    reasons = {name: more_loops([soundest], [run]) for name, run in ranked.items()} if soundest else {}
    return [replace(one, status=REJECTED, reason=why) if (why := reasons.get(one.name)) else one for one in entries]


def entry(name: str, best: Capacity | None, tried: Sequence[Run], stored: Sequence[RunData], gpus: int) -> Entry:
    """Return the entry for runs whose capacity is `best`. `stored` has at least its runs, and `tried` every load's."""
    if best is None:
        return _missed(name, tried, gpus)
    last, ids = best.runs[-1], {run.id for run in best.runs}
    speeds = [1 / run.tpot.p50 for run in best.runs if run.tpot and run.tpot.p50]
    missed = first_to_miss(tried)
    return Entry(
        name=name,
        status=RANKED,
        goodput_per_gpu=best.goodput / gpus,
        tokens_per_gpu=best.output_tokens and best.output_tokens / gpus,
        tokens_per_user=fmean(speeds) if speeds else None,
        ttft_p99=max((run.ttft.p99 for run in best.runs if run.ttft), default=None),
        output_tokens=last.completion_tokens.mean if last.completion_tokens else None,
        noise=_noise([data for data in stored if data.run.id in ids]),
        gpus=gpus,
        concurrency=last.concurrency,
        rate=last.rate,
        rate_unit=last.rate_unit,
        run=last.id,
        may_take_more=may_take_more(best, tried),
        cause=missed.cause_of_miss if missed else None,
        limit=missed.explanation.limit if missed and missed.explanation else None,
        score=last.accuracy.score if last.accuracy else None,
    )


def judge_ranking(ranking: Ranking, subject: str, criteria: dict[str, Any]) -> Verdict:
    """Return the verdict on a ranking. It passes if one entry wins, and fails if none could."""
    is_open = any(entry.rank or entry.status == NOT_RUN for entry in ranking.ranking)
    decision: Decision = "pass" if ranking.winner else "inconclusive" if is_open else "fail"
    goodput = ranking.winner.goodput_per_gpu if ranking.winner else None
    return decide(subject, criteria, [Reason("winner", decision, ranking.message, "", ranking.deciding_runs, goodput)])
