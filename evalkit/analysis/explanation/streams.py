"""The requests that shared one server, as moments in time: when each was sent, gave each token, and ended."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...load.record import TOGETHER
from ..rows import Mask, Rows
from ..values import Floats

Indices = NDArray[np.intp]
MOST_GAPS = 4_000_000  # of requests that overlap; beyond them, they are read as if they had none
_IN_TURN = 2  # prompts under way at once, on average
COARSE = 3  # tokens in an event


def first_token_delays(rows: Rows) -> Floats:
    """Return the seconds until each request's first token was made, or NaN where neither side could tell."""
    thought_unseen = (rows["reasoning_tokens"] > 0) & (rows["time_to_answer"] == rows["ttft"])
    is_late = (rows["buffered"] == 1) | thought_unseen
    return np.where(is_late | np.isnan(rows["ttft"]), rows["queue_time"] + rows["prefill_time"], rows["ttft"])


class Occupancy:
    """How many sequences were streaming at any moment, and how many tokens they held.

    A sequence's tokens grow evenly with the engine's steps, or where no `step_ends` are known, with time.
    """

    def __init__(self, begins: Floats, ends: Floats, tokens: tuple[Floats, Floats], step_ends: Floats) -> None:
        self._step_ends, self._steps = step_ends, np.arange(len(step_ends), dtype=float)
        slopes = (tokens[1] - tokens[0]) / np.maximum(self._clock(ends) - self._clock(begins), 1e-3)
        order = np.argsort(times := np.concatenate([ends, begins]), kind="stable")

        def running_sum(values: Floats) -> Floats:
            return np.append(0, np.concatenate([-values, values])[order].cumsum())

        self.changes = times[order]
        self._count, self._slope = running_sum(np.ones(len(begins))), running_sum(slopes)
        self._offset = running_sum(tokens[0] - slopes * self._clock(begins))

    def _clock(self, times: Floats) -> Floats:
        return np.interp(times, self._step_ends, self._steps) if len(self._steps) else times

    def at(self, times: Floats) -> tuple[Floats, Floats]:
        """Return the number of sequences and their tokens."""
        places = np.searchsorted(self.changes, times, "right")
        return self._count[places], self._offset[places] + self._slope[places] * self._clock(times)

    def lasting(self, least_seconds: float) -> Floats:
        """Return a moment in each state that lasted. Within one step, an end and a first token come in any order."""
        lengths = np.diff(self.changes)
        return (self.changes[:-1] + lengths / 2)[lengths > least_seconds]


