"""Why a run's slow requests were slow: their time by cause, from the rows alone.

The oldest stream shows each step of the engine. Steps with no prompt in them give the cost of an ordinary step, and
what the steps before a first token took beyond that gives the cost of a prompt. A long step is put down to prompts only
if they had arrived, and their cost accounts for it. A server's own queue and prefill times outrank all of this.
"""

from collections.abc import Mapping

import numpy as np

from ..causes import Explanation, Limit, SlowWaits
from ..rows import Mask
from ..values import Floats
from .costs import lengths_vary
from .gaps import LEAST_STALL, STALL, UNEXPLAINED
from .limits import Queueing, are_alike, foremost
from .slow import Slow, holders, slow_waits
from .streams import COARSE, first_token_delays
from .stretches import Stretch, Subject, stretches_of
from .tally import Tally

__all__ = ["Subject", "explain"]

_SAMPLE = 50_000  # waits, for a percentile without a cause
_MOST_STALLS = 10
_MOST_UNKNOWN = 0.25  # of the requests' queue times
_DOUBTFUL = 0.25  # of the slow waits' time; so much without a cause may be other users' traffic
_MANY_PROMPTS = 5  # times its own, that a request waits for


def _stalls(stretch: Stretch, counted: Mask) -> list[float]:
    """Return the seconds of each stall that held up a counted request. The stretch in which it began has it."""
    activity, streams = stretch.first_tokens.activity, stretch.streams
    sent = streams.sent[stretch.core]
    until = streams.sent[streams.sent > sent.max()].min(initial=np.inf)
    begins_here = (sent.min() <= activity.begins) & (activity.begins < until)
    begins_here &= (activity.ends > streams.sent[counted].min()) & (activity.begins < streams.ended[counted].max())
    seconds: list[float] = activity.amounts[STALL][begins_here & (activity.amounts[STALL] >= LEAST_STALL)].tolist()
    return seconds


def _importance(slow: Slow, delays: Floats) -> Floats:
    """Return each request's claim to be looked at: a third each for being one, for its slow TTFT and its slow gaps."""
    claims = (slow.counted * 1.0, np.where(slow.ttft, delays, 0), slow.gaps[1])
    return sum((claim / claim.sum() for claim in claims if claim.any()), np.zeros(len(delays)))


