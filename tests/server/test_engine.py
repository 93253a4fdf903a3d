import logging
import queue
import random
import sys
from collections import Counter

import pytest
import torch
import transformers

from evalkit.errors import how_to_install
from evalkit_server import Engine, RequestError
from evalkit_server.engine import loading, sampler
from evalkit_server.engine.attention import KVCache, Span
from evalkit_server.engine.paged_model import PagedModel
from evalkit_server.generation import Prompt, Sampling, StartError
from evalkit_server.reply_parser import Detokenizer
from tests.support.fp8 import FORMATS, quantize
from tests.support.greedy import GREEDY, TEXTS, check_greedy, check_preempted, reference, their_ids
from tests.support.hosting import backend_for, hosted
from tests.support.hub import stand_in
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_greedy_ids_equal_those_alone_and_those_of_generate(tiny, kind, caplog):
    folder = tiny(kind, jittered=True)
    assert check_greedy(folder)[2].cached_tokens == 160
    check_preempted(folder)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "changes", "options", "falls_back"),
    [
        ("llama", {}, {"attn_implementation": "eager"}, False),
        ("qwen3", {"head_dim": 32}, {}, False),
        ("mistral", {"sliding_window": 20}, {}, False),
        ("mixtral", {"num_local_experts": 4}, {}, False),
        ("gemma3_text", {"sliding_window": 20, "head_dim": 16}, {}, False),
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 50.0}, {"attn_implementation": "eager"}, True),
        ("bloom", {}, {}, True),
        ("mamba", {}, {}, True),
    ],
)
def test_other_architectures(tiny, caplog, kind, changes, options, falls_back):
    with caplog.at_level(logging.INFO, "evalkit_server"):
        check_greedy(tiny(kind, **changes), **options)
    assert ("falls back to generate()" in caplog.text) == falls_back
    assert ("Batching" in caplog.text) == (not falls_back)


def test_a_seed_gives_the_same_ids_in_any_batch(engine):
    settings = {"seed": 5, "max_tokens": 20, "ignore_eos": True, "n": 2}
    first, second = engine.generate("Hello", **settings)
    assert engine.generate([*TEXTS, "Hello"], **settings)[-2:] == [first, second]
    assert first != second
    assert engine.generate("Hello", **settings | {"seed": 6})[0] != first


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.4}, {"top_p": 0.0}, {"min_p": 0.3, "temperature": 0.7}],
)
def test_tokens_are_drawn_with_the_right_chances(engine, folder, settings):
    scores = reference(folder)(torch.tensor([[5]])).logits[:, -1].detach() / settings.get("temperature", 1)
    scores = transformers.MinPLogitsWarper(settings.get("min_p", 0))(None, scores)
    scores = transformers.TopKLogitsWarper(settings.get("top_k", 257))(None, scores)
    chances = transformers.TopPLogitsWarper(settings.get("top_p", 1.0))(None, scores).softmax(1)[0]
    results = [r for seed in range(12) for r in engine.generate([5], n=128, max_tokens=1, seed=seed, **settings)]
    drawn = Counter(result.token_ids[0] for result in results)
    assert all(chances[token] > 0 for token in drawn)
    assert max(abs(drawn[token] / len(results) - float(chance)) for token, chance in enumerate(chances)) < 0.04


@pytest.mark.parametrize(("size", "settings"), [(20_000, {}), (4000, {"top_p": 0.9})])  # top_p sorts, which is slow
def test_draws_from_a_large_vocabulary_have_the_right_chances_and_survive_rounding(engine, size, settings):
    torch.manual_seed(0)
    logits = 3 * torch.randn(size)
    scores = transformers.TopPLogitsWarper(settings.get("top_p", 1.0))(None, logits[None])
    chances, order = scores[0].softmax(0).sort(descending=True)
    drawn, changed = [], 0
    for seed in range(16):
        batch = engine._sequences(Prompt([1]), Sampling(n=128, seed=seed, **settings), print)
        rows = logits.expand(128, -1)
        drawn.append(sampler.tokens(sampler.sample(rows, batch)))
        changed += (sampler.tokens(sampler.sample(rows + 2e-3 * torch.randn_like(rows), batch)) != drawn[-1]).sum()
    ranks = order.argsort()[torch.cat(drawn)]
    seen = torch.bincount(ranks, minlength=len(order)).cumsum(0) / len(ranks)
    assert (seen - chances.cumsum(0)).abs().max() < 1.63 / len(ranks) ** 0.5  # Kolmogorov and Smirnov, at 1%
    assert changed < 0.005 * len(ranks)


def test_the_penalties(engine, folder):
    model, (result,) = reference(folder), engine.generate("aaaa", repetition_penalty=5.0, **GREEDY)
    assert result.token_ids == their_ids(model, result.prompt_token_ids, repetition_penalty=5.0)
    (result,) = engine.generate([5], frequency_penalty=-0.7, presence_penalty=-2.0, **GREEDY)

    def penalize(ids, scores):
        counts = torch.bincount(ids[0, 1:], minlength=257)
        return scores + 0.7 * counts + 2.0 * (counts > 0)

    assert result.token_ids == their_ids(model, [5], logits_processor=[penalize]) != their_ids(model, [5])


