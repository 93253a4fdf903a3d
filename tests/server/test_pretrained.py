"""What only a pretrained language model shows. Loading one is slow, so these tests share it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from evalkit_server import Engine
from tests.server.test_scored_prompts import CAPITAL, check_scores
from tests.server.test_structured_output import SCHEMAS, following, validate
from tests.support.greedy import GREEDY, TEXTS, reference

pytestmark = pytest.mark.slow
RECORDED = Path(__file__).parents[1] / "support/recorded/vllm"
SIZES = {"device": "cpu", "slots": 6, "prefill_chunk": 32, "max_model_len": 128}


@pytest.fixture(scope="module")
def engine(smol_model):
    with Engine(smol_model, **SIZES) as engine:
        yield engine


@pytest.fixture(scope="module")
def model(smol_model):
    return reference(smol_model).requires_grad_(False)


def check_ranks(engine, model):
    """In a batch, whose last prompt comes from the prefix cache, which a model that is not batched lacks."""
    engine.reset_prefix_cache()
    results = engine.generate([*TEXTS, TEXTS[2]], **GREEDY)
    assert results[-1].cached_tokens == 32
    for result in results:
        logits = model(torch.tensor([result.prompt_token_ids + result.token_ids[:-1]]), logits_to_keep=12).logits
        assert result.token_ids == logits[0].argmax(1).tolist()


def test_smol_picks_what_a_forward_pass_ranks_highest(engine, model):
    check_ranks(engine, model)


def test_so_does_gpt2(gpt2_model):
    with Engine(gpt2_model, **SIZES) as engine:
        check_ranks(engine, reference(gpt2_model).requires_grad_(False))


def test_its_replies_follow_their_schemas(engine):
    def reply(schema):
        question = [{"role": "user", "content": "Describe a pet as JSON."}]
        return engine.generate(question, response_format=following(schema), temperature=0, max_tokens=80)[0]

    with ThreadPoolExecutor(5) as threads:
        for schema, result in zip(SCHEMAS[::4], threads.map(reply, SCHEMAS[::4]), strict=True):
            assert result.finish_reason == "stop"
            validate(result.text, schema)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_alike(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_alike(our_item, their_item)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, abs=1e-3)
    else:
        assert ours == theirs


def test_the_replies_are_those_of_vllm(host, engine, model):
    def ask(route="/completions", **body):
        return without_nulls(client.post(route, body=body, cast_to=object))

    def recorded(name):
        return without_nulls(json.loads((RECORDED / f"{name}.json").read_text()))

    client = host(engine)
    for name, body in {
        "completions-logprobs-echo": {"max_tokens": 1, "logprobs": 1, "echo": True},
        "completions-logprobs-echo-max0": {"max_tokens": 0, "logprobs": 0, "echo": True},
        "completions-prompt-logprobs": {"max_tokens": 1, "prompt_logprobs": 1},
    }.items():
        assert_alike(ask(**CAPITAL, **body)["choices"], recorded(name)["choices"])

    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = ask("/chat/completions", messages=question, max_tokens=1, prompt_logprobs=0)
    assert_alike(chat["prompt_logprobs"], recorded("chat-prompt-logprobs")["prompt_logprobs"])

    chunks = client.completions.create(**CAPITAL, max_tokens=2, stream=True, logprobs=1, echo=True)
    events = (RECORDED / "completions-echo-stream.sse").read_text().split("data: ")[1:3]
    for chunk, event in zip(chunks, events, strict=True):
        theirs = json.loads(event)["choices"][0]
        assert chunk.choices[0].text == theirs["text"]
        assert_alike(chunk.choices[0].logprobs.to_dict(), theirs["logprobs"])

    check_scores(model, engine.generate(TEXTS[2], max_tokens=1, prompt_logprobs=5)[0], 5)
