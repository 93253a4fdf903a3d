"""A request's timers, on a transport that holds its bytes back as the readers do."""

import asyncio
from time import perf_counter
from types import SimpleNamespace

import pytest

from evalkit.load import exchange
from evalkit.load.messages import Network
from evalkit.load.record import Record
from evalkit.plugin import Target, Turn
from evalkit_plugins.apis.openai import OpenAI

FINISH = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'


def test_a_finished_reply_that_stays_open_is_closed_though_a_timeout_check_parsed_its_finish(monkeypatch):
    monkeypatch.setattr(exchange, "_FINISH_GRACE", 0.01)
    api, record, held = OpenAI(), Record(0, False, 0.0, 0.0), [FINISH]

    async def play():
        request, done = api.request(Turn("hi"), Target("", "m")), asyncio.Event()
        under_way = exchange.Exchange(api, Network((), "direct"), request, record, 0.0, lambda _: done.set())

        def catch_up():
            if held:
                under_way.body([held.pop()], [perf_counter()], 0.0)

        under_way.start(SimpleNamespace(send=lambda *_: SimpleNamespace(catch_up=catch_up, abort=lambda: None)))
        under_way.written(perf_counter(), False)
        under_way.head(200, {"content-type": "text/event-stream"}, perf_counter())
        under_way.start_overtime(600)
        await asyncio.wait_for(done.wait(), 10)

    asyncio.run(play())
    assert (record.failure, record.choices[0].text) == (None, "a")


@pytest.mark.parametrize(("latency", "grace"), [(0.1, 0.015), (2, 0.04), (60, 0.25)])
def test_a_body_left_open_after_the_end_marker_holds_its_slot_for_a_small_part_of_the_reply(latency, grace):
    api, waits = OpenAI(), []
    request = api.request(Turn("hi"), Target("", "m"))
    under_way = exchange.Exchange(api, Network((), "direct"), request, Record(0, False, 0.0, 0.0), 0.0, print)
    under_way._set_timer = lambda seconds, _: waits.append(seconds)
    under_way.written(0.0, False)
    under_way.head(200, {"content-type": "text/event-stream"}, 0.0)
    under_way.body([FINISH, b"data: [DONE]\n\n"], [latency, latency], 0.0)
    assert waits == [pytest.approx(grace)]
