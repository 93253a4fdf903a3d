"""Signs that the server did not get, or did not bear, the load that was asked, or that the client set the pace."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .. import backlog
from ..attainment import beyond
from ..backlog import Backlog
from ..hints import QUOTA_CURE, cure_for
from ..perplexity import is_perplexity
from ..run import FailureGroup
from .evidence import Evidence

_GENERAL_CURE = "Check the server's log, or lower the load."
_REFUSAL_CURE = "The server refuses them: see its message, and --dry-run."
_FEW = 20  # requests; with fewer, not even p95 has one beyond it
_LEAST_LINGER, _LINGERING = 0.02, 0.05  # in seconds, and of the latency; any server may take a moment to end a body
# Signs that the client set the pace. Each needs a time that is more than jitter, and a part of the run that matters.
_HARMLESS_STALL = (0.005, 0.1)  # seconds; within these bounds, a stall is harmless if it is shorter than a gap
_LEAST_LOST, _STALLED = 0.15, 0.01  # the seconds lost in all, and one worker's fraction of the run in stalls
_LATE_SECONDS, _LATE_PART, _OFTEN_LATE = 0.02, 0.1, 0.05  # late by both, the second of a usual wait; of the requests
_IDLE, _BUSY = 0.2, 0.9  # of a closed loop's time in its slots, and of a worker's processor


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def _stalled(e: Evidence) -> str | None:
    """Describe harmful stalls. A kernel stamp stays true until the next token; one taken on reading is off at once."""
    ok, measured = e.ok, e.rows.measured
    if not (e.stalls and measured.span and len(ok)):
        return None
    scale = gaps.mean() if len(gaps := ok.values("itl")) else np.median(ok["latency"]) / 5
    harmless = np.clip(scale if e.run.clock == "kernel" else scale / 2, *_HARMLESS_STALL)
    worker, at, seconds = np.array([(stall.worker, stall.time, stall.seconds) for stall in e.stalls]).T
    counted = (seconds > harmless) & (at + seconds > measured.known("start_time").min())
    worst = max(float(seconds[counted & (worker == index)].sum()) for index in set(worker))
    if worst < max(_LEAST_LOST, _STALLED * measured.span):
        return None
    return (
        f"the client stalled {counted.sum()} times, for up to {_ms(seconds[counted].max())} and "
        f"{min(1, worst / measured.span):.0%} of the run"
    )


def _spoiled_the_slo(e: Evidence) -> str | None:
    """Describe stalls that half of an SLO's misses fell in. One in a long run is enough, since 99% must meet it."""
    if not (e.stalls and e.slo and e.slo.missed and e.slo.by_slo):
        return None
    slow = e.ok.where(beyond(e.ok, e.slo.by_slo))
    harmless = max(0.05, min(outcome.slo.limit for outcome in e.slo.by_slo) / 4)  # a quarter of the tightest limit
    held_up = np.zeros(len(slow), bool)
    for stall in e.stalls:
        if stall.seconds > harmless:  # what fell due in a stall is sent in a burst, which delays the next ones too
            held_up |= (slow["due_time"] < stall.time + 2 * stall.seconds) & (slow["end_time"] > stall.time)
    if not held_up.any() or held_up.mean() < 0.5:
        return None
    return f"{held_up.sum():,} of the {len(slow):,} requests that missed the SLO were under way as the client stalled"


def _late(e: Evidence) -> str | None:
    """Describe late sending. A wait for a slot or a connection is not the client's fault, and does not count."""
    ok = e.ok
    lateness = ok["send_delay"] - ok["slot_wait"] - ok["connect_time"]
    if np.isnan(lateness).all():
        return None
    # On a schedule, lateness bends the arrivals and counts against TTFT. In a closed loop it idles a slot.
    beside = ok.known("ttft") if e.run.rate and len(ok.known("ttft")) else ok["latency"]
    late = lateness > max(_LATE_SECONDS, _LATE_PART * np.median(beside))
    if late.sum() >= max(3, _OFTEN_LATE * len(ok)) and lateness[late].sum() > _LEAST_LOST:
        return f"the client sent {late.mean():.0%} of requests late, by up to {_ms(np.nanmax(lateness))}"
    measured = e.rows.measured  # a failed request kept its slot busy too
    waited = np.nansum(measured["send_delay"] - measured["slot_wait"] - measured["connect_time"])
    in_slots = np.nansum(measured["end_time"] - measured["due_time"])
    idle = waited / max(in_slots, measured.span or 0)  # the pauses before retries are in no request
    if not e.run.rate and idle > _IDLE and (ok.span or 0) > 1:
        return f"the slots were idle for {idle:.0%} of the run, waiting for the client to send"
    return None


