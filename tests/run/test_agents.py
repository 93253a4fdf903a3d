"""Recorded and made-up agents, held against what the server saw."""

from itertools import pairwise, takewhile
from operator import eq

import pytest

from evalkit import EvalkitError
from tests.support import agents
from tests.support.processes import run, served, stored
from tests.support.scripted import error, faithful

QUICKLY = {"max_idle": 3, "speed": 20}


def by_cap(server):
    return {seen.body["max_tokens"]: seen for seen in server.seen}


def common_length(one, other):
    return len(list(takewhile(bool, map(eq, one, other))))


def test_order_overlap_pauses_and_lengths_are_the_recordings(serve, perf):
    server = serve(lambda seen: faithful(seen, wait=0.2))
    (made,) = perf(server, dataset_path=agents.write(agents.recording()), **QUICKLY)
    seen = by_cap(server)
    assert [len(seen[cap].prompt.split()) for cap in range(1, 9)] == [133, 165, 117, 133, 117, 133, 181, 149]
    for before, after, pause in [
        (1, 2, 2),
        (2, 3, 0),
        (2, 5, 0),
        (3, 4, 1),
        (5, 6, 1),
        (4, 7, 0),
        (6, 7, 0),
        (7, 8, 3),
    ]:
        assert seen[after].at - seen[before].at >= 0.2 + pause / 20
    assert seen[3].at < seen[5].finished
    assert seen[5].at < seen[3].finished
    rows = {row["max_tokens"]: row for row in stored()}
    assert [rows[cap]["sub_agent"] for cap in range(1, 9)] == [None, None, "a", "a", "b", "b", None, None]
    joined = max(rows[4]["end_time"], rows[6]["end_time"])
    assert rows[7]["due_time"] - joined == pytest.approx(3 / 20, abs=0.05)
    assert rows[3]["due_time"] - rows[2]["end_time"] == pytest.approx(0, abs=0.05)
    assert made.conversations.duration.max == pytest.approx(seen[8].finished - seen[1].at, abs=0.2)
    assert "1 of 1 conversations ended" in " ".join(run("show").stdout.split())


def test_a_sub_agent_whose_t_is_its_start_keeps_its_delay(server, perf):
    recording = agents.recording()
    recording["requests"][2]["t"], recording["requests"][3]["t"] = 4, 5
    perf(server, dataset_path=agents.write(recording), **QUICKLY)
    rows = {row["max_tokens"]: row for row in stored()}
    assert rows[5]["due_time"] - rows[3]["due_time"] == pytest.approx(1 / 20, abs=0.001)


def test_equal_ids_are_equal_text_within_one_replay_only(server, perf):
    for name in "ab":
        agents.write(agents.recording(name), f"traces/{name}.json")
    perf(server, dataset_path="traces", number=3, max_idle=0, session_header="X-Session")
    sessions = {}
    for seen in server.seen:
        sessions.setdefault(seen.headers["x-session"], {})[seen.body["max_tokens"]] = seen.prompt.split()
    assert [len(own) for own in sessions.values()] == [8, 8, 8]
    for own in sessions.values():
        pairs = [(1, 2), (2, 7), (7, 8), (3, 4), (3, 5)]
        assert [common_length(own[a], own[b]) // 16 for a, b in pairs] == [8, 10, 8, 7, 0]
    assert len({tuple(own[1][:8]) for own in sessions.values()}) == 3


def test_a_failed_sub_agent_lets_its_sibling_end_and_stops_the_parent(serve, perf):
    server = serve(lambda seen: error(500, "no") if seen.body["max_tokens"] == 3 else faithful(seen))
    (made,) = perf(server, dataset_path=agents.write(agents.recording()), max_idle=0, number=2)
    assert sorted(seen.body["max_tokens"] for seen in server.seen) == sorted([1, 2, 3, 5, 6] * 2)
    assert made.conversations.duration is None


def test_the_duration_ends_a_run_among_sub_agents(serve, perf):
    server = serve(lambda seen: faithful(seen, wait=0.6 if seen.body["max_tokens"] in (3, 5) else 0))
    (made,) = perf(server, dataset_path=agents.write(agents.recording()), max_idle=0, duration=0.4, warmup_num=0)
    assert made.status == "complete"
    assert sorted(row["max_tokens"] for row in stored("status = 'ok'")) == [1, 2, 3, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in": "many"}, r"requests\[2\].requests\[1\].*'in' is not a whole number"),
        ({"hash_ids": 3}, r"requests\[2\].requests\[1\].hash_ids is not a list"),
        ({"think_time": "long"}, r"requests\[2\].requests\[1\].think_time is not a number"),
        ({"in": 20}, "block_size is too large"),
    ],
)
def test_a_fault_is_named_before_any_load(server, perf, change, message):
    agents.write(agents.recording(), "traces/a.json")
    recording = agents.recording()
    recording["requests"][2]["requests"][1] |= change
    agents.write(recording, "traces/b.json")
    with pytest.raises(EvalkitError, match=f"b.json.*{message}"):
        perf(server, dataset_path="traces")
    assert not server.seen


def test_the_scenario_has_a_shared_prompt_a_growing_context_and_sub_agents(server, perf):
    perf(server, scenario="agent", think_time=0, number=4, sub_agent_chance=0.5, session_header="id")
    main = [seen for seen in server.seen if len(seen.body["messages"][0]["content"].split()) == 2048]
    assert len({seen.body["messages"][0]["content"] for seen in main}) == 1
    assert len(stored("sub_agent is not null")) == len(server.seen) - len(main) > 0
    for before, after in pairwise(main):
        if before.headers["id"] == after.headers["id"]:
            assert after.body["messages"][:-2] == before.body["messages"]


def test_the_simulators_cache_holds_what_the_workloads_allow(perf):
    with served("serve", "--simulate", "--prefix-cache", "--ttft-ms", 1, "--gap-ms", 0) as url:
        path = agents.write(agents.recording())
        (recorded,) = perf(url, model=None, dataset_path=path, max_idle=0, number=3)
        (made_up,) = perf(url, model=None, scenario="agent", think_time=0, number=3, sub_agent_chance=0)
    assert recorded.prefix_cache.allowed == pytest.approx(16 * (8 + 7 + 7 + 10 + 8) / 1128)
    assert recorded.prefix_cache.cached == pytest.approx(recorded.prefix_cache.allowed)
    assert made_up.prefix_cache.cached == pytest.approx(made_up.prefix_cache.allowed, rel=0.01)


def test_pauses_that_a_trace_has_added_up_are_not_waited_twice(server, perf):
    requests = [{"t": at, "in": 20, "out": 1, "think_time": at} for at in range(4)]
    perf(server, dataset_path=agents.write({"block_size": 16, "requests": requests}), speed=100)
    assert [row["think_time"] for row in stored()] == [0.01, 0.01, 0.01, None]
