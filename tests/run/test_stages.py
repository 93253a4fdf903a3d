"""`--stages` as a user meets it."""

import json
import signal
from pathlib import Path

import pytest

import evalkit
from tests.support.processes import query, run, started, stored, wait_for
from tests.support.scripted import streaming
from tests.support.sources import write_rows

STAGES = ["0.5s:10", "0.2s:50", "0.2s:0", "1s:30"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "60s"}, "TIME:RATE for each stage, such as 60s:5, not '60s'"),
        ({"stages": "5:60s"}, "TIME:RATE"),
        ({"stages": ""}, "TIME:RATE"),
        ({"stages": "0s:5"}, "a stage lasts from 0.1"),
        ({"stages": "nan:5"}, "a stage lasts from 0.1"),
        ({"stages": "5s:-1"}, "a rate is from 0"),
        ({"stages": "5s:inf"}, "a rate is from 0"),
        ({"stages": "1s:0.1"}, "too short for one arrival"),
        ({"stages": "5s:0 5s:1"}, "cannot begin with a pause"),
        ({"stages": ["1s:1"] * 101}, "up to 100 stages, not 101"),
        *(
            ({"stages": STAGES, name: value}, f"so leave out --{name.replace('_', '-')}")
            for name, value in {
                "rate": 1,
                "duration": 1,
                "number": 1,
                "search": "rate",
                "sweep": True,
                "ramp_up": 1,
                "precision": "2%",
            }.items()
        ),
    ],
)
def test_bad_input_gets_its_cause(options, message):
    with pytest.raises(evalkit.EvalkitError, match=message):
        evalkit.perf(url="http://127.0.0.1:18199", dry_run=True, **options)


def test_a_trace_and_a_tuning_refuse_stages(server):
    trace = write_rows([{"timestamp": at, "input_length": 9, "output_length": 2} for at in (0, 500, 900)])
    flags = ("--dataset", "mooncake", "--dataset-path", trace, "--stages", *STAGES)
    assert "own times. Leave out --stages" in run("perf", "--url", server.url, *flags, status=2).stderr
    Path("tune.yaml").write_text("command: serve {n} {port}\ngrid: {n: [1]}\nstages: [5s:1]\n")
    assert "which stages do not show" in " ".join(run("tune", "tune.yaml", "--dry-run", status=2).stderr.split())


def test_a_dry_run_counts_every_stage(server):
    options = {"stages": "1m:5, 20s:15 2:00:5", "output_tokens": 10, "warmup_num": 0.1, "dry_run": True}
    (step,) = evalkit.perf(url=server.url, model="m", **options).plan["steps"]
    assert [stage["number"] for stage in step["stages"]] == [300, 300, 600]
    assert (step["level"], step["number"], step["duration"]) == ("stages 60s:5 20s:15 120s:5", 1200, 200)
    assert (step["warmup"], step["output_tokens"]) == (120, 13_200)


@pytest.mark.usefixtures("undrawn")
def test_every_output_has_the_stages_and_its_config_repeats_them(serve):
    server = serve(streaming(0.002))
    flags = ("--stages", *STAGES, "--slo", "ttft<=60s", "--json", "out.json")
    shown = run("perf", "--url", server.url, *flags).stdout
    (made,) = json.loads(Path("out.json").read_text())["runs"]
    assert [stage["requests"]["ok"] for stage in made["stages"]] == [5, 10, 0, 30]
    assert made["warmup_requests"] > 0
    assert [stage["recovery"] for stage in made["stages"]] == [None, 0, None, None]
    run("report")
    for text in (shown, run("show").stdout, run("show", "--markdown").stdout, Path("report.html").read_text()):
        assert "0 s after stage 2: the SLO held all along" in text
        assert "stages 0.5s:10 0.2s:50 0.2s:0 1s:30" in text
    assert query("select value from run_metrics where metric = 'stages.1.recovery'")[0]["value"] == 0
    assert "stages" in run("runs").stdout
    Path("again.json").write_text(run("show", 1, "--config").stdout)
    (again,) = evalkit.perf(config="again.json")
    (other,) = evalkit.perf(url=server.url, stages="0.2s:20", warmup_num=0)
    assert again.workload_hash == made["workload_hash"] != other.workload_hash


def test_conversations_and_a_cap_follow_the_stages(serve):
    options = {"multi_turn": True, "min_turns": 2, "max_turns": 2, "parallel": 50, "warmup_num": 0}
    (made,) = evalkit.perf(url=serve(streaming(0.002)).url, stages=STAGES, **options)
    assert (made.rate_unit, made.concurrency) == ("conversations", 50)
    assert made.conversations.started + made.unsent_requests == 45
    assert sum(stage.requests.sent for stage in made.stages) == made.requests.sent


def test_an_interrupted_run_keeps_its_stages(serve):
    server = serve(streaming(0.002))
    with started("perf", "--url", server.url, "--stages", "0.2s:20", "1h:40", "1h:5", "--warmup-num", 3) as process:
        wait_for(lambda: len(server.seen) > 30)
        process.send_signal(signal.SIGINT)
        process.communicate()
    (made,) = evalkit.show()
    assert [stage.requests.sent for stage in made.stages] == [4, len(stored()) - 7, 0]
    assert not made.stages[1].complete
