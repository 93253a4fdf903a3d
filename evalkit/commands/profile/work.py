"""What a server did in stretches of a run, counted from the tokens that arrived, and how long that took."""

from typing import NamedTuple

import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.values import Floats
from .streams import Streams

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
    prefill_steps: float = 0.0
    delayed: float = 0.0  # the requests whose way to the engine is part of the stretch
    delayed_tokens: float = 0.0


def lone_first_token(ttft: float, prompt: float, engine: Profile) -> Work:
    """Return the work up to the first token of a request that had the server to itself."""
    read, pairs = _reading(np.array(prompt), engine)
    steps = float(np.ceil(read / engine.prefill_chunk))
    return Work(ttft, steps, steps, steps * prompt, float(read), float(pairs), 1, steps, 1, prompt)


def _reading(prompt: Floats, engine: Profile) -> tuple[Floats, Floats]:
    read = np.maximum(1, prompt - engine.cached_template_tokens)
    return read, read * (prompt - read / 2)


def _gaps(streams: Streams) -> Floats:
    """Return the beginning, end, steps and delayed tokens of gaps that cover all the time in which the engine worked.

    They are those of whichever stream is the oldest, since none preempts that. Where none streams, a gap leads up to
    a first token, and its steps are given as 0.
    """
    parts, covered = [], -np.inf
    for times, steps, sent, prompt in zip(
        streams.times, streams.tokens_per_gap, streams.sent, streams.prompt, strict=True
    ):
        if times[0] > covered + streams.spread:
            parts.append(np.array([[max(sent, covered), times[0], 0, prompt * (sent > covered)]]).T)
            covered = times[0]
        gaps = np.array([times[:-1], times[1:], np.full(len(times) - 1, steps), np.zeros(len(times) - 1)])
        parts.append(gaps[:, gaps[:2].mean(axis=0) > covered])
        covered = times[-1] if parts[-1].size else covered
    return np.concatenate(parts, axis=1)


def stretches(streams: Streams, engine: Profile) -> list[Work]:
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

    tokens = [np.append(1, np.full(len(t) - 1, n)) for t, n in zip(streams.times, streams.tokens_per_gap, strict=True)]
    held = [made * (prompt + made.cumsum() - made) for made, prompt in zip(tokens, streams.prompt, strict=True)]
    chunks, first = np.concatenate(streams.times), streams.first
    batch = [in_each_gap(chunks, np.concatenate(amounts)) for amounts in (tokens, held)]
    read, pairs, prompts = (
        in_each_gap(first, amounts) for amounts in (*_reading(streams.prompt, engine), np.ones(len(streams)))
    )
    readings = in_each_gap(first, (np.diff(first, prepend=-np.inf) > streams.spread).astype(float))
    readings = np.maximum(readings, read / engine.prefill_chunk)
    steps = steps + np.ceil(readings) * (engine.prefill_first | (steps == 0))  # no stream counts those
    waiting = np.searchsorted(np.sort(streams.sent), ends) - np.searchsorted(first, ends - streams.spread)
    totals = np.array([ends - begins, steps, *batch, read, pairs, prompts, readings, delayed > 0, delayed])
    least, starts = max(_LEAST_GAPS, len(steps) // _MOST_STRETCHES), [0]
    for index in np.flatnonzero(waiting[:-least] == 0).tolist():
        if index + 1 >= starts[-1] + least:
            starts.append(index + 1)
    return [Work(*sums) for sums in np.add.reduceat(totals, starts, axis=1).T.tolist() if sums[0] > 0]