def _busy(e: Evidence) -> str | None:
    if e.run.reader == "native":  # its stamps do not depend on Python keeping up
        return None
    busy = max((worker.get("busy") or 0 for worker in e.run.workers or []), default=0)
    return f"a worker kept its processor {min(busy, 1):.0%} busy" if busy > _BUSY else None


def client_bound(e: Evidence) -> str | None:
    """Warn that the client, and not the server, set the pace."""
    if signs := [sign for describe in (_stalled, _spoiled_the_slo, _late, _busy) if (sign := describe(e))]:
        cure = "Give it an idle machine, more --workers or less load."
        if e.run.reader == "python" and e.run.clock == "kernel":  # other systems have no native reader
            cure += " The native reader is not built; install evalkit again with a C compiler and Python's headers."
        return f"These metrics partly describe the client: {'; '.join(signs)}. {cure}"
    return None


def failures(e: Evidence) -> str | None:
    """Warn of failed requests, with the advice for each error."""
    if not e.failures:
        return None
    kinds = Counter(e.rows.measured.with_status("failed")["error_kind"])
    listed = ", ".join(f"{count:,} {kind or 'unknown'}" for kind, count in kinds.most_common())
    noun = "attempts" if e.is_eval else "requests"
    failed = f"{kinds.total():,} of {len(e.rows.measured):,} {noun} failed ({listed})"
    if not e.is_eval:
        rest = ", and the statistics cover only the others" if len(e.ok) else ""
        return f"{failed}{rest}. {_cures(e.failures, _GENERAL_CURE)}"
    if lost := sum(not row.answered for row in e.scores):
        outcome = "are left out" if is_perplexity(e.scores) else "score 0"
        left = f"Unanswered samples ({lost:,}) {outcome}; --resume {e.run.id} asks them again."
        return f"{failed}. {left} {_cures(e.failures, '')}".strip()
    return f"{failed}. The timings cover only the others."


def _cures(groups: Sequence[FailureGroup], otherwise: str) -> str:
    """Return the advice for each error, with the number of requests that it is for if there are several."""
    cures: Counter[str] = Counter()
    for group in groups:
        refused = otherwise and group.http_status == 400 and _REFUSAL_CURE
        cure = QUOTA_CURE if group.kind == "quota" else cure_for(group.example, group.http_status)
        cures[cure or refused or otherwise] += group.count
    advice = (cure if len(cures) == 1 else f"For {count:,}: {cure}" for cure, count in cures.most_common() if cure)
    return " ".join(advice)


def resent(e: Evidence) -> str | None:
    """Warn that the server closed kept connections after reading a request."""
    measured = e.rows.measured
    if (count := int(np.nansum(measured["resent"]))) <= max(1, len(measured) / 100):
        return None
    return (
        f"{count:,} of {len(measured):,} requests were sent again, as the server read them on a kept connection and "
        "closed it without a reply. They do not count as failures. Check the server's log and its keep-alive timeout."
    )


def has_too_few_requests(e: Evidence) -> bool:
    """Return whether a closed loop ended with fewer requests than it has slots."""
    return e.run.status == "complete" and not e.run.rate and 0 < len(e.rows.arrivals) < (e.run.concurrency or 0)


def level_not_reached(e: Evidence) -> str | None:
    """Warn that the server got less load than was asked."""
    run, sent = e.run, len(e.rows.measured.arrivals)
    if run.scheduled and run.scheduled > sent:
        return (
            f"{run.scheduled - sent:,} of the {run.scheduled:,} arrivals that fell due were never sent, "
            f"and their wait is in no statistic. {'Add a lighter last stage' if e.staging else 'Lower --rate'}, "
            "or raise --parallel."
        )
    if has_too_few_requests(e):
        return f"{len(e.rows.arrivals):,} requests cannot reach a concurrency of {run.concurrency:,}. Send more."
    return left_open(e)


