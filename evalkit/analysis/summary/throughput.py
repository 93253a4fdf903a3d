"""A run's throughput: what the server delivered overall, and in the stretch in which its load was steady."""

import math

import numpy as np
from msgspec.structs import astuple

from ...store.rows import RunRow
from .. import backlog
from ..rows import Rows
from ..run import Throughput
from ..staging import Staging
from ..values import Floats

_MIN_REQUESTS = 1.5  # whose output must fall in a steady stretch
_MIN_CYCLES = 1.5  # the service times that it must last
_MIN_CYCLES_WITH_COOLDOWN = 0.5  # its slots were staggered, so its output has no waves to average out
_SURE = 2.5  # standard deviations, within which a throughput differs from the rate by chance


def _weighted(ok: Rows, weights: Floats, seconds: float | None) -> Throughput:
    def per_second(amounts: Floats) -> float | None:
        # A sum over only the requests whose count is known would be too low.
        return None if not seconds or np.isnan(amounts).any() else float((amounts * weights).sum() / seconds)

    usual = (per_second(amounts) for amounts in (np.ones(len(ok)), ok["prompt_tokens"], ok["completion_tokens"]))
    special = (per_second(ok[name]) if len(ok) else None for name in ("inputs", "audio_seconds"))
    return Throughput(*usual, *special)


def overall_throughput(rows: Rows, seconds: float | None = None) -> Throughput:
    """Return the rates of the measured requests from first to last, with the server's filling and draining."""
    return _weighted(rows.ok, np.ones(len(rows.ok)), seconds or rows.measured.span)


def part_of(whole: Throughput, ok: Rows, of: Rows) -> Throughput:
    """Return the part of a run's throughput that is due to some of its successful requests."""
    parts, totals = (astuple(_weighted(rows, np.ones(len(rows)), 1.0)) for rows in (ok, of))
    rates = (
        None if rate is None or part is None or total is None else rate * part / total if total else 0.0
        for rate, part, total in zip(astuple(whole), parts, totals, strict=True)
    )
    return Throughput(*rates)


def of_run(run: RunRow, rows: Rows, has_conversations: bool) -> tuple[Throughput, bool]:
    """Return a run's throughput, and whether that is of a steady stretch."""
    if not len(rows.known("start_time")):  # another tool's file may tell only how long the whole run took
        return overall_throughput(rows, (run.config or {}).get("wall_time")), False
    if not (steady := steady_throughput(rows, run.rate is not None)):
        seconds, duration = rows.measured.span, (run.config or {}).get("duration")
        if seconds and duration and has_conversations and _ended_in_pauses(run, rows):
            seconds = max(seconds, duration)
        return overall_throughput(rows, seconds), False
    if run.rate:
        return _without_luck(steady, rows, run.rate), True
    if run.concurrency == 1 and not has_conversations:  # one request at a time neither fills nor drains a server
        return overall_throughput(rows), True
    return steady, True


def of_stages(rows: Rows, staging: Staging) -> Throughput:
    """Return the mean throughput of the stages that were completed. Such a run has no steady stretch."""
    if not staging.completed:
        return overall_throughput(rows)
    return delivered(rows, staging.origin, staging.edges[staging.completed])


def delivered(rows: Rows, begin: float, end: float) -> Throughput:
    """Return the rates between two times. A request, measured or not, counts by the part of its output that came."""
    ok = rows.with_status("ok")
    return _weighted(ok, _output_between(ok, begin, end), float(end - begin))


def _output_between(ok: Rows, begin: float, end: float, fade: float = 0.0) -> Floats:
    """Return the fraction of each request's output that came between two times. Each edge may fade over seconds."""

    def weight(times: Floats) -> Floats:
        if not fade:
            return ((times >= begin) & (times < end)).astype(float)
        faded: Floats = np.minimum(np.minimum(times - begin, end - times), end - begin - fade) / fade
        return faded.clip(0, 1)

    streamed, ends = ~np.isnan(ok["ttft"]), ok["end_time"]
    firsts = np.where(streamed, ok["start_time"] + ok["ttft"], ends)
    inside, outside = (firsts >= begin + fade) & (ends < end - fade), (firsts >= end) | (ends < begin)
    weights = weight(firsts)
    for index in np.flatnonzero(streamed & ~inside & ~outside).tolist():
        after, seconds = np.append(0, ok.gaps_of(index).cumsum(dtype=float)), ends[index] - firsts[index]
        if after[-1] > seconds > 0:  # the gaps of several choices are stored end to end
            after *= seconds / after[-1]
        weights[index] = weight(firsts[index] + after).mean()
    return weights


