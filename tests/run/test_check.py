"""`check` and `--isolation`, on scripted servers whose one defect is known."""

import json
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

import evalkit
from evalkit import EvalkitError
from tests.support.defective import Model
from tests.support.processes import run, stored
from tests.support.scripted import error, says

DEFECTS = [
    *("streaming: buffered", "streaming: drops a token", "streaming: repeats the text"),
    *("tools: doubled", "tools: restarted", "tools: name again", "tools: new indices"),
    *("usage: none", "usage: not streamed", "usage: prompt doubled", "usage: prompt fixed"),
    *("usage: output doubled", "usage: output halved", "usage: always the cap", "usage: prompt in letters"),
    *("stop: loses all", "unicode: emoji broken both ways"),
    *("finish_reason: stop", "finish_reason: length", "finish_reason: none", "max_tokens: ignored"),
    *("stop: ignored", "stop: kept", "stop: leaks", "seed: ignored", "unicode: broken", "unicode: dropped"),
    *("context: cut", "context: crash", "tools: ignored", "tools: broken"),
    *("json_schema: ignored", "json_schema: any JSON", "errors: 500", "errors: accepted", "isolation: mixed up"),
]


@pytest.fixture
def model(serve):
    def start(*defect, **options):
        made = Model(*defect, **options)
        made.server = serve(made)
        return made.server

    return start


def results(server, **options):
    return {check.name: check.result for check in evalkit.check(url=server.url, **options)}


def test_a_sound_server_passes_all_and_its_requests_are_stored(model):
    server = model()
    done = run("check", "--url", server.url, "--json", "-", "--junit", "out.xml", "--name", "c")
    checks = json.loads(done.stdout)["checks"]
    assert [check["result"] for check in checks] == ["pass"] * 12
    assert all(check["evidence"] for check in checks)
    assert Counter(row["label"] for row in stored()) == {check["name"]: check["requests"] for check in checks}
    assert len(server.seen) <= 75
    assert ElementTree.parse("out.xml").getroot().get("tests") == "12"
    assert [(made.kind, made.status) for made in evalkit.show("c")] == [("check", "complete")]


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_fails_its_check_and_no_other(model, defect):
    found = evalkit.check(url=model(defect).url)
    assert [check.name for check in found if check.result == "fail"] == [defect.partition(":")[0]], found


def test_a_weak_model_fails_nothing_and_passes_nothing_emptily(model):
    found = results(model(weak=True))
    assert "fail" not in found.values()
    assert found["isolation"] == "skipped"


@pytest.mark.parametrize(("field", "name"), [("tools", "tools"), ("response_format", "json_schema"), ("seed", "seed")])
def test_a_clean_refusal_is_unsupported(model, field, name):
    assert results(model(f"refuses {field}"), only=name) == {name: "unsupported"}


def test_a_request_that_fails_is_no_evidence_that_the_seed_counts(serve, no_backoff):
    server = serve(lambda seen: error(429, "Busy.") if seen.body.get("seed") in (8, 9) else says("Always the same"))
    assert results(server, only="seed", model="m") == {"seed": "skipped"}


def test_a_request_that_fails_is_no_evidence_that_greedy_replies_vary(serve, no_backoff):
    model, unstreamed = Model("streaming: drops a token"), []

    def answer(seen):
        if seen.body.get("max_tokens") == 48 and not seen.body.get("stream"):
            unstreamed.append(seen)
            if len(unstreamed) > 1:
                return error(429, "Busy.")
        return model(seen)

    model.server = serve(answer)
    assert results(model.server, only="streaming") == {"streaming": "skipped"}


@pytest.mark.parametrize(
    ("name", "is_limited"),
    [("errors", lambda body: body.get("messages") == 7), ("context", lambda body: len(str(body)) > 3000)],
)
def test_a_rate_limit_is_no_defect(serve, no_backoff, name, is_limited):
    model = Model()
    model.server = serve(lambda seen: error(429, "Busy.") if is_limited(seen.body) else model(seen))
    assert results(model.server, only=name) == {name: "skipped"}


def test_context_keeps_to_its_cap_and_says_so(model):
    server = model("context: cut")
    (found,) = evalkit.check(url=server.url, only="context", context_tokens=500)
    assert (found.result, "--context-tokens" in found.evidence) == ("pass", True)
    assert max(len(prompt.split()) for prompt in server.prompts) == 500


def test_only_skip_and_a_check_of_ones_own(model):
    Path("mine.py").write_text(
        "from evalkit.plugin import *\n@register('polite')\nclass Polite(Check):\n    word: str = option('x')\n"
        "    def run(self, server):\n        return Finding('fail', self.word + server.ask(Turn('Hi', 1)).text)\n"
    )
    words = ["check", "--url", model().url, "--plugin", "mine.py", "--word", "said:", "--only", "polite", "seed"]
    told = run(*words, "--skip", "seed", status=1).stdout
    assert told.startswith("FAIL: polite (1 fail)")
    assert "said:" in told
    with pytest.raises(EvalkitError, match="Did you mean seed"):
        results(model(), only="sead")


@pytest.mark.parametrize(
    ("options", "result"), [({}, "pass"), ({"defect": "isolation: mixed up"}, "fail"), ({"weak": True}, "skipped")]
)
def test_isolation_throughout_a_run(model, perf, options, result):
    server = model(**options)
    runs = perf(server, isolation=True, parallel=4, number=24, input_tokens=50, prefix_length=20, output_tokens=8)
    assert runs[0].isolation.result == result
    assert bool(runs.problems) == (result == "fail")
    assert {len(prompt.split()) for prompt in server.prompts} == {70}
    if not options:
        assert runs[0].isolation.own == 24


def test_isolation_needs_synthetic_prompts(server, perf):
    with pytest.raises(EvalkitError, match="synthetic"):
        perf(server, isolation=True, prompt="Hello")


def test_a_server_that_cannot_stream_is_checked_without(model):
    found = results(model("refuses streams"))
    assert found == dict.fromkeys(found, "pass") | {"streaming": "unsupported"}


def test_a_server_that_only_streams_is_checked_with_streams(model):
    checks = evalkit.check(url=model("only streams").url)
    assert {check.name: check.result for check in checks if check.result != "pass"} == {"streaming": "unsupported"}
    assert all("Unstreamed replies are unsupported" in check.evidence for check in checks)
    assert not any("and not" in check.evidence for check in checks)


def test_a_server_that_stops_answering_fails_once(model):
    assert Counter(results(model("out of credit")).values()) == {"fail": 1, "skipped": 11}
