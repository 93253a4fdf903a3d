"""When a worker sends each request, on a clock that only the test moves."""

import heapq
import pickle
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from evalkit.load import pacer
from evalkit.load.conversation import NextTurn
from evalkit.load.messages import Begin, Expired, Job, Started
from evalkit.load.record import Failure, Record
from evalkit.load.retries import USUAL_RETRIES
from evalkit.plugin import Request, Target, Turn
from evalkit_plugins.apis.openai import OpenAI

EVENTS = 16  # in each reply, evenly spread


class Exchange(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


class Worker:
    """A pacer with its loop, and a server that takes `seconds` for every request."""

    def __init__(self, monkeypatch, seconds=1.0, **plan):
        self.now, self.seconds, self.reports, self._timers, self._order = 0.0, seconds, [], [], count()
        monkeypatch.setattr(pacer, "perf_counter", lambda: self.now)
        monkeypatch.setattr(pacer, "asyncio", SimpleNamespace(get_running_loop=lambda: self))
        monkeypatch.setattr(pacer, "Exchange", self._exchange)
        usual = {"slots": None, "duration": None, "ramp_up": 0.0, "staggered": False, "cooldown": 0, "retries": 0}
        self.pacer = pacer.Pacer(Begin(None, {}, None, 0, **usual | plan), OpenAI(), [None], None, self.reports.append)

    def answer(self, record):
        """Every request succeeds, unless a test replaces this."""

    def call_later(self, delay, function, *arguments):
        timer = SimpleNamespace(call=lambda: function(*arguments))
        timer.cancel = lambda: setattr(timer, "call", lambda: None)
        heapq.heappush(self._timers, (self.now + delay, next(self._order), timer))
        return timer

    def call_soon(self, function):
        return self.call_later(0, function)

    def _exchange(self, api, network, request, record, origin, finished):
        record.written, record.ended = self.now, self.now + self.seconds
        self.answer(record)
        made = Exchange(record=record, freed=record.ended, headers={}, start_overtime=lambda _: None)
        times = [self.seconds * (event + 1) / EVENTS for event in range(EVENTS)]
        made.output_times = lambda: [at for at in times if at <= self.now - record.written + 1e-9]
        made.start = lambda _: self.call_later(self.seconds, finished, made)
        return made

    def run(self, dues, script=None, until=60):
        """Returns the records, in the order of sending."""
        for index, due in enumerate(dues):
            self.pacer.add(Job(index, Request("/"), 0, False, due, script))
        self.pacer.go(0.0)
        while self.now < until:
            self.now, _, timer = heapq.heappop(self._timers)
            timer.call()
        return sorted((report for report in self.reports if type(report) is Record), key=lambda made: made.written)


def sent_at(records):
    return pytest.approx([record.written for record in records], abs=0.011)


def test_an_open_loop_keeps_its_schedule_however_slow_the_server_is(monkeypatch):
    dues = [index / 7 for index in range(100)]
    assert sent_at(Worker(monkeypatch, seconds=30).run(dues)) == dues


def test_a_closed_loop_sends_as_each_slot_is_freed(monkeypatch):
    assert sent_at(Worker(monkeypatch, slots=2).run([None] * 5)) == [0, 0, 1, 1, 2]


def test_a_wait_for_a_slot_is_kept_apart_from_the_due_time(monkeypatch):
    records = Worker(monkeypatch, slots=1).run([0.0, 0.25, 0.5])
    assert [record.due for record in records] == [0, 0.25, 0.5]
    assert [record.slot_wait for record in records] == pytest.approx([0, 0.75, 1.5])


def test_the_first_request_goes_alone_and_slots_open_in_step_with_the_next_reply(monkeypatch):
    opened = [1 + (1 + quarter / 4 * (EVENTS - 1)) / EVENTS for quarter in (1, 2, 3)]
    assert sent_at(Worker(monkeypatch, slots=4, staggered=True).run([None] * 5)) == [0, 1, *opened]


def test_a_cool_down_follows_the_duration_and_is_not_measured(monkeypatch):
    records = Worker(monkeypatch, slots=2, duration=1.5, cooldown=2).run([None] * 100)
    assert sent_at(records) == [0, 0, 1, 1, 2, 2]
    assert [record.warmup for record in records] == [False] * 4 + [True] * 2


def test_a_ramp_opens_slots_evenly_and_is_not_measured(monkeypatch):
    records = Worker(monkeypatch, seconds=10, slots=4, ramp_up=8.0).run([None] * 5)
    assert sent_at(records) == [0, 2, 4, 6, 10]
    assert [record.warmup for record in records] == [True, True, True, True, False]


def test_a_duration_ends_the_sending_and_lets_requests_finish(monkeypatch):
    worker = Worker(monkeypatch, slots=1, duration=2.5)
    assert sent_at(worker.run([None] * 100)) == [0, 1, 2]
    assert worker.reports[-1] == Expired()


def test_retries_outlast_a_minutes_rate_limit(monkeypatch):
    worker, admitted = Worker(monkeypatch, seconds=0.01, slots=8, retries=USUAL_RETRIES), []

    def twenty_a_minute(record):
        if sum(worker.now - at < 60 for at in admitted) < 20:
            admitted.append(worker.now)
        else:
            record.failure, record.http_status = Failure("http", "Too many requests this minute."), 429

    worker.answer = twenty_a_minute
    records = worker.run([None] * 100, until=600)
    assert [record.failure for record in records if record.last] == [None] * 100


class UntilThreeReplies:
    """A conversation whose length is not planned."""

    planned, may_continue, replies = [Turn("first")], True, 0

    def next_turn(self, reply):
        self.replies += 1
        turn = Turn(f"after {self.replies}", think_time=2.0)
        return NextTurn(turn, turn) if self.replies < 3 else None


def test_a_conversation_is_asked_for_each_turn_and_holds_its_slot_through_its_pauses(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(UntilThreeReplies=UntilThreeReplies))  # for pickle
    worker = Worker(monkeypatch, slots=1)
    records = worker.run([None] * 2, pickle.dumps((UntilThreeReplies(), Target("", "m"), None)))
    assert sent_at(records) == [0, 3, 6, 7, 10, 13]
    assert [record.last for record in records[:3]] == [False, False, True]
    told = [pickle.loads(report.sent)[0] for report in worker.reports if type(report) is Started and report.sent]
    assert [turn.new.prompt for turn in told[:2]] == ["after 1", "after 2"]
