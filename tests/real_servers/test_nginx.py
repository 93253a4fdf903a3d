"""A server behind nginx with TLS, which buffers replies unless it is told not to."""

import json
from contextlib import ExitStack

import pytest

import evalkit
from tests.support import real_servers
from tests.support.processes import run, stored
from tests.support.scripted import DONE, Reply, delta, event, usage, whole
from tests.support.sources import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def behind_nginx(tmp_path, monkeypatch):
    """Starts nginx before a URL, and returns its own."""
    with ExitStack() as stack:

        def start(upstream):
            url, authority = stack.enter_context(real_servers.nginx(upstream, tmp_path))
            monkeypatch.setenv("SSL_CERT_FILE", str(authority))
            return url

        yield start


def paced(gap):
    """Return an answer whose events have the size of llama.cpp's, which decides when nginx's buffers fill."""
    token = event({"choices": [{"index": 0, "delta": {"content": " a"}}], "system_fingerprint": "x" * 170})

    def answer(seen):
        count = seen.body["max_tokens"]
        if not seen.body.get("stream"):
            return whole({"choices": [{"message": {"content": " a" * count}, "finish_reason": "length"}]})
        return Reply([*[gap, token] * count, delta("length") + usage(count) + DONE])

    return answer


def gate(url, transport, tokens, status):
    """With a limit that any true TPOT meets."""
    workload = ("--prompt", "Tell a long story.", "--output-tokens", tokens, "--ignore-eos", "-n", 2)
    workload += ("--warmup-num", 0, "--model", "m", "--no-test-connection")
    flags = ("--transport", transport, "--slo", "tpot<=10s", "--fail-on-slo", "--json", "-")
    (made,) = json.loads(run("perf", "--url", url, *workload, *flags, status=status).stdout)["runs"]
    return made, {warning["code"]: warning["message"] for warning in made["warnings"]}


@pytest.mark.parametrize("tokens", [24, 120], ids=["whole", "in_bursts"])
def test_a_buffered_stream_is_flagged_and_fails_its_gate(behind_nginx, serve, transport, tokens):
    made, warnings = gate(behind_nginx(serve(paced(0.005)).url), transport, tokens, status=1)
    assert "proxy_buffering off" in warnings["buffered_stream"]
    assert made["tpot"] is None
    assert made["slo"]["unmeasured"] == ["tpot<=10s"]


def test_the_direct_path_and_the_cure_are_silent(behind_nginx, serve, transport):
    direct = serve(paced(0.025)).url
    for path in (direct, f"{behind_nginx(direct)}/unbuffered/v1"):
        made, warnings = gate(path, transport, 24, status=0)
        assert set(warnings) - {"client_bound"} == {"few_samples"}  # that one is true if this machine is busy
        assert made["tpot"]["count"] == 2


@pytest.mark.xdist_group("real_servers")
def test_an_eval_gets_the_same_answers_through_it(llama, behind_nginx):
    path = write_rows(
        [{"question": f"What is the capital of {land}?", "answer": "Paris"} for land in ("France", "Peru")]
    )
    for target in (llama, behind_nginx(llama)):
        evalkit.evaluate(url=target, task="qa", dataset_path=path, max_tokens=12, parallel=1)
    answers = [row["output"] for row in stored()]
    assert "Paris" in answers[0]
    assert answers[:2] == answers[2:]


def test_check_fails_streaming_behind_a_buffer(serve, behind_nginx):
    url = behind_nginx(serve(paced(0.025)).url)
    found = [
        evalkit.check(url=f"{url}{path}/v1", model="m", only="streaming")[0].result for path in ("", "/unbuffered")
    ]
    assert found == ["fail", "pass"]
