"""How long after a surge the SLO held again: until the arrival of the first request from which it holds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...load.stages import rises_after
from ..attainment import SloGroup, gaps_beyond, meets, to_judge
from ..backlog import service_time
from ..rows import Rows
from ..run import RecoveryStatus
from ..staging import Staging
from ..values import Floats

_LEAST = 20  # requests in a stretch, which also lasts a service time; a backlog is over once a stretch shows none
_NEAR_STRETCHES, _NEAR_REQUESTS = 3, 100  # over which the SLO must then hold
_LENIENCE = 0.25  # while a backlog lasts, misses are this much of the way from what is allowed to all requests
_SURE = 3.3  # standard errors; many places are tried
_ROUNDING = 1e-9
# From the best to the worst. A run's recovery is that of its worst limit.
_STATUSES: tuple[RecoveryStatus, ...] = ("held", "recovered", "in_a_pause", "too_few", "never")


class Recovery(NamedTuple):
    """The seconds from a surge's end until the SLO held again, or why there are none."""

    status: RecoveryStatus
    seconds: float | None = None


class _Limit(NamedTuple):
    """One limit of an SLO, over requests in the order of their arrival. It holds where `excess` sums to 0 or less."""

    due: Floats
    excess: Floats
    lenience: float


def _limits(group: SloGroup, rows: Rows, unsent: int) -> Iterator[_Limit]:
    """Yield the limit on the fraction of requests that miss, and that on each statistic, over some of its `rows`."""

    def in_order(due: Floats, excess: Floats, allowed: float) -> _Limit:
        order = np.argsort(due, kind="stable")
        order = order[~np.isnan(excess[order])]
        return _Limit(due[order], excess[order], _LENIENCE * (1 - allowed))

    slos, judged = group.slos, to_judge(rows)
    allowed, ok = 1 - group.required, judged.ok
    missed = np.append(~meets(judged, [slo for slo in slos if not slo.statistic]), np.ones(unsent))
    yield in_order(np.append(judged["due_time"], np.full(unsent, math.inf)), missed - allowed, allowed)
    for slo in (slo for slo in slos if slo.statistic):
        allowed, unit = (1 - slo.percentile / 100, 1.0) if slo.percentile else (1.0, slo.limit)
        if slo.metric == "itl":  # its statistics pool the gaps, so a long reply counts for more
            counts = ok.gap_counts()
            excess = (gaps_beyond(ok, slo) / unit - allowed * counts) / max(1.0, counts.sum() / max(1, len(ok)))
        else:
            values = ok[slo.metric]
            excess = np.where(np.isnan(values), np.nan, values > slo.limit if slo.percentile else values / unit)
            excess -= allowed
        yield in_order(ok["due_time"], excess, allowed)


def _nearly_holds(excess: Floats, stretch: int) -> bool:
    """Return whether a limit holds over some requests, but for one burst of misses, as chance brings at any load."""
    width, sums = max(1, min(stretch, len(excess) // 4)), np.append(0, excess.cumsum())
    return bool(sums[-1] - max(0.0, (sums[width:] - sums[:-width]).max()) <= _ROUNDING)


def _has_fallen(excess: Floats, place: int) -> bool:
    """Return whether the excess is lower from a place on than before it, by more than chance."""
    error = excess.std() * math.sqrt(1 / place + 1 / (len(excess) - place))
    return bool(excess[:place].mean() - excess[place:].mean() > _SURE * error)


def _held_from(limit: _Limit, stretch: int) -> int | RecoveryStatus:
    """Return the first request from which a limit holds, or why there is none."""
    excess, near = limit.excess, max(_NEAR_STRETCHES * stretch, _NEAR_REQUESTS)
    if len(excess) < stretch:
        return "too_few"
    # This climbs amid a backlog, where a lucky request makes only a dent. One outlier counts as one miss.
    climb = np.append(0, (np.minimum(excess, 1) - limit.lenience).cumsum())
    backlog_end = None
    for place in np.flatnonzero((excess <= 0) & np.append(True, excess[:-1] > 0)).tolist():
        if climb[place : place + stretch + 1].max() > climb[place] + _ROUNDING:
            continue
        if (left := len(excess) - place) < stretch:
            return "too_few" if backlog_end is None and left >= _LEAST / 4 else "never"
        backlog_end = place if backlog_end is None else backlog_end
        soon = excess[place : place + near]
        if soon.sum() > _ROUNDING and not (_nearly_holds(soon, stretch) and _nearly_holds(excess[place:], stretch)):
            continue
        # If misses went on after the backlog, their end must be more than a lucky streak.
        since = place - backlog_end
        if since < stretch or any(_has_fallen(excess[backlog_end:end], since) for end in (place + near, None)):
            return int(place)
    return "never"


def _stretch(after: Rows, ok: Rows) -> int:
    """Return how many of the requests `after` a surge it takes to tell anything. `ok` are those of the whole run."""
    seconds = np.ptp(after["due_time"]) if len(after) and len(ok) else 0.0
    return max(_LEAST, math.ceil(len(after) * service_time(ok) / seconds) if seconds else 0)


def _recoveries(part: SloGroup, staging: Staging, surge: int, end: int, unsent: int) -> Iterator[Recovery]:
    """Yield the recovery of each limit, by the requests that fell due between a surge and stage `end`."""
    after = staging.due_in(part.rows, surge + 1, end)
    after, ended = after.where(after["due_time"] < staging.whole_until), staging.edges[surge + 1]
    pauses = [staging.edges[index] for index in range(surge + 1, end) if not staging.stages[index].rate]
    during = _limits(part, staging.due_in(part.rows, surge), 0)
    for before, limit in zip(during, _limits(part, after, part.unsent_of(unsent)), strict=True):
        place = _held_from(limit, _stretch(after, part.rows.ok))
        if isinstance(place, str):
            yield Recovery(place)
        elif not place and before.excess.sum() <= _ROUNDING:
            yield Recovery("held", 0.0)
        elif any((limit.due[place - 1] if place else ended) <= pause < limit.due[place] for pause in pauses):
            yield Recovery("in_a_pause", float(limit.due[place] - ended))
        else:
            yield Recovery("recovered", float(limit.due[place] - ended) if place else 0.0)


def recovery(parts: Sequence[SloGroup], staging: Staging, surge: int, unsent: Sequence[int]) -> Recovery:
    """Return the recovery from a surge. `unsent` has each stage's arrivals that never got a slot, which are misses."""
    for end in rises_after(staging.stages, surge):  # a higher rate may miss the SLO for reasons of its own
        waiting = sum(unsent[surge + 1 : end])
        each = [one for part in parts for one in _recoveries(part, staging, surge, end, waiting)]
        if all(one.seconds is not None for one in each):
            return max(each, key=lambda one: (one.seconds, _STATUSES.index(one.status)))
    return max(each, key=lambda one: _STATUSES.index(one.status))
