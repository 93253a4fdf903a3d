"""Paces one run inside a worker. Times here are seconds into the run."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from operator import sub
from time import perf_counter, process_time

from ..plugin import Api, Request
from .conversation import Dialogue
from .exchange import Exchange
from .messages import Begin, Expired, Job, Pulse, Report, Stall, Started, Stopped
from .record import TOGETHER, Record
from .room import Room
from .transports import Transport
from .transports.reader import Reader

_STEPS_TO_FIRST_TOKEN = 2  # the rest of the step in which a request arrives, and the one that reads its prompt

_PULSE_SECONDS = 0.25
# Every request is visited within a round of seconds, a few at a time, so that sending is not delayed. A visit parses a
# stream early, which costs as much as some forty chunks, so a round is longer when there are many.
_SHORTEST_ROUND, _LONGEST_ROUND, _VISITS_A_SECOND = 1.0, 4.0, 64
_MAX_GAPS = 500  # in one pulse

_NOTABLE_STALL = 0.004  # seconds: just under the shortest stall that `client_bound` takes as harmful
_SENDS_PER_SLICE = 16  # between slices the sockets are read, before newer packets overwrite the timestamps
_AFTER_REFUSAL = 0.1  # a slot waits this long after a failed connect, or it would use up the run's requests at once
_MIN_OVERTIME = 30.0  # the minimum seconds for which keep-alives may hold a request past the run's duration


def _deliveries(times: Sequence[float]) -> list[float]:
    """Return the times at which output arrived. Events that came together count once."""
    return [*times[:1], *(later for earlier, later in pairwise(times) if later - earlier >= TOGETHER)]


class Stagger:
    """Spreads the first requests of a closed loop evenly over one reply.

    Slots that start together stay in lock step, and all their prompts reach the server at once. A server that batches
    keeps them apart by a number of its steps, and not by a time, since its steps grow longer as it fills. So the first
    request goes alone, and shows how many deliveries a reply has, whatever a chunk holds and wherever the model stops.
    The other slots then open in step with the deliveries of the next reply.
    """

    def __init__(self) -> None:
        self._replies = self._gaps = self._tokens = 0  # totals of the replies that have ended
        self._streaming_seconds = self._seconds = self._began = 0.0
        self._followed: Exchange | None = None
        self._gaps_followed = 0  # in the replies that were followed before it
        self._steps = 0.0  # the server's steps since the first followed reply began, as far as is known
        self._known = (0.0, 0.0)  # the latest step whose end was seen, and when that was
        self._unanswered: deque[tuple[Exchange, float]] = deque()  # each with the steps at its sending

    def sent(self, exchange: Exchange) -> None:
        if self._replies and self._followed is None:
            self._followed = exchange
        elif self._replies:
            self._unanswered.append((exchange, self._steps))

    def ended(self, exchange: Exchange) -> None:
        times, record = _deliveries(exchange.output_times()), exchange.record
        gaps = max(0, len(times) - 1)
        if not self._replies:
            self._began = record.ended
        self._replies += 1
        self._seconds += record.ended - record.due
        if gaps:
            self._gaps += gaps
            self._tokens += max(gaps, record.usage.get("completion", 0) - 1)
            self._streaming_seconds += times[-1] - times[0]
        if exchange is self._followed:
            self._followed, self._gaps_followed = None, self._gaps_followed + gaps
        self._unanswered = deque(entry for entry in self._unanswered if entry[0] is not exchange)

    def fraction(self, now: float, slots: int) -> float:
        """Return the fraction of the slots that should be open."""
        if not self._replies:
            return 0.0
        if self._gaps:
            steps_per_gap = round(self._tokens / self._gaps)
            self._count_steps(now, steps_per_gap)
            progress = self._steps / (steps_per_gap * self._gaps / self._replies)
        else:  # replies come whole, so only their time tells how far one has come
            progress = (now - self._began) / max(self._seconds / self._replies, 1e-6)
        return max(progress, (self._replies - 1) / slots)  # the reply that is followed may hang

    def _count_steps(self, now: float, steps_per_gap: int) -> None:
        """Count the steps by the followed reply's deliveries. Between two of those, the first tokens of the new
        requests mark steps too, and time tells the rest: but not while a prompt is being read, which takes longer."""
        followed = self._followed
        if not (followed and (times := _deliveries(followed.output_times()))):
            return
        delivered = steps_per_gap * (self._gaps_followed + len(times) - 1)
        marks = [self._known, (delivered, (followed.record.written or 0.0) + times[-1])]
        while self._unanswered and len(first := self._unanswered[0][0].output_times()):
            exchange, sent_at = self._unanswered.popleft()
            marks.append((math.floor(sent_at) + _STEPS_TO_FIRST_TOKEN, (exchange.record.written or 0.0) + first[0]))
        steps, at = self._known = max(marks)
        if not self._unanswered:
            steps += (now - at) / (self._streaming_seconds / self._tokens)
        self._steps = min(steps, delivered + steps_per_gap - 0.01)


class Pulses:
    """Sends the main process live statistics of the requests in flight. Nothing stored comes from these."""

    def __init__(self, tell: Callable[[Pulse], None]) -> None:
        self._tell = tell
        # The number of events counted for each choice, with the least recently visited request first.
        self._seen: dict[Exchange, dict[int, int]] = {}
        self._ttfts: list[float] = []
        self._gaps: list[float] = []
        self._events = 0
        self._told = self._visited = 0.0

    def began(self, exchange: Exchange) -> None:
        self._seen[exchange] = {}

    def ended(self, exchange: Exchange) -> None:
        self._take(exchange, self._seen.pop(exchange))

    def beat(self, now: float) -> None:
        seconds = min(max(_SHORTEST_ROUND, len(self._seen) / _VISITS_A_SECOND), _LONGEST_ROUND)
        due = math.ceil(len(self._seen) * max(0.0, now - self._visited) / seconds)
        self._visited = now
        for exchange in list(islice(self._seen, due)):
            exchange.catch_up()  # which may end it
            if (seen := self._seen.pop(exchange, None)) is not None:
                self._seen[exchange] = seen
                self._take(exchange, seen)
        if now - self._told >= _PULSE_SECONDS:
            gaps = self._gaps[:: len(self._gaps) // _MAX_GAPS + 1]
            longest = max(self._gaps, default=None)
            self._tell(Pulse(now - self._told, len(self._seen), self._events, self._ttfts, gaps, longest))
            self._ttfts, self._gaps, self._events, self._told = [], [], 0, now

    def _take(self, exchange: Exchange, seen: dict[int, int]) -> None:
        if not exchange.record.streamed:
            return
        for choice, times in exchange.reply.output_times().items():
            if len(times) > (before := seen.get(choice, 0)):
                if not seen:
                    self._ttfts.append(times[0])
                new = times[max(0, before - 1) :]
                self._gaps += map(sub, new[1:], new)
                self._events += len(times) - before
                seen[choice] = len(times)


class Pacer:
    """Sends each job when it is due and a slot is free, and reports what becomes of it.

    To run in simulated time, a subclass brings its own loop, `_clock` and `_make_exchange`.
    """

    _heartbeat, _slow_heartbeat = 0.01, 0.05

    def __init__(
        self,
        plan: Begin,
        api: Api,
        transports: Sequence[Transport],
        reader: Reader | None,
        tell: Callable[[Report], None],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._plan, self._api, self._transports, self._tell = plan, api, transports, tell
        self._reader_stalls = reader.stalls if reader else lambda: None
        self._loop = loop or asyncio.get_running_loop()
        self._jobs: deque[Job] = deque()
        self._in_flight: dict[Exchange, Dialogue] = {}
        self._free: deque[float] = deque()  # the time at which each free slot became free
        self._unopened = plan.slots or 0
        self._stagger = Stagger() if plan.staggered else None  # until every slot is open
        self._cooldown = plan.cooldown
        self._origin = self._cpu = self._stalled_until = 0.0
        self._deadline = self._measured_from = float("inf")
        self._running = self._expired = self._overtime = False
        self._overtime_seconds = max(_MIN_OVERTIME, plan.duration or 0)
        self._wake: asyncio.Handle | None = None
        self._pulses = Pulses(tell) if plan.pulses else None
        self._room, self._answered = Room(), 0
        self._held: list[Exchange] = []  # they have ended, and wait for another's reply to learn what follows

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        if len(self._jobs) == 1:
            self._send_due()

    def go(self, origin: float) -> None:
        self._origin, self._cpu, self._running = origin, process_time(), True
        self._open_slots(0.0)
        self._beat(origin)
        self._send_due()

    def drain(self) -> None:
        self._deadline, self._cooldown = 0.0, 0

    def stop(self) -> Stopped:
        was_running, self._running = self._running, False
        for exchange in list(self._in_flight):
            exchange.cancel()
        for exchange in self._held:  # stored, but not as its question's last
            exchange.record.last = False
            self._tell(exchange.record)
        self._held.clear()
        if was_running:
            self._report_stalls(self._reader_stalls() or ())
        elapsed = self._now()
        return Stopped((process_time() - self._cpu) / elapsed if was_running and elapsed > 0.5 else None)

    def _clock(self) -> float:
        return perf_counter()

    def _now(self) -> float:
        return self._clock() - self._origin

    def _beat(self, expected: float) -> None:
        if not self._running:
            return
        now = self._clock()
        stalls = self._reader_stalls()
        # With no reader's thread, this loop reads the sockets itself, so its timer's lateness measures the stall.
        self._report_stalls([(expected, now - expected)] if stalls is None else stalls)
        pause = self._heartbeat if stalls is None or self._unopened else self._slow_heartbeat
        self._loop.call_later(pause, self._beat, now + pause)
        if self._unopened:
            self._open_slots(max(0.0, now - self._origin))
            self._send_due()
        if self._pulses:
            self._pulses.beat(now - self._origin)
        if now - self._origin < self._deadline:
            return
        if not self._overtime:
            self._overtime = True
            for exchange in list(self._in_flight):
                exchange.start_overtime(self._overtime_seconds)
        if not (self._in_flight or self._expired):
            self._expired = True
            self._tell(Expired())

    def _report_stalls(self, stalls: Sequence[tuple[float, float]]) -> None:
        """Report each period only once, however many sockets it held up."""
        for began, seconds in stalls:
            ended, began = began + seconds, max(began, self._stalled_until, self._origin)
            if ended - began > _NOTABLE_STALL:
                self._stalled_until = ended
                self._tell(Stall(began - self._origin, ended - began))

    def _open_slots(self, now: float) -> None:
        """Open concurrency slots: over the ramp-up, staggered, or all at once."""
        plan, slots, fraction = self._plan, self._plan.slots or 0, 1.0
        if plan.ramp_up:
            fraction = now / plan.ramp_up
        elif self._stagger:
            fraction = self._stagger.fraction(now, slots)
        while self._unopened and slots - self._unopened <= fraction * slots:
            self._unopened -= 1
            self._free.append(now)
        if not self._unopened:
            self._stagger = None

    def _send_due(self) -> None:
        if self._wake:
            self._wake.cancel()
            self._wake = None
        for _ in range(_SENDS_PER_SLICE):
            if not (self._running and self._jobs and (self._free or self._plan.slots is None)):
                return
            free_at = self._free[0] if self._free else 0.0
            job = self._jobs[0]
            due = free_at if job.due is None else job.due
            ready = max(due, free_at)
            if self._expired or (ready >= self._deadline and not self._is_cooldown(job, due)):
                return
            if (wait := ready - self._now()) > 0:
                # Timers are good to a millisecond, and may fire early; the schedule itself is absolute.
                self._wake = self._loop.call_later(max(wait, 0.001), self._send_due)
                return
            self._jobs.popleft()
            if self._free:
                self._free.popleft()
            self._send(job, due, slot_wait=ready - due)
        self._wake = self._loop.call_soon(self._send_due)

    def _is_cooldown(self, job: Job, due: float) -> bool:
        """Return whether a job goes out after the deadline, unmeasured, to keep the load on."""
        if job.due is None:
            return self._cooldown > 0
        return job.warmup and due >= self._deadline > 0

    def _send(self, job: Job, due: float, slot_wait: float) -> None:
        plan, is_late = self._plan, due >= self._deadline
        warmup = job.warmup or due < plan.ramp_up or is_late
        self._cooldown -= is_late
        if not warmup:
            self._measured_from = min(self._measured_from, due)
            if deadline := (plan.duration and due + plan.duration) if job.due is None else job.deadline:
                self._deadline = min(self._deadline, deadline)
        self._exchange(Dialogue(self._api, job, warmup, plan.retries, self._room), due, slot_wait)

    def _exchange(self, dialogue: Dialogue, due: float, slot_wait: float = 0.0) -> None:
        job, turn, attempt = dialogue.job, dialogue.turn, dialogue.attempt
        warmup = dialogue.warmup and not (turn and due >= self._measured_from)
        self._tell(Started(job.id, warmup, due, turn, attempt, dialogue.sent, dialogue.agent))
        record = Record(
            job.id, warmup, due, ended=due, slot_wait=slot_wait, turn=turn, attempt=attempt, agent=dialogue.agent
        )
        exchange = self._make_exchange(dialogue.request, record)
        self._in_flight[exchange] = dialogue
        if self._stagger:
            self._stagger.sent(exchange)
        if self._pulses:
            self._pulses.began(exchange)
        exchange.start(self._transports[job.replica])
        if self._overtime:
            exchange.start_overtime(self._overtime_seconds)
        if dialogue.abandon_after is not None:
            exchange.abandon_in(dialogue.abandon_after)

    def _make_exchange(self, request: Request, record: Record) -> Exchange:
        return Exchange(self._api, self._plan.network, request, record, self._origin, self._finished)

    def _send_next(self, dialogue: Dialogue, due: float) -> None:
        if not self._running or self._expired or due >= self._deadline:
            return
        if (wait := due - self._now()) > 0:
            self._loop.call_later(max(wait, 0.001), self._send_next, dialogue, due)
        else:
            self._exchange(dialogue, due)

    def _finished(self, exchange: Exchange) -> None:
        if self._in_flight[exchange].must_wait(exchange.record):
            self._held.append(exchange)
            return
        self._follow_up(exchange)
        while self._held and not self._in_flight[self._held[0]].must_wait(self._held[0].record):
            self._held[0].freed = self._now()
            self._follow_up(self._held.pop(0))

    def _follow_up(self, exchange: Exchange) -> None:
        record = exchange.record
        dialogue = self._in_flight.pop(exchange)
        self._answered += record.failure is None
        following = dialogue.advance(record, self._answered)
        self._tell(record)
        if self._stagger:
            self._stagger.ended(exchange)
        for sender, wait in following:
            self._send_next(sender, exchange.freed + wait)
        if record.last and self._plan.slots is not None:
            refused = record.failure is not None and record.failure.kind == "connect"
            self._free.append(exchange.freed + (_AFTER_REFUSAL if refused else 0.0))
            self._send_due()
        if self._pulses:  # last, since the next request must not wait for it
            self._pulses.ended(exchange)
