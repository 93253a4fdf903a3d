"""What the console shows of a run, while it goes on and at its end."""

import os
import pty
import re

import pytest

from tests.support.processes import run, started
from tests.support.scripted import STOP, Reply, text, usage


def drawn(*words):
    ours, theirs = pty.openpty()
    with started(*words, stderr=theirs, env=os.environ | {"TERM": "xterm"}), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        shown = b""
        try:
            while True:
                shown += screen.read(65536)
        except OSError:
            return shown.decode()


def test_tokens_flow_before_the_first_request_ends(serve, transport):
    url = serve(Reply([0.05, *[text("a"), 0.05] * 60, STOP, usage(60)])).url
    shown = drawn(
        "perf",
        "--url",
        url,
        "--no-test-connection",
        "-n",
        2,
        "--parallel",
        2,
        "--transport",
        transport,
        "--warmup-num",
        0,
    )
    frames = [frame for frame in shown.split("concurrency 2 [") if " 0/2" in frame]
    assert any(re.search(r"2 in flight, about [1-9][\d.]+ tokens/s", frame) for frame in frames)
    assert any(re.search(r"TTFT p50 [\d.,]+, p99 [\d.,]+ ms; ITL p50", frame) for frame in frames)
    assert shown.endswith("\x1b[?25h\r" + "\x1b[1A\x1b[2K" * 4)  # the cursor is back, and the four lines are erased


@pytest.mark.parametrize(
    ("slo", "status"),
    [("ttft<=9s", "SLO met so far"), ("ttft<=1ms", "FAILING: 0% met ttft<=1ms"), ("itl.p99<=1ms", "is missed")],
)
def test_the_slo_and_the_time_left(serve, slo, status):
    url = serve(Reply([0.05, text("a"), 0.05, text("b"), STOP, usage(2)])).url
    shown = drawn("perf", "--url", url, "--duration", 1.5, "--slo", slo)
    assert status in shown
    assert "0:01 left" in shown


def test_few_percentiles_unless_all_are_asked_for(server):
    assert "p66" not in run("perf", "--url", server.url, "-n", 2).stdout
    assert "p66" in run("show", "--all-percentiles").stdout
    assert "p66" in run("perf", "--url", server.url, "-n", 2, "--all-percentiles").stdout