def _ended_in_pauses(run: RunRow, rows: Rows) -> bool:
    """Return whether a run's time ran out on conversations that were pausing. Those pauses are part of the load."""
    followed_up = len(rows) - len(rows.arrivals)
    return run.status == "complete" and not run.stop_reason and len(rows.known("think_time")) > followed_up


def steady_throughput(rows: Rows, open_loop: bool) -> Throughput | None:
    """Return the rates of the steady stretch, or None if that is too short.

    Unmeasured requests count too, since the server spent part of the stretch on them.
    """
    ok = rows.with_status("ok")
    weights, seconds = np.zeros(len(ok)), 0.0
    for segment in rows.segments:
        if stretch := _weights(segment, open_loop):
            weights[np.nan_to_num(ok["sitting"]) == np.nan_to_num(segment["sitting"][0])] = stretch[0]
            seconds += stretch[1]
    if not seconds or weights.sum() < (0.0 if len(rows.cooldown) else _MIN_REQUESTS):
        return None
    return _weighted(ok, weights, seconds)


def _without_luck(steady: Throughput, rows: Rows, rate: float) -> Throughput:
    """Return the throughput at the run's rate, if the server kept up and `steady` differs from it only by chance.

    With random arrivals, the number in flight is not the same at the two ends of a stretch. That puts the count in a
    short run a third too high or too low, although every request was served. More than was offered is always chance.
    """
    arrivals = rows.measured.arrivals
    if rows.resumed or backlog.has_conversations(rows) or len(arrivals) < 2 or not len(rows.ok):
        return steady
    if backlog.backlog(rows) is not backlog.Backlog.NONE or backlog.seconds_loaded(rows) < backlog.seconds_needed(rows):
        return steady
    seconds, latency = len(arrivals) / rate, float(rows.ok["latency"].mean())
    offered, irregularity = overall_throughput(rows, seconds), np.diff(np.sort(arrivals["due_time"])).std() * rate
    by_chance = _SURE * irregularity * math.sqrt(max(1.0, rate * latency)) / max(seconds - latency, seconds / 2)
    return offered if (offered.requests or 0) - (steady.requests or 0) <= by_chance else steady


def _weights(rows: Rows, open_loop: bool) -> tuple[Floats, float] | None:
    """Return the fraction of each successful request that counts, and the stretch's seconds.

    Requests in lock step deliver in waves, and a sharp edge could take in one more wave than the time holds. So each
    edge fades over one request's time.
    """
    if (rows.ok["turn"] > 0).all():
        return None
    ok, cycle = rows.with_status("ok"), max(backlog.service_time(rows.ok), 1e-6)
    if not open_loop and len(pauses := rows.known("think_time")):
        cycle += float(pauses.mean())  # a user's next request comes only after its pause
    begin, end = _stretch(rows, ok, cycle, open_loop)
    if end - begin < cycle * (_MIN_CYCLES_WITH_COOLDOWN if len(rows.cooldown) else _MIN_CYCLES):
        return None
    fade = min(cycle, 0.9 * (end - begin))
    return _output_between(ok, begin, end, fade), end - begin - fade


def _stretch(rows: Rows, ok: Rows, cycle: float, open_loop: bool) -> tuple[float, float]:
    """Return the steady stretch: from when the server was filled, to when the last arrival's output began."""
    arrivals = ok.where(~(ok["turn"] > 0))
    begin = max(ok["end_time"].min(), rows.ok["start_time"].min())
    if ((ok["warmup"] == 1) & (ok["end_time"] <= begin)).sum() < 2:  # one request fills nothing
        begin = max(begin, rows.ok["end_time"].min())
    if open_loop and backlog.has_conversations(rows):
        begin = max(begin, rows["due_time"].min() + backlog.build_up(rows))
    end = (arrivals["start_time"] + np.nan_to_num(arrivals["ttft"], nan=cycle)).max()
    cancelled = rows.with_status("cancelled").having("ttft")  # their tokens are not counted
    return float(begin), float((cancelled["start_time"] + cancelled["ttft"]).min(initial=end))
