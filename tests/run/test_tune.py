import json
import math
import os
import signal
import sys
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.analysis.ranking import RANKED, Entry
from evalkit.commands.tune import grid
from evalkit.commands.tune.rematch import rematch
from evalkit.commands.tune.trial import GoodputSearcher
from evalkit.config.settings import PerfSettings
from evalkit.report.charts.loads import pareto
from evalkit.report.presentation import Chart
from tests.support.processes import ROOT, is_running, query, run, started, wait_for
from tests.support.simulated import pattern, request, summary
from tests.support.sources import byte_tokenizer, write_rows

TUNABLE = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-S", "-m", "tests.support.tunable", "{port}", "{answer}"]
WITHIN_DRIFT = "evalkit.analysis.ranking.WITHIN_DRIFT"
SMALL = {"command": TUNABLE, "parallel": 2, "number": 6, "warmup_num": 0, "prompt": "Hello", "quiet": True}


@pytest.fixture
def no_rematch(monkeypatch):
    """Count no two settings as close, which would start each one's server four more times."""
    monkeypatch.setattr(WITHIN_DRIFT, math.inf)


def starts():
    log = Path("started.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def left_running():
    return [pid for start in starts() for pid in start["pids"] if is_running(pid)]


def statuses(tune):
    return {own.name: own.status for own in tune.ranking}


def test_a_setting_whose_replies_loop_does_not_win():
    Path("t.json").write_text(json.dumps(SMALL | {"grid": {"answer": ["looping", "sound"]}}))
    ranking = json.loads(run("tune", "t.json", "--json", "-").stdout)["tune"]
    assert ranking["best"] == {"answer": "sound"}
    assert (ranking["ranking"][1]["status"], "loop" in ranking["ranking"][1]["reason"]) == ("rejected", True)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.xdist_group("run.test_tune.long")
def test_simulators_are_ranked_and_sized_by_their_best_load_within_the_slo():
    """A request holds a slot for 20 ms and ten gaps. More than the slots only wait, and miss the SLO."""
    Path("t.yaml").write_text("""
        command: evalkit serve --simulate --slots {slots} --gap-ms {gap} --ttft-ms 20 --port {port}
        grid: {slots: [1, 0, 8], gap: [6, 16]}
        slo: ["ttft.p90<=500ms"]
        parallel: [1, 8]
        output_tokens: 11
        number: 10
        gpus: 2
        gpu_hour_cost: 3
    """)
    answer = json.loads(run("tune", "t.yaml", "--expected-rate", 90, "--json", "-").stdout)
    ranking, runs = answer["tune"]["ranking"], {made["id"]: made for made in answer["runs"]}
    assert answer["tune"]["best"] == {"slots": 8, "gap": 6}
    assert [tuple(entry["setting"].values()) for entry in ranking[:4]] == [(8, 6), (8, 16), (1, 6), (1, 16)]
    assert [entry["status"] for entry in ranking[4:]] == ["failed", "failed"]
    assert "--slots" in ranking[4]["log"]
    assert answer["sizing"]["gpus_needed"] is None
    assert answer["sizing"]["command"] == "evalkit tune FILE --search rate --expected-rate 90"
    for entry in ranking[:4]:
        best = runs[entry["run"]]
        assert best["concurrency"] == entry["setting"]["slots"]
        assert entry["goodput_per_gpu"] == pytest.approx(best["slo"]["attainment"] * best["throughput"]["requests"] / 2)
    tokens = runs[ranking[0]["run"]]["throughput"]["output_tokens"]
    assert answer["sizing"]["cost_per_million_output_tokens"] == pytest.approx(6 / (tokens * 3600) * 1e6)
    assert evalkit.show(gpus=4).sizing.tokens_per_gpu == pytest.approx(tokens / 4)
    run("report")
    page = Path("report.html").read_text()
    assert "slots=8 gap=6 wins" in page.partition("<h2>")[0]
    assert "regression" not in page
    assert "several settings" in run("compare", "latest", "latest", status=2).stderr


@pytest.mark.usefixtures("no_rematch")
def test_values_are_arguments_and_never_shell_text():
    values = ["a b; touch pwned", "$(touch pwned)", "{port}", ["--x", 1], []]
    command = [*TUNABLE[:-1], "A", "{value}", '--json={"a": {port}}']
    made = evalkit.tune(**SMALL | {"command": command, "number": 2}, grid={"value": values})
    assert [start["arguments"][1:-1] for start in starts()[:5]] == [*([own] for own in values[:3]), ["--x", "1"], []]
    assert not Path("pwned").exists()
    assert [own.status for own in made.tune.ranking] == ["ranked"] * 5
    assert left_running() == []


def test_bare_words_reach_the_server_as_they_were_written():
    Path("t.yaml").write_text("command: x -a {a} 'b {a}' {port}\ngrid: {a: [on, 1.10, 010, 4, 0.5, true]}")
    planned = json.loads(run("tune", "t.yaml", "--dry-run", "--json", "-").stdout)["plan"]["settings"]
    assert [own["setting"]["a"] for own in planned] == ["on", "1.10", "010", 4, 0.5, True]
    assert planned[1]["command"] == "x -a 1.10 'b 1.10' 8000"
    assert not Path(os.environ["EVALKIT_DB"]).exists()
    assert "evalkit tune" in run("perf", "--config", "t.yaml", status=2).stderr


@pytest.mark.usefixtures("no_rematch")
def test_a_server_that_fails_is_recorded_and_is_tried_again_on_resuming():
    options = SMALL | {"grid": {"answer": ["broken", "dies", "A"]}, "number": 40, "parallel": 8}
    first = evalkit.tune(**options).tune
    assert statuses(first) == {"answer=A": "ranked", "answer=broken": "failed", "answer=dies": "failed"}
    assert first.ranking[1].log.endswith("out of memory")
    Path("mended").touch()
    again = evalkit.tune(**options | {"grid": {"answer": ["broken", "A"]}}, resume=True).tune
    assert [start["arguments"][0] for start in starts()[:4]] == ["broken", "dies", "A", "broken"]
    assert statuses(again) == {"answer=A": "ranked", "answer=broken": "ranked"}
    assert left_running() == []
    with pytest.raises(EvalkitError, match="number has changed"):
        evalkit.tune(**options | {"number": 41}, resume=True)


def test_no_setting_starts():
    Path("t.yaml").write_text("command: no-such-program {a} {port}\ngrid: {a: [1, 2]}")
    done = run("tune", "t.yaml", "--json", "-", "--junit", "j.xml", status=1)
    assert json.loads(done.stdout)["tune"]["best"] is None
    assert "no-such-program: No such file" in done.stderr
    assert 'failures="1"' in Path("j.xml").read_text()


@pytest.mark.parametrize(
    ("second", "sign"),
    [("slow", signal.SIGTERM), ("B", signal.SIGINT), ("slow", signal.SIGKILL), ("B", signal.SIGKILL)],
    ids={"slow": "starting", "B": "loaded"}.get,
)
@pytest.mark.usefixtures("no_rematch")
@pytest.mark.xdist_group("run.test_tune.long")
def test_no_process_is_left_and_it_resumes(sign, second):
    Path("t.json").write_text(json.dumps(SMALL | {"grid": {"answer": ["A", second]}, "number": 16}))
    with started("tune", "t.json") as tuning:
        wait_for(lambda: len(starts()) == 2)
        if second == "B":
            wait_for(lambda: len(query("select id from runs")) == 2)
        os.killpg(tuning.pid, sign)
        tuning.communicate()
    if sign == signal.SIGKILL:
        wait_for(lambda: not left_running())
    assert tuning.returncode == (-sign if sign == signal.SIGKILL else 130)
    assert left_running() == []
    assert evalkit.show().tune.best is None
    Path("mended").touch()
    done = json.loads(run("tune", "t.json", "--resume", "--json", "-").stdout)
    assert [start["arguments"][0] for start in starts()[:3]] == ["A", second, second]
    assert [own["status"] for own in done["tune"]["ranking"]] == ["ranked", "ranked"]


@pytest.mark.xdist_group("run.test_tune.long")
def test_close_leaders_are_measured_again_in_alternation(monkeypatch):
    """That equal ones then tie is tested in simulated time, in test_batching.py."""
    monkeypatch.setattr(WITHIN_DRIFT, 0)
    evalkit.tune(**SMALL, grid={"answer": ["A"]}, name="close")  # so that one leader is a stored one
    made = evalkit.tune(**SMALL, grid={"answer": ["A", "B"]}, resume=True, gpu_hour_cost=2)
    order = "".join(start["arguments"][0] for start in starts())
    assert order in ("AB" + "ABBAABBA", "AB" + "BAABBAAB")
    assert [len(own.rematch) for own in made.tune.ranking] == [4, 4]
    assert evalkit.show().tune == made.tune
    # The table, the sizing and the chart all give the mean of the winner's four rounds.
    winner = made.tune.winner
    rounds = [own for own in made if own.id in winner.runs][-4:]
    tokens = sum(run.throughput.output_tokens for run in rounds) / 4
    assert made.sizing.runs == [run.id for run in rounds]
    assert [winner.tokens_per_gpu, made.sizing.tokens_per_gpu] == pytest.approx([tokens, tokens])
    (chart,) = (block for part in made.presentation().sections for block in part.blocks if isinstance(block, Chart))
    (ring,) = pareto(chart.subject).axes[0].collections
    assert ring.get_offsets()[0][1] == pytest.approx(tokens)
    evalkit.tune(**SMALL, grid={"answer": ["A"]}, db="other.db")  # so that the copy's runs get other ids
    run("import", "evalkit.db", "--db", "other.db")
    assert evalkit.show("close", db="other.db").sizing.runs == [number + 1 for number in made.sizing.runs]


def test_a_rematch_keeps_what_it_does_not_measure_again():
    before = {"kl": 0.001, "score": 0.9, "perplexity": 12.5, "cause": "queueing"}
    leaders = [Entry(name=name, status=RANKED, concurrency=1, **before) for name in "ab"]
    measured = summary([request(float(second), 0.1, 0.5) for second in range(20)], concurrency=1)
    for again in rematch(leaders, [], lambda *_: [measured]):
        assert len(again.rematch) == 4
        assert {name: getattr(again, name) for name in before} == before


def test_a_leader_that_misses_the_slo_in_its_rematch_cannot_win():
    leaders = [Entry(name=name, status=RANKED, concurrency=1) for name in "ab"]

    def visit(leader, _):
        rows = [request(float(at), 0.3 if leader.name == "a" and at == 5 else 0.1, 0.5) for at in range(20)]
        return [summary(rows, concurrency=1, config={"slo": ["ttft<=200ms"]})]

    assert [again.status for again in rematch(leaders, [], visit)] == ["missed_slo", RANKED]


def test_settings_that_pass_no_load_are_shown_with_the_class_that_failed():
    classes = {"easy": {"weight": 3, "slo": "latency<=60s"}, "hard": {"slo": "latency<=1ms"}}
    options = {"command": TUNABLE, "parallel": 2, "number": 8, "classes": classes, "input_tokens": 5}
    (own,) = evalkit.tune(**options, grid={"answer": ["A"]}).tune.ranking
    assert own.reason == "No load passed: in hard, 0% of requests met latency<=1ms; 99% must."
    assert (own.status, own.concurrency) == ("missed_slo", 2)
    assert own.ttft_p99 > 0.15


def test_the_fastest_cannot_win_below_the_minimum_score():
    rows = write_rows([{"question": f"Q{n}", "answer": "right"} for n in range(3)])
    gate = {"min_score": 0.9, "eval": {"task": "qa", "dataset_path": str(rows)}}
    made = evalkit.tune(**SMALL, **gate, grid={"answer": ["wrong", "right"]})
    winner, loser = made.tune.ranking
    assert made.tune.best == {"answer": "right"}
    assert (loser.status, loser.score) == ("rejected", 0)
    assert loser.goodput_per_gpu > winner.goodput_per_gpu
    assert evalkit.show().under_load is None


def test_a_faster_setting_with_a_higher_perplexity_does_not_win():
    Path("text.txt").write_text("plain words in lower case")
    text = {"task": "perplexity", "dataset_path": "text.txt", "tokenizer_path": byte_tokenizer()}
    assert (
        evalkit.tune(**SMALL, max_perplexity=5, eval={"task": "perplexity"}, grid={"answer": ["A"]}).tune.best is None
    )
    made = evalkit.tune(**SMALL, max_perplexity=5, eval=text, grid={"answer": ["wrong", "right"]})
    winner, loser = made.tune.ranking
    assert (made.tune.best, loser.status) == ({"answer": "right"}, "rejected")
    assert loser.perplexity == pytest.approx(winner.perplexity**1.5)
    assert f"{loser.perplexity:.4g}" in run("show").stdout


def test_a_gate_that_cannot_be_measured_passes_nothing():
    made = evalkit.tune(**SMALL, max_kl=0.01, grid={"answer": ["A", "B"]})
    assert made.tune.best is None
    assert "no log probabilities" in " ".join(own.reason for own in made.tune.ranking)


@pytest.mark.usefixtures("no_rematch")
def test_the_first_setting_is_the_reference_although_it_differs_from_itself_under_load():
    gate = {"max_kl": 0.01, "fidelity": {"parallel": [1, 2], "number": 4}}
    made = evalkit.tune(**SMALL | {"command": [*TUNABLE[:-1], "noisy", "{n}"]}, **gate, grid={"n": [1, 2]})
    assert statuses(made.tune) == {"n=1": "ranked", "n=2": "ranked"}
    assert all(own.kl > 0 for own in made.tune.ranking)


@pytest.mark.usefixtures("no_rematch")
def test_resuming_tries_again_each_setting_whose_fidelity_is_unknown():
    options = SMALL | {"max_kl": 0.01, "fidelity": {"number": 4}, "grid": {"answer": ["A", "B"]}}
    assert statuses(evalkit.tune(**options).tune) == {"answer=A": "rejected", "answer=B": "rejected"}
    Path("mended").touch()
    assert statuses(evalkit.tune(**options, resume=True).tune) == {"answer=A": "ranked", "answer=B": "ranked"}


def test_goodput_is_for_each_gpu_and_the_ranking_travels(perf, server):
    made = evalkit.tune(**SMALL | {"command": [*TUNABLE[:-1], "A"]}, grid={"gpus": [4, 1]}, name="sizes")
    perf(server, number=1, db="other.db")
    run("export", "sizes", "--output", "other.db")
    copied = evalkit.show("sizes", db="other.db")
    assert made.tune.best == {"gpus": 1}
    assert [own.run for own in copied.tune.ranking] == [copied[1].id, copied[0].id] == [3, 2]


def test_a_server_that_is_there_already_is_not_measured(server):
    made = evalkit.tune(**SMALL, port=server.server_port, grid={"answer": ["A"]})
    assert "Another server answers" in made.tune.ranking[0].reason
    assert server.seen == []


def test_the_commands_secrets_are_kept_nowhere():
    command = ["env", "MY_TOKEN=env-CANARY-1", *TUNABLE[1:], "--api-key", "flag-CANARY-2", "--hf-token=own-CANARY-3"]
    Path("t.json").write_text(json.dumps(SMALL | {"command": command, "grid": {"answer": ["broken", "A"]}}))
    outputs = [run("tune", "t.json", *flags) for flags in (["--dry-run"], ["--json", "-"])]
    assert "CANARY" not in "".join(done.stdout + done.stderr for done in outputs)
    assert "CANARY" not in str(query("select * from runs, invocations"))


@pytest.mark.parametrize("in_the_file", [{}, {"name": "other"}])
def test_resuming_by_name_keeps_the_name(in_the_file):
    options = SMALL | {"command": [*TUNABLE[:-1], "A"]}
    evalkit.tune(**options, grid={"gpus": [1]}, name="nightly")
    evalkit.tune(**options, **in_the_file, grid={"gpus": [1, 4]}, resume="nightly")
    assert [made.name for made in evalkit.show("nightly")] == ["nightly", "nightly"]
    assert len(evalkit.tune(**options, grid={"gpus": [1, 4]}, resume="nightly")) == len(starts()) == 2


def test_resuming_allows_a_new_password_but_no_other_change_that_the_mask_hides():
    def tune(password, kernel, **options):
        command = ["env", f"DB_PASS={password}", f"KERNEL={kernel}", *TUNABLE[1:]]
        return evalkit.tune(**SMALL | {"command": command}, grid={"answer": ["A"]}, **options)

    tune("first", "marlin")
    assert tune("second", "marlin", resume=True).tune.best == {"answer": "A"}
    with pytest.raises(EvalkitError, match="command has changed"):
        tune("first", "triton", resume=True)


def test_the_gates_store_no_text_if_the_tuning_stores_none():
    rows = write_rows([{"question": f"CANARY question {n}", "answer": "CANARY answer"} for n in range(3)])
    gates = {
        "min_score": 0,
        "eval": {"task": "qa", "dataset_path": str(rows), "prompt-template": "CANARY {question}"},
        "max_kl": 0.01,
        "fidelity": {"dataset_path": str(rows), "extra_args": '{"system": "CANARY"}'},
    }
    options = SMALL | gates | {"command": [*TUNABLE[:-1], "noisy"], "store_text": "none"}
    first = evalkit.tune(**options, grid={"gpus": [1, 4]}).tune
    resumed = evalkit.tune(**options, grid={"gpus": [1, 4, 8]}, resume=True).tune
    assert [entry.status for entry in [*first.ranking, *resumed.ranking]] == ["ranked"] * 5
    assert [entry.kl for entry in resumed.ranking] == pytest.approx([0] * 3, abs=1e-4)
    assert b"CANARY" not in Path("evalkit.db").read_bytes()
    assert query("select count(coalesce(prompt, output, logprobs, token_ids)) as n from requests") == [{"n": 0}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"command": "x {answer} {port} > log"}, "Put it in a script"),
        ({"command": "cd x && y {answer} {port}"}, "Put it in a script"),
        ({"command": "A=1 x {answer} {port}"}, "put `env` before it"),
        ({"command": "x 'y {answer}"}, "not closed"),
        ({"command": "x {answr} {port}"}, "Did you mean answer"),
        ({"command": "x {port}"}, "has no {answer}"),
        ({"command": "x {answer}"}, "has no {port}"),
        ({"command": None}, "needs a command"),
        ({"grid": {"answer": []}}, "at least one value"),
        ({"grid": {"answer": [1, "1"]}}, "only once"),
        ({"grid": {"answer": [None]}}, "not text or a number"),
        ({"grid": {"answer": list(range(grid.MOST_SETTINGS + 1))}}, "the limit is 256"),
        ({"grid": {"port": [1]}}, "cannot vary the port"),
        ({"task": "gsm8k"}, "option of `evalkit eval`"),
        ({"min_score": 0.5}, "go together"),
        ({"min_score": 0.5, "eval": {"task": "qa", "dataset_path": "none.csv"}}, "none.csv"),
        ({"dataset_path": "none.csv", "prompt": None}, "none.csv"),
        ({"min_score": 0.5, "eval": {"task": "gsm8k", "url": "127.0.0.1:22001"}}, "would score another"),
        (
            {"command": "x --api-key {answer} {port}", "grid": {"answer": ["secret-one", "secret-two"]}},
            "only in a secret",
        ),
        ({"maxkl": 0.1}, "Did you mean max_kl"),
        ({"output_tokens": [8, 16]}, "one workload"),
        ({"resume": "nightly"}, "There is no"),
    ],
)
def test_a_bad_plan_starts_nothing(change, message):
    with pytest.raises(EvalkitError, match=message):
        evalkit.tune(**SMALL | {"grid": {"answer": ["A"]}} | change)
    assert starts() == []


@pytest.mark.parametrize(
    ("speeds", "best"),
    [({1: 2, 2: 4, 3: 3}, 2), ({1: 2, 2: 4, 3: 6}, 3), (dict.fromkeys(range(1, 99), 2), 1)],
    ids=["past its peak", "still growing", "saturated"],
)
def test_a_settings_search_ends_at_its_best_goodput(speeds, best):
    """`speeds` are the requests a second at each concurrency that meets the SLO."""
    options = {"slo": ["ttft<=200ms"], "search": "parallel", "number": 100}
    planner, made = GoodputSearcher(PerfSettings.build(options), pattern()).plan(), None
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        while streams := planner.send(made).load.concurrency:
            rows = [request(n / speeds.get(streams, 1), 0.1 if streams in speeds else 0.5) for n in range(100)]
            made = summary(rows, concurrency=streams, id=streams, config=options)
    assert end.value.value.best == best
