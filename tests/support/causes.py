"""Runs of the engine model in simulated time, each with the engine's own record of why every wait took so long."""

from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from evalkit.analysis.causes import CAUSES
from evalkit_server.engine_model import Profile, Scheduler, Sequence
from tests.support.batching import A, G
from tests.support.simulated import stored

_NETWORK = 0.001


@dataclass(eq=False)
class Request:
    sent: float
    sequence: Sequence
    delay: float = 0.0  # for which it was on its way before `sent`
    admitted: float | None = None
    was_limited: bool = False  # a step had room for its prompt, and did not admit it
    tokens: list = field(default_factory=list)  # when each was made
    ttft: np.ndarray = field(default_factory=lambda: np.zeros(len(CAUSES)))
    before_admission: np.ndarray = field(default_factory=lambda: np.zeros(len(CAUSES)))
    gaps: list = field(default_factory=list)  # the causes of each
    since: np.ndarray = field(default_factory=lambda: np.zeros(len(CAUSES)))  # its last token


def _of(**seconds):
    return np.array([seconds.get(cause, 0.0) for cause in CAUSES])


def serve(profile, lengths, seed, requests, rate=None, concurrency=None, stalls=(), noise=0.03, delay=lambda _: 0.0):
    """`lengths(random)` gives a request's tokens in and out. `stalls` are (request, seconds): the engine stops for
    that long once that many have arrived. `noise` is the deviation of a step's length. `delay(random)` is the time
    that a request takes to reach the engine.
    """
    random, scheduler, made, open_ = Random(seed), Scheduler(profile), [], {}
    due = [index * 0.05 for index in range(concurrency)] if concurrency else [0.0]
    now, stalls, delays = 0.0, sorted(stalls), {}

    def arrivals(until):
        while due and due[0] + _NETWORK <= until and len(made) < requests:
            made.append(request := Request(heappop(due), Sequence(*lengths(random))))
            request.delay = delays.pop(request.sent, None) or delay(random)
            open_[request.sequence] = request
            scheduler.add(request.sequence)
            if rate:
                heappush(due, request.sent + random.expovariate(rate))
            yield request

    while open_ or len(made) < requests:
        if not open_:
            now = max(now, due[0] + _NETWORK)
            list(arrivals(now))
        unread = {sequence: sequence.unread for sequence in scheduler.running}
        decoding = {sequence for sequence, tokens in unread.items() if not tokens}
        step = scheduler.step()
        decoding -= set(step.preempted)
        for sequence in step.admitted:
            unread[sequence] = sequence.prompt_tokens + len(open_[sequence].tokens)
            if open_[sequence].admitted is None:
                open_[sequence].admitted = now
        read = {s: tokens - s.unread for s, tokens in unread.items() if tokens and s not in step.preempted}
        seconds, total = step.seconds * random.lognormvariate(0, noise), sum(read.values())
        prefill = seconds * total * profile.ms_per_prefill_token / 1e3 / step.seconds if decoding else seconds
        stall = stalls.pop(0)[1] if stalls and len(made) >= stalls[0][0] and decoding else 0.0
        shared = _of(other_prefill=prefill, batch=seconds - prefill, stall=stall)
        is_full = len(scheduler.running) + len(step.finished) >= profile.max_sequences
        is_limited = is_full or total + len(decoding) < profile.prefill_chunk
        only_prompts = _of(other_prefill=seconds, stall=stall)
        now += seconds + stall
        for sequence, request in open_.items():
            if request.tokens:
                request.since += shared if sequence in decoding else _of(preemption=seconds, stall=stall)
            elif request.admitted is None:
                request.before_admission += only_prompts if total else shared
                request.was_limited |= is_limited
            else:
                # Every first token needs one step. Any before that one was needed only for prompts.
                part = shared if sequence in step.started else only_prompts
                own = part[CAUSES.index("other_prefill")] * read.get(sequence, 0) / max(total, 1)
                request.ttft += part + _of(prefill=own, other_prefill=-own)
        for sequence in [*decoding, *step.started]:
            request = open_[sequence]
            if request.tokens:
                request.gaps.append(request.since)
            request.since = np.zeros(len(CAUSES))
            request.tokens.append(now)
        for sequence in step.finished:
            del open_[sequence]
            if concurrency:
                heappush(due, at := now + _NETWORK + (seconds_late := delay(random)))
                delays[at] = seconds_late
        for request in arrivals(now):
            request.before_admission += shared * min(1, (now - request.sent) / (seconds + stall))
    for request in made:
        waited, stalled = request.before_admission, request.before_admission[CAUSES.index("stall")]
        request.ttft += _of(queue=waited.sum() - stalled, stall=stalled) if request.was_limited else waited
    return made


def rows_of(made, seed=0, gaps=True, own_times=False, tokens_per_chunk=1, **more):
    """The tokens of a step arrive spread over a millisecond, as real ones do."""
    random, rows = np.random.default_rng(seed), []
    for request in made:
        arrived = np.array(request.tokens) + random.uniform(0, 0.001, len(request.tokens)) - request.sent
        arrived += request.delay
        times = np.unique(np.append(arrived[::tokens_per_chunk], arrived[-1]))
        start, count = 1.7e9 + request.sent - request.delay, len(request.tokens)
        row = {"status": "ok", "warmup": 0, "send_delay": 0.0, "slot_wait": 0.0, "connect_time": 0.0, "buffered": 0}
        row |= {"due_time": start, "start_time": start, "end_time": start + times[-1], "ttft": times[0]}
        row |= {"latency": times[-1], "tpot": np.ptp(times) / (count - 1) if count > 1 else None}
        row |= {"prompt_tokens": request.sequence.prompt_tokens, "completion_tokens": count}
        if gaps:
            row |= {"inter_token_latencies": np.diff(times).astype("<f4").tobytes(), "output_events": len(times)}
            row["max_itl"] = np.diff(times).max(initial=0)
        if own_times:
            row["queue_time"] = max(0.0, request.admitted - request.sent - _NETWORK)
            row["prefill_time"] = request.tokens[0] - request.admitted
        rows.append(row | more)
    return rows


