"""Which server is sent which key."""

import sys

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.commands import load
from evalkit.commands.base import Call
from evalkit.commands.tune.plan import build_plan
from evalkit.redact import Redactor
from evalkit.report.terminal import Terminal
from tests.support.processes import run
from tests.support.scripted import error, says, with_logprobs
from tests.support.sources import write_rows

SAME, OTHER = "127.0.0.1", "127.0.0.2"
COMPARE = {
    "ab": lambda *urls, **options: evalkit.ab(*urls, number=2, prompt="Hi", quiet=True, **options),
    "fidelity": lambda *urls, **options: evalkit.fidelity(*urls, number=2, quiet=True, **options),
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="127.0.0.2 stands for another host")


def answer(seen):
    return with_logprobs(0.9) if not seen.body.get("stream") else says("a")


def keys_at(server):
    return {seen.headers.get("authorization", "").removeprefix("Bearer ") for seen in [*server.seen, *server.gets]}


@pytest.fixture(autouse=True)
def usual_key(isolated, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "usual")


CASES = [
    (SAME, {}, {}, ("usual", "usual")),
    (OTHER, {}, {}, ("", "")),
    (SAME, {"api_key_a": "one"}, {}, ("one", "")),
    (SAME, {"api_key_b": ""}, {}, ("usual", "")),
    (SAME, {"api_key": ""}, {}, ("", "")),
    (SAME, {}, {"B": "two"}, ("", "two")),
    (OTHER, {"api_key_a": "one"}, {"A": "unused", "B": "two"}, ("one", "two")),
    (OTHER, {"api_key": "both"}, {}, ("both", "both")),
    (OTHER, {"api_key": "both", "api_key_b": " "}, {}, ("both", "")),
    (OTHER, {"api_key": "both"}, {"A": ""}, ("", "both")),
]


# Both commands get their keys from `side_configs`, so the longer one has a case for each source of a key.
@pytest.mark.parametrize(
    ("command", "host", "options", "variables", "keys"),
    [*(("fidelity", *case) for case in CASES), *(("ab", *CASES[at]) for at in (0, 1, 6, 8))],
)
def test_each_side_gets_only_its_key(serve, monkeypatch, command, host, options, variables, keys):
    for side, key in variables.items():
        monkeypatch.setenv(f"EVALKIT_API_KEY_{side}", key)
    servers = serve(answer), serve(answer, host=host)
    COMPARE[command](*(server.url for server in servers), **options)
    assert list(map(keys_at, servers)) == [{key} for key in keys]


@pytest.mark.parametrize("command", COMPARE)
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_says_why_no_key_was_sent(serve, command, status):
    urls = serve(answer).url, serve(error(status, "who are you?"), host=OTHER).url
    with pytest.raises(EvalkitError, match=r"not sent OPENAI_API_KEY.*Give --api-key-b or EVALKIT_API_KEY_B"):
        COMPARE[command](*urls)


def test_a_refusal_says_so_without_a_probe(serve):
    urls = serve(answer).url, serve(error(401, "who are you?"), host=OTHER).url
    assert "EVALKIT_API_KEY_B" in run("ab", *urls, "-n", 2, "--no-test-connection", status=1).stderr


def test_an_empty_key_is_no_key(serve, monkeypatch):
    monkeypatch.setenv("EVALKIT_JUDGE_API_KEY", "judges")
    server, judge = serve(answer), serve(says("VERDICT: PASS"))
    flags = ("--task", "qa", "--dataset-path", write_rows([{"question": "Q", "answer": "a"}]), "--judge-url", judge.url)
    run("eval", "--url", server.url, *flags, "--api-key", "", "--judge-api-key", "")
    assert keys_at(server) == keys_at(judge) == {""}


def test_a_tuning_sends_no_other_servers_key(monkeypatch):
    for side in "AB":
        monkeypatch.setenv(f"EVALKIT_API_KEY_{side}", "a vendor's")

    def keys(hosts):
        given = {"command": "x {port}", "url": "http://{host}:{port}", "grid": {"host": hosts}, "max_kl": 0.1}
        plan = build_plan(Call(load("tune"), given, Terminal(Redactor())))
        setting = plan.settings[0]
        gates = [plan.fidelity(setting, 8000, reference).configs[-1] for reference in (None, 1)]
        return {config.key for config in [plan.perf(setting, 8000), *gates]}

    assert (keys([SAME]), keys([SAME, OTHER])) == ({"usual"}, {None})


@pytest.mark.parametrize("key", ["theirs", ""])
def test_a_sides_own_key_keeps_a_shared_header_with_a_key_from_it(serve, key):
    servers = serve(answer), serve(answer)
    headers = {"Authorization": "Bearer ours", "X-Tenant": "t"}
    COMPARE["fidelity"](*(server.url for server in servers), headers=headers, api_key_b=key)
    assert list(map(keys_at, servers)) == [{"ours"}, {key}]
    assert servers[1].seen[0].headers["x-tenant"] == "t"
