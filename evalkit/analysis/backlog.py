"""Whether the server kept up with an open loop, or would have fallen ever further behind.

The sign is the wait for the first token. The number in flight and the latency are no sign, since they also grow for a
long time on a server that is only filling its batch.
"""

from enum import IntEnum

import numpy as np

from .rows import Rows
from .staging import Staging
from .values import Floats

# A run can show a backlog once arrivals have lasted this long: most of it goes to filling the server.
_SERVICE_TIMES, _CONVERSATION_LENGTHS = 5, 1.5
_MIN_ROWS = 9  # fewer requests show no trend
_STEPS_OF_SLACK, _SERVICE_TIME_OF_SLACK = 3, 0.05  # a fuller batch delays the first token by this much, with no queue
_SLIGHT_OVERLOAD = 0.02  # at a rate that is this fraction too high, waits rise by as many seconds each second
_SLOWER, _SLOWER_STREAMED = 0.2, 0.5  # the growth in latency that a backlog takes to show
_SURE = 2.5  # standard errors of a rank correlation


def has_conversations(rows: Rows) -> bool:
    """Return whether any request is part of a conversation of several turns."""
    return bool((rows["turns"] > 1).any() or (rows["turn"] > 0).any())


def planned_turns(rows: Rows) -> np.ndarray:
    """Return each conversation's number of turns. Tool loops add some, so its last request knows best."""
    known = rows.having("turns")
    if not (known["turn"] > 0).any():
        return rows.arrivals.known("turns")
    _, places = np.unique(known["conversation"], return_inverse=True)
    turns = np.zeros(places.max() + 1)
    np.maximum.at(turns, places, known["turns"])
    return turns


def build_up(rows: Rows) -> float:
    """Return the seconds in which nine conversations in ten are over, without queueing. A lone request is one too."""
    ok = rows.with_status("ok")
    if not len(ok):
        return 0.0
    planned, pauses = planned_turns(rows), rows.known("think_time")
    turns = float(np.percentile(planned, 90)) if len(planned) else 1 + float(np.nan_to_num(rows["turn"]).max())
    return turns * service_time(ok) + (turns - 1) * (float(pauses.mean()) if len(pauses) else 0.0)


def service_time(ok: Rows) -> float:
    """Return a typical request's latency, less what it waited beyond the quickest start."""
    if np.isnan(ok["ttft"]).any():
        return float(np.percentile(ok["latency"], 10))
    return float(np.median(ok["latency"] - ok["ttft"]) + ok["ttft"].min())


class Backlog(IntEnum):
    """Whether requests piled up at the server, from the best answer to the worst."""

    NONE = 0
    UNCLEAR = 1  # requests were still queueing at the end, but no more than chance could explain
    GROWING = 2


def seconds_needed(rows: Rows) -> float:
    """Return how long arrivals must last, warm-up included, before a backlog could show."""
    ok = rows.with_status("ok")
    needed = _SERVICE_TIMES * service_time(ok) if len(ok) else 0.0
    return max(needed, _CONVERSATION_LENGTHS * build_up(rows)) if has_conversations(rows) else needed


def seconds_loaded(rows: Rows) -> float:
    """Return the time from the first arrival to the last measured one."""
    arrivals = rows.measured.arrivals
    return float(arrivals["due_time"].max() - rows["due_time"].min()) if len(arrivals) else 0.0


def backlog(rows: Rows, staging: Staging | None = None) -> Backlog:
    """Return whether an open loop's requests piled up while they were arriving; or with stages, stayed piled up."""
    if not len(rows.measured.arrivals):
        return Backlog.NONE
    if staging:
        return _after_stages(rows, staging)
    last_arrival = rows.measured.arrivals["due_time"].max()  # after it, any backlog may drain
    ok = rows.where((rows["status"] == "ok") & (rows["due_time"] <= last_arrival)).by_due_time()
    streamed = ok.having("ttft")
    # Without a stream, or on a server that admits everything, a backlog shows only in the latency.
    # Without a cool-down, the last requests speed up again as the batch empties, so those are also left out.
    slows = _slows(ok, _SLOWER_STREAMED if len(streamed) > len(ok) / 2 else _SLOWER) or _slows(
        ok.where(ok["end_time"] <= last_arrival), _SLOWER_STREAMED
    )
    slows = slows and not _emptied(ok)
    # A wait for a slot of `--parallel` falls on a conversation's first turn alone.
    return Backlog.GROWING if slows else max(map(_queue, {streamed, streamed.arrivals}))


def backlog_when_stopped(rows: Rows) -> Backlog:
    """Return the `backlog` of a run that a stop rule ended. Misses end one amid a burst, which looks like growth.

    So the queue must have been growing before its last quarter too.
    """
    if (whole := backlog(rows)) is not Backlog.GROWING:
        return whole
    earlier = rows.where(rows["due_time"] <= np.percentile(rows["due_time"], 75))
    return Backlog.GROWING if backlog(earlier) is Backlog.GROWING else Backlog.UNCLEAR


