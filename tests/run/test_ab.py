"""`ab` and `--precision`, held against what the servers saw; and the gates' output."""

import json
from itertools import groupby, pairwise
from pathlib import Path
from random import Random
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.run.stop_rules.early import PreciseEnough
from tests.support.processes import query, run, served, stored
from tests.support.scripted import DONE, Reply, delta, error, faithful, streaming, text, usage
from tests.support.sources import write_rows

QUICK = {"no_test_connection": True, "quiet": True}


def counting_every_turn(seen):
    words = sum(len(message["content"].split()) for message in seen.body["messages"])
    return Reply([text("w") + delta("stop") + usage(1, words) + DONE])


def cases(path):
    return {case.get("name"): case[0].tag for case in ElementTree.parse(path).iter("testcase")}


def test_the_sides_take_turns_with_the_same_requests(serve):
    a, b = serve(streaming(0.01), models=["old"]), serve(streaming(0.08), models=["new"])
    lengths = {"min_prompt_length": 10, "max_prompt_length": 99}
    keys = {"api_key_a": "key-of-side-a", "api_key_b": "key-of-side-b", "model_b": "newer"}
    found = evalkit.ab(a.url, b.url, parallel=2, number=80, name="pr", **lengths, **keys, **QUICK)
    assert (found.verdict, found.levels[0].basis) == ("fail", "paired")
    assert sorted(len(prompt.split()) for prompt in a.prompts) == sorted(len(prompt.split()) for prompt in b.prompts)
    assert len({len(prompt.split()) for prompt in a.prompts}) > 20
    assert not {prompt[:40] for prompt in a.prompts} & {prompt[:40] for prompt in b.prompts}
    for server, model, key in ((a, "old", "key-of-side-a"), (b, "newer", "key-of-side-b")):
        assert {(s.body["model"], s.headers["authorization"]) for s in server.seen} == {(model, f"Bearer {key}")}
    order = [
        side for _, side in sorted((seen.at, side) for side, own in zip("AB", (a, b), strict=True) for seen in own.seen)
    ]
    block = len(a.seen) // (1 + max(row["sitting"] for row in stored()))
    assert "".join(order[::block]).startswith("ABBAABBAABBA")
    turns = [list(own) for _, own in groupby(sorted(stored(), key=lambda r: r["start_time"]), lambda r: r["run_id"])]
    assert all(max(r["end_time"] for r in one) < other[0]["start_time"] for one, other in pairwise(turns))
    runs = evalkit.show("pr")
    assert [(made.status, made.url, made.tags, made.resumes) for made in runs] == [
        ("complete", a.url, {"side": "a"}, []),
        ("complete", b.url, {"side": "b"}, []),
    ]
    assert runs[1].throughput.requests == pytest.approx(2 / runs[1].latency.mean, rel=0.2)
    assert evalkit.open_results().compare("tag:side=a", "tag:side=b").levels == found.levels
    assert run("show", "pr").stdout.startswith("FAIL: regression in ttft.p50")
    assert evalkit.open_results().compare(1, 2).levels == found.levels
    assert "key-of" not in str(query("select * from runs") + query("select * from invocations"))
    Path("again.json").write_text(run("show", 2, "--config").stdout)
    run("perf", "--config", "again.json", "--dry-run")


@pytest.mark.parametrize("workload", ["random", "file", "chat"])
def test_two_urls_before_one_cache_give_no_side_hits(workload):
    words = [[f"w{row}x{n}" for n in range(64)] for row in range(60)]
    options = {
        "random": {"seed": 1},
        "file": {"dataset_path": write_rows({"prompt": " ".join(own)} for own in words)},
        "chat": {
            "dataset_path": write_rows(([{"role": "user", "content": " ".join(own)}] for own in words), "c.jsonl")
        },
    }[workload]
    with served("serve", "--simulate", "--prefix-cache", "--ttft-ms", 5, "--gap-ms", 1) as url:
        evalkit.ab(url, f"{url}/v1", number=16, output_tokens=3, quiet=True, **options)
    rows = stored()
    assert {row["cached_tokens"] for row in rows} == {0}
    if workload != "random":
        asked = [[row["prompt"].rpartition("] ")[2] for row in rows if row["run_id"] == side] for side in (1, 2)]
        assert asked[0] == asked[1]


