"""What an engine was doing at each moment: reading prompts, taking ordinary steps, or nothing."""

import numpy as np

from ..causes import CAUSES
from ..values import Floats
from .costs import first_tokens_in
from .gaps import BATCH, LEAST_STALL, OTHER_PREFILL, SLACK, STALL, Engine

# Two more rows beside the causes: the whole of a step that read a prompt, and the ordinary part of one that read none.
READING, IDLE = len(CAUSES), len(CAUSES) + 1
_LEAST_READ, _LEAST_FELT = 0.1, 0.07  # of a step: that one of them read a prompt, and that prompts lengthen them at all
_LEAST_HELD_BY_A_STALL = 3  # requests, where no stream saw it
_MOST_OVERLAP = 2.0  # the prompts' costs over the time that they had, if they were read one after another


class Activity:
    """Spans of time that do not overlap, each with its seconds by cause.

    They are the gaps of the oldest stream. Where there is none, they follow from first tokens and the prompts' costs.
    """

    def __init__(self, engine: Engine) -> None:
        begins, ends, amounts = _witnessed(engine)
        more = _unwitnessed(engine, begins, ends)
        begins, ends, amounts = np.append(begins, more[0]), np.append(ends, more[1]), np.hstack([amounts, more[2]])
        order = np.argsort(ends, kind="stable")
        self.ends, lengths = ends[order], (ends - begins)[order]
        self.begins = np.maximum(begins[order], np.append(-np.inf, self.ends[:-1]))
        self.amounts = amounts[:, order] * ((self.ends - self.begins) / np.maximum(lengths, 1e-9))
        self._edges = np.append(-1, np.column_stack([self.begins, self.ends]))

    def seconds(self, row: int, begins: Floats, ends: Floats) -> Floats:
        """Return the seconds of one kind within each span."""
        so_far: Floats = np.repeat(np.append(0, self.amounts[row].cumsum()), 2)[:-1]
        return np.interp(ends, self._edges, so_far) - np.interp(begins, self._edges, so_far)

    def unread(self, begins: Floats, ends: Floats) -> Floats:
        """Return the seconds of each span in which the engine could have read a prompt, and read none."""
        return ends - begins - self.seconds(READING, begins, ends) - self.seconds(STALL, begins, ends)

    def reading_began(self, first: Floats, costs: Floats) -> Floats:
        """Return when the step began that read the start of each prompt, going back by its cost from its token."""
        if not len(self.ends):
            return first
        read = self.amounts[OTHER_PREFILL].cumsum()
        last = np.searchsorted((self.begins + self.ends) / 2, first).clip(1) - 1
        begun = np.minimum(np.searchsorted(read, read[last] - 0.8 * costs, "right"), last)
        unbroken_since = np.maximum.accumulate(np.where(self.amounts[READING] > 0, 0, np.arange(len(read)) + 1))
        began: Floats = self.begins[np.maximum(begun, np.minimum(unbroken_since[last], last))]
        return began


def _witnessed(engine: Engine) -> tuple[Floats, Floats, Floats]:
    streams, steps = engine.streams, engine.steps
    causes, seconds = engine.divide(steps), streams.gaps[steps].astype(float)
    is_reading = causes[OTHER_PREFILL] > np.where(first_tokens_in(streams, steps), 0, _LEAST_READ * seconds)
    told = streams.reading_at(streams.gap_ends[steps] - seconds / 2)
    if told.any() and np.median((seconds / engine.step_cost.of(steps))[told]) > 1 + _LEAST_FELT:
        is_reading |= told
    idle = np.where(is_reading, 0, causes[BATCH])
    amounts = np.vstack([causes, is_reading * (seconds - causes[STALL]), idle])
    kept = (causes[STALL] > 0) | streams.shows_steps
    ends = streams.gap_ends[steps][kept]
    return ends - seconds[kept], ends, amounts[:, kept]


def _unwitnessed(engine: Engine, step_begins: Floats, step_ends: Floats) -> tuple[Floats, Floats, Floats]:
    """Return two spans for each first token that no step shows: the reading of its prompt, and the time before that."""
    streams, step = engine.streams, engine.step
    order = streams.by_first_token
    first, sent, tokens = streams.first[order], streams.sent[order], streams.uncached[order]
    if not len(starts := np.flatnonzero(np.diff(first, prepend=-np.inf) > streams.spread / 2)):
        return np.empty(0), np.empty(0), np.empty((IDLE + 1, 0))
    ends = np.maximum.reduceat(first, starts)
    last_step = np.searchsorted(step_begins, ends - streams.spread)
    seen_until = np.append(-np.inf, step_ends)[last_step]
    oldest = np.minimum.accumulate(sent[::-1])[::-1][starts]
    begins = np.maximum(np.maximum(oldest, seen_until), np.append(-np.inf, ends[:-1]))
    lengths = np.where(seen_until >= ends - streams.spread, 0, ends - begins)

    lone, shared = engine.lone_cost, engine.cost
    by_length = np.add.reduceat(np.maximum(lone.of(tokens) - lone.fixed, shared.of(tokens) - shared.fixed), starts)
    costs = by_length + max(lone.fixed, shared.fixed)
    costs = np.fmax(costs, np.fmax.reduceat(streams.rows["prefill_time"][order], starts))
    # A step may also have begun the next prompt.
    read = np.where(lengths <= SLACK * costs + step, lengths, costs)
    if by_length[lengths > 0].sum() > _MOST_OVERLAP * lengths.sum():
        read = np.zeros(len(read))
    before = lengths - read
    is_streaming = engine.occupancy.at(begins + before / 2)[0] > 0
    held = streams.waiting_at(begins + before)
    is_stall = ~is_streaming & (held >= _LEAST_HELD_BY_A_STALL) & (read > 0)
    is_stall &= before > np.maximum(LEAST_STALL, 2 * SLACK * (costs + step))
    # Only gaps show that nothing streamed, and a log may begin with requests under way that it lacks.
    is_stall &= streams.shows_steps and not engine.server.is_rounded
    is_stall[0] &= not engine.server.may_be_an_excerpt

    amounts = np.zeros((IDLE + 1, 2, len(ends)))
    amounts[[BATCH, IDLE], 0], amounts[STALL, 0] = before * is_streaming, before * is_stall
    amounts[[OTHER_PREFILL, READING], 1] = read
    kept = np.append(before, read) > 0
    middles = begins + before
    return np.append(begins, middles)[kept], np.append(middles, ends)[kept], amounts.reshape(len(amounts), -1)[:, kept]
