"""`runs` in an order, and `show` under another SLO."""

import html
import json
from pathlib import Path

import pytest

import evalkit
from tests.support import questions
from tests.support.charts import only_charts
from tests.support.processes import query, run
from tests.support.scripted import says
from tests.support.sources import write_rows


@pytest.fixture
def logs():
    """Three imported runs, whose TTFTs are all 0.2, 0.3 and 0.1 s, and one without any."""
    for name, ttft in (("b", 0.2), ("C", 0.3), ("a", 0.1), ("whole", None)):
        row = {"ttft": ttft, "latency": 1 + (ttft or 1), "prompt_tokens": 5, "completion_tokens": 10}
        run("import", write_rows([row | {"start_time": 1.7e9 + 3 * n} for n in range(20)]), "--name", name)


def listed(*words):
    return " ".join(one["name"] for one in json.loads(run("runs", *words, "--json", "-").stdout)["runs"])


@pytest.mark.usefixtures("logs")
def test_runs_are_sorted_and_limited():
    assert listed() == "b C a whole"
    assert listed("--limit", 2) == "a whole"
    assert listed("--sort", "ttft") == "a b C whole"
    assert listed("--sort", "TTFT.p99:desc") == "C b a whole"
    assert listed("--sort", "name", "--limit", 3) == "a b C"
    assert listed("--name", "none") == ""
    heading, first = run("runs", "--sort", "latency.max:desc", "--limit", 1).stdout.splitlines()
    assert (heading.split()[5], heading.split()[-2:]) == ("Kind", ["latency.max", "ms"])
    assert (first.split()[3:5], first.split()[-1]) == (["whole", "imported"], "2,000")
    assert "Did you mean throughput" in run("runs", "--sort", "thruput", status=2).stderr
    run("runs", "--sort", "ttft:desc", "--limit", 1, "--delete", "--yes")
    assert listed() == "b a whole"


@pytest.mark.usefixtures("logs")
def test_show_judges_by_another_slo_and_stores_nothing():
    before = query("select * from runs")
    assert run("show", "a", "--slo", "ttft<=150ms").stdout.startswith("Pass.")
    assert run("show", "b", "--slo", "ttft<=150ms").stdout.startswith("FAIL.")
    assert evalkit.open_results().show("whole", slo="ttft<=1s").verdict != "pass"
    assert "needs a time" in run("show", "--slo", "ttft<=5", status=2).stderr
    assert query("select * from runs") == before


def test_a_searchs_probes_pass_no_other_slo_and_size_nothing(server, perf):
    searched = perf(server, search="parallel", max_level=2, number=4, slo="latency<=60s", gpus=1)
    assert evalkit.show(slo="latency<=1m").to_dict() == searched.to_dict()
    for word in ("latest", 1):
        other = evalkit.show(word, slo="latency<=50s")
        assert (other.verdict, other.search, other.sizing.capacity) == ("inconclusive", None, None)
    assert evalkit.show(slo="latency<=1us").verdict == "fail"


def test_a_long_wrong_reply_is_shortened_except_in_json(serve):
    questions.evaluate(serve(says(reply := "".join(questions.prose(2000)) + "\n#### 99")), 1)
    console = run("show", "--wrong", "--json", "wrong.json").stdout
    assert len(console) < 1500
    assert all(part in console for part in (reply[1:50], "#### 99", "--json"))
    assert json.loads(run("show", "--wrong", "--json", "-").stdout)["wrong"][0]["output"] == reply


def test_a_result_of_several_runs_says_which_it_means(server, perf):
    result = perf(server, number=2, repeat=2)
    assert "in run 2 (one of 2 repeats)" in result.presentation().summary
    assert run("show", "--slowest", 1).stdout.splitlines()[1].split()[:2] == ["Run", "Request"]


def test_a_ranking_names_each_slo_where_they_differ(server, perf, monkeypatch):
    only_charts(monkeypatch)
    for name, limit in (("a", 60), ("b", 50), ("c", 50)):
        perf(server, number=2, name=name, slo=f"latency<={limit}s")
    run("report", "a", "b", "c")
    page = html.unescape(Path("report.html").read_text())
    assert "The SLO of a is latency<=60s." in page
    assert "The SLO is" not in page