@pytest.mark.parametrize(
    "load",
    [
        {"rate": 100},
        {"parallel": [1, 2]},
        {"multi_turn": True, "min_turns": 2},
        {"multi_turn": True, "min_turns": 2, "rate": 50},
        {"scenario": "code=1 rag=1"},
        {"dataset_path": "log.csv"},
    ],
    ids=str,
)
def test_any_load_is_the_same_on_both_sides(serve, load):
    Path("log.csv").write_text("time,isl,osl\n" + "".join(f"{n / 100},{n + 5},2\n" for n in range(7)))
    a, b = serve(counting_every_turn), serve(counting_every_turn)
    found = evalkit.ab(a.url, b.url, number=8, **load, **QUICK)
    sizes = [sorted((len(s.prompt.split()), s.body["max_tokens"]) for s in own.seen) for own in (a, b)]
    assert sizes[0] == sizes[1]
    assert {level.basis for level in found.levels} == {"paired"}
    assert found.levels[0].requests >= 8


def test_strict_passes_only_a_settled_verdict(serve):
    a, b = serve(streaming(0.1, gap=0.03)), serve(streaming(0.01, gap=0.01))
    words = ["ab", a.url, b.url, "--parallel", 4, "--strict", "--junit", "out.xml"]
    done = run(*words, "--number", 16, status=1)
    assert done.stdout.startswith("Inconclusive")
    assert "--number was reached" in " ".join(done.stdout.split())
    assert cases("out.xml")["ttft.p50"] == "failure"
    done = run(*words, "--number", 200, "--markdown")
    assert done.stdout.startswith("**Pass")
    assert "tpot.p90" not in done.stdout.partition("<details>")[0]
    assert set(cases("out.xml").values()) == {"system-out"}


def test_it_ends_at_max_duration_or_with_a_dead_side(serve):
    random = Random(0)
    noisy = serve(lambda seen: faithful(seen, random.random() / 20))
    found = evalkit.ab(noisy.url, noisy.url, threshold=0.001, metric="latency.p50", max_duration="3s", **QUICK)
    assert "its time was up" in found.message
    dead = serve(error(500, "no"))
    assert evalkit.ab(noisy.url, dead.url, **QUICK).verdict == "fail"
    assert "On side B" in run("ab", noisy.url, dead.url, status=2).stderr


@pytest.mark.parametrize("options", [{"repeat": 3}, {"sweep": True}, {"metric": "ttft"}, {"db": "postgresql:/h/d"}])
def test_what_ab_cannot_do_is_refused_before_any_load(server, options):
    with pytest.raises(EvalkitError):
        evalkit.ab(server.url, server.url, **options)
    assert not server.seen


def requests_to_reach(precision, seed):
    """Four at a time, with log-normal latencies. No clock is read, since one stall rightly makes a run much longer."""
    random, rule, free_at = Random(seed), PreciseEnough(precision, open_loop=False, run=None), [0.0] * 4
    for count in range(1, 10_000):
        latency, start = 0.04 * random.lognormvariate(0, 0.4), free_at[count % 4]
        free_at[count % 4] = start + latency
        times = {"start_time": start, "end_time": start + latency, "ttft": latency, "tpot": None, "latency": latency}
        if rule.observe(SimpleNamespace(status="ok", warmup=False, completion_tokens=1, **times)):
            return count
    pytest.fail("The precision was never reached.")


@pytest.mark.parametrize("seed", range(5))
def test_a_finer_precision_takes_more_requests(seed):
    assert requests_to_reach(0.05, seed) > 3 * requests_to_reach(0.2, seed)


