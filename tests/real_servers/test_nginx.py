"""llama.cpp behind nginx with TLS, which buffers replies unless it is told not to."""

import json

import pytest

import evalkit
from tests.support import real_servers
from tests.support.processes import run, stored
from tests.support.sources import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real_servers")]


@pytest.fixture(scope="module")
def proxy(llama, tmp_path_factory):
    with real_servers.nginx(llama, tmp_path_factory.mktemp("nginx")) as started:
        yield started


@pytest.fixture
def url(proxy, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy[1]))
    return proxy[0]


def gate(url, transport, tokens, status):
    """With a limit that any true TPOT meets."""
    workload = ("--prompt", "Tell a long story.", "--output-tokens", tokens, "--ignore-eos", "-n", 2)
    flags = ("--transport", transport, "--slo", "tpot<=10s", "--fail-on-slo", "--json", "-")
    (made,) = json.loads(run("perf", "--url", url, *workload, *flags, status=status).stdout)["runs"]
    return made, {warning["code"]: warning["message"] for warning in made["warnings"]}


@pytest.mark.parametrize("tokens", [24, 120], ids=["whole", "in_bursts"])
def test_a_buffered_stream_is_flagged_and_fails_its_gate(url, transport, tokens):
    made, warnings = gate(url, transport, tokens, status=1)
    assert "proxy_buffering off" in warnings["buffered_stream"]
    assert made["tpot"] is None
    assert made["slo"]["unmeasured"] == ["tpot<=10s"]


def test_the_direct_path_and_the_cure_are_silent(llama, url, transport):
    for path in (llama, f"{url}/unbuffered/v1"):
        made, warnings = gate(path, transport, 24, status=0)
        assert set(warnings) == {"few_samples"}
        assert made["tpot"]["count"] == 2


def test_an_eval_gets_the_same_answers_through_it(llama, url):
    path = write_rows(
        [{"question": f"What is the capital of {land}?", "answer": "Paris"} for land in ("France", "Peru")]
    )
    for target in (llama, url):
        evalkit.evaluate(url=target, task="qa", dataset_path=path, max_tokens=12, parallel=1)
    answers = [row["output"] for row in stored()]
    assert "Paris" in answers[0]
    assert answers[:2] == answers[2:]


def test_check_fails_streaming_behind_a_buffer(url):
    found = [evalkit.check(url=f"{url}{path}/v1", only="streaming")[0].result for path in ("", "/unbuffered")]
    assert found == ["fail", "pass"]
