"""Starts the viewer, and makes real runs of every kind for it to show."""

import html
import json
import os
import re
import shutil
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import jinja2
from multidict import MultiDict

import evalkit
from evalkit.commands.view.pages import commands
from evalkit.commands.view.pages.base import Asked
from evalkit.commands.view.rendering import Renderer
from evalkit.commands.view.site import Site
from evalkit.redact import Redactor
from evalkit.report.terminal import Terminal
from evalkit.results.selection import Finder
from tests.support import questions
from tests.support.processes import ROOT, served, started
from tests.support.scripted import DONE, STOP, Reply, Scripted, delta, error, text, usage, whole
from tests.support.sources import write_rows

MARKUP = (
    "<img src=x onerror=alert(1) class=injected>\"'</pre></title><script>alert(2)</script><b class=injected>{{7*7}}"
)
NAME = "<i class=injected>n</i>"
ENGINE = {"step_ms": 8, "ms_per_sequence": 0.3, "ms_per_prefill_token": 0.06, "max_sequences": 4}


@contextmanager
def viewer(*words, **options):
    """Yield the address that `evalkit view` prints."""
    screenless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "BROWSER"}
    with started("view", *words, **{"env": screenless, "stdin": subprocess.DEVNULL} | options) as process:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield address


def root_of(address):
    return "/".join(address.split("/")[:4]) + "/"


def fetch(address, how="wait", **headers):
    """Return a page's status, its text and its headers."""
    request = urllib.request.Request(address, headers=headers | ({"Evalkit-Fetch": how} if how else {}))
    try:
        reply = urllib.request.urlopen(request, timeout=120)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode(errors="replace"), reply.headers


def words_of(page):
    """Return what a page says, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<main>")[2])).split())


def _on_an_engine(usual):
    Path("engine.json").write_text(json.dumps(ENGINE))
    with served("serve", "--simulate", "--profile", "engine.json") as url:
        lengths = {"min_prompt_length": 20, "max_prompt_length": 900, "output_tokens": 12}
        load = {"parallel": [1, 8], "number": [6, 40], "slo": "ttft<=60s", "server_metrics": True}
        evalkit.perf(**usual, **lengths, **load, url=url, name="batching")
        evalkit.profile(**usual, url=url, name="profile", max_duration=5)


def _with_a_stall(server, usual):
    """Every stream pauses once, for far longer than a busy machine would hold it up."""
    gate, paused = threading.Lock(), []

    def step():
        with gate:
            if len(server.seen) > 120 and not paused:
                paused.append(time.sleep(1.5))

    server.seen.clear()
    server.answer = lambda _: Reply([0.02, text("a"), *[0.02, step, text("b")] * 4, STOP, usage(5)])
    evalkit.perf(**usual, name="stall", prompt="Hi", parallel=4, number=240, warmup_num=0)


def _full_of_markup(server, usual):
    call = delta(tool_calls=[{"index": 0, "id": "c", "function": {"name": MARKUP, "arguments": json.dumps([MARKUP])}}])
    reply = Reply([delta(reasoning_content=f"Hm {MARKUP}"), 0.005, text(MARKUP), 0.005, call, STOP, usage(3), DONE])
    server.answer = lambda seen: error(400, MARKUP) if "fail" in seen.prompt else reply
    turns = [("system", "Be brief."), ("user", f"First {MARKUP}"), ("assistant", "x"), ("user", "Second")]
    talk = {"messages": [{"role": role, "content": said} for role, said in turns]}
    rows = write_rows([talk, {"messages": [{"role": "user", "content": "Please fail"}]}], "talks.jsonl")
    marked = usual | {"name": NAME, "tag": {"<u class=injected>": MARKUP}, "model": MARKUP}
    evalkit.perf(**marked, dataset_path=rows, multi_turn=True, number=2, warmup_num=0)


def _evals(server, usual):
    def answer(misses, seen):
        if (number := questions.asked(seen)) == 5:
            return questions.stream(["It is"], end={"finish_reason": "length"})
        return questions.stream([f"{MARKUP}\n#### {number + 1 + (number in misses)}"])

    for name, misses in {"good": {3}, "bad": {3, 7, 8}}.items():
        server.answer = lambda seen, misses=misses: answer(misses, seen)
        questions.evaluate(server, 24, name=name, max_tokens=50, db=usual["db"])


def _fidelities(server, usual):
    def greedy(second, other):
        tokens = [("The", "A"), (second, other), (" end", " stop")]
        tops = [[{"token": one, "logprob": -0.1}, {"token": two, "logprob": -2.4}] for one, two in tokens]
        choice = {"message": {"content": "".join(one for one, _ in tokens)}, "finish_reason": "length"}
        return whole(
            {"choices": [choice | {"logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]}}]}
        )

    server.answer = greedy(" cat", MARKUP)
    evalkit.fidelity(server.url, name="reference", number=4, db=usual["db"], quiet=True)
    server.answer = greedy(MARKUP, " cat")
    evalkit.fidelity("reference", server.url, name="candidate", db=usual["db"], quiet=True)


def make_runs(db):
    """The format's fixture has a search, a tuning, a check, classes of traffic and an import."""
    shutil.copy(ROOT / "tests/store/formats/3.db", db)
    _on_an_engine({"db": db, "quiet": True})
    server = Scripted()
    usual = {"url": server.url, "db": db, "quiet": True, "no_test_connection": True}
    for _ in range(3):
        evalkit.perf(**usual, name="nightly", input_tokens=8, output_tokens=2, number=24)
    evalkit.ab(server.url, server.url, db=db, quiet=True, name="ab", output_tokens=2, number=4)
    for make in (_with_a_stall, _full_of_markup, _evals, _fidelities):
        make(server, usual)
    server.stop()


def crawl(address, followed=""):
    """Return each page by its path, from the list on: one address of each sort for each run, if that is `followed`."""
    pages, waiting, seen = {}, [""], set()
    for path in waiting:
        status, page, _ = fetch(address + path)
        while 'data-follow="whole"' in page and "undrawn" not in page:  # tests/report draws the charts
            status, page, _ = fetch(address + path, "whole")
        assert status == 200, (path, words_of(page))
        pages[path] = page
        for link in re.findall(r'(?:href|data-source)="/[^/"]+/((?:runs|history)[^"]*)"', page):
            sort = re.sub(r"(?<=requests/)\d+|[?].*", "", link := html.unescape(link))
            if sort not in seen and re.match(followed, link):
                seen.add(sort)
                waiting.append(link)
    return pages


class _Compiled(dict):
    """Templates as Jinja has compiled them, which takes longer than rendering them."""

    set = dict.__setitem__


_COMPILED = jinja2.MemcachedBytecodeCache(_Compiled())


def in_process(make, query=(), **parts):
    """Return one page without a server, and without its charts."""
    site = Site(Finder(os.environ["EVALKIT_DB"]), [], Terminal(Redactor()))
    asked = Asked(site, parts, MultiDict(query), site.url(""), is_patient=make is commands.page)
    renderer = Renderer(site)
    renderer._templates.bytecode_cache = _COMPILED
    return renderer.response(make, asked).text