def test_logit_bias(engine, folder):
    biases = {7: 4.5, 9: 3.0, their_ids(reference(folder), [5])[0]: -100}
    (result,) = engine.generate([5], logit_bias=biases, **GREEDY)
    theirs = their_ids(reference(folder), [5], sequence_bias=[[[token], float(bias)] for token, bias in biases.items()])
    assert result.token_ids == theirs
    assert 7 in theirs


def test_the_mask_is_absolute_and_logprobs_are_the_models_own(engine, folder):
    logprobs = reference(folder)(torch.tensor([[5]])).logits[0, -1].log_softmax(0).detach()
    worst = logprobs.argsort()[:2].tolist()
    (result,) = engine.generate([5], allowed_token_ids=worst, top_logprobs=3, **GREEDY)
    first = result.logprobs[0]
    assert first.token_id == worst[1]
    assert first.logprob == pytest.approx(float(logprobs[worst[1]]), abs=1e-4)
    assert [token for token, _ in first.top] == logprobs.topk(3).indices.tolist()
    hot = engine.generate([5], allowed_token_ids=worst, temperature=100, max_tokens=50, n=4)
    assert {token for result in hot for token in result.token_ids} == set(worst)
    assert engine.generate([5], allowed_token_ids=[256], min_tokens=3)[0].token_ids == [256]


@pytest.mark.parametrize(
    ("settings", "text", "reason", "count"),
    [
        ({}, "one two, three", "stop", 15),
        ({"max_tokens": 5}, "one t", "length", 5),
        ({"stop": ["x", "wo, t"]}, "one t", "stop", 10),
        ({"stop": "two!", "max_tokens": 7}, "one two", "length", 7),
        ({"stop": "e", "min_tokens": 4}, "one two, thr", "stop", 13),
        ({"stop_token_ids": [11]}, "one two", "stop", 8),
        ({"ignore_eos": True, "max_tokens": 20}, "one two, three", "length", 20),
    ],
)
def test_stopping(engine, say, settings, text, reason, count):
    say("one two, three")
    (result,) = engine.generate("Hello", **settings)
    assert result.text == text
    assert result.finish_reason == reason
    assert len(result.token_ids) == count


def test_min_tokens_holds_off_the_end(engine, say):
    say("")
    assert len(engine.generate("Hello", min_tokens=6)[0].token_ids) == 7


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_streaming_never_splits_a_character(name, request):
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.getfixturevalue(name))
    text = " naïve 汉字🧑‍🔬👍🏽 , done ."
    detokenizer, ids = Detokenizer(tokenizer.decode, tokenizer.encode("after 😀")), tokenizer.encode(text)
    pieces = [detokenizer.add(token, last=False) for token in ids]
    assert "".join(pieces) == text
    assert "" in pieces


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_the_pieces_of_any_reply_join_to_its_text(name, request):
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(request.getfixturevalue(name)), random.Random(0)
    for _ in range(200):
        ids = [draw.randrange(draw.choice([300, len(tokenizer)])) for _ in range(draw.randint(1, 30))]
        detokenizer = Detokenizer(loading.decoder(tokenizer), [])
        pieces = [detokenizer.add(token, last=at == len(ids)) for at, token in enumerate(ids, 1)]
        assert "".join(pieces) == tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def submit(engine, ids, **settings):
    outputs = queue.SimpleQueue()
    return outputs, engine.submit(Prompt(ids), Sampling.of(GREEDY | settings), outputs.put)


def test_a_stream_flows_while_a_long_prompt_is_read(engine):
    order = []
    stop = engine.submit(Prompt([5]), Sampling(ignore_eos=True), lambda _: order.append("running"))
    wait_for(lambda: order)
    before = len(order)
    engine.submit(Prompt([7] * 800), Sampling(max_tokens=1), lambda _: order.append("long"))
    wait_for(lambda: "long" in order)
    stop()
    assert order.index("long") - before >= 800 / 16 - 1
    wait_for(lambda: engine.load().running == 0)


@pytest.mark.parametrize("is_ahead", [False, True])
@pytest.mark.parametrize("fault", ["memory", "nan"])
def test_a_request_that_fails_harms_no_other(engine, monkeypatch, request, fault, is_ahead):
    if is_ahead:
        request.getfixturevalue("running_ahead")
    expected, embed = engine.generate(TEXTS[1:], **GREEDY), engine._model.get_input_embeddings().forward

    def poisoned(ids):
        if fault == "memory" and (ids == 255).sum() > 3:
            raise torch.OutOfMemoryError("out of memory")
        return embed(ids).masked_fill((ids == 255)[..., None] & ((ids == 255).sum() > 3), torch.nan)

    monkeypatch.setattr(engine._model.get_input_embeddings(), "forward", poisoned)
    outputs, _ = submit(engine, [255] * 40)
    assert engine.generate(TEXTS[1:], **GREEDY) == expected
    assert outputs.get(timeout=60).status == 500
    assert engine.generate(TEXTS[1:], **GREEDY) == expected


