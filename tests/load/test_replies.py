"""Every scripted reply: on a real socket, and with exact stamps at any split."""

import asyncio
import itertools
import re
from dataclasses import replace
from random import Random
from time import perf_counter

import msgspec
import pytest

from evalkit.analysis.measure import measure
from evalkit.load import oneshot
from evalkit.load.exchange import Exchange
from evalkit.load.framing import Lines
from evalkit.load.messages import Network
from evalkit.load.record import Record
from evalkit.load.recorder import Recorder
from evalkit.load.transports import lost
from evalkit.plugin import Target, Turn
from evalkit_plugins.apis.openai import OpenAI
from tests.support.processes import gaps
from tests.support.replies import CASES

_LOOP = asyncio.new_event_loop()
TIMES = {"ttft", "time_to_answer", "latency", "tpot", "gaps"}
# The replies in which a transport has a part: their statuses, encodings, sizes and endings.
OF_THE_TRANSPORT = [
    *("role_first_usage_late", "after_the_end_marker", "two_megabyte_event", "gzip", "deflate"),
    *("crlf", "bare_cr", "last_event_without_its_blank_line", "cut_after_the_finish_reason", "not_streamed"),
    *("ends_cleanly_but_early", "ends_in_mid_event", "line_drops", "whole_cut", "empty_body", "web_page"),
    *("unasked_compression", "rate_limited", "stream_under_a_500", "redirect"),
]


def row_of(record, request, count=lambda _: None):
    row = msgspec.structs.asdict(measure(record, request, count))
    first = record.choices[0] if record.choices else None
    more = {"gaps": gaps(row), "output": first and first.text, "calls": first and first.tool_calls}
    more["reasoning"] = first and first.reasoning
    error = record.failure and record.failure.message
    return row | more | {"error": error, "http_status": record.http_status, "response_id": record.response_id}


def request_of(case):
    api = OpenAI.build(case.options)
    return api, api.request(Turn("hi", max_tokens=case.cap), Target("", "m"))


def stamped(case, split=lambda data: [data], together=1):
    async def play():
        api, request = request_of(case)
        record, now = Record(0, False, 0.0, 0.0), perf_counter()
        exchange = Exchange(api, Network((), "direct"), request, record, now, lambda _: None)
        exchange.written(now, False)
        headers = {"content-type": case.reply.content_type} | {k.lower(): v for k, v in case.reply.headers.items()}
        exchange.head(case.reply.status, headers, now)
        pieces, times = [], []
        for step in case.reply.steps:
            if isinstance(step, bytes):
                pieces += split(step)
                times += [now] * (len(pieces) - len(times))
            else:
                now += step
        for start in range(0, len(pieces), together):
            exchange.body(pieces[start : start + together], times[start : start + together], 0.0)
        exchange.closed(now, lost(True) if case.reply.framing == "cut" else None)
        return row_of(record, request, case.count)

    return _LOOP.run_until_complete(play())


def check(row, expected):
    for column, want in expected.items():
        if column == "error":
            assert want in row[column]
        else:
            assert row[column] == (pytest.approx(want, abs=1e-6) if column in TIMES else want), column


@pytest.mark.parametrize("name", CASES)
def test_the_row_is_right_however_many_events_are_parsed_together(name):
    def by_event(data):
        return list(filter(None, re.split(rb"(?<=\n\n)", data)))

    for together in (1, 2, 3, 99):
        check(stamped(CASES[name], by_event, together), CASES[name].row)


@pytest.mark.parametrize("name", CASES)
def test_the_row_is_the_same_however_the_bytes_are_split(name):
    whole, random = stamped(CASES[name]), Random(name)
    whole.pop("inter_token_latencies")

    def anywhere(data):
        count = min(len(data) - 1, random.choice([1, 3, 20, 5000]))
        cuts = [0, *sorted(random.sample(range(1, len(data)), count)), len(data)]
        return [data[start:end] for start, end in itertools.pairwise(cuts)]

    for _ in range(25):
        check(stamped(CASES[name], anywhere), {k: v for k, v in whole.items() if k != "error" or v})


@pytest.mark.parametrize(
    ("transport", "name"),
    [*(("native", name) for name in CASES), *itertools.product(["python", "aiohttp"], OF_THE_TRANSPORT)],
    indirect=["transport"],
)
def test_on_a_socket(name, transport, serve):
    case = CASES[name]
    steps = [step if isinstance(step, bytes) else 0.01 if step < 2 else 1.0 for step in case.reply.steps]
    server = serve(replace(case.reply, steps=steps))
    api, request = request_of(case)
    row = row_of(oneshot.send(api, Network((server.url,), transport), server.url, request), request, case.count)
    timed = {"buffered", "mean_itl", "max_itl", *TIMES}  # the waits are shortened here
    expected = {column: want for column, want in case.row.items() if column not in timed}
    check(row, expected | {column: None for column in ("ttft", "latency") if case.row.get(column, 0) is None})
    assert len(server.seen) == 1


def test_json_lines_are_framed_at_any_split():
    data = b'{"a": 1}\r\n\n{"b": 2}\n{"c": 3}'
    for cut in range(1, len(data)):
        events = []
        lines = Lines(lambda line, _, events=events: events.append(line), Recorder(Record(0, False, 0, 0)))
        lines.feed(data[:cut])
        lines.feed(data[cut:])
        lines.flush()
        assert events == [b'{"a": 1}', b'{"b": 2}', b'{"c": 3}']
