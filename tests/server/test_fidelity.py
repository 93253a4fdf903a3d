"""`fidelity` on real models, held against their own forward passes."""

import json
import math
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

import evalkit
from evalkit import EvalkitError
from evalkit.store.rows import unpack_logprobs
from evalkit_server import Engine
from tests.support.processes import query, run, stored
from tests.support.scripted import says, whole

pytestmark = pytest.mark.slow
SMALL = {"dataset_path": "prompts.txt", "output_tokens": 12, "quiet": True}


@pytest.fixture(scope="module")
def models(tiny):
    """A random model that writes only letters, the same with noise in its weights, and with another template."""
    folders = {name: tiny() for name in ("same", "noisy", "template")}
    for name, folder in folders.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            model.lm_head.weight[:64] = model.lm_head.weight[90:] = 0
            model.lm_head.weight *= 2
            torch.manual_seed(1)
            for weights in model.model.layers.parameters() if name == "noisy" else ():
                weights += 0.02 * torch.randn_like(weights)
        model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["template"])
    tokenizer.chat_template = "x" + tokenizer.chat_template
    tokenizer.save_pretrained(folders["template"])
    return folders


@pytest.fixture(scope="module")
def engines(models):
    with ExitStack() as stack:
        yield {name: stack.enter_context(Engine(folder, device="cpu", slots=8)) for name, folder in models.items()}


@pytest.fixture
def url(engines, host):
    Path("prompts.txt").write_text("".join(f"Question {number}?\n" for number in range(8)))

    def start(name):
        engines[name].reset_prefix_cache()
        return str(host(engines[name]).base_url)

    return start


def direct_kls(models):
    """At every position of the reference's replies, over the tokens in both top tens and a bucket for the rest."""
    one, other = (transformers.AutoModelForCausalLM.from_pretrained(models[name]) for name in ("same", "noisy"))
    for row in stored("run_id = 1"):
        prompt, reply = json.loads(row["prompt_token_ids"]), json.loads(row["token_ids"])
        with torch.no_grad():
            p, q = (m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].softmax(1) for m in (one, other))
        for own, theirs in zip(p.double(), q.double(), strict=True):
            shared = [i for i in own.topk(10).indices.tolist() if i in theirs.topk(10).indices]
            a, b = (torch.cat([side[shared], 1 - side[shared].sum(0, keepdim=True)]) for side in (own, theirs))
            yield float((a * (a / b).log()).sum()), int(own.argmax() == theirs.argmax())


@pytest.mark.parametrize("route", ["", "completions"])
def test_the_kl_is_that_of_two_forward_passes(url, models, route):
    found = evalkit.fidelity(url("same") + route, url("noisy") + route, **SMALL)
    kls, agreeing = zip(*direct_kls(models), strict=True)
    assert found.scored > 0
    assert found.positions == len(kls) == 8 * 12
    assert found.kl.mean == pytest.approx(sum(kls) / len(kls), rel=1e-3)
    assert found.top1_agreement == sum(agreeing) / len(kls)
    assert found.worst[0].kl == pytest.approx(max(kls), rel=1e-3)
    assert found.kl.low < found.kl.mean < found.kl.high
    assert found.verdict == "fail"


def test_a_recorded_reference_travels_and_needs_no_file(url):
    assert evalkit.fidelity(url("same"), name="ref", **SMALL) is None
    run("export", "ref", "--output", "ref.db")
    Path("prompts.txt").unlink()
    done = run("fidelity", "ref.db", url("same"), "--parallel", 1, 8, "--db", "other.db", "--json", "-")
    found = json.loads(done.stdout)["fidelity"]
    assert (found["verdict"], found["identical"], found["top1_agreement"]) == ("pass", 8, 1)
    assert found["kl"]["high"] < 1e-6
    assert [level["concurrency"] for level in found["levels"]] == [1, 8]
    assert "lower bound" in done.stderr
    noisy = url("noisy")
    live = run("fidelity", "ref", noisy, "--name", "new", "--junit", "out.xml", status=1).stdout
    assert f"Reference  run 1, m at {evalkit.show('ref')[0].url}\nCandidate  m at {noisy}\n" in live
    assert "Reference % Candidate %" in " ".join(live.split())
    shown = run("show", "new").stdout
    assert shown.endswith(live)
    assert "TTFT" not in shown
    assert run("fidelity", "ref", "new", status=1).stdout == live
    asked, scored = query("select id, kind from runs where name = 'new' order by id")
    assert scored["kind"] == "scoring"
    assert run("fidelity", "ref", asked["id"], status=1).stdout == live
    assert "<failure" in Path("out.xml").read_text()
    run("fidelity", "ref", "new", "--max-kl", 5)
    assert "both sides" in run("fidelity", "ref", "ref.db", status=2).stderr


def test_one_url_at_two_loads(url):
    found = evalkit.fidelity(url("same"), parallel=[1, 8], **SMALL)
    assert (found.verdict, found.concurrency, found.reference_run) == ("pass", 8, 1)


def test_a_changed_template_is_called_that(url):
    found = evalkit.fidelity(url("same"), url("template"), max_kl=100, **SMALL)
    assert (found.verdict, found.prompt_token_mismatches) == ("fail", 8)
    assert "template" in found.message


def test_a_server_without_log_probabilities_never_passes(url, serve):
    chosen = {"content": [{"token": "a", "logprob": 0.0, "top_logprobs": [{"token": "a", "logprob": 0.0}]}]}
    sampled = whole({"choices": [{"message": {"content": "a"}, "logprobs": chosen, "finish_reason": "length"}]})
    for answer, message in ((says("a"), "gives no log probabilities"), (sampled, "only for the token")):
        with pytest.raises(EvalkitError, match=message):
            evalkit.fidelity(url("same"), serve(answer).url, **SMALL)
    assert not query("select id from runs")


@pytest.mark.parametrize("stream", [True, False])
def test_perf_stores_them(url, perf, stream):
    perf(url("same"), logprobs=True, prompt="Hi", number=1, max_tokens=20, stream=stream)
    (row,) = stored()
    positions = unpack_logprobs(row["logprobs"])
    assert "".join(position.token for position in positions) == row["output"]
    assert all(0 < math.exp(position.logprob) <= 1 for position in positions)
    assert json.loads(run("export", "--table", "requests", "--format", "jsonl").stdout)["logprobs"][0]["token"]
