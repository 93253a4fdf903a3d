"""Each of the viewer's pages in Chromium, on real runs. No test may see a console message or another host."""

import os
import re
import sqlite3
import threading
from contextlib import chdir, closing
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import evalkit
from evalkit.report.cells import number
from tests.support.browser import CHROMIUM, chromium, settled, watched
from tests.support.processes import gaps, run, started, stored
from tests.support.scripted import AB, Reply, echoing, says
from tests.support.sources import byte_tokenizer, data_url, picture, write_rows
from tests.support.viewing import MARKUP, NAME, fetch, make_runs, root_of, viewer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("viewed")):
        make_runs("runs.db")
    return str(folder / "runs.db")


@pytest.fixture(scope="module")
def address(db):
    with viewer("--db", db) as printed:
        yield printed


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def context(browser):
    """Its pages share a cache, so Plotly is compiled once."""
    with browser.new_context(viewport={"width": 1280, "height": 1100}) as made:
        made.set_default_timeout(120_000)
        yield made


@pytest.fixture
def page(context):
    with context.new_page() as tab:
        events = watched(tab, lambda url: urlsplit(url).hostname == "127.0.0.1")
        tab.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        hosts = set()
        yield tab
        assert (events, len(hosts)) == ([], 1)


@pytest.fixture
def ids(db):
    return lambda name: [one.id for one in evalkit.show(name, db=db)]


def visit(page, address):
    page.goto(address)
    return settled(page)


def follow(page, action):
    with page.expect_navigation():
        action()
    return settled(page)


def click(page, name, role="link"):
    return follow(page, page.get_by_role(role, name=name).first.click)


def column(page, place=0, within="#list"):
    return page.locator(f"{within} tr:has(td a) td:nth-child({place + 1})").all_inner_texts()


def names(page):
    return page.locator(".commands .name a").all_inner_texts()


def view_of(page, name):
    return page.evaluate(f"document.querySelector('#{name} .plot').layout.xaxis.range")