def record_of(made):
    """The engine's own fractions, for the slowest 5% of the TTFTs and of the gaps."""
    fractions = {}
    waits = {"ttft": [request.ttft for request in made], "itl": [gap for request in made for gap in request.gaps]}
    for name, causes in waits.items():
        seconds = np.sum(causes, axis=1)
        slow = np.array(causes)[seconds >= np.percentile(seconds, 95)].sum(axis=0)
        fractions[name] = dict(zip(CAUSES, (slow / slow.sum()).tolist(), strict=True))
    return fractions


def stall_the_client(rows, begin, seconds):
    """Whatever arrives while the client is stalled is stamped as it wakes."""
    for row in rows:
        times = (
            row["start_time"] + row["ttft"] + np.append(0, np.frombuffer(row["inter_token_latencies"], "<f4").cumsum())
        )
        times = np.where((begin < times) & (times < begin + seconds), begin + seconds, times) - row["start_time"]
        row |= {"ttft": times[0], "latency": times[-1], "end_time": row["start_time"] + times[-1]}
        row |= {"inter_token_latencies": np.diff(times).astype("<f4").tobytes(), "max_itl": np.diff(times).max()}


PROFILES = {"A": A.changed(max_sequences=256).profile, "G": G.profile}
PROFILES["Llama"] = Profile(  # Llama 3.1 8B on vLLM and a GPU
    step_ms=6.73, ms_per_sequence=0.0185, ms_per_context_token=0.000054, ms_per_prefill_token=0.0196
)


def _between(inputs, outputs, long=0.0):
    return lambda random: (8000 if random.random() < long else random.randint(*inputs), random.randint(*outputs))


class Scene(NamedTuple):
    """A load, with what is wrong. `streams` is the number in flight if nothing were; a closed loop has as many."""

    lengths: Callable
    streams: float
    is_closed: bool = False
    limits: dict = {}
    stalls: int = 0
    client_stalls: int = 0
    requests: int = 150


_USUAL, _SOME_LONG, _TALKATIVE = _between((50, 250), (40, 120)), _between((50, 250), (40, 120), 1 / 15), (200, 400)
_SLOTS, _CACHE = {"max_sequences": 12}, {"kv_tokens": 2500}
# Each with the wait that shows it, and the cause.
PLANTED = {
    "few slots": (Scene(_USUAL, 18, limits=_SLOTS), "ttft", "queue"),
    "few slots, closed loop": (Scene(_USUAL, 20, True, _SLOTS), "ttft", "queue"),
    "small cache": (Scene(_USUAL, 20, limits=_CACHE), "ttft", "queue"),
    "long prompts": (Scene(_between((2000, 8000), (10, 20)), 1, True, requests=60), "ttft", "prefill"),
    "some long prompts": (Scene(_SOME_LONG, 8, True), "itl", "other_prefill"),
    "large batch": (Scene(_between((10, 40), _TALKATIVE), 64, True, requests=100), "itl", "batch"),
    "outgrown cache": (Scene(_between((20, 60), _TALKATIVE), 24, True, _CACHE, requests=60), "itl", "preemption"),
    "stalls": (Scene(_USUAL, 6, stalls=3), "itl", "stall"),
    "stalled client": (Scene(_USUAL, 6, client_stalls=3), "itl", "client"),
}
HEALTHY = {"open loop": Scene(_USUAL, 8), "closed loop": Scene(_USUAL, 16, True)}
HEALTHY["one length"] = Scene(lambda _: (128, 64), 16, True)
PAIRS = {
    "few slots, some long prompts": Scene(_SOME_LONG, 8, limits={"max_sequences": 16}),
    "few slots, stalls": Scene(_USUAL, 10, limits=_SLOTS, stalls=2),
    "small cache, stalls": Scene(_USUAL, 11, limits=_CACHE, stalls=2),
    "some long prompts, stalls": Scene(_SOME_LONG, 5, stalls=2),
    "outgrown cache, long prompts": Scene(
        _between((500, 3000), _TALKATIVE), 16, True, {"kv_tokens": 16000}, requests=80
    ),
}


def play(scene, profile, seed, **seen):
    """Returns the run's data, and the requests with the engine's record. A stall is 200 steps long."""
    step = profile.step_ms / 1e3
    tokens = np.mean([scene.lengths(Random(index))[1] for index in range(100)])
    load = {"concurrency": scene.streams} if scene.is_closed else {"rate": scene.streams / (1.2 * step * tokens)}
    stalls = [(scene.requests * (index + 1) // (scene.stalls + 1), 200 * step) for index in range(scene.stalls)]
    made = serve(replace(profile, **scene.limits), scene.lengths, seed, scene.requests, stalls=stalls, **load)
    rows, blind = rows_of(made, seed, **seen), []
    for index in range(scene.client_stalls):
        begin = rows[len(rows) * (index + 1) // (scene.client_stalls + 1)]["start_time"]
        stall_the_client(rows, begin, 200 * step)
        blind.append((0, begin, 200 * step))
    return stored(rows, blind, **load), made


def planted_limit(scene):
    return next((("sequences" if "max" in name else "kv_cache", value) for name, value in scene.limits.items()), None)