def left_open(e: Evidence) -> str | None:
    """Warn that slots stood idle, since one is free only once its reply's body has ended or been given up."""
    waited = float(np.nansum(e.ok["linger"]))
    slots_bind = e.run.concurrency and (not e.run.rate or np.nansum(e.ok["slot_wait"]) > 0)
    if not slots_bind or waited <= max(_LEAST_LINGER * len(e.ok), _LINGERING * np.nansum(e.ok["latency"])):
        return None
    return (
        f"The server left replies open for {_ms(waited / len(e.ok))} on average after their end, and their "
        "slots sent nothing meanwhile. So it had less load than was asked, and throughput is too low. Have it, or its "
        "gateway, end the stream with its end marker; or use --rate without --parallel."
    )


def queue_growing(e: Evidence) -> str | None:
    """Warn that an open loop's backlog grew. With an SLO, the SLO's result says so instead."""
    if not e.run.rate or e.slo or e.backlog is not Backlog.GROWING:
        return None
    if e.staging:
        return (
            "The backlog had not drained when the last stage ended. To see it drain, end with a longer stage or a "
            "lower rate."
        )
    return (
        "The server did not keep up with this rate: the waits grew throughout the run, so a longer run would have "
        "higher latencies. Lower the rate, or find the highest that it can hold with --search rate."
    )


def abandoned_slow(e: Evidence) -> str | None:
    """Warn that abandoned requests took the slowest out of the statistics."""
    left, quick = len(e.rows.measured.with_status("abandoned")), len(e.ok.known("abandon_after"))
    if min(left, quick) <= len(e.ok) / 100:
        return None
    return (
        f"{left:,} users left, and {quick:,} more would have if their replies had not ended first. So the slowest "
        "requests are too rare in the statistics; the SLO leaves out both kinds. Lower --abandon-after."
    )


def few_samples(e: Evidence) -> str | None:
    """Warn that too few requests succeeded for percentiles."""
    if not 0 < (count := len(e.ok)) < _FEW:
        return None
    cure = "Lengthen the stages to get" if e.staging else "Ask" if e.is_eval else "Raise --number or --duration to get"
    return (
        f"The statistics rest on {count} {'request' if count == 1 else 'requests'}, too few for percentiles. "
        f"{cure} at least {_FEW}, and some hundreds for p99."
    )


def not_built_up(e: Evidence) -> str | None:
    """Warn that an open loop was too short to show whether a backlog grows."""
    if not (e.run.rate and len(e.ok.known("due_time"))) or e.backlog is Backlog.GROWING:
        return None
    needed, loaded = backlog.seconds_needed(e.rows), backlog.seconds_loaded(e.rows)
    if loaded < needed:
        why = f"Requests arrived for only {loaded:,.1f} s, and a backlog takes {needed:,.1f} s to show"
    elif e.backlog is Backlog.UNCLEAR:
        why = "Requests were still queueing at the end, either by chance or because the server cannot keep up"
    else:
        return None
    cure = f"Give --duration {math.ceil(max(2 * needed, 3 * loaded))} or more"
    if e.is_eval or "speed" in e.config:
        cure = "Give it more rows"
    elif e.staging:
        cure = "Lengthen the last stage"
    return f"{why}. A longer run could have higher latencies, so this one passes no SLO. {cure}."


def target_changed(e: Evidence) -> str | None:
    """Warn that a run was resumed on another server, or with other fields."""
    resumes, adapted = e.run.resumes or [], e.run.adapted or {}
    others = [resume["url"] for resume in resumes if resume["url"] != e.run.url]
    if others and e.config.get("url"):  # a server that evalkit starts has another port each time
        return (
            f"The run began on {e.run.url} and was resumed on {', '.join(dict.fromkeys(others))}, so its results "
            "mix those servers. Start a new run to measure one."
        )
    if any(resume["adapted"] != adapted for resume in resumes):
        return "The server refused other fields when the run was resumed, so its requests differ. Start a new run."
    return None


def only_ended(e: Evidence) -> str | None:
    """Warn that a run lacks the requests that were under way. One that was stopped in good order cancelled them."""
    was_killed = e.run.status == "interrupted" and not (e.rows["status"] == "cancelled").any()
    if not (was_killed or e.run.status == "running"):
        return None
    cure = "Run it again." if was_killed else "Wait for its end."
    return f"Only the requests that ended are stored, so its load, throughput and waits may be understated. {cure}"
