"""The limit that made requests queue, from what was streaming while they did."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..rows import Mask
from ..values import Floats, weighted_quantile
from .activity import IDLE, Activity
from .gaps import LONG, Engine

_MOMENTS = 2000  # at which what was streaming is counted
_LEAST_HELD, _LEAST_HELD_BY_THE_CACHE, _LEAST_STEPS = 2, 4, 10  # requests and spare steps, to show a limit
_LEAST_SPARE, _CLEARLY_SPARE = 0.1, 0.35  # of the steps in which a request waited
_LEAST_ADMISSIONS, _LEAST_SEQUENCES, _STEADY = 20, 4, 0.02  # for a ceiling, and how far the tokens may vary at it
_PACES = (0.95, 1.35)  # a prompt's time under load, over its time alone
_UNLIKE = 1.2  # the ratio of the quartiles of a length
_MOSTLY = 0.7  # of the time in which requests waited, that the engine must stand at its most sequences
_STEADIER = 0.85  # the tokens' variation over that of the streams, below which the cache is the limit
_OVERCOUNT, _OVERCOUNT_WITHOUT_GAPS = 1.1, 1.4  # how far the tokens that are counted may exceed those that were held


class Queueing(NamedTuple):
    """A limit, and for how many seconds it was seen to hold requests back."""

    kind: Literal["sequences", "kv_cache"]
    value: float
    seconds: float
    is_ambiguous: bool = False  # the other kind would look the same
    replica: int | None = None


def _moments(engine: Engine, activity: Activity, is_held: Mask) -> tuple[Floats, float, float]:
    """Return moments, spread evenly, at which a request waited although no prompt was read.

    With them come the seconds that they cover, and their fraction of all in which a request waited.
    """
    streams = engine.streams
    # A request takes a step or two to be noticed.
    since = np.sort(streams.sent[is_held] + engine.lone_cost.fixed + LONG * engine.step)
    middles = (activity.begins + activity.ends) / 2
    waiting = np.searchsorted(since, middles) - np.searchsorted(np.sort(streams.first[is_held]), activity.ends, "right")
    seconds = np.where(waiting > 0, activity.amounts[IDLE], 0)
    ends = activity.ends
    if not streams.shows_steps:  # what follows the last end before a first token may be its reading
        ended = np.append(-np.inf, np.sort(streams.ended[streams.answered]))
        ends = np.maximum(ended[np.searchsorted(ended, ends) - 1], activity.begins)
        seconds = np.minimum(seconds, ends - activity.begins)
    # Where the spans are steps, each counts as one, since a step that reads a prompt may be many times as long.
    spare, spans = (seconds > 0, 1) if streams.shows_steps else (seconds, activity.ends - activity.begins)
    fraction = float(spare.sum() / max(np.sum(spans * (waiting > 0)), 1e-9))
    so_far = seconds.cumsum()
    points = (np.arange(_MOMENTS) + 0.5) / _MOMENTS * so_far[-1]
    places = np.searchsorted(so_far, points)
    return ends[places] - (so_far[places] - points), float(so_far[-1]), fraction


def foremost(queueings: Sequence[Queueing]) -> Queueing | None:
    """Return the limit that held requests for longest, of those that stretches and replicas each show.

    It has a `replica` if only one stood at it.
    """
    if not queueings:
        return None
    kind = max(queueings, key=lambda one: sum(other.seconds for other in queueings if other.kind == one.kind)).kind
    alike = [one for one in queueings if one.kind == kind]
    values, seconds = np.array([(one.value, one.seconds) for one in alike]).T
    replica = alike[0].replica if len({one.replica for one in alike}) == 1 else None
    value = weighted_quantile(values, seconds, 0.5)
    return Queueing(kind, value, seconds.sum(), all(one.is_ambiguous for one in alike), replica)


def find_limit(engine: Engine, activity: Activity, is_held: Mask, is_inside: Mask) -> Queueing | None:
    """Return the limit that the engine stood at while requests waited, or None if it stood at none.

    Held requests waited while it had steps to spare. Those that are not `is_inside` waited before they reached it.
    """
    if engine.server.has_unseen_sequences:
        return None
    limit = _by_preemptions(engine) or _by_spare_steps(engine, activity, is_held) or _by_ceiling(engine, is_inside)
    has_lengths = not np.isnan(engine.streams.rows["prompt_tokens"][engine.streams.answered]).any()
    return limit if limit and (has_lengths or limit.kind == "sequences") else None


def are_alike(*lengths: Floats) -> bool:
    """Return whether most requests have nearly the same of each of these lengths."""
    return all(np.percentile(values, 75) < _UNLIKE * np.percentile(values, 25) for values in lengths if len(values))


def _peak_tokens(engine: Engine) -> float:
    return float(engine.occupancy.at(engine.occupancy.lasting(engine.streams.spread))[1].max(initial=0))


def _by_preemptions(engine: Engine) -> Queueing | None:
    """Find a cache that was as full as it ever got when most of the paused streams stopped."""
    streams = engine.streams
    if not streams.shows_steps or len(engine.pauses) < _LEAST_HELD:
        return None
    paused = streams.gaps[engine.pauses]
    held = engine.occupancy.at(streams.gap_ends[engine.pauses] - paused - streams.spread)[1]
    is_full = np.median(held) * _OVERCOUNT >= _peak_tokens(engine)
    return Queueing("kv_cache", float(np.percentile(held, 75)), float(paused.sum())) if is_full else None


def _by_ceiling(engine: Engine, is_inside: Mask) -> Queueing | None:
    """Find a limit on an engine that admits a request in every step, and so never has a step to spare.

    Each such step then holds the same number of sequences, or of tokens. Unlike requests would not do so by chance.
    """
    streams = engine.streams
    order = streams.by_first_token
    if are_alike(streams.made[order], streams.context[order]):
        return None
    first, margin = streams.first[order], streams.spread / 2
    lasts = np.flatnonzero(np.diff(first, append=np.inf) > margin)[:-1]  # of each step's first tokens
    # These steps left a request waiting that had come several such steps before.
    left_waiting = np.minimum.accumulate(np.where(is_inside[order], streams.sent[order], np.inf)[::-1])[::-1][lasts + 1]
    is_behind = left_waiting[LONG:] < first[lasts[:-LONG]]
    seconds, lasts = float(np.diff(first[lasts])[LONG - 1 :][is_behind].sum()), lasts[LONG:][is_behind]
    if len(lasts) < _LEAST_ADMISSIONS:
        return None
    before = first[lasts] - streams.spread
    counts, tokens = engine.occupancy.at(before)
    earlier, so_far = np.searchsorted(first, before, "right"), np.append(0, streams.context[order].cumsum())
    counts, tokens = counts + lasts + 1 - earlier, tokens + so_far[lasts + 1] - so_far[earlier]
    most = np.percentile(counts, 95, method="lower")
    if np.median(counts) < _LEAST_SEQUENCES or np.median(tokens) <= 0:
        return None
    if (counts == most).mean() >= _MOSTLY and most >= streams.most_streaming:
        return Queueing("sequences", float(most), seconds)
    headroom = np.percentile(tokens, 95) / np.median(tokens) - 1
    if headroom < min(_STEADY, (most / np.median(counts) - 1) / 2):
        return Queueing("kv_cache", float(np.percentile(tokens, 90 if streams.shows_steps else 50)), seconds)
    return None


def _may_read_all_along(engine: Engine) -> bool:
    """Return whether alike prompts follow at the pace of one alone, which takes many steps that show little of it."""
    streams, firsts = engine.streams, engine.streams.first_times
    alone, felt = (float(np.median(cost.of(streams.uncached))) for cost in (engine.lone_cost, engine.cost))
    is_in_small_chunks = engine.step / 10 < felt < (alone - LONG * engine.step) / 2
    is_in_small_chunks &= bool(np.isnan(streams.rows["prefill_time"]).all())
    keeps_pace = _PACES[0] < float(np.median(np.diff(firsts))) / max(alone, 1e-9) < _PACES[1]
    return bool(is_in_small_chunks and keeps_pace and are_alike(streams.made, streams.context))


def _least_reading(engine: Engine) -> Floats:
    """Return for how long each prompt must have been read before its first token.

    That is its cost alone, scaled down to the quickest requests' on a server whose speed varies. Too long a time would
    have a request run beside the one that it waited for.
    """
    streams = engine.streams
    alone = np.maximum(engine.lone_cost.of(streams.uncached) * streams.shows_steps, engine.step)
    quickest = float(np.min(((streams.first - streams.sent) / alone.clip(1e-9))[streams.answered], initial=1))
    return np.maximum(alone * quickest, engine.step)


def _by_spare_steps(engine: Engine, activity: Activity, is_held: Mask) -> Queueing | None:
    """Find the limit by what was streaming in the steps that left a request waiting, and read no prompt."""
    streams, occupancy, server, peak = engine.streams, engine.occupancy, engine.server, _peak_tokens(engine)
    if is_held.sum() < _LEAST_HELD or not len(activity.ends):
        return None
    moments, seconds, spare = _moments(engine, activity, is_held)
    # A server that is nearly always reading prompts has a few steps that seem spare, and as steady a number of streams.
    if seconds < _LEAST_STEPS * engine.step or spare < _LEAST_SPARE or _may_read_all_along(engine):
        return None
    counts, tokens = occupancy.at(moments)
    order = np.flatnonzero(is_held)[np.argsort(streams.first[is_held])]
    next_prompts = streams.context[order[np.searchsorted(streams.first[order], moments).clip(max=len(order) - 1)]]
    # The cache held what was streaming, and had no room for the next prompt.
    too_many = float(np.percentile(tokens + next_prompts, 5))
    # Without gaps, a preempted request seems to stream on, and to hold its tokens.
    is_bounded = peak <= too_many * (_OVERCOUNT if streams.shows_steps else _OVERCOUNT_WITHOUT_GAPS)
    is_bounded &= bool((next_prompts > 1).all())  # 1 stands for a length that is not known
    cache = Queueing("kv_cache", min(too_many, (too_many + peak) / 2), seconds)
    if is_bounded and max(len(engine.pauses), server.preemptions or 0) >= _LEAST_HELD:
        return cache
    admitted = counts + streams.being_read(moments, otherwise=_least_reading(engine))
    usual = int(np.median(admitted))
    most = max(streams.most_streaming, usual if (admitted == usual).mean() >= _MOSTLY else 0)
    if (admitted >= most).mean() >= _MOSTLY:
        slots = Queueing("sequences", most, seconds)
        if not is_bounded or peak > too_many or server.cache_usage is None:
            may_hide_pauses = not streams.shows_steps and are_alike(streams.made, streams.context)
            return slots._replace(is_ambiguous=is_bounded and (peak <= too_many or may_hide_pauses))
        has_room = server.cache_usage * (1 + 1 / most) < 1
        return slots if has_room else cache._replace(value=min(peak / server.cache_usage, too_many))
    # With no limit, the tokens vary at least as much as the number of streams does.
    is_steadier = tokens.std() * counts.mean() < _STEADIER * counts.std() * tokens.mean()
    is_clear = is_held.sum() >= _LEAST_HELD_BY_THE_CACHE and (streams.shows_steps or spare >= _CLEARLY_SPARE)
    return cache if is_bounded and is_steadier and is_clear else None
