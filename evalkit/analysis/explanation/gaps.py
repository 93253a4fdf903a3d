"""Divides the gaps between tokens among their causes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...store.rows import StallRow
from ..causes import CAUSES
from ..rows import Mask
from ..values import Floats
from .costs import JITTER, PromptCost, StepCost, first_tokens_in, lengths_vary, lone_cost, shared_cost
from .streams import Indices, Streams

QUEUE, PREFILL, OTHER_PREFILL, BATCH, PREEMPTION, STALL, CLIENT, UNEXPLAINED = range(len(CAUSES))
SLACK = 2.5  # how many times its fitted cost a prompt may take
LONG = 3  # the ordinary steps from which a wait needs a cause of its own
LEAST_STALL = 0.1  # seconds
_LEAST_STEPS_MISSED = 1.5  # by a paused stream
_LEAST_STEPS_BESIDE = 20  # a waiting request, to show that it slows none
_BATCH = 8  # first tokens in one gap
_LEAST_COINCIDENCES, _NEARLY_ALWAYS = 5, 0.8  # the number and the fraction of odd steps that end with a first token


class Server(NamedTuple):
    """What is known of a server beside the rows. None is unknown."""

    preemptions: float | None = None
    cache_usage: float | None = None  # at its peak
    queue_time: float | None = None  # the mean
    has_unseen_sequences: bool = False  # other users', or the further choices of a request
    may_be_an_excerpt: bool = False  # of a log, which lacks the requests that came after its last
    is_rounded: bool = False  # the start times, so that streams seem out of step
    quickest: float = 0.0  # TTFT of the whole run


class Prompts:
    """When the server may have been reading each prompt: a few times its cost, up to the token that it gave."""

    def __init__(self, earliest: Floats, token_times: Floats, costs: Floats) -> None:
        opens = np.maximum(earliest, token_times - costs / JITTER)
        by_opening, by_token = np.argsort(opens), np.argsort(token_times)
        self._opens, self._opened = opens[by_opening], np.append(0, costs[by_opening].cumsum())
        self._earliest = earliest[by_token]
        self._tokens, self._done = token_times[by_token], np.append(0, costs[by_token].cumsum())

    def done_in(self, begins: Floats, ends: Floats) -> Floats:
        """Return the cost of the prompts that gave their token in each span."""
        return self._done_by(ends) - self._done_by(begins)

    def under_way(self, times: Floats) -> Floats:
        """Return the cost of the prompts that may have been in the midst of being read at each time."""
        opened: Floats = self._opened[np.searchsorted(self._opens, times)]
        return opened - self._done_by(times)

    def is_near(self, times: Floats, paces: Floats) -> Mask:
        """Return at which times the next prompt to end had come, and could be under way at these paces of reading."""
        if not len(self._tokens):
            return np.zeros(len(times), bool)
        following = np.searchsorted(self._tokens, times).clip(max=len(self._tokens) - 1)
        left, cost = self._tokens[following] - times, np.diff(self._done)[following]
        is_near: Mask = (self._earliest[following] <= times) & (left >= 0) & (left * paces <= SLACK * cost)
        return is_near

    def _done_by(self, times: Floats) -> Floats:
        return self._done[np.searchsorted(self._tokens, times)]


class Engine:
    """What a server's streams show of its engine: what steps and prompts cost, and which streams were paused."""

    def __init__(self, streams: Streams, stalls: Sequence[StallRow], server: Server) -> None:
        self.streams, self.server = streams, server
        self._stalls = [stall for stall in stalls if stall.seconds > streams.usual_gap]  # a shorter one hides no token
        self.occupancy = streams.occupancy
        self.steps = streams.witness[self._steps_missed(streams.witness) < _LEAST_STEPS_MISSED]
        self.step_cost = StepCost(streams, self.occupancy, self.steps)
        ordinary = self.step_cost.of(self.steps)
        self.step = float(np.median(ordinary)) / streams.tokens_per_gap if len(ordinary) else streams.step
        shared = shared_cost(streams, self.steps, ordinary, self.step_cost.jitter) if len(self.steps) else None
        self.is_shared_cost_known, self.lone_cost = shared is not None, lone_cost(streams, shared, server.quickest)
        self.cost: PromptCost = self.lone_cost if shared is None else shared
        prompts = [v[streams.answered] for v in (streams.unread_until, streams.first, self.most(streams.uncached))]
        self.prompts = Prompts(*prompts)
        self._slow_reading, self.is_serial = self._find_slow_reading(), self._serves_one_at_a_time()

        long = np.flatnonzero(streams.gaps > LONG * streams.usual_gap)
        went_on = self._steps_missed(long) - streams.silent_steps[streams.owners[long]] >= _LEAST_STEPS_MISSED
        long = long[went_on & ~streams.catches_up(long) & (server.preemptions != 0 and not server.is_rounded)]
        self.pauses = long[~self._is_read(long, streams.gaps[long] - self.step_cost.of(long))]
        if len(self.pauses):  # a preempted request is read again, with all that it had made
            resumed, tokens = streams.gap_ends[self.pauses], streams.tokens_before(self.pauses)
            paused = resumed - streams.gaps[self.pauses]
            self.prompts = Prompts(*map(np.append, prompts, (paused, resumed, self.most(tokens))))
            self.occupancy = streams.occupancy_without(self.pauses)

    def by_length(self, tokens: Floats) -> Floats:
        """Return the part of a lone first token's time that is seen to grow with its prompt."""
        return (self.lone_cost.of(tokens) - self.lone_cost.fixed) * lengths_vary(self.streams.uncached)

    def most(self, tokens: Floats) -> Floats:
        """Return the most that prompts are seen to cost. Behind a load balancer, most streams feel none of it."""
        return np.maximum(self.cost.of(tokens), self.by_length(tokens))

    def _find_slow_reading(self) -> float:
        """Return how long a prompt may take whatever its length, on an engine that now and then reads one slowly.

        That shows as long steps, too long for their prompts, which nearly always end with a first token.
        """
        streams, steps = self.streams, self.steps
        ends, ordinary = streams.gap_ends[steps] + streams.spread, self.step_cost.of(steps)
        excess, has_first = streams.gaps[steps] - ordinary, first_tokens_in(streams, steps)
        is_odd = (excess > ordinary) & ~self._is_read(steps, excess)
        is_odd &= streams.waiting_at(ends - streams.gaps[steps] / 2) + has_first > 0
        if (is_odd & has_first).sum() < _LEAST_COINCIDENCES:
            return 0.0
        is_telling = has_first[is_odd].mean() >= max(_NEARLY_ALWAYS, has_first.mean())
        return SLACK * float(np.percentile(excess[is_odd & has_first], 75)) if is_telling else 0.0

    def _serves_one_at_a_time(self) -> bool:
        """Return whether no two requests ever streamed together, and many steps beside a waiting one were ordinary.

        Such a server reads no prompt beside a stream, though its jitter may fall where one could have been read.
        """
        streams, steps = self.streams, self.steps
        if not streams.shows_steps or streams.most_streaming > 1:
            return False
        steps = steps[streams.waiting_at(streams.gap_ends[steps] - streams.gaps[steps] / 2) > 0]
        is_longer = streams.gaps[steps] > (1 + JITTER) * self.step_cost.of(steps)
        return len(steps) >= _LEAST_STEPS_BESIDE and bool(is_longer.mean() < _NEARLY_ALWAYS)

    def _is_read(self, gaps: Indices, excess: Floats) -> Mask:
        """Return in which gaps prompts can account for all that is beyond the ordinary.

        A step reads only the prompts that had come when it began, which those sent during a stall had not.
        """
        streams = self.streams
        ends = streams.gap_ends[gaps] + streams.spread
        begins = ends - streams.gaps[gaps]
        last_step = np.maximum(begins, ends - streams.step) if not streams.shows_steps else begins
        under_way = np.maximum(self.prompts.under_way(begins), self.prompts.under_way(last_step))
        is_read: Mask = excess <= SLACK * np.maximum(under_way, self.prompts.done_in(begins, ends))
        return is_read

    def _steps_missed(self, gaps: Indices) -> Floats:
        """Return how many events each of the other streams got within these gaps."""
        streams, missed = self.streams, np.zeros(len(gaps))
        long = np.flatnonzero(streams.gaps[gaps] > 1.5 * streams.usual_gap)
        ends, seconds, margin = streams.gap_ends[gaps[long]], streams.gaps[gaps[long]], streams.usual_gap / 2
        within = np.searchsorted(streams.token_times, ends - margin)
        within -= np.searchsorted(streams.token_times, ends - seconds + margin)
        missed[long] = within / np.maximum(self.occupancy.at(ends - seconds / 2)[0] - 1, 1)
        return missed

    def in_the_way(self, owners: Indices, begins: Floats, ends: Floats) -> Indices:
        """Return for each wait the other request whose prompt was the longest to be read in it, or -1 for none.

        Those are the prompts that ended in it; and if they cannot account for it, those that were next to end.
        """
        streams, longest, costs = self.streams, np.full(len(owners), -1), self.most(self.streams.uncached)
        order, times = streams.by_first_token, np.append(streams.first_times, np.inf)
        lows, highs = (np.searchsorted(times, moments + streams.spread) for moments in (begins, ends))
        for index, (owner, low, high) in enumerate(zip(owners, lows, highs, strict=True)):
            others = order[low:high][order[low:high] != owner]
            if not len(others) or SLACK * costs[others].sum() < ends[index] - begins[index] - streams.usual_gap:
                following = order[high : np.searchsorted(times, times[high] + streams.spread)]
                others = np.append(others, following[streams.sent[following] < ends[index]])
            if len(others):
                longest[index] = others[streams.uncached[others].argmax()]
        return longest

    def client_stall(self, owners: Indices, begins: Floats, ends: Floats) -> Floats:
        """Return for how long the client was stalled in each wait that ended with the stall, and so is not known."""
        seconds, streams = np.zeros(len(ends)), self.streams
        workers = np.nan_to_num(streams.rows["worker"])[owners] if self._stalls else seconds
        for worker in {stall.worker for stall in self._stalls}:
            spans = sorted((s.time - streams.origin, s.seconds) for s in self._stalls if s.worker == worker)
            began, lasted = np.array(spans).T
            latest = (np.searchsorted(began, ends) - 1).clip(0)
            overlap = np.minimum(ends, (began + lasted)[latest]) - np.maximum(begins, began[latest])
            ends_with_it = ends <= (began + lasted)[latest] + max(streams.usual_gap, LEAST_STALL / 5)
            seconds += np.where((workers == worker) & ends_with_it, overlap.clip(0), 0)
        return seconds

    def divide(self, gaps: Indices) -> Floats:
        """Return the seconds of these gaps, with a row for each cause."""
        streams, causes = self.streams, np.zeros((len(CAUSES), len(gaps)))
        seconds, ends, owners = streams.gaps[gaps].astype(float), streams.gap_ends[gaps], streams.owners[gaps]
        missed, silent, step = self._steps_missed(gaps), streams.silent_steps[owners], self.step_cost.of(gaps)
        ordinary = np.minimum(seconds, step * (1 + np.minimum(np.round(missed), silent)))
        excess = seconds - ordinary
        causes[CLIENT] = np.minimum(excess, self.client_stall(owners.astype(np.intp), ends - seconds, ends))
        excess -= causes[CLIENT]

        is_paused = np.isin(gaps, self.pauses)
        done = self.prompts.done_in(ends - seconds + streams.spread, ends + streams.spread)
        is_read = self._is_read(gaps, excess) | ((done > 0) & (excess <= self._slow_reading))
        # A prompt that is read in small chunks makes many steps a little longer.
        is_chunk = (self.step_cost.jitter * ordinary < excess) & (excess <= ordinary)
        is_read |= is_chunk & self.prompts.is_near(ends - seconds + streams.spread, excess / np.maximum(seconds, 1e-9))
        is_read &= not self.is_serial
        causes[OTHER_PREFILL] = np.where(is_paused, 0, np.where(is_read, excess, np.minimum(excess, done)))
        rest = excess - causes[OTHER_PREFILL]

        # With no other stream to show the steps, a silence may be steps that gave this one no event.
        is_alone = self.occupancy.at(ends - seconds / 2)[0] <= 1
        least_stall = np.maximum(LEAST_STALL, (LONG + 2 * silent * is_alone) * step)
        is_stall = (missed < _LEAST_STEPS_MISSED) & (rest > least_stall) & (not self.server.is_rounded)
        firsts = streams.first_times
        # An engine that pads a large batch of prompts can take many times their cost.
        is_stall &= np.searchsorted(firsts, ends) - np.searchsorted(firsts, ends - seconds + streams.spread) < _BATCH
        if self.server.may_be_an_excerpt:  # the prompts that it lacks would be like those that it has
            longest = streams.gaps[self.steps[first_tokens_in(streams, self.steps)]].max(initial=0)
            is_stall &= (ends - seconds < streams.sent.max()) | (rest > 2 * longest)
        cause = np.select([is_paused, rest <= 2 * JITTER * ordinary, is_stall], [PREEMPTION, BATCH, STALL], UNEXPLAINED)
        causes[BATCH] = ordinary
        causes[cause, np.arange(len(gaps))] += rest
        return causes