def explain(subject: Subject) -> Explanation | None:
    """Return why a run's slow requests were slow, or None if no request succeeded."""
    rows, slow = subject.rows, slow_waits(subject.run, subject.rows)
    if not slow.counted.any():
        return None
    delays = first_token_delays(rows) + rows.send_delays() * slow.from_due
    tallies, limits, stalls, queued = {"ttft": Tally(), "itl": Tally()}, list[Queueing](), list[float](), np.zeros(3)
    timed, gap_count = slow.counted & ~np.isnan(delays), int(rows.gap_counts()[slow.counted].sum())
    is_sampled = False
    for stretch in stretches_of(subject, slow.counted, _importance(slow, delays)):
        streams, places, first_tokens = stretch.streams, stretch.places, stretch.first_tokens
        counted = np.flatnonzero(stretch.core & timed[places])
        sample = counted[:: 1 + int(timed.sum()) // _SAMPLE]
        tallies["ttft"].add_ttfts(stretch, counted[slow.ttft[places][counted]], slow.from_due[places], sample)
        sample = np.flatnonzero((stretch.core & slow.counted[places])[streams.owners])[:: 1 + gap_count // _SAMPLE]
        tallies["itl"].add_gaps(stretch, stretch.gaps_from(slow.least_gap), sample)
        if first_tokens.queueing:
            limits.append(first_tokens.queueing._replace(replica=int(np.nan_to_num(streams.rows["replica"][0]))))
        stalls += _stalls(stretch, slow.counted[places])
        known = counted[~np.isnan(first_tokens.queue_times[counted])]
        queued += stretch.weight * np.array([first_tokens.queue_times[known].sum(), len(known), len(counted)])
        is_sampled |= stretch.weight != 1

    sizes = {
        "ttft": (int(slow.ttft.sum()), int(timed.sum()), float(delays[slow.ttft].sum())),
        "itl": (int(slow.gaps[0].sum()), gap_count, float(slow.gaps[1].sum())),
    }
    for name, tally in tallies.items() if not is_sampled else ():
        tally.seconds[UNEXPLAINED] += max(0, sizes[name][2] - tally.seconds.sum())  # such as of rows with no start
    waits = {
        name: tally.slow_waits(*sizes[name], slow.slos[name], slow.limit if name == "itl" else np.inf)
        for name, tally in tallies.items()
        if tally.seconds.any() and sizes[name][0]
    }
    fractions = {name: tally.fractions() for name, tally in tallies.items()}
    limit = foremost(limits)
    is_told = ~np.isnan(np.fmax(rows["queue_time"], rows["prefill_time"])[slow.counted])
    mean_queue = float(queued[0] / queued[1]) if queued[1] > (1 - _MOST_UNKNOWN) * queued[2] else None
    by_metrics = None if is_told.mean() > 0.5 else subject.run.mean_server_time("queue")
    return Explanation(
        **fractions,
        limit=Limit(limit.kind, round(limit.value)) if limit else None,
        limited_replica=limit.replica if limit and len(np.unique(rows.known("replica"))) > 1 else None,
        slow=dict(sorted(waits.items(), key=lambda item: _urgency(item[1], fractions[item[0]]), reverse=True)),
        holders=list(holders(slow, delays, {name: one.cause for name, one in waits.items()})),
        stalls=sorted(stalls, reverse=True)[:_MOST_STALLS],
        queue_time=mean_queue if by_metrics is None else by_metrics,
        source="server_times" if is_told.mean() > 0.5 else "inference" if by_metrics is None else "server_metrics",
        unseen=[*_unseen(subject, slow, fractions, limit, bool(is_told.any())), *(["sampled"] * is_sampled)],
    )


def _unseen(
    subject: Subject, slow: Slow, fractions: Mapping[str, Mapping[str, float]], limit: Queueing | None, is_told: bool
) -> list[str]:
    """Return the code of each thing that the rows cannot show. `is_told` says that they have the server's times."""
    run, ok, ttft = subject.run, subject.rows.where(slow.counted), fractions["ttft"]
    lacking = {
        "decoding": slow.hides_a_miss,
        "start_times": np.isnan(ok["start_time"]).mean() > 0.5,
        "rounded_times": subject.is_rounded,
        "choices": subject.choices > 1,
        "other_traffic": subject.has_other_traffic,
    }
    unaccounted = max(of_wait.get("stall", 0) + of_wait.get("unexplained", 0) for of_wait in fractions.values())
    is_doubtful = max(unaccounted, 0 if limit else ttft.get("queue", 0)) >= _DOUBTFUL
    hides_a_limit = not fractions["itl"] or (run.tokens_per_chunk or 1) >= COARSE
    hides_a_limit |= are_alike(ok.known("prompt_tokens"), ok.known("completion_tokens"))
    is_behind_many = ttft.get("other_prefill", 0) > max(0.5, _MANY_PROMPTS * ttft.get("prefill", 0))
    cached = max(run.prefix_cache.allowed, run.prefix_cache.cached or 0) if run.prefix_cache else 0
    holds = lacking | {
        "first_tokens": np.isnan(first_token_delays(ok)).mean() > 0.05,
        "gaps": not fractions["itl"] and run.generates,
        "possible_other_traffic": is_doubtful and not any(lacking.values()),
        "possible_limit": hides_a_limit and is_behind_many and not limit,
        "kind_of_limit": limit and limit.is_ambiguous,
        "fixed_delay": ttft.get("prefill", 0) > 0.5 and not is_told and not lengths_vary(ok.known("prompt_tokens")),
        "shared_prefixes": limit and limit.kind == "kv_cache" and cached > 0.1,
    }
    return [code for code, is_so in holds.items() if is_so]


def _urgency(waits: SlowWaits, fractions: dict[str, float]) -> tuple[int, float]:
    """Rank a kind of wait: beyond the SLO by its time in all, and otherwise by how unusual and clear its cause is."""
    if waits.slos:
        return 3, waits.mean * waits.count
    rank = 0 if waits.cause in ("prefill", "batch", "unexplained") else 1 if waits.cause == "other_prefill" else 2
    return rank, fractions[waits.cause] if rank else waits.mean