class Streams:
    """Requests to one server, in the order of sending. Times are seconds from the first.

    `first` is the end of a request that gave no token. The gaps of all are end to end, with their `owners`.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self.origin = rows, float(rows["start_time"].min())
        self.sent, delays = rows["start_time"] - self.origin, first_token_delays(rows)
        self.answered = ~np.isnan(delays)
        ended = np.where(np.isnan(rows["latency"]), rows["end_time"] - self.origin, self.sent + rows["latency"])
        self.ended = np.fmax(np.fmax(ended, self.sent + delays), self.sent)
        self.first = np.where(self.answered, self.sent + delays, self.ended)
        # The requests that gave a token, in the order of their first, and when that came.
        self.by_first_token = np.flatnonzero(self.answered)[np.argsort(self.first[self.answered], kind="stable")]
        self.first_times = self.first[self.by_first_token]
        self.context = np.nan_to_num(rows["prompt_tokens"], nan=1)
        self.uncached = np.maximum(self.context - np.nan_to_num(rows["cached_tokens"]), 1)
        self.made = np.nan_to_num(np.fmax(rows["completion_tokens"], rows["output_events"]), nan=1)
        self.owners, self.gaps, self.gap_ends = self._read_gaps()
        self.gap_counts = np.bincount(self.owners, minlength=len(rows))

    def _read_gaps(self) -> tuple[NDArray[np.int32], NDArray[np.float32], Floats]:
        counts, parts = self.rows.gap_counts(), [(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0))]
        for indices, gaps in self.rows.gap_chunks() if counts.sum() <= MOST_GAPS else ():
            sizes, elapsed = counts[indices], gaps.cumsum(dtype=float)
            before = np.append(0, elapsed)[sizes.cumsum() - sizes]
            # The gaps of several choices are stored end to end, and so outlast their request.
            spans = (self.ended - self.first)[indices]
            fit = (elapsed[sizes.cumsum() - 1] - before <= 1.05 * spans + 0.01) & self.answered[indices]
            ends, kept = elapsed + np.repeat(self.first[indices] - before, sizes), np.repeat(fit, sizes)
            parts.append((np.repeat(indices.astype(np.int32), sizes)[kept], gaps[kept], ends[kept]))
        owners, seconds, ends = map(np.concatenate, zip(*parts, strict=True))
        return owners, seconds, ends

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def usual_gap(self) -> float:
        """The median gap, or less if most steps read prompts. Without gaps, the quicker replies' time for a token."""
        gaps = self.gaps[:: 1 + len(self.gaps) // 50_000]
        if len(apart := gaps[gaps > TOGETHER]):
            return float(min(np.median(apart), 2 * np.percentile(apart, 15)))
        streamed = self.answered & (self.made > 1) & (self.ended > self.first)
        paces = (self.ended - self.first)[streamed] / (self.made[streamed] - 1)
        return float(np.percentile(paces, 25)) if len(paces) else 0.0

    @cached_property
    def tokens_per_gap(self) -> float:
        """How many tokens an event usually carries."""
        has_gaps = self.gap_counts > 0
        ratios = (self.made[has_gaps] - 1) / self.gap_counts[has_gaps]
        return max(1.0, float(np.percentile(ratios, 25))) if len(ratios) else 1.0

    @property
    def step(self) -> float:
        """The seconds of a usual step."""
        return self.usual_gap / self.tokens_per_gap

    @property
    def shows_steps(self) -> bool:
        """Whether there are gaps, and they are fine enough to tell one step from the next."""
        return bool(len(self.gaps)) and self.tokens_per_gap < COARSE

    @cached_property
    def silent_steps(self) -> Floats:
        """For each request, how many steps gave it no event, as a special token or half a character gives none."""
        silent: Floats = np.round((self.made - 1) / self.tokens_per_gap - self.gap_counts)
        return silent.clip(0)

    @property
    def spread(self) -> float:
        """How far apart the tokens of one step may arrive."""
        return self.step / 2

    @cached_property
    def token_times(self) -> Floats:
        """When every event after a first arrived, in order."""
        return np.sort(self.gap_ends)

    def waiting_at(self, times: Floats) -> Indices:
        """Return how many requests had been sent, and still had no token."""
        return np.searchsorted(np.sort(self.sent), times) - np.searchsorted(np.sort(self.first), times)

    @property
    def unread_until(self) -> Floats:
        """Until when each prompt cannot have been read: its sending, or about when the server says that it began."""
        # A first token without an event would make the server's time seem to begin later than it did.
        began = self.first - self.rows["prefill_time"] - (1 + self.silent_steps) * self.step
        until: Floats = np.fmax(self.sent, began)
        return until

    def being_read(self, times: Floats, otherwise: Floats | float = 0.0) -> Indices:
        """Return how many prompts were under way by the server's own times. One without any takes `otherwise`."""
        seconds = self.rows["prefill_time"]
        begins = (self.first - np.where(np.isnan(seconds), otherwise, seconds))[self.answered]
        return np.searchsorted(np.sort(begins), times) - np.searchsorted(self.first_times, times)

    def reading_at(self, times: Floats) -> Mask:
        """Return at which times the server's own times show it reading a prompt, if it reads them in turn."""
        reading = self.being_read(times)
        is_reading: Mask = (reading > 0) & (reading.sum() <= _IN_TURN * np.count_nonzero(reading))
        return is_reading

    def catches_up(self, gaps: Indices) -> Mask:
        """Return which gaps are followed by a burst. Its tokens were made in time, and held up on their way."""
        following = np.minimum(gaps + 1, len(self.gaps) - 1)
        is_burst: Mask = (self.owners[following] == self.owners[gaps]) & (self.gaps[following] < self.step / 10)
        return is_burst

    def tokens_before(self, gaps: Indices) -> Floats:
        """Return the tokens that a request held as each of these gaps began."""
        owners = self.owners[gaps]
        positions = gaps - (self.gap_counts.cumsum() - self.gap_counts)[owners]
        tokens: Floats = self.context[owners] + positions * (self.made[owners] - 1) / self.gap_counts[owners]
        return tokens

    @cached_property
    def occupancy(self) -> Occupancy:
        """What was streaming, with each request counted from its first token to its last."""
        return self.occupancy_without(np.empty(0, np.intp))

    def occupancy_without(self, pauses: Indices) -> Occupancy:
        """Return what was streaming, without the requests that were in one of these gaps."""
        streamed, tokens = np.flatnonzero(self.answered), self.tokens_before(pauses)
        owners, resumed = np.append(streamed, self.owners[pauses]), self.gap_ends[pauses]
        begins, ends = np.append(self.first[streamed], resumed), np.append(self.ended[streamed], resumed)
        ends[len(streamed) :] -= self.gaps[pauses]
        by_begin, by_end = np.lexsort((begins, owners)), np.lexsort((ends, owners))
        step_ends = self.gap_ends[self.witness]
        at_begin = np.append(self.context[streamed], tokens)
        at_end = np.append((self.context + self.made - 1)[streamed], tokens)
        return Occupancy(begins[by_begin], ends[by_end], (at_begin[by_begin], at_end[by_end]), step_ends)

    @cached_property
    def witness(self) -> Indices:
        """Gaps that cover each moment of streaming once: those of the oldest stream, which no engine preempts."""
        order = np.argsort(self.first, kind="stable")
        last_token = np.where(self.gap_counts > 0, self.ended, -np.inf)[order]
        takes_over = np.empty(len(self))
        takes_over[order] = np.append(-np.inf, np.maximum.accumulate(last_token)[:-1])
        chosen = np.flatnonzero(self.gap_ends - self.gaps / 2 > takes_over[self.owners])
        return chosen[np.argsort(self.gap_ends[chosen], kind="stable")]

    @cached_property
    def free_slot_at(self) -> Floats:
        """When each request could have had a slot, if there were only as many as ever streamed at once."""
        order = self.by_first_token
        freed = np.append(np.full(self.most_streaming, -np.inf), np.sort(self.ended[order]))[: len(order)]
        free: Floats = self.sent.copy()
        free[order] = np.clip(freed, self.sent[order], self.first[order])
        return free

    @cached_property
    def most_streaming(self) -> int:
        """The most requests that were between their first token and their last at once."""
        return int(self.occupancy.at(self.occupancy.lasting(self.spread))[0].max(initial=1))
