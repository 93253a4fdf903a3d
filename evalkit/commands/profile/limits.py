"""An engine's limits, from waves: requests that are all sent at once, and are long enough to all run together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.rows import Mask
from ...analysis.values import Floats
from ...prediction.server_profile import Extent
from .chunk_times import ONE_STEP, ChunkTimes

_LEAST_IDLE = 4  # chunks that the oldest stream gets while another waits, before that shows a limit
_EARLY = 8  # streams, among which one is chosen to count steps by
_MOST_READING = 1.25  # times a prompt's fair part of the steps that read a wave; any more were spent waiting
_CLEAR_ROOM = 1.25  # times a prompt's tokens; if that many were free and it still waited, room was kept for replies
_LEAST_RESERVED = 0.2  # less may be only the unused ends of blocks
_FULL, _AS_FULL = 0.9, 0.96  # fractions of a limit


def _chunks_between(oldest: Floats, begins: Floats, ends: Floats) -> Floats:
    return 1.0 * (np.searchsorted(oldest, ends) - np.searchsorted(oldest, begins))


def _pauses(streams: ChunkTimes) -> list[Mask]:
    """Return for each stream which of its gaps were pauses, in which a steady stream went on.

    Chunks that were only held up on their way come in a burst afterwards, and a stream that was preempted has none.
    """
    steady, pauses = max(streams.times[:_EARLY], key=len), []
    together = ONE_STEP * float(np.median(np.diff(steady))) if len(steady) > 1 else 0.0
    for times in streams.times:  # once it has ended, the oldest that is left takes its place
        steady = np.append(steady, times[times > steady[-1]])
    steady = steady[np.diff(steady, prepend=-np.inf) > together]
    for times in streams.times:
        is_long = _chunks_between(steady, times[:-1], times[1:]) > 2 * _LEAST_IDLE
        burst = np.searchsorted(times, times[1:] + together) - np.arange(1, len(times))
        pauses.append(is_long & (burst < _LEAST_IDLE))
    return pauses


def extent(streams: ChunkTimes) -> Extent:
    """Return the most sequences and tokens that the engine was seen to hold, and the longest request."""
    changes = []
    for times, paused, prompt, each in zip(
        streams.times, _pauses(streams), streams.prompt, streams.tokens_per_gap, strict=True
    ):
        runs_on = np.append(~paused, False)  # after each chunk
        held = runs_on * (prompt + each * np.arange(len(times)))
        # Leaving a little early, a stream never overlaps the one that takes its place.
        changes.append([times - streams.spread * ~runs_on, np.diff(runs_on * 1, prepend=0), np.diff(held, prepend=0)])
    at, sequences, tokens = np.concatenate(changes, axis=1)
    most = [round(amounts[np.argsort(at, kind="stable")].cumsum().max()) for amounts in (sequences, tokens)]
    return Extent(most[0], most[1], int((streams.prompt + streams.output).max()))


class Wave(NamedTuple):
    """What an engine made of a wave, before the first of its requests ended."""

    sent: int
    admitted: int
    is_held: bool  # others waited, while it had steps to spare
    preempts: bool
    most_sequences: int  # that it ran, also later
    most_tokens: int  # that it held
    tokens_then: int  # that it held when it stopped admitting
    whole_tokens: int  # of the admitted, with their whole replies
    next_request: tuple[int, int]  # its prompt's tokens, and those with its reply's
    read_tokens: float  # of the admitted, after the first
    reading_chunks: float  # that the first one got meanwhile
    reading_steps: float

    @classmethod
    def of(cls, streams: ChunkTimes) -> "Wave":
        first, oldest, first_end = streams.first, streams.times[0], streams.ended.min()
        count = int(np.searchsorted(first, first_end + streams.spread, "right"))
        # A special token gets no chunk, so a stream that lacks none counts the steps as soon as there is one.
        if exact := int(np.argmax(streams.tokens_per_gap[:_EARLY] == 1)):
            oldest = np.append(oldest[oldest < first[exact] - streams.spread], streams.times[exact])
        between = _chunks_between(oldest, first[: count - 1] + streams.spread, first[1:count] + streams.spread)
        # For the same reason a first chunk may come some steps after its prompt was read.
        read = streams.new_tokens[1:count]
        reading = np.minimum(between, np.ceil(_MOST_READING * between.sum() * read / max(1, read.sum())))
        is_held = False
        if count < len(streams):
            since = max(first[count - 1], streams.sent[count:].min() + first[0] - streams.sent[0])
            idle = _chunks_between(oldest, np.array(since), np.array(first_end))
            is_held = bool(idle >= _LEAST_IDLE + 2 * between.max(initial=0))
        whole, following = streams.prompt + streams.output, min(count, len(streams) - 1)
        made = np.array([np.searchsorted(times, first[count - 1], "right") for times in streams.times[:count]])
        most = extent(streams)
        return cls(
            sent=len(streams),
            admitted=count,
            is_held=is_held,
            preempts=any(paused.any() for paused in _pauses(streams)),
            most_sequences=most.sequences,
            most_tokens=most.kv_tokens,
            tokens_then=int(streams.prompt[:count].sum() + made @ streams.tokens_per_gap[:count]),
            whole_tokens=int(whole[:count].sum()),
            next_request=(int(streams.prompt[following]), int(whole[following])),
            read_tokens=float(read.sum()),
            reading_chunks=float(reading.sum()),
            reading_steps=float(reading.sum() * streams.tokens_per_gap[exact]),
        )

    def needs(self, reserved: float) -> float:
        """Return the room that admitting one more would have taken, with this fraction of the replies to come."""
        prompt, whole = self.next_request
        return (1 - reserved) * (self.tokens_then + prompt) + reserved * (self.whole_tokens + whole)

    @property
    def chunk(self) -> float | None:
        """The tokens of a step that read prompts, if it had enough such steps to tell."""
        return self.read_tokens / self.reading_steps + self.admitted / 2 if self.reading_chunks >= _LEAST_IDLE else None


class Limits(NamedTuple):
    """The limits that were reached. None is one that was not."""

    max_sequences: int | None = None
    kv_tokens: int | None = None
    reserves_output: float = 0.0
    kv_doubt: int = 0  # how far `kv_tokens` may be off


def limits_of(waves: Sequence[Wave]) -> Limits:
    """Return the limits that explain these waves.

    Only a cache makes an engine preempt, or hold requests back while fewer run than it has been seen to take.
    """
    most = max((wave.admitted for wave in waves), default=0)
    short = [wave for wave in waves if wave.is_held and (wave.sent <= most or wave.admitted < _FULL * most)]
    seen = max((wave.most_tokens for wave in waves), default=0)
    # What looked like a full cache was none if another wave held more.
    short = [wave for wave in short if wave.needs(1) >= _AS_FULL * seen]
    kv_tokens, reserves, doubt = None, 0.0, 0
    if any(wave.preempts and wave.most_tokens >= _AS_FULL * seen for wave in waves):
        kv_tokens, reserves = seen, _part_reserved(short, seen)
    elif short:
        # It had room for all that it admitted, and for no more.
        low = max(wave.whole_tokens for wave in short)
        high = round(min(wave.needs(1) for wave in short))
        kv_tokens = max((low + high) // 2, seen)
        doubt = abs(high - low) // 2
        reserves = float(any(wave.tokens_then + _CLEAR_ROOM * wave.next_request[0] <= seen for wave in short))
    room = _FULL * (kv_tokens or np.inf)
    at_most = [wave for wave in waves if wave.is_held and most == wave.admitted >= _FULL * wave.most_sequences]
    return Limits(most if any(wave.needs(reserves) < room for wave in at_most) else None, kv_tokens, reserves, doubt)


def _part_reserved(held: Sequence[Wave], kv_tokens: int) -> float:
    """Return the least fraction of the replies to come that must have had room kept, for these waves to be held."""
    parts = ((kv_tokens - wave.needs(0)) / max(1, wave.needs(1) - wave.needs(0)) for wave in held)
    part = min(1.0, max(parts, default=0))
    return round(part, 2) if part >= _LEAST_RESERVED else 0.0
