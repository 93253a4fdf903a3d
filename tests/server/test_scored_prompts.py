"""`prompt_logprobs` and `echo`, against a direct forward pass."""

import openai
import pytest
import tokenizers
import torch
import transformers

from evalkit_server import Engine, RequestError
from tests.support.greedy import TEXTS, reference

pytestmark = pytest.mark.slow
CAPITAL = {"model": "m", "prompt": "The capital of France is", "temperature": 0}


def check_scores(model, result, count):
    ids = result.prompt_token_ids
    logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1).detach()
    assert [item.token_id for item in result.prompt_logprobs] == ids[1:]
    for item, row in zip(result.prompt_logprobs, logprobs, strict=True):
        assert item.logprob == pytest.approx(float(row[item.token_id]), abs=1e-3)
        assert (row > item.logprob + 1e-3).sum() < item.rank <= (row > item.logprob - 1e-3).sum()
        assert [value for _, value in item.top] == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_scores_equal_a_direct_forward_pass_even_with_the_prompt_cached(tiny, kind):
    with Engine(folder := tiny(kind), device="cpu", slots=4, prefill_chunk=16) as engine:
        engine.generate(TEXTS, max_tokens=1)
        for result in engine.generate(TEXTS, max_tokens=2, prompt_logprobs=3, n=2):
            check_scores(reference(folder), result, 3)


def test_a_prompt_that_is_preempted_half_scored(folder):
    with Engine(folder, device="cpu", prefill_chunk=2, kv_cache_tokens=160) as engine:
        results = engine.generate([[1], list(range(127))], max_tokens=33, ignore_eos=True, prompt_logprobs=1)
        assert engine.load().preemptions > 0
    check_scores(reference(folder), results[1], 1)


def test_the_refusals(client, engine, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        client.completions.create(**CAPITAL, stream=True, extra_body={"prompt_logprobs": 0})
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        client.completions.create(**CAPITAL, max_tokens=0)
    monkeypatch.setattr(engine, "_has_encoder", True)
    with pytest.raises(RequestError, match="encoder"):
        engine.generate("a", prompt_logprobs=0)


def test_echo_of_ids_and_of_split_characters(client, engine):
    more = {"return_tokens_as_token_ids": True}
    prompts = [engine.encode("汉a"), [64]]
    reply = client.completions.create(model="m", prompt=prompts, echo=True, logprobs=0, max_tokens=0, extra_body=more)
    assert [choice.text for choice in reply.choices] == ["汉a", "a"]
    assert reply.choices[0].logprobs.text_offset == [0, 0, 0, 1]
    assert reply.choices[0].logprobs.tokens == [f"token_id:{token}" for token in prompts[0]]
    assert reply.choices[1].logprobs.token_logprobs == [None]
    plain = client.completions.create(model="m", prompt="hi", echo=True, max_tokens=2, logit_bias={64: 100}).choices[0]
    assert plain.text == "hiaa"
    assert plain.logprobs is None


def test_alternatives_that_look_alike_are_all_listed(client):
    reply = client.completions.create(model="m", prompt="汉字", echo=True, logprobs=20, max_tokens=0)
    assert {len(top) for top in reply.choices[0].logprobs.top_logprobs[1:]} <= {20, 21}


def test_a_sentencepiece_token_keeps_its_space(host, tiny):
    vocabulary = {"<unk>": 0, "▁a": 1, "▁cat": 2}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder := tiny())
    with Engine(folder, device="cpu", slots=1) as engine:
        reply = host(engine).completions.create(model="m", prompt="a", logprobs=0, max_tokens=2, logit_bias={2: 100})
    assert reply.choices[0].logprobs.tokens == [" cat", " cat"]
    assert reply.choices[0].text == " cat cat"
