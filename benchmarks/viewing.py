"""How soon the viewer shows a large database in Chromium, its memory, and what watching a run does to the run.

python -m benchmarks.viewing [size] [watching]
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from random import Random
from statistics import median

import evalkit
from evalkit.results.summaries import store_summary
from evalkit.store.store import Store
from tests.support.browser import chromium, settled
from tests.support.processes import EVALKIT, query, wait_for
from tests.support.scripted import Scripted, streaming

from . import client
from .reading import REQUESTS, TOKENS, copy_row, made_up_requests
from .timing_server import CPUS, measure
from .verdicts import Verdicts

RUNS, ROUNDS = 5000, 5
verdicts = Verdicts()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@contextmanager
def viewing(db):
    """Yield the address of a new viewer, a page of a new browser, and a function for the viewer's peak MB."""
    command, environment = [EVALKIT, "view", "--db", db], os.environ | {"BROWSER": "true"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as view:

        def peak():
            status = Path(f"/proc/{view.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

        try:
            address = view.stdout.readline().strip()
            with chromium() as browser:
                yield address, browser.new_page(viewport={"width": 1280, "height": 1000}), peak
        finally:
            view.terminate()


def seconds(page, action):
    """Return the time from an action until the page has all of its parts."""
    began = time.perf_counter()
    action()
    settled(page)
    return time.perf_counter() - began


def make():
    """One run of a million requests; and 5,000 commands of a run each, which is the most to judge."""
    server = Scripted(streaming(0.01, tokens=TOKENS))
    for db in ("large.db", "many.db"):
        evalkit.perf(url=server.url, db=db, prompt="Hi", number=1, warmup_num=0, parallel=8, slo="ttft<=1s", quiet=True)
    server.stop()
    changed, ids = next(made_up_requests(1, 2)), range(2, RUNS + 1)
    with closing(sqlite3.connect("large.db")) as db, db:
        copy_row(db, "requests", "run_id = 1 and seq = 0", changed, made_up_requests(1, REQUESTS))
    with closing(sqlite3.connect("many.db")) as db, db:
        copy_row(db, "invocations", "id = 1", ["id"], ({"id": n} for n in ids))
        rows = [{"id": n, "invocation_id": n, "name": f"nightly-{n % 50}"} for n in ids]
        copy_row(db, "runs", "id = 1", rows[0], rows)
        for run_id in ids:
            copy_row(db, "requests", "run_id = 1", changed, made_up_requests(run_id, 21))
    for db in ("large.db", "many.db"):
        with Store(db) as store:
            for run in store.runs():
                store_summary(store, run.id)


def _list():
    rounds = []
    for _ in range(ROUNDS):
        with viewing("many.db") as (address, page, peak):
            steps = ("", "?q=nightly-7", "?sort=ttft.p99:desc")
            rounds.append([*(seconds(page, lambda step=step: page.goto(address + step)) for step in steps), peak()])
            assert f"{RUNS:,} commands" in page.inner_text("#list")
    first, search, sort, memory = zip(*rounds, strict=True)
    verdicts.at_most(f"the list of {RUNS:,} runs, from a new viewer: seconds, at worst", max(first), 1)
    print(f"     a search {median(search):.2f} s; the first sort by a result, which judges all, {median(sort):.2f} s")
    verdicts.at_most("the viewer's memory: MB", max(memory), 500)


def _zoom(page, action):
    """Return the seconds until a zoom's charts and bars are drawn, and until the bars have their causes too."""
    began = time.perf_counter()
    action()
    page.wait_for_function("() => document.body.dataset.busy !== 'charts'")
    drawn = time.perf_counter() - began
    page.wait_for_function("() => !document.body.dataset.busy")
    return drawn, time.perf_counter() - began


def _zooms(page, span):
    """Zoom by halves down to a few requests, and then jump to views that it has not read."""
    times = [_zoom(page, lambda: page.keyboard.press("+")) for _ in range(15)]
    drag, random = "view => { Plotly.relayout(document.querySelector('#charts .plot'), view) }", Random(0)
    for width in (30, 100, 390, 1900, 20_000) * 6:  # 390 s has nearly the most bars, and 1,900 s the most rows
        begin = random.uniform(0, span - width)
        view = {"xaxis.range[0]": begin, "xaxis.range[1]": begin + width}
        url = page.url
        times.append(_zoom(page, lambda view=view, url=url: (page.evaluate(drag, view), page.wait_for_url(url.__ne__))))
        assert abs(page.evaluate("document.querySelector('#timeline .plot').layout.xaxis.range[0]") - begin) < 1e-3
    return times


def _large_run():
    opened = []
    for _ in range(ROUNDS):
        with viewing("large.db") as (address, page, _):
            opened.append([seconds(page, lambda tab=tab: page.goto(f"{address}runs/1{tab}")) for tab in ("", "/time")])
    for what, times in zip(("its result", "its charts and timeline"), zip(*opened, strict=True), strict=True):
        verdicts.at_most(f"{REQUESTS:,} requests, from a new viewer and browser: {what}, seconds", max(times), 3)
    with viewing("large.db") as (address, page, peak):
        seconds(page, lambda: page.goto(f"{address}runs/1/time"))
        drawn, coloured = zip(*_zooms(page, 0.2 * REQUESTS), strict=True)
        verdicts.at_most(f"{len(drawn)} zooms, {median(drawn):.2f} s at the median: at worst", max(drawn), 0.5)
        print(f"     with the bars' causes: {median(coloured):.2f} s at the median, and {max(coloured):.2f} at worst")
        for step in ("/requests?at=ttft.p99", "/requests/500000", "?slo=ttft<=150ms"):
            if "slo" in step:
                verdicts.at_most("the viewer's memory: MB", peak(), 500)
            print(f"     runs/1{step}: {seconds(page, lambda step=step: page.goto(f'{address}runs/1{step}')):.1f} s")
        assert "does not meet" in page.inner_text(".answer")
        verdicts.at_most("the viewer's memory, with the SLO judged again: MB", peak(), 500)


def size():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
        _list()
        _large_run()


def watching():
    """The viewer and the browser share the client's one core, and the server has the other."""
    load = client.perf(*client.HI, "--max-tokens", 128, "--parallel", 256, "--number", 2560)
    measure(client.perf(*client.HI, "--max-tokens", 2, "--number", 1))  # which makes the database
    os.sched_setaffinity(0, CPUS[1:] or CPUS)
    errors, updates = {False: [], True: []}, []
    with viewing(client.DB) as (address, page, _):
        page.on("response", lambda response: "figures" in response.url and updates.append(response))

        def watch(_):
            running = "select id from runs where status = 'running'"
            page.goto(f"{address}runs/{wait_for(lambda: query(running, client.DB))[0]['id']}/time")

        for is_watched in (False, True) * ROUNDS:
            truth = measure(load, meanwhile=watch if is_watched else None)
            page.goto("about:blank")
            errors[is_watched].append(client.errors(truth, client.latest())[:2])
    verdicts.at_least("drawings of each watched run", len(updates) / ROUNDS, 2)
    for place, name in enumerate(("p50", "p99")):
        alone, watched = (median(error[place] for error in errors[is_watched]) for is_watched in (False, True))
        what = f"error in TTFT {name}, {alone:.3f} ms alone and {watched:.3f} ms watched: the change"
        verdicts.at_most(what, abs(watched - alone), 0.1)
    print(f"     each round's errors, watched: {[[round(float(e), 3) for e in pair] for pair in errors[True]]}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("size", "watching"):
        {"size": size, "watching": watching}[part]()
    verdicts.exit()
