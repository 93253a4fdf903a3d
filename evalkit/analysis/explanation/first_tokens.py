"""Divides the waits for first tokens among their causes, by what the engine was doing meanwhile."""

import numpy as np

from ..causes import CAUSES
from ..rows import Mask
from ..values import Floats
from .activity import IDLE, Activity
from .gaps import BATCH, CLIENT, LONG, OTHER_PREFILL, PREFILL, QUEUE, STALL, UNEXPLAINED, Engine
from .limits import Queueing, find_limit

_LATE = 1.5  # steps; a request that finds room waits only for the one that is under way
_STRAY = 0.1  # of a wait behind prompts, that may seem to be spare steps
_NEARLY_FULL = 0.9  # of the limit
_UNFELT = 0.1  # of a prompt's time, by the streams beside it


class FirstTokens:
    """Each request's wait for its first token. `causes` has a row of seconds for each cause.

    `queue_times` are the waits to be admitted, as a server would count them: those behind other prompts too.
    They are NaN for a long wait that nothing shows to be a queue. `in_further_steps` is the part of the prompts' time
    that went to the steps themselves, which larger chunks would save.
    """

    def __init__(self, engine: Engine) -> None:
        streams, activity = engine.streams, Activity(engine)
        sent, first, step = streams.sent, streams.first, engine.step
        queue_time, prefill_time = streams.rows["queue_time"], streams.rows["prefill_time"]
        self._engine, self.activity = engine, activity

        # A request was held if it took well beyond its time alone, while the engine had steps to spare.
        unread, lone = activity.unread(sent, first), engine.lone_cost.of(streams.uncached)
        is_held = streams.answered & (unread > LONG * step) & (first - sent > 1.5 * lone + LONG * step)
        # A wait that the server did not count was spent before it, as in a gateway, and shows no limit of its own.
        is_inside = ~(queue_time < unread / 2) & ~(queue_time + prefill_time < (first - sent) / 2)
        is_held &= is_inside
        self.queueing: Queueing | None = find_limit(engine, activity, is_held, is_inside)
        is_queued, admitted = self._infer_admission(is_held, unread)
        self.queue_times = np.where(is_queued | ~is_held | (self.queueing is not None), admitted - sent, np.nan)

        by_server = np.where(np.isnan(prefill_time), sent + queue_time, first - prefill_time).clip(sent, first)
        is_told = ~np.isnan(by_server)
        admitted = np.where(is_told, by_server, admitted)
        # vLLM's queue time begins only once the step that was under way has ended.
        joined = np.where(np.isnan(queue_time), sent, admitted - queue_time).clip(sent, admitted)
        least_unread = np.maximum(_LATE * step, _STRAY * (admitted - joined))
        is_queued |= ~np.isnan(queue_time) & (activity.unread(joined, admitted) > least_unread)
        self.queue_times = np.where(is_told, admitted - joined, self.queue_times)
        joined, admitted = (np.where(is_queued, times, sent) for times in (joined, admitted))

        causes = self.causes = np.zeros((len(CAUSES), len(streams)))
        causes[STALL] = activity.seconds(STALL, sent, first)
        causes[QUEUE] = admitted - joined - activity.seconds(STALL, joined, admitted)
        causes[OTHER_PREFILL] = activity.seconds(OTHER_PREFILL, sent, joined)
        causes[BATCH] = np.minimum(activity.seconds(BATCH, sent, joined), 2 * step)
        self._add_service(admitted, prefill_time, step)
        causes[UNEXPLAINED] = (first - sent - causes.sum(axis=0)).clip(0)
        self._add_client()

    def _infer_admission(self, is_held: Mask, unread: Floats) -> tuple[Mask, Floats]:
        """Return which requests waited for room, and when each was admitted, by the client's times alone."""
        engine, streams, limit = self._engine, self._engine.streams, self.queueing
        sent, step, was_late = streams.sent, engine.step, unread > _LATE * engine.step
        admitted = self.activity.reading_began(streams.first, engine.cost.of(streams.uncached))
        alone = (engine.lone_cost.of(streams.uncached) - 2 * step).clip(0)
        admitted = np.minimum(admitted, streams.first - alone).clip(sent, streams.first)
        if limit is None:
            server_agrees = (engine.server.queue_time or 0) * len(streams) > unread[is_held].sum() / 2
            return is_held & server_agrees, admitted
        sequences, tokens = engine.occupancy.at(sent + step)
        if limit.kind == "kv_cache":  # even a short wait was the cache's, if that had no room as the request came
            was_late |= admitted - sent > LONG * step
            return is_held | (was_late & (tokens + streams.context > _NEARLY_FULL * limit.value)), admitted
        # Behind many prompts, a request may get its slot long before its turn, and then the slot is not its cause.
        free = streams.free_slot_at
        lacked_a_slot = was_late | (admitted < free + _LATE * step) | (sequences + 1 >= _NEARLY_FULL * limit.value)
        return (free > sent + step) & lacked_a_slot, np.maximum(admitted, free)

    def _add_service(self, since: Floats, prefill_time: Floats, step: float) -> None:
        """Divide the time from `since` among the request's own prompt, those of others, and the steps' own part."""
        engine, activity, streams, causes = self._engine, self.activity, self._engine.streams, self.causes
        first, cost = streams.first, engine.cost.of(streams.uncached)
        # A delay that every prompt has, whatever its length, may be the network's, and stays unexplained.
        shared_fixed = engine.cost.fixed if engine.is_shared_cost_known else 0
        least = engine.server.quickest - engine.most(streams.uncached).min()
        delay = max(engine.lone_cost.fixed - shared_fixed, least) - 2 * step
        since = np.maximum(
            since, np.minimum(streams.sent + (delay if step else 0), first - np.nan_to_num(prefill_time))
        )
        read, idle = activity.seconds(OTHER_PREFILL, since, first), activity.seconds(IDLE, since, first)

        # Any first token takes the step under way and one of its own. Further steps were needed only for prompts.
        steps = activity.seconds(BATCH, since, first) - idle
        self.in_further_steps = (steps - 2 * step).clip(0)
        most, together = engine.most(streams.uncached), engine.prompts.done_in(since, first + streams.spread)
        its_prompt = np.maximum(read * most / np.maximum(together, most + 1e-9), np.minimum(read, cost))
        has_next = (streams.waiting_at(first + streams.spread) > 0) & (not engine.is_serial)
        its_prompt = np.where(has_next, np.minimum(its_prompt, 1.5 * cost), its_prompt)
        whole = read + self.in_further_steps
        causes[PREFILL] = np.fmin(its_prompt * whole / np.maximum(read, 1e-9), prefill_time)
        # Prompts that lengthen no step are read apart, as on a prefill server, and hold up no other.
        alone = np.fmax(engine.lone_cost.of(streams.uncached), prefill_time)
        is_apart = engine.is_shared_cost_known & (cost < _UNFELT * alone) & (cost < _UNFELT * step)
        has_company = has_next | (together > most + 1e-9)
        causes[OTHER_PREFILL] += np.where(has_company & ~is_apart, whole - causes[PREFILL], 0)
        causes[BATCH] += steps - self.in_further_steps

        # What is left of the server's prefill time, or of a time that grows with the prompt, is the prompt's too.
        left = (first - streams.sent - causes.sum(axis=0)).clip(0)
        by_length = engine.by_length(streams.uncached)
        served = causes[PREFILL] + causes[BATCH]
        told = prefill_time - served - causes[OTHER_PREFILL] - causes[STALL]
        apart = np.where(np.isnan(prefill_time), np.where(cost < _UNFELT * by_length, by_length - served, 0), told)
        causes[PREFILL] += (apart := apart.clip(0, left))
        causes[BATCH] += np.minimum(np.minimum(idle, 2 * step), left - apart)

    def _add_client(self) -> None:
        """Give the client the time for which it was stalled, out of all that was inferred for that request."""
        streams = self._engine.streams
        stalled = self._engine.client_stall(np.arange(len(streams)), streams.sent, streams.first)
        told = np.nan_to_num(streams.rows["queue_time"]) + np.nan_to_num(streams.rows["prefill_time"])
        waits = streams.first - streams.sent
        stalled = np.minimum(stalled, (waits - told).clip(0))
        self.causes *= 1 - stalled / np.maximum(waits, 1e-9)
        self.causes[CLIENT] = stalled