def test_precision_goes_on_until_the_intervals_are_narrow(serve, perf):
    random = Random(0)
    server = serve(lambda seen: faithful(seen, 0.04 * random.lognormvariate(0, 0.4)))
    (fine,) = perf(server, precision="5%", parallel=4, output_tokens=1)
    assert fine.to_dict()["precision"]["requested"] == 0.05
    assert fine.precision.reached
    assert fine.requests.ok > 150  # the median's standard error calls for (1.96 * 1.25 * 0.4 / 0.05) ** 2, or 384
    assert all(own.high <= 1.05 * own.value for own in fine.precision.intervals.values())
    assert fine.precision.intervals["ttft.p50"].value == fine.ttft.p50
    assert "5% is reached" in run("show").stdout
    (short,) = perf(server, precision="0.1%", parallel=4, duration=1, output_tokens=1)
    assert not short.precision.reached


def test_an_slo_gate_writes_junit(serve):
    server = serve(streaming(0.05))
    words = ["perf", "--url", server.url, "-n", 3, "--junit", "out.xml", "--fail-on-slo", "--slo"]
    run(*words, "ttft<=10ms", status=1)
    assert cases("out.xml") == {"slo": "failure"}
    run(*words, "ttft<=10s")
    assert set(cases("out.xml").values()) == {"system-out"}


@pytest.mark.usefixtures("unarranged")
def test_history_names_the_run_and_the_tags_where_a_change_began(serve, perf):
    fast, slow = serve(streaming(0.05)), serve(streaming(0.25))
    for night in range(9):
        perf(slow if night >= 5 else fast, name="night", tag={"commit": f"<b>{night}"}, number=5, parallel=5)
    done = run("history", "night", "--metric", "ttft.p50", "--json", "h.json", "--output", "h.html")
    assert done.stdout.startswith("A lasting change began with run 6")
    (series,) = json.loads(Path("h.json").read_text())["series"]
    (change,) = series["changes"]
    assert (change["run"], change["tags"], change["verdict"]) == (6, {"commit": "<b>5"}, "worse")
    assert [point["values"]["ttft.p50"] for point in series["points"]] == [
        evalkit.show(number)[0].ttft.p50 for number in range(1, 10)
    ]
    page = Path("h.html").read_text()
    assert "<svg" in page
    assert "<b>5" not in page
    assert evalkit.open_results().compare("night~4..8", "night").levels[0].baseline_runs == [1, 2, 3, 4, 5]


def test_a_gate_is_not_passed_by_older_runs_or_by_other_work(serve, perf, closed_port):
    slow, fast = serve(streaming(0.2, gap=0.05)), serve(streaming(0.01, gap=0.01))
    perf(slow, number=24, parallel=8, name="base")
    perf(fast, number=24, parallel=8, name="short", input_tokens=16)
    assert "workloads differ" in run("compare", "base", "short", "--strict", status=1).stdout.partition("\n\n")[0]
    perf(fast, number=24, parallel=8, name="new", tag={"branch": "pr"})
    run("compare", "base", "tag:branch=pr", "--strict", "--junit", "out.xml")
    dead = ["--url", f"http://127.0.0.1:{closed_port}", "--name", "new", "--tag", "branch=pr", "--junit", "out.xml"]
    run("perf", *dead, status=2)
    assert not Path("out.xml").exists()
    assert "older run" in run("compare", "base", "tag:branch=pr", "--strict", status=1).stdout
    assert "older run" in run("export", "new", "--output", "new.db", status=2).stderr


def test_the_two_sides_are_never_taken_for_repeats(server):
    for _ in range(2):
        evalkit.ab(server.url, server.url, number=2, name="pr", **QUICK)
    assert "both sides of an `evalkit ab`" in run("compare", "pr~1", "pr", status=2).stderr