def test_a_step_waits_for_the_device_only_to_read_its_tokens(folder, engine):
    """Tensors on the meta device have no values, so any other read of one would raise."""
    model = reference(folder)
    paged = PagedModel(model, None, 64)
    model.to("meta")
    paged.cache, paged.device = KVCache(4), model.device
    settings = Sampling(top_k=5, top_p=0.5, repetition_penalty=2, min_tokens=2, allowed_token_ids=[1], top_logprobs=2)
    batch = [
        *engine._sequences(Prompt([1]), settings, print),
        *engine._sequences(Prompt([1]), Sampling(frequency_penalty=1, logit_bias={1: 2}), print),
    ]
    logits = paged.forward([Span([0], 9, 1), Span([2], 0, 5)], torch.ones(6, dtype=torch.long, device="meta"), [0, 5])
    assert sampler.sample(logits, batch).shape == (2, 8)


def test_generate_takes_text_ids_and_messages(engine):
    ids = engine.encode("<user>hi<assistant>")
    results = engine.generate(["<user>hi<assistant>", ids, [{"role": "user", "content": "hi"}]], **GREEDY)
    assert results == engine.generate(torch.tensor(ids), **GREEDY) * 3
    assert results[0].prompt_token_ids == ids
    with pytest.raises(RequestError, match="vocabulary"):
        engine.generate([257])
    with pytest.raises(TypeError, match="max_new_tokens"):
        engine.generate("hi", max_new_tokens=1)


def test_a_model_from_modelscope(folder, perf, monkeypatch, tmp_path):
    with (
        stand_in({"some/model": {file.name: file.read_bytes() for file in folder.iterdir()}}, monkeypatch, tmp_path),
        backend_for("--model", "some/model", "--data-source", "modelscope") as engine,
        hosted(engine) as url,
    ):
        assert perf(url, number=1, prompt="hi", max_tokens=2)[0].requests.ok == 1


def test_random_weights_need_no_file_and_are_the_same_at_each_start(tiny, caplog):
    (folder := tiny()).joinpath("model.safetensors").unlink()
    replies = []
    for seed in range(2):
        torch.manual_seed(seed)
        with Engine(folder, device="cpu", slots=2, random_weights=True) as engine:
            replies.append(engine.generate("Hello", **GREEDY))
        assert torch.initial_seed() == seed
    assert replies[0] == replies[1]
    assert "the replies mean nothing" in caplog.text


def test_random_weights_keep_the_end_tokens_and_do_not_stand_for_quantized_ones(tiny):
    transformers.GenerationConfig(eos_token_id=[256, 77]).save_pretrained(folder := tiny())
    with Engine(folder, device="cpu", slots=2, random_weights=True) as engine:
        assert engine.generate("a", allowed_token_ids=[77], max_tokens=3)[0].token_ids == [77]
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "awq", "bits": 4}
    config.save_pretrained(folder)
    with pytest.raises(StartError, match="cannot make quantized weights"):
        Engine(folder, device="cpu", random_weights=True)


def test_a_schema_says_which_library_it_lacks(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "evalkit_server.engine.grammars", raising=False)
    with Engine(folder, device="cpu", slots=2) as engine, pytest.raises(RequestError) as caught:
        engine.generate("a", response_format={"type": "json_object"})
    assert caught.value.status == 501
    assert str(caught.value) == f"This request needs a library. llguidance is not installed. {how_to_install('server')}"


def test_tags_survive_a_tokenizer_that_marks_them_special(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny(vocab_size=259))
    tokenizer.add_tokens(["<tool_call>", "<other>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with Engine(folder, device="cpu") as engine:
        texts = [engine.generate("a", allowed_token_ids=[token], max_tokens=1)[0].text for token in (257, 258)]
    assert texts == ["<tool_call>", ""]


@pytest.mark.parametrize("form", FORMATS)
def test_an_fp8_checkpoint_loads_and_says_that_it_is_widened(folder, tmp_path, caplog, form):
    widened = quantize(folder, tmp_path / "fp8", form)
    with Engine(tmp_path / "fp8", device="cpu", slots=2) as engine:
        (result,) = engine.generate(TEXTS[1], prompt_logprobs=0, **GREEDY)
    ids = result.prompt_token_ids
    assert result.token_ids == their_ids(widened, ids)
    last = widened(torch.tensor([ids])).logits[0, -2].log_softmax(0)[ids[-1]].item()
    assert result.prompt_logprobs[-1].logprob == pytest.approx(last, abs=1e-4)
    assert "widened to float32" in caplog.text
    assert "falls back" not in caplog.text
