"""What a server did in stretches of a run, counted from the tokens that arrived, and how long that took."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.values import Floats
from .chunk_times import ChunkTimes

SIZES = (8, 16, 32, 64, 128, 256, 512)  # in tokens: where the price of reading a prompt may change
BATCHES = (2, 3, 4, 8, 16, 32, 64, 128, 256, 512)  # and where that of a sequence may
_MOST_STRETCHES, _LEAST_GAPS = 12, 4


class Work(NamedTuple):
    """One stretch of time, and all that an engine's costs say it took so long for."""

    seconds: float
    steps: float
    sequences: float  # this and the next are summed over the steps
    context_tokens: float
    prefill_tokens: float = 0.0
    prefill_pairs: float = 0.0
    prompts: float = 0.0
    delayed: float = 0.0  # the requests whose way to the engine is part of the stretch
    delayed_tokens: float = 0.0
    sequences_up_to: Floats = np.zeros(len(BATCHES))  # for each of `BATCHES`, those among a step's first so many
    # For each of `SIZES`: the tokens among a step's first so many, and the pairs of prompts with fewer new tokens.
    tokens_up_to: Floats = np.zeros(len(SIZES))
    pairs_below: Floats = np.zeros(len(SIZES))


class Way(NamedTuple):
    """All of an engine that decides how it divides work into steps."""

    prefill_chunk: int
    prefill_first: bool
    cached_template_tokens: int

    @classmethod
    def of(cls, engine: Profile) -> "Way":
        return cls(engine.prefill_chunk, engine.prefill_first, engine.cached_template_tokens)


def lone_first_token(ttft: float, prompt: float, way: Way, cached: float = 0) -> Work:
    """Return the work up to the first token of a request that had the server to itself."""
    read, pairs = _reading(np.array(prompt), np.array(cached), way)
    steps = float(np.ceil(read / way.prefill_chunk))
    by_size = np.full(len(BATCHES), steps), np.minimum(read, steps * np.array(SIZES)), pairs * (read < SIZES)
    return Work(ttft, steps, steps, steps * prompt, float(read), float(pairs), 1, 1, prompt, *by_size)


def _reading(prompt: Floats, cached: Floats, way: Way) -> tuple[Floats, Floats]:
    read = np.maximum(1, prompt - np.maximum(cached, way.cached_template_tokens))
    return read, read * (prompt - read / 2)


def _gaps(streams: ChunkTimes) -> Floats:
    """Return the beginning, end, steps and delayed tokens of gaps that cover all the time in which the engine worked.

    They are those of whichever stream is the oldest, since none preempts that. Where none streams, a gap leads up to
    a first token, and its steps are given as 0.
    """
    parts, covered = [], -np.inf
    for times, steps, sent, prompt in zip(
        streams.times, streams.tokens_in_gaps, streams.sent, streams.prompt, strict=True
    ):
        if times[0] > covered + streams.spread:
            parts.append(np.array([[max(sent, covered), times[0], 0, prompt * (sent > covered)]]).T)
            covered = times[0]
        gaps = np.array([times[:-1], times[1:], steps, np.zeros(len(steps))])
        parts.append(gaps[:, gaps[:2].mean(axis=0) > covered])
        covered = times[-1] if parts[-1].size else covered
    return np.concatenate(parts, axis=1)


@lru_cache(maxsize=1024)  # a fit tries each way on each load again and again
def stretches(streams: ChunkTimes, way: Way) -> list[Work]:
    """Return a run's work, in stretches that end where no prompt is half read.

    A stream gets a token from every step, so its own count the steps, and the others' tokens tell the batch.
    """
    begins, ends, steps, delayed = _gaps(streams)

    def in_each_gap(times: Floats, amounts: Floats) -> Floats:
        order = np.argsort(times)
        so_far = np.append(0, amounts[order].cumsum())
        before, after = (np.searchsorted(times[order], edges + streams.spread) for edges in (begins, ends))
        within: Floats = so_far[after] - so_far[before]
        return within

    tokens = [np.append(1, later) for later in streams.tokens_in_gaps]
    held = [made * (prompt + made.cumsum() - made) for made, prompt in zip(tokens, streams.prompt, strict=True)]
    chunks, first = np.concatenate(streams.times), streams.first
    batch = [in_each_gap(chunks, np.concatenate(amounts)) for amounts in (tokens, held)]
    reading = _reading(streams.prompt, streams.cached, way)
    read, pairs, prompts = (in_each_gap(first, amounts) for amounts in (*reading, np.ones(len(streams))))
    readings = in_each_gap(first, (np.diff(first, prepend=-np.inf) > streams.spread).astype(float))
    readings = np.maximum(readings, read / way.prefill_chunk)
    steps = steps + np.ceil(readings) * (way.prefill_first | (steps == 0))  # no stream counts those
    by_size = (
        np.minimum(batch[0], np.outer(BATCHES, steps)),
        np.minimum(read, np.outer(SIZES, readings)),
        np.array([in_each_gap(first, reading[1] * (reading[0] < size)) for size in SIZES]),
    )
    waiting = np.searchsorted(np.sort(streams.sent), ends) - np.searchsorted(first, ends - streams.spread)
    totals = np.array([ends - begins, steps, *batch, read, pairs, prompts, delayed > 0, delayed])
    least, starts = max(_LEAST_GAPS, len(steps) // _MOST_STRETCHES), [0]
    for index in np.flatnonzero(waiting[:-least] == 0).tolist():
        if index + 1 >= starts[-1] + least:
            starts.append(index + 1)
    sums, *sized = (np.add.reduceat(amounts, starts, axis=1).T for amounts in (totals, *by_size))
    works = (Work(*whole, *parts) for whole, *parts in zip(sums.tolist(), *sized, strict=True))
    return [work for work in works if work.seconds > 0]
