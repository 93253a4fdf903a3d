"""Whether an open loop's waits keep rising, so that the server could not keep up with its rate for long."""

import numpy as np

from . import conversations
from .rows import Rows
from .values import Floats

_LEAST_ROWS = 9
_OVERLOAD = 0.02  # waits rise by this many seconds a second when the rate is this fraction too high
_SURE = 2.5  # standard errors of a rank correlation


def queue_growing(rows: Rows) -> bool:
    if not len(rows.ok):
        return False
    # Once arrivals end, any backlog drains.
    last_arrival = rows.arrivals["due_time"].max()
    ok = rows.ok.where(rows.ok["due_time"] <= last_arrival).by_due_time()
    settled = ok.where(ok["due_time"] >= rows["due_time"].min() + conversations.build_up(rows))
    # While the load builds up, waits rise a little on any server. After that, a conversation's backlog is spread over
    # its turns; but a wait for a slot of `--parallel` falls on the first alone.
    return (
        _rises(ok, _OVERLOAD, 0.2)
        or _rises(settled, _OVERLOAD / conversations.mean_turns(rows), 0.1)
        or _rises(ok.arrivals, _OVERLOAD, 0.2)
        # A server that batches every request slows them all, and the last speed up again as the batch empties.
        or _rises(ok.where(ok["end_time"] <= last_arrival), _OVERLOAD, 0.5)
    )


def _rises(ok: Rows, least_slope: float, least_growth: float) -> bool:
    """Whether the waits rise through each third of the run, too much for noise and too fast to go on."""
    if len(ok) < _LEAST_ROWS:
        return False
    due = [np.median(third) for third in np.array_split(ok["due_time"], 3)]
    for metric, length in (("ttft", "prompt_tokens"), ("latency", "completion_tokens")):
        waits = ok[metric] + ok["send_delay"]
        if not np.isnan(waits).any():
            # A backlog lifts even the shortest waits; a passing burst does not.
            first, middle, last = _lows(waits)
            rise, unexplained = last - first, last - first * _lengthening(ok[length])
            steep = unexplained > max(least_growth * first, least_slope * (due[2] - due[0]))
            if steep and min(middle - first, last - middle) > rise / 5 and _is_trend(waits):
                return True
    return False


def _lows(values: Floats) -> list[float]:
    return [float(np.percentile(third, 20)) for third in np.array_split(values, 3)]


def _lengthening(tokens: Floats) -> float:
    """By what factor the requests have grown, as they may in a trace. They take longer without any backlog."""
    if np.isnan(tokens).any() or not tokens.all():
        return 1.0
    first, _, last = _lows(tokens)
    luck = np.random.default_rng(0).random(len(tokens))  # or equal lengths would be ranked in order of time
    return last / first if last > first and _is_trend(tokens + luck) else 1.0


def _is_trend(values: Floats) -> bool:
    """Whether the values rise with time, by Spearman's test."""
    ranks = values.argsort().argsort()
    return bool(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] * np.sqrt(len(ranks) - 1) > _SURE)
