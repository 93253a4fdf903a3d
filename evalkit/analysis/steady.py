"""The stretch of a run in which the load was steady, and how much of each request's output arrived in it."""

import numpy as np

from . import conversations
from .rows import Rows
from .values import Floats

_LEAST_CYCLES = 1.5


def steady_weights(rows: Rows, open_loop: bool) -> tuple[Floats, float] | None:
    """For each `ok` request the fraction that counts, and the stretch's seconds. None if it is too short.

    Requests in lock step deliver in waves, and a sharp edge could take in one more wave than the time holds. So each
    edge fades over one request's time.
    """
    ok = rows.ok
    if rows.resumed:
        return _over_sittings(rows, open_loop)
    if (ok["turn"] > 0).all():
        return None
    cycle = max(conversations.service_time(ok), 1e-6)
    streamed = ~np.isnan(ok["ttft"])
    first_output = np.where(streamed, ok["start_time"] + ok["ttft"], ok["end_time"])
    begin, end = _stretch(rows, cycle, open_loop)
    if end - begin < _LEAST_CYCLES * cycle:
        return None

    def weight(times: Floats) -> Floats:
        faded: Floats = np.minimum(np.minimum(times - begin, end - times), end - begin - cycle) / cycle
        return faded.clip(0, 1)

    weights = weight(first_output)
    ends = ok["end_time"]
    inside = (first_output >= begin + cycle) & (ends <= end - cycle)
    outside = (first_output >= end) | (ends <= begin)
    for index in np.flatnonzero(streamed & ~inside & ~outside).tolist():
        after = ok.gaps_of(index).cumsum(dtype=float)
        room = ends[index] - first_output[index]
        if len(after) and after[-1] > room > 0:  # the gaps of several choices are stored end to end
            after *= room / after[-1]
        weights[index] = weight(first_output[index] + np.append(0, after)).mean()
    return weights, float(end - begin - cycle)


def _over_sittings(rows: Rows, open_loop: bool) -> tuple[Floats, float] | None:
    weights, seconds, sittings = np.zeros(len(rows.ok)), 0.0, rows["sitting"]
    for sitting in np.unique(rows.known("sitting")):
        if found := steady_weights(rows.where(sittings == sitting), open_loop):
            weights[rows.ok["sitting"] == sitting] = found[0]
            seconds += found[1]
    return (weights, seconds) if seconds else None


def _stretch(rows: Rows, cycle: float, open_loop: bool) -> tuple[float, float]:
    """The steady stretch: from when the server was filled, to when the last arrival's output began."""
    ok = rows.ok
    arrivals = ok.where(~(ok["turn"] > 0))
    begin = max(ok["end_time"].min(), rows["end_time"][rows["warmup"] == 1].max(initial=0))
    if open_loop and conversations.has_conversations(rows):
        begin = max(begin, rows["due_time"].min() + conversations.build_up(rows))
    end = (arrivals["start_time"] + np.nan_to_num(arrivals["ttft"], nan=cycle)).max()
    cancelled = rows.where((rows["status"] == "cancelled") & ~np.isnan(rows["ttft"]))  # their tokens are not counted
    return float(begin), float((cancelled["start_time"] + cancelled["ttft"]).min(initial=end))
