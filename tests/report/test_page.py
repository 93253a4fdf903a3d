import html
import os
import re
import sqlite3
from contextlib import closing
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest

import evalkit
from evalkit.commands.perf.result import LoadResult
from evalkit.report.charts import loads
from tests.support.browser import CHROMIUM, chromium, opened
from tests.support.charts import each_chart_once, only_charts
from tests.support.processes import run
from tests.support.scripted import STOP, Reply, error, says, streaming, text, usage
from tests.support.simulated import request, stored, summary
from tests.support.sources import write_rows

HOSTILE = '</title></dd><script>alert(1)</script><img src=x onerror="alert(2)"> {{ 7 * 7 }} $\\oops$ 汉字'
BRIGHTNESS = """element => {
    const style = getComputedStyle(element), colour = element.tagName == 'BODY' ? style.backgroundColor : style.fill;
    return colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 3;
}"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with chromium() as launched:
        yield launched


@pytest.mark.slow
def test_in_a_browser(perf, serve, browser, monkeypatch):
    each_chart_once(monkeypatch)
    reply = Reply([0.01, text(HOSTILE), 0.01, text("b"), STOP, usage(2)])
    server = serve(lambda _: error(500, HOSTILE) if len(server.seen) % 9 == 0 else reply)
    for name in ("before", HOSTILE):
        perf(
            server, name=name, model=HOSTILE, prompt=HOSTILE, parallel=[1, 4], slo="ttft<=50ms", tag={HOSTILE: HOSTILE}
        )
    run("report", "before", HOSTILE, "--output", "r.html")
    for scheme, width in (("light", 1100), ("dark", 400)):
        with opened(browser, "r.html", color_scheme=scheme, viewport={"width": width, "height": 800}) as (page, events):
            assert page.inner_text("h1") == HOSTILE
            assert page.locator("script, img").count() == 0
            assert f"before against {HOSTILE}" in page.locator("p").all_inner_texts()
            headings = page.locator("h3:visible").all_inner_texts()
            assert headings[:2] == ["Throughput against each user's speed", "Latency against throughput"]
            assert page.locator("p.warning").first.bounding_box()["y"] < page.locator("svg").first.bounding_box()["y"]
            assert page.locator("figure svg:visible").count() >= 2
            assert page.locator(".narrow svg").first.is_visible() == (width == 400)
            assert f"HTTP 500: {HOSTILE}" in page.locator("details").last.text_content()
            paper, ink = page.locator("body").evaluate(BRIGHTNESS), page.locator("svg text").first.evaluate(BRIGHTNESS)
            assert (paper - ink) * (1 if scheme == "light" else -1) > 150
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert events == []


@pytest.mark.slow
def test_scores_in_a_browser(serve, browser, monkeypatch):
    only_charts(monkeypatch, "accuracy", "changes")
    rows = write_rows([{"question": f"Q{n}", "answer": "A", "subset": HOSTILE} for n in range(8)])
    for name, reply in (("before", "A"), ("after", "B")):
        evalkit.evaluate(url=serve(says(reply)).url, task="qa", dataset_path=rows, parallel=[1, 2], name=name)
    run("report", "before", "after", "--output", "r.html")
    with opened(browser, "r.html") as (page, events):
        said = page.inner_text(".answer") + page.inner_text("ul")
        assert "FAIL: regression in accuracy.score" in said
        assert "accuracy 100.0%" in said
        assert "Load did not change" in said
        assert "Accuracy against speed" in page.locator("h3:visible").all_inner_texts()
        assert "</title></dd><script>" in page.locator("details").last.text_content()
        assert page.locator("script, img").count() == 0
        assert events == []


@pytest.mark.parametrize("options", [{"stream": False}, {"prompt": "fail"}, {"rate": 50, "slo": "max_itl<=1s"}])
@pytest.mark.usefixtures("unarranged")
def test_runs_with_little_to_show(perf, serve, options, request, monkeypatch):
    whole = Reply([b'{"choices": [{"text": "a"}]}'], content_type="application/json")
    streamed = Reply([text("a"), text("b"), STOP])
    server = serve(
        lambda seen: error(500, "no") if seen.prompt == "fail" else streamed if seen.body["stream"] else whole
    )
    perf(server, number=1, parallel=[1, 2], **options)
    for words in (["latest"], ["latest", 1, 2], [1]):
        each_chart_once(monkeypatch)
        run("report", *words, "--gpus", 2)
        request.getfixturevalue("undrawn")  # the first has drawn them
        assert re.search(r'<p class="answer[ a-z]*">\w', Path("report.html").read_text())


def opening(*words):
    run("report", *words)
    return html.unescape(Path("report.html").read_text().partition("</style>")[2].partition("<h2>")[0])


@pytest.mark.slow
def test_several_names_are_ranked_and_no_label_overprints(perf, serve, browser, monkeypatch):
    for name, gap in {"_slow": 0.08, "fast $1": 0.01, "middle": 0.04}.items():
        perf(serve(streaming(0.01, gap)), name=name, parallel=[1, 2, 3, 4], number=12, slo="ttft<=9s")
    only_charts(monkeypatch, "pareto")
    assert "fast $1 wins" in opening("_slow", "fast $1", "middle")
    with opened(browser, "report.html") as (page, _):
        texts = page.locator(".broad svg").first.locator("text").all()
        boxes = [text.bounding_box() for text in texts]
        assert {"_slow", "fast $1", "middle", "Pareto front"} <= {text.text_content().strip() for text in texts}
        assert [pair for pair in combinations(boxes, 2) if overlap(*pair)] == []
        assert page.locator("table").first.locator("td:nth-child(2)").all_inner_texts() == [
            "fast $1",
            "middle",
            "_slow",
        ]
        assert "regression" not in page.content()


def overlap(one, other):
    def shared(start, size):
        return min(one[start] + one[size], other[start] + other[size]) - max(one[start], other[start])

    return shared("x", "width") > 1 and shared("y", "height") > 1


@pytest.mark.parametrize(
    ("odd", "why"), [({"input_tokens": 9}, "workloads differ"), ({"slo": "ttft<=8s"}, "SLOs differ")]
)
@pytest.mark.usefixtures("undrawn")
def test_unlike_runs_have_no_winner(perf, server, odd, why, monkeypatch):
    only_charts(monkeypatch, "pareto")
    for name in "abc":
        perf(server, name=name, number=2, **{"slo": "ttft<=9s"} | (odd if name == "c" else {}))
    assert f"no winner, since their {why}" in opening("a", "b", "c")


@pytest.mark.usefixtures("undrawn")
def test_checks_classes_and_history_are_in_it(perf, server, monkeypatch):
    each_chart_once(monkeypatch)
    for _ in range(2):
        perf(server, name="nightly", number=6, classes={"chat": {"slo": "ttft<=9s"}, "batch": {"weight": 1}})
    evalkit.check(url=server.url, only="seed", name="checked")
    run("report", "nightly", "checked")
    page = Path("report.html").read_text()
    assert "<h2>Classes of nightly" in page
    assert "<dl><dt>seed " in page
    assert "<summary>History of nightly" in page


@pytest.mark.usefixtures("unarranged")
def test_a_search_opens_on_its_answer(perf, serve, monkeypatch):
    only_charts(monkeypatch, "sweep", "pareto")
    server = serve(lambda _: error(429, "full") if server.in_flight > 2 else says("a", wait=0.1))
    found = perf(server, search="parallel", slo="ttft<=60s", number=8, prompt="Hi").search
    said = opening("--gpus", 2, "--gpu-hour-cost", 3, "--expected-rate", 100)
    assert re.search(f"Pass. The highest load that passes is concurrency {found.best}: .* met ttft<=60s", said)
    assert "GPUs for 100 requests/s" not in said
    assert "evalkit perf --search rate" in Path("report.html").read_text()
    assert "cost of a million output tokens" in said
    assert server.url in said
    assert f">{found.best} best<" in Path("report.html").read_text()


def test_a_flat_sweep_opens_on_its_knee():
    def step(index, concurrency, latency):
        rows = [request(seq // concurrency * latency, latency / 2, latency) for seq in range(40 * concurrency)]
        return stored(rows, id=index + 1, step=index, concurrency=concurrency)

    runs = [data.run for data in (step(0, 1, 1.0), step(1, 4, 3.85), step(2, 16, 16.5))]
    assert LoadResult(runs, {}, {}).presentation().summary.startswith("Throughput levels off at concurrency 1: ")


def test_a_search_draws_the_probes_that_failed_early():
    def probe(concurrency, requests, **more):
        return summary(requests, id=concurrency, concurrency=concurrency, config={"slo": ["ttft<=500ms"]}, **more)

    passed = probe(1, [request(float(start)) for start in range(10)])
    failed = probe(2, [request(0, ttft=0.9)] * 2, stop_reason="ended early")
    figure = loads.sweep([loads.Curve("", [passed, failed], SimpleNamespace(best_run=1))])
    drawn = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert drawn["p99"] == pytest.approx([100])
    assert drawn["p99 of a probe that failed early"] == pytest.approx([900])


def test_a_searchs_line_never_turns_back_and_a_curve_may_lack_a_metric():
    def probe(concurrency, interval, **more):
        return summary([request(n * interval, **more) for n in range(10)], id=concurrency, concurrency=concurrency)

    search = loads.Curve("a", [probe(1, 2.0), probe(2, 1.0), probe(3, 1.5), probe(4, 0.8)], SimpleNamespace(best_run=1))
    panel = loads.sweep([search, loads.Curve("b", [probe(1, 1.0, ttft=None)])]).axes[0]
    joined, aside = (list(line.get_xdata()) for line in panel.lines[:2])
    assert (len(joined), len(aside), sorted(joined)) == (3, 1, joined)
    assert not panel.yaxis.have_units()  # as it would if it were given text
    longer = summary([request(n * 2.0) for n in range(50)], id=1, concurrency=1)
    assert len(loads.sweep([search._replace(runs=[longer, probe(2, 1.0)])]).axes[0].lines[0].get_xdata()) == 1


@pytest.mark.usefixtures("unarranged")
def test_hours_of_requests_make_a_small_page(perf, server):
    """A mark for each request would take megabytes."""
    perf(server, number=10, output_tokens=3, store_text="none")
    with closing(sqlite3.connect(os.environ["EVALKIT_DB"])) as db, db:
        db.execute("""
            with recursive n(i) as (select 10 union all select i + 1 from n where i < 29999)
            insert into requests (run_id, seq, warmup, status, start_time, end_time, ttft, latency, completion_tokens)
            select 1, i, 0, 'ok', t + i / 3.0, t + i / 3.0 + 1, abs(random() % 999) / 1000.0, 1, 3
            from n, (select max(end_time) as t from requests)
        """)
    run("report")
    page = Path("report.html").read_text()
    assert "30,000 ok" in page
    assert len(page) < 300_000