def pixel(page, name, seconds, height):
    """Return the point of a chart at a time, and at a fraction of the height of its first panel."""
    area = page.locator(f"#{name} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box, (begin, end) = area.bounding_box(), view_of(page, name)
    return box["x"] + box["width"] * (seconds - begin) / (end - begin), box["y"] + box["height"] * height


def point_and_click(page, x, y):
    page.mouse.move(x, y, steps=3)
    page.locator(".hoverlayer :is(.hovertext, .legend)").first.wait_for()
    return follow(page, lambda: page.mouse.click(x, y))


def test_the_list_is_searched_filtered_and_sorted_by_keys(page, address):
    everything = names(visit(page, address))
    assert everything[:2] == ["candidate", "reference"]
    page.keyboard.press("/")
    page.keyboard.type("GPU=none")
    assert names(follow(page, lambda: page.keyboard.press("Enter"))) == ["sweep"]
    assert names(follow(page, page.go_back)) == everything
    page.get_by_role("searchbox").fill("")
    evals = names(follow(page, lambda: page.select_option("[name=kind]", "eval")))
    assert evals == ["bad", "good", "perplexity", "seen", "judged", "eval"]
    assert names(click(page, "Score")) == ["seen", "judged", "good", "bad", "eval", "perplexity"]
    assert names(click(page, "Score")) == ["eval", "bad", "good", "seen", "judged", "perplexity"]  # a tie
    assert names(follow(page, lambda: page.select_option("[name=verdict]", "fail"))) == []
    assert len(names(click(page, "Show all"))) == len(everything)
    assert names(visit(page, f"{address}?verdict=fail&kind=fidelity")) == ["candidate"]
    page.keyboard.press("j")
    assert "candidate" in follow(page, lambda: page.keyboard.press("Enter")).inner_text("h1")


def test_two_ticks_compare_and_three_rank(page, address, db):
    visit(page, f"{address}?q=nightly")
    for key in "jxjx":
        page.keyboard.press(key)
    comparison = evalkit.open_results(db).compare("nightly~1", "nightly")
    assert click(page, "Compare", "button").inner_text(".answer") == comparison.message
    assert page.locator("figure svg").count()
    baseline = page.inner_text("dd a")
    assert click(page, "Swap the sides").inner_text("dd a") != baseline
    visit(page, f"{address}?q=stall").get_by_role("checkbox").check()  # the other two are still ticked
    assert click(page, "Rank 3", "button").inner_text("h1") == "A ranking of 3"
    assert "their workloads differ" in page.inner_text(".answer")


@pytest.mark.parametrize(
    "name", ["batching", "search", "tuning", "ab", "fidelity", "check", "profile", "classes", "imported", "eval"]
)
def test_each_kind_has_the_consoles_answer_and_tables(page, address, db, name):
    follow(visit(page, address), page.locator(".name").get_by_role("link", name=name, exact=True).click)
    shown = evalkit.show(name, db=db).presentation()
    assert page.inner_text(".answer") == (shown.verdict.message or shown.summary)
    assert page.locator("figure").count() == page.locator("figure:has(svg)").count() == len(shown.charts)
    on_the_page = " ".join(page.locator("main").evaluate("main => main.innerHTML.replace(/<[^>]*>/g, ' ')").split())
    numbers = set(re.findall(r"\d[\d,]*\.\d+", run("show", name, "--db", db).stdout))
    assert numbers <= set(re.findall(r"\d[\d,]*\.\d+", on_the_page))


def test_a_name_leads_to_its_history(page, address, ids):
    click(visit(page, f"{address}runs/{ids('nightly')[0]}"), "The history of nightly")
    assert column(page, within="main") == [str(ids(f"nightly~{back}")[0]) for back in (2, 1, 0)]
    assert page.locator("figure svg").count()


def test_a_percentile_leads_to_its_requests_and_those_to_their_causes(page, address, db, ids):
    rows = stored(f"run_id = {(run_id := ids('batching')[1])} and not warmup", db)
    beyond = [row for row in rows if row["ttft"] >= np.percentile([row["ttft"] for row in rows], 90)]
    slowest = max(beyond, key=lambda row: row["ttft"])
    visit(page, f"{address}runs/{run_id}")
    follow(page, page.locator("tr", has_text="p90").locator("a").first.click)
    assert column(page) == [str(row["seq"]) for row in sorted(beyond, key=lambda row: -row["ttft"])]

    follow(page, page.locator("#list td a").first.click)
    assert slowest["prompt"][:200] in page.inner_text("#conversation")
    assert f"queued for {number(slowest['queue_time'], 1e3)} ms" in page.inner_text("#waits")
    parts = re.findall(r": ([\d,.]+) ms", page.locator("#waits .legend").first.inner_text())
    wait = slowest["ttft"] + slowest["send_delay"] * ("when it was due" in page.inner_text("#waits"))
    assert sum(float(part.replace(",", "")) for part in parts) == pytest.approx(wait * 1e3, rel=0.04)
    heights = page.evaluate("document.querySelector('#gaps .plot').data.at(-1).y")
    assert heights == pytest.approx([gap * 1e3 for gap in gaps(slowest)])
    overlap = f"start_time <= {slowest['end_time']!r} and end_time >= {slowest['start_time']!r}"
    assert f"Beside it: {len(stored(f'run_id = {run_id} and {overlap}', db)) - 1} requests" in page.inner_text("main")
    assert f"Request {slowest['seq'] - 1}" in follow(page, lambda: page.keyboard.press("p")).inner_text(".title")


def test_the_charts_zoom_together_and_the_address_follows(page, address, ids):
    whole = view_of(visit(page, f"{address}runs/{ids('batching')[1]}/time"), "charts")
    assert "waiting to be admitted" in page.inner_text("#timeline .legend")
    page.mouse.move(*pixel(page, "charts", whole[1] * 0.25, 0.5))
    page.mouse.down()
    page.mouse.move(*pixel(page, "charts", whole[1] * 0.75, 0.5), steps=5)
    follow(page, page.mouse.up)
    zoomed = view_of(page, "charts")
    assert zoomed == pytest.approx([whole[1] * 0.25, whole[1] * 0.75], rel=0.02)
    assert view_of(page, "timeline") == view_of(page, "server") == zoomed
    assert view_of(follow(page, page.reload), "timeline") == zoomed
    assert view_of(follow(page, lambda: page.keyboard.press("ArrowRight")), "timeline")[1] == pytest.approx(
        whole[1], 0.02
    )
    page.go_back()
    page.wait_for_function(
        "at => document.querySelector('#timeline .plot').layout.xaxis.range[0] === at", arg=zoomed[0]
    )
    assert view_of(follow(page, lambda: page.keyboard.press("0")), "server") == whole


def test_a_spike_leads_to_its_requests_and_a_bar_to_its_own(page, address, db, ids):
    rows = stored(f"run_id = {ids('stall')[0]}", db)
    longest, origin = max(rows, key=lambda row: max(gaps(row))), min(row["start_time"] for row in rows)
    began = longest["start_time"] + longest["ttft"] + sum(gaps(longest)[: np.argmax(gaps(longest))]) - origin
    visit(page, over_time := f"{address}runs/{ids('stall')[0]}/time")
    spike = page.locator("#spikes li", has_text=f"ITL reached {number(max(gaps(longest)), 1e3)} ms")
    follow(page, spike.get_by_role("link", name="Its requests").click)
    assert str(longest["seq"]) in column(page)[:8]

    windows = visit(page, over_time).evaluate("document.querySelector('#charts .plot').data[0].customdata")
    window = next(edges for edges in windows if edges[0] <= began < edges[1])
    point_and_click(
        page, *pixel(page, "charts", window[0] * 0.8 + window[1] * 0.2, 1.9)
    )  # the panel of ITL is the second
    assert parse_qs(urlsplit(page.url).query)["by"] == ["max_itl"]
    assert column(page)[0] == str(longest["seq"])

    follow(page, page.go_back)
    bars, (low, high) = page.locator("#timeline .plot").evaluate("plot => [plot.data[0], plot.layout.yaxis.range]")
    lane = bars["y"][bars["customdata"].index(longest["seq"])]
    point_and_click(page, *pixel(page, "timeline", began + 0.7, (high - lane) / (high - low)))
    assert page.inner_text(".title h2") == f"Request {longest['seq']}"


def test_a_conversation_reads_as_one(page, address, ids):
    visit(page, f"{address}runs/{ids(NAME)[0]}/requests/1")
    roles = page.locator("#conversation .message > :first-child").all_inner_texts()
    assert [role.split()[0] for role in roles] == [
        *("system", "user", "reasoning", "assistant", "calls"),
        *("tool", "user", "reasoning", "assistant", "calls"),
    ]
    assert page.locator("#conversation pre").all_inner_texts()[:4] == [
        "Be brief.",
        f"First {MARKUP}",
        f"Hm {MARKUP}",
        MARKUP,
    ]
    assert "Second" in page.inner_text(".turn[aria-current]")


def test_samples_are_filtered_searched_and_set_side_by_side(page, address, ids):
    def asked(page):
        return sorted(int(re.search(r"What is (\d+)", text)[1]) for text in page.locator("article").all_inner_texts())

    click(visit(page, f"{address}runs/{ids('bad')[0]}"), "Samples")
    first = asked(page)
    assert sorted(first + asked(follow(page, lambda: page.keyboard.press("n")))) == list(range(24))
    assert asked(click(page, "Wrong")) == [3, 5, 7, 8]
    assert asked(click(page, "Cut off")) == [5]
    follow(page, lambda: page.select_option("[name=beside]", str(ids("good")[0])))
    assert asked(click(page, "Another score")) == [7, 8]
    assert page.locator("article .badge").all_inner_texts() == ["right", "wrong"] * 2
    page.get_by_role("searchbox").fill("what is 7")
    assert asked(click(page, "Search", "button")) == [7]
    click(page, re.compile("^Sample [0-9a-f]"))
    assert page.locator("article .answered pre").all_inner_texts() == [f"{MARKUP}\n#### 8", f"{MARKUP}\n#### 9"]

    visit(page, f"{address}compare?of={ids('good')[0]}&of={ids('bad')[0]}")
    assert asked(click(page, "Samples that differ")) == [7, 8]
    assert "no verdict" in visit(page, f"{address}runs/{ids('judged')[0]}/samples").inner_text("#list")
    assert "It is right." in page.inner_text("#list")


def test_fidelity_shows_where_the_tokens_part(page, address, ids):
    for start in (f"runs/{ids('candidate')[0]}", f"compare?tick=c{ids('candidate')[0]}&tick=c{ids('reference')[0]}"):
        assert visit(page, address + start).inner_text(".answer").startswith("FAIL")
        click(page, "Where the tokens part")
        assert page.locator("article").first.locator("mark").all_text_contents() == [" cat", MARKUP]
        assert "They part at token 2, where KL is 1.9" in page.inner_text("article")  # (0.905 - 0.091) * 2.3


def test_another_slo_judges_the_run_again(page, address, db, ids):
    rows = stored(f"run_id = {(run_id := ids('batching')[1])} and not warmup", db)
    waits = sorted(row["ttft"] + row["send_delay"] for row in rows)
    limit = f"{(waits[-4] + waits[-3]) / 2 * 1e3:.4f}"
    assert visit(page, f"{address}runs/{run_id}").inner_text(".answer").startswith("Pass")
    page.get_by_label("SLO").fill(f'"ttft <= {limit} ms", tpot<=9s')
    click(page, "Judge again", "button")
    assert (
        page.inner_text(".answer")
        == evalkit.show(run_id, db=db, slo=[f"ttft<={limit}ms", "tpot<=9s"]).judgement.message
    )
    assert "92.5% of requests met" in page.inner_text(".answer")
    assert len(column(click(page, "The requests that missed the SLO"))) == 3
    follow(page, page.go_back).get_by_label("SLO").fill("ttft<=fast")
    assert "An SLO is METRIC<=TIME" in click(page, "Judge again", "button").inner_text("[role=alert]")
    assert page.inner_text(".answer").startswith("Pass")


def assert_markup_is_text(page):
    assert "class=injected" in page.locator("main").inner_text(), page.url
    assert page.locator(".injected, main script, main img").count() == 0, page.url


def pages_with_markup(ids):
    marked, bad = ids(NAME)[0], ids("bad")[0]
    return [
        *(f"runs/{marked}{tab}" for tab in ("", "/time", "/requests?only=all", "/requests/0", "/requests/2")),
        *("", f"compare?of={marked}&of={bad}&of=1", f"runs/{bad}/samples?beside={ids('good')[0]}"),
        f"runs/{ids('candidate')[0]}/samples",
    ]


def test_markup_in_an_address_stays_text(page, address):
    for path in [f"?q={NAME}", f"runs/1?slo={NAME.replace(' ', '/')}"]:
        assert_markup_is_text(visit(page, address + path))


def test_stored_markup_stays_text_and_a_phone_in_the_dark_scrolls_only_downwards(browser, address, ids):
    with browser.new_page(viewport={"width": 360, "height": 700}, has_touch=True, color_scheme="dark") as phone:
        events = watched(phone, lambda url: url.startswith(address))
        for path in [*(marked := pages_with_markup(ids)), f"runs/c{ids('batching')[0]}"]:
            assert visit(phone, address + path).evaluate("document.documentElement.scrollWidth") == 360, path
            if path in marked:
                assert_markup_is_text(phone)
        assert phone.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
        assert events == []


def test_a_running_run_updates_by_itself(page, serve):
    evalkit.perf(url=serve(says("a")).url, prompt="Hi", number=1, quiet=True)
    allowed = threading.Semaphore(0)
    server = serve(Reply([allowed.acquire, AB]))
    load = ("--prompt", "Hi", "--number", 30, "--warmup-num", 0, "--slo", "ttft<=10m", "--no-test-connection")
    with viewer() as address:
        visit(page, address).get_by_role("checkbox").check()
        with started("perf", "--url", server.url, "--model", "m", "--name", "live", *load):
            expect(page.locator("tr", has_text="live")).to_contain_text("running")
            assert page.get_by_role("checkbox").last.is_checked()
            assert "No request has ended yet" in visit(page, f"{address}runs/2/time").inner_text("main")
            allowed.release(10)
            expect(page.locator("#timeline figcaption")).to_contain_text("10 requests")
            assert click(page, "Result").inner_text(".answer").startswith("Inconclusive")
            allowed.release(20)
            expect(page.locator(".answer")).to_contain_text("Pass")
            expect(page.locator("h1")).not_to_contain_text("running")


def test_a_slow_page_says_so_and_then_appears(page, serve):
    evalkit.perf(url=serve(says("a")).url, prompt="Hi", number=1, quiet=True)
    with viewer("latest") as address:
        with closing(sqlite3.connect(os.environ["EVALKIT_DB"], 60)) as writer:
            writer.executescript("pragma locking_mode = exclusive; begin exclusive")
            page.goto(address)
            assert "Reading the requests" in page.inner_text("#loading")
        assert settled(page).inner_text("h1") == "Run 1"


def test_it_says_when_the_viewer_has_gone(context, serve):
    evalkit.perf(url=serve(says("a")).url, prompt="Hi", number=1, quiet=True)
    with context.new_page() as tab:
        with viewer("latest") as address:
            visit(tab, root_of(address))
        expect(tab.get_by_role("status")).to_contain_text("Start `evalkit view` again")


def test_a_sample_and_its_request_show_their_images(page, serve):
    images = [data_url(picture("red", (40, 30))), data_url(picture("blue", (20, 10), "bmp"))]
    rows = write_rows([{"question": "Is <image 1> like <image 2>?", "images": images, "answer": "no"}])
    evalkit.evaluate(url=serve(says("no")).url, task="qa", dataset_path=rows, no_test_connection=True, quiet=True)
    with viewer() as address:
        for tab in ("samples", "requests/0"):
            page.goto(f"{root_of(address)}runs/1/{tab}")
            shown = settled(page).locator(".message img")
            shown.first.scroll_into_view_if_needed()
            for image, width in zip(shown.all(), (40, 20), strict=True):
                expect(image).to_have_js_property("naturalWidth", width)
        with closing(sqlite3.connect("evalkit.db")) as database, database:
            database.execute("update images set media_type = 'text/html'")
        assert fetch(f"http://{urlsplit(address).netloc}{shown.first.get_attribute('src')}")[0] == 404
        page.goto("about:blank")


def test_a_window_of_a_perplexity_is_not_shown_as_an_answer(page, serve):
    rows, tokenizer = write_rows([{"text": "The cat sat on the mat."}]), byte_tokenizer()
    evalkit.evaluate(url=serve(echoing).url, task="perplexity", dataset_path=rows, tokenizer_path=tokenizer, quiet=True)
    with viewer() as address:
        page.goto(f"{root_of(address)}runs/1/samples")
        sample = settled(page).locator(".sample")
        expect(sample).to_contain_text(re.compile(r"scored, perplexity.*scored text\s*The cat sat", re.DOTALL))
        expect(sample).not_to_contain_text(re.compile("assistant|Its answer"))
        page.goto("about:blank")
