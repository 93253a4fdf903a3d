import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from tests.support.browser import CHROMIUM, opened
from tests.support.processes import run
from tests.support.scripted import STOP, Reply, error, says, text, usage
from tests.support.sources import write_rows

HOSTILE = '</title></dd><script>alert(1)</script><img src=x onerror="alert(2)"> {{ 7 * 7 }} $\\oops$ 汉字'
BRIGHTNESS = """element => {
    const style = getComputedStyle(element), colour = element.tagName == 'BODY' ? style.backgroundColor : style.fill;
    return colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 3;
}"""


@pytest.mark.slow
def test_in_a_browser(perf, serve):
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    reply = Reply([0.01, text(HOSTILE), 0.01, text("b"), STOP, usage(2)])
    server = serve(lambda _: error(500, HOSTILE) if len(server.seen) % 9 == 0 else reply)
    for name in ("before", HOSTILE):
        perf(
            server, name=name, model=HOSTILE, prompt=HOSTILE, parallel=[1, 4], slo="ttft<=50ms", tag={HOSTILE: HOSTILE}
        )
    run("report", "before", HOSTILE, "--output", "r.html")
    for scheme, width in (("light", 1100), ("dark", 400)):
        with opened("r.html", color_scheme=scheme, viewport={"width": width, "height": 800}) as (page, events):
            assert page.inner_text("h1") == HOSTILE
            assert page.locator("script, img").count() == 0
            headings = page.locator("h2").all_inner_texts()
            assert headings[:4] == [
                "Conclusions",
                "Throughput against latency",
                "Distributions",
                f"{HOSTILE} against before",
            ]
            assert page.locator("p.warning").first.bounding_box()["y"] < page.locator("svg").first.bounding_box()["y"]
            assert page.locator("figure svg").count() == 3 + 2 * 4
            assert f"HTTP 500: {HOSTILE}" in page.inner_text("details[open]")
            paper, ink = page.locator("body").evaluate(BRIGHTNESS), page.locator("svg text").first.evaluate(BRIGHTNESS)
            assert (paper - ink) * (1 if scheme == "light" else -1) > 150
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert events == []


@pytest.mark.slow
def test_scores_in_a_browser(serve):
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    rows = write_rows([{"question": f"Q{n}", "answer": "A", "subset": HOSTILE} for n in range(8)])
    for name, reply in (("before", "A"), ("after", "B")):
        evalkit.evaluate(url=serve(says(reply)).url, task="qa", dataset_path=rows, parallel=[1, 2], name=name)
    run("report", "before", "after", "--output", "r.html")
    with opened("r.html") as (page, events):
        said = page.inner_text("ul")
        assert "FAIL: regression in accuracy.score" in said
        assert "accuracy 100.0%" in said
        assert "Load did not change" in said
        assert page.locator("h2").all_inner_texts()[1] == "Accuracy against speed"
        assert "</title></dd><script>" in page.inner_text("details[open]")
        assert page.locator("script, img").count() == 0
        assert events == []


@pytest.mark.parametrize("options", [{"stream": False}, {"prompt": "fail"}, {"rate": 50, "slo": "max_itl<=1s"}])
def test_runs_with_little_to_show(perf, serve, options):
    whole = Reply([b'{"choices": [{"text": "a"}]}'], content_type="application/json")
    streamed = Reply([text("a"), text("b"), STOP])
    server = serve(
        lambda seen: error(500, "no") if seen.prompt == "fail" else streamed if seen.body["stream"] else whole
    )
    perf(server, number=1, parallel=[1, 2], **options)
    run("report", "latest", 1, 2)
    assert "Conclusions" in Path("report.html").read_text()


def test_a_search_opens_on_its_answer(perf, serve):
    server = serve(lambda _: error(429, "full") if server.in_flight > 2 else says("a", wait=0.1))
    found = perf(server, search="parallel", slo="ttft<=60s", number=8).search
    run("report")
    page = Path("report.html").read_text()
    assert f"<details open>\n<summary>Run {found.best_run}:" in page
    assert f">{found.best} best<" in page
    assert "met ttft&lt;=60s" in page
    assert server.url in page.partition("<h2>")[0]


@pytest.mark.slow
def test_a_million_requests_make_a_small_page(perf, server):
    perf(server, number=10, output_tokens=3, store_text="none")
    with closing(sqlite3.connect(os.environ["EVALKIT_DB"])) as db, db:
        db.execute("""
            with recursive n(i) as (select 10 union all select i + 1 from n where i < 999999)
            insert into requests (run_id, seq, warmup, status, start_time, end_time, ttft, latency, completion_tokens)
            select 1, i, 0, 'ok', t + i / 100.0, t + i / 100.0 + 1, abs(random() % 999) / 1000.0, 1, 3
            from n, (select max(end_time) as t from requests)
        """)
    run("report")
    page = Path("report.html").read_text()
    assert "1,000,000 ok" in page
    assert len(page) < 300_000