def _queue(ok: Rows) -> Backlog:
    """Judge the waits for a first token.

    A queue that the server can serve empties now and then, so some wait in the last quarter is as short as the
    usual one in the first.
    """
    if len(ok) < _MIN_ROWS:
        return Backlog.NONE
    first, _, third, last = np.array_split(ok["ttft"] + np.nan_to_num(ok["send_delay"]), 4)
    usual = np.median(first) * _lengthening(ok["prompt_tokens"]) + _slack(ok)
    if last.min() <= usual:
        return Backlog.NONE
    final = np.median(last[len(last) // 2 :])
    is_growing = final > max(np.median(third), last.min()) and final - usual > _by_chance(ok)
    return Backlog.GROWING if is_growing else Backlog.UNCLEAR


def _slack(ok: Rows) -> float:
    step = float(np.median(paces)) if len(paces := ok.known("tpot")) else 0.0
    return max(_STEPS_OF_SLACK * step, _SERVICE_TIME_OF_SLACK * service_time(ok), 0.005)


def _by_chance(ok: Rows) -> float:
    """Return the wait that chance can build in n arrivals: about the root of n, times their intervals' deviation."""
    intervals = np.diff(ok["due_time"])
    return float(np.sqrt(len(intervals)) * intervals.std() / 2) if len(intervals) else 0.0


def _after_stages(rows: Rows, staging: Staging) -> Backlog:
    """Judge the end of a run with stages. A surge is meant to build a backlog, so only one that is left counts."""
    ok = rows.with_status("ok").arrivals
    ok = ok.where(ok["due_time"] < staging.edges[-1]).by_due_time()
    if len(ok) < _MIN_ROWS or staging.completed < len(staging.stages):
        return Backlog.NONE
    rates = [stage.rate for stage in staging.stages]
    last = max(index for index, rate in enumerate(rates) if rate)
    final = staging.due_in(ok, last)
    tail = ok.where(np.arange(len(ok)) >= len(ok) - max(_MIN_ROWS, len(final) // 4))
    pause = staging.edges[-1] - staging.edges[last + 1]  # in which the last waits may have run out

    def left_over(metric: str, usual: float) -> Backlog:
        waits = (tail[metric] + np.nan_to_num(tail["send_delay"]))[~np.isnan(tail[metric])] - pause
        if not len(waits) or waits.min() <= usual:
            return Backlog.NONE
        is_sure = np.median(waits[len(waits) // 2 :]) - usual > _by_chance(final)
        return Backlog.GROWING if is_sure else Backlog.UNCLEAR

    signs = [Backlog.NONE if pause else backlog(staging.due_in(rows, last))]
    if is_streamed := len(ttfts := ok.known("ttft")) > len(ok) / 2:
        unqueued = min(np.median(ttfts[:_MIN_ROWS]), np.median(ttfts))
        signs.append(left_over("ttft", unqueued * _lengthening(ok["prompt_tokens"]) + _slack(tail)))
    # A higher rate raises the latency without any backlog, so only a stage that was no lighter tells the usual one.
    earlier = (staging.due_in(ok, index) for index in range(last) if rates[index] >= rates[last])
    if medians := [np.median(stage["latency"]) for stage in earlier if len(stage)]:
        growth = _SLOWER_STREAMED if is_streamed else _SLOWER
        signs.append(left_over("latency", min(medians) * _lengthening(ok["completion_tokens"]) * (1 + growth)))
    return max(signs)


def _slows(ok: Rows, least_growth: float) -> bool:
    """Return whether the latency rises throughout the last two thirds, in which the server should have filled."""
    late = ok.where(np.arange(len(ok)) >= len(ok) // 3)
    if len(late) < _MIN_ROWS:
        return False
    latencies = late["latency"] + np.nan_to_num(late["send_delay"])
    first, middle, last = _lows(latencies)  # a backlog lifts even the quickest; a passing burst does not
    unexplained = last - first * _lengthening(late["completion_tokens"])
    is_steep = unexplained > max(least_growth * first, _SLIGHT_OVERLOAD * np.ptp(late["due_time"]) * 2 / 3)
    return bool(is_steep) and min(middle - first, last - middle) > (last - first) / 5 and _is_trend(latencies)


def _emptied(ok: Rows) -> bool:
    """Return whether one of the last third of the requests found all earlier ones over, which no backlog allows."""
    is_alone = ok["due_time"][1:] > np.maximum.accumulate(ok["end_time"])[:-1]
    return bool(is_alone[2 * len(ok) // 3 :].any())


def _lows(values: Floats) -> list[float]:
    return [float(np.percentile(third, 20)) for third in np.array_split(values, 3)]


def _lengthening(tokens: Floats) -> float:
    """Return the factor by which requests have grown, as they may in a trace. They take longer without any backlog."""
    if np.isnan(tokens).any() or not tokens.all() or tokens.min() == tokens.max():
        return 1.0
    first, _, last = _lows(tokens)
    luck = np.random.default_rng(0).random(len(tokens))  # or equal lengths would be ranked in order of time
    return last / first if last > first and _is_trend(tokens + luck) else 1.0


def _is_trend(values: Floats) -> bool:
    """Return whether the values rise with time, by Spearman's test."""
    ranks = values.argsort().argsort()
    return bool(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] * np.sqrt(len(ranks) - 1) > _SURE)
