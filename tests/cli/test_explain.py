"""Explanations in every output. The runs are the engine model's, in simulated time or behind a real socket."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.collections import LineCollection
from msgspec.structs import replace

import evalkit
from evalkit.analysis import ranking
from evalkit.analysis.capacity import capacity
from evalkit.analysis.causes import CAUSES, Limit
from evalkit.commands.explain.result import Explained
from evalkit.commands.perf.result import LoadResult
from evalkit.report.presentation import Curve, Presentation, as_text
from evalkit.report.ranking import ranking_sections
from tests.support.batching import SLO, A, Bench, K
from tests.support.causes import PROFILES, rows_of, serve
from tests.support.processes import run, served
from tests.support.sources import write_rows

G = PROFILES["G"]
_KEPT = ("start_time", "ttft", "latency", "prompt_tokens", "completion_tokens")


def usual(random):
    return random.randint(50, 250), random.randint(40, 120)


def imported(made):
    rows = []
    for row in rows_of(made):
        gaps = np.frombuffer(row["inter_token_latencies"], "<f4").tolist()
        rows.append({column: row[column] for column in _KEPT} | {"inter_token_latencies": gaps})
    run("import", write_rows(rows), "--name", "log")


def words(text):
    return " ".join(text.split())


def text_of(result):
    return words(as_text(result.presentation()))


def test_a_log_is_explained_on_the_console_in_json_and_in_a_frame():
    imported(serve(replace(G, max_sequences=12), usual, 0, 200, rate=16))
    shown = run("explain", "log", "--json", "why.json").stdout
    assert words(shown).startswith(
        "All 10 slow requests waited to be admitted, as the server ran no more than 12 sequences at once. Without"
    )
    assert "Try room for more sequences" in words(shown)
    assert "The server gave no times of its own." in words(shown)
    assert max(map(len, shown.splitlines())) <= 80
    document = json.loads(Path("why.json").read_text())
    explanation = document["runs"][0]["explanation"]
    assert explanation["limit"] == {"kind": "sequences", "value": 12}
    assert explanation == json.loads(run("show", "--json", "-").stdout)["runs"][0]["explanation"]

    results = evalkit.open_results()
    assert results.explain("log").judgement.message == document["message"] == document["findings"][0]["text"]
    frame = results.causes("log")
    for wait, slow in frame[frame.slow].groupby("wait"):
        assert dict(slow[list(CAUSES)].sum() / slow.seconds.sum()) == pytest.approx(explanation[wait], abs=1e-3)
        assert slow["count"].sum() == explanation["slow"][wait]["count"]
    assert frame.groupby("seq").seconds.sum().tolist() == pytest.approx(results.requests().latency.tolist(), abs=1e-4)


def test_an_imported_run_is_explained_under_any_slo():
    imported(made := serve(replace(G, max_sequences=12), usual, 0, 100, rate=16))
    (judged,) = evalkit.open_results().explain(slo="ttft<=1s")
    assert judged.explanation.slow["ttft"].count == sum(one.tokens[0] - one.sent > 1 for one in made) > 5
    assert "(beyond ttft<=1s)" in words(run("explain", "--slo", "ttft<=1000ms").stdout)
    assert "needs a time above zero" in words(run("explain", "--slo", "ttft<=1", status=2).stderr)


@pytest.mark.usefixtures("undrawn")
def test_the_report_gives_each_spike_its_own_cause():
    sent = iter(range(300))
    made = serve(G, lambda random: (40_000, 20) if next(sent) == 80 else usual(random), 0, 300, 6, stalls=[(200, 3)])
    imported(made)
    run("report")
    page = html.unescape(Path("report.html").read_text())
    first, second = re.findall(r"A spike at .*?That time went to ([^<]*)", page)
    assert re.match(r"other requests' prompts \(\d+%, typically 40,000 tokens\)", first)
    assert second.startswith("a stall of the server (")
    assert "Why run 1's slow requests were slow" in page.partition("<details")[0]
    assert "moved with it" not in page


def test_the_timeline_colours_each_wait_by_its_cause():
    made = serve(replace(G, max_sequences=6), usual, 0, 60, rate=8, stalls=[(30, 2)])
    imported(made)
    (panel,) = evalkit.open_results().plot_requests().axes
    bars = {part.get_label(): part for part in panel.collections if isinstance(part, LineCollection)}
    assert len({tuple(part.get_color()[0]) for part in bars.values()}) == len(bars)
    seconds = {label: sum(end[0] - begin[0] for begin, end in part.get_segments()) for label, part in bars.items()}
    recorded = sum(one.ttft + sum(one.gaps) for one in made)
    assert seconds["waiting to be admitted"] == pytest.approx(recorded[CAUSES.index("queue")], rel=0.05)
    assert seconds["a stall of the server"] == pytest.approx(recorded[CAUSES.index("stall")], rel=0.05)


def test_a_missed_slo_gets_one_line_of_why_and_a_met_one_none():
    missed, met = (Bench().perf(A, rate=rate, slo=SLO)[0][0].run for rate in (6, 1))
    assert re.search(
        r"Why all \d+ slow requests waited to be admitted, as the server ran no more than 32 sequences at once. "
        "See `evalkit explain 1`",
        text_of(LoadResult([missed], {}, {})),
    )
    assert "Why" not in text_of(LoadResult([met], {}, {}))


def test_a_sweep_is_explained_at_the_first_load_that_missed():
    runs = [data.run for data in Bench().perf(A, parallel=[8, 48, 64], slo=SLO)[0]]
    assert "Why, in run 2: all" in text_of(LoadResult(runs, {}, {}))
    shown = text_of(Explained([runs]))
    assert shown.startswith("Run 2, concurrency 48: All")
    assert re.search(r"3 64 queue \d+% other_prefill \d+% sequences 32", shown)


def test_a_search_says_what_limited_it():
    _, search = Bench().perf(K, search="parallel", slo=SLO)
    assert search.cause == "queue"
    tokens = re.search(r"What limits it: at concurrency \d+, .* KV cache was full, at about ([\d,]+)", search.message)
    assert int(tokens[1].replace(",", "")) == pytest.approx(12_000, rel=0.1)


def test_a_ranking_says_what_limited_each_setting():
    servers = {"slots": A.changed(max_sequences=8), "steps": A.changed(ms_per_sequence=4, max_sequences=256)}
    bench, entries, curves = Bench(), [], []
    for name, server in servers.items():
        data, _ = bench.perf(server, parallel=[4, 16], slo=SLO)
        runs = [one.run for one in data]
        entries.append(ranking.entry(name, capacity(runs), runs, data, 1))
        curves.append(Curve(name, runs))
    assert [(entry.cause, entry.limit) for entry in entries] == [("queue", Limit("sequences", 8)), ("batch", None)]
    ranked = ranking.rank(entries)
    shown = words(as_text(Presentation(ranking.judge_ranking(ranked, "", {}), ranking_sections(ranked, curves))))
    assert re.search(r"slots misses the SLO at concurrency 16: all \d+ slow requests waited to be admitted", shown)
    assert re.search(r"steps misses the SLO at concurrency 16: .* slow gaps were ordinary steps", shown)


def test_a_live_server_is_explained_by_its_own_times_and_in_its_own_flags():
    Path("engine.json").write_text('{"step_ms": 20, "max_sequences": 2}')
    with served("serve", "--simulate", "--profile", "engine.json") as url:
        run("perf", "--url", url, "--parallel", 6, "--number", 12, "--output-tokens", 12, "--warmup-num", 0)
    (made,) = result = evalkit.open_results().explain()
    assert (made.explanation.source, made.explanation.limit.value) == ("server_times", 2)
    assert made.explanation.queue_time == pytest.approx(made.queue_time.mean, rel=0.01)
    assert "Try a higher --slots" in text_of(result)


def test_runs_that_cannot_be_explained_say_so():
    run("import", write_rows([{"start_time": 1.7e9 + second, "latency": 2.0} for second in range(5)]))
    shown = words(run("explain").stdout)
    assert shown.startswith("Run 1 has neither first tokens nor gaps")
    assert "not streamed" in shown
    causes = evalkit.open_results().causes()
    assert causes[causes.slow].groupby("wait").sum().empty
    assert "no run" in run("explain", "absent", status=2).stderr.lower()
