"""The time left that the progress line gives while a trace is replayed, in simulated time."""

from types import SimpleNamespace

import pytest

from evalkit.load.schedule import Load, Replay, Schedule
from evalkit.report import progress
from evalkit.store.rows import RequestRow

BURST_THEN_QUIET = [*(place / 100 for place in range(98)), 50.0, 100.0]


@pytest.fixture
def line_at(monkeypatch):
    def line(seconds, done, replay, *, cap=None, warmup=0, duration=None):
        lines, clock = [], SimpleNamespace(time=lambda: 0.0)
        monkeypatch.setattr(progress, "time", clock)
        number = replay.count * replay.laps - warmup
        schedule = Schedule(Load(cap, replay.rate, number, duration, warmup, times=replay), 0)
        list(schedule)  # as the feeder does, which tells it when measuring begins
        view = progress.Progress(SimpleNamespace(live=False, status=lines.append), schedule, "requests")
        clock.time = lambda: seconds
        for _ in range(done):
            view.add(RequestRow(status="ok"), SimpleNamespace(last=True))
        view.tick()
        return lines[-1]

    return line


@pytest.mark.parametrize("cap", [None, 8])
def test_it_is_the_time_until_the_last_arrival(line_at, cap):
    assert ", 1:30 left;" in line_at(10, 98, Replay(BURST_THEN_QUIET, 100), cap=cap)
    assert ", 0:40 left;" in line_at(10, 98, Replay(BURST_THEN_QUIET, 100, speed=2), cap=cap)
    assert ", 3:11 left;" in line_at(10, 98, Replay(BURST_THEN_QUIET, 100, laps=2), cap=cap)
    assert ", 0:40 left;" in line_at(60, 0, Replay(BURST_THEN_QUIET, 100), cap=cap, warmup=98)
    assert ", finishing;" in line_at(101, 99, Replay(BURST_THEN_QUIET, 100), cap=cap)


def test_a_backlog_behind_the_cap_makes_it_longer_but_not_beyond_the_duration(line_at):
    replay = Replay(BURST_THEN_QUIET, 100)
    assert ", 1:30 left;" in line_at(10, 50, replay, cap=1)
    assert ", 3:10 left;" in line_at(10, 5, replay, cap=1)
    assert ", 1:50 left;" in line_at(10, 5, replay, cap=1, duration=120)


def test_a_trace_whose_warm_up_leaves_one_request(line_at):
    assert ", finishing;" in line_at(101, 0, Replay(BURST_THEN_QUIET, 100), warmup=99)
