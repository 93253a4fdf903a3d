"""A reply's calls get results, in a history that the server checks."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from evalkit import EvalkitError
from tests.support.processes import stored
from tests.support.scripted import says
from tests.support.sources import write_rows
from tests.support.tool_server import ToolCaller

APIS = ["openai", "openai_responses", "anthropic"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture
def tools():
    Path("tools.json").write_text(json.dumps(TOOLS))
    return "tools.json"


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("api", APIS)
def test_three_rounds(serve, perf, tools, api, width):
    server = serve(caller := ToolCaller(rounds=3, width=width))
    options = {"tool_result_tokens": 20, "tool_delay": "50ms"}
    (made,) = perf(server, api=api, prompt="Weather?", tools=tools, number=2, **options)
    assert (made.requests.ok, made.requests.failed) == (8, 0)
    sizes = [[len(result.split()) for result in results] for results in caller.results]
    assert sizes == [[20] * (rounds * width) for rounds in range(4)] * 2
    assert all(after.at - before.at >= 0.05 for before, after in pairwise(server.seen[:4]))
    rows = sorted(stored(), key=lambda row: (row["conversation"], row["turn"]))
    assert [row["tool_call_count"] for row in rows] == [width, width, width, 0] * 2
    assert made.conversations.turns == 4
    assert made.conversations.duration.count == 2


def test_a_model_that_never_stops_calling_is_stopped(serve, perf, tools):
    server = serve(ToolCaller(rounds=99))
    (made,) = perf(server, tools=tools, multi_turn=True, min_turns=2, tool_rounds=2, number=1)
    assert (made.requests.ok, made.requests.failed) == (6, 0)
    assert [seen.body["messages"][-1]["role"] for seen in server.seen] == ["user", "tool", "tool"] * 2


def test_without_a_conversation_a_call_ends_the_request(serve, perf, tools):
    (made,) = perf(serve(ToolCaller(rounds=3)), tools=tools, number=2)
    assert made.requests.sent == 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_tool_on_each_line_may_hold_a_unicode_line_separator(server, perf, line_end):
    tools = [{"type": "function", "function": {"name": name, "description": "one\u2028two"}} for name in "ab"]
    Path("tools.jsonl").write_bytes(line_end.join(json.dumps(tool, ensure_ascii=False) for tool in tools).encode())
    perf(server, tools="tools.jsonl", number=1)
    assert server.seen[0].body["tools"] == tools


def recorded():
    messages = [{"role": "user", "content": "Weather?"}]
    for number in range(3):
        call = {"id": f"old{number}", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{number} degrees"})
    return write_rows([{"messages": [*messages, {"role": "assistant", "content": "Cold."}], "tools": TOOLS}])


@pytest.mark.parametrize("api", APIS)
def test_real_calls_get_the_recorded_results(serve, perf, api):
    server = serve(caller := ToolCaller(rounds=3))
    (made,) = perf(server, api=api, dataset_path=recorded(), multi_turn=True, number=1)
    assert (made.requests.ok, made.requests.failed) == (4, 0)
    assert caller.results[-1] == ["0 degrees", "1 degrees", "2 degrees"]


def test_recorded_calls_stand_in_for_a_model_that_makes_none(serve, perf):
    server = serve(says("Hm."))
    perf(server, dataset_path=recorded(), multi_turn=True, number=1)
    _, call, result = server.seen[1].body["messages"]
    assert (call["content"], call["tool_calls"][0]["id"], result["tool_call_id"]) == ("Hm.", "old0", "old0")


def test_the_options_need_tools(server, perf):
    with pytest.raises(EvalkitError, match="--tool-delay needs tools"):
        perf(server, tool_delay=1)


def test_users_leave_in_later_rounds_too(serve, perf, tools):
    caller = ToolCaller(rounds=99)
    server = serve(lambda seen: replace(reply := caller(seen), steps=[0.15, *reply.steps]))
    (made,) = perf(server, tools=tools, tool_rounds=8, number=40, parallel=40, abandon="25%", abandon_after=0.02)
    assert made.requests.abandoned / made.requests.sent == pytest.approx(0.25, abs=0.08)
