"""What only a GPU can run. `make gpu` runs these."""

import logging

import pytest
import torch

from evalkit_server import Engine
from tests.support.fp8 import FORMATS, quantize
from tests.support.greedy import GREEDY, TEXTS, check_greedy, check_preempted, reference, their_ids

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 20}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("gemma3_text", {"sliding_window": 20, "head_dim": 16}),
        ("gpt2", {}),
    ],
)
def test_greedy_ids_through_cuda_graphs(tiny, caplog, kind, changes):
    folder = tiny(kind, jittered=True, **changes)
    with caplog.at_level(logging.INFO, "evalkit_server"):
        check_greedy(folder, "cuda")
        check_preempted(folder, "cuda")
    assert "replay CUDA graphs" in caplog.text
    assert "falls back" not in caplog.text


def test_the_plain_path(folder):
    check_greedy(folder, "cuda", attn_implementation="sdpa")


def test_a_seed_and_penalties_give_the_ids_of_the_cpu(folder):
    """The penalties depend on tokens that the host has not read when it launches the next step."""
    settings = {"seed": 3, "frequency_penalty": 1, "repetition_penalty": 1.5, "min_tokens": 5, "max_tokens": 40}
    results = []
    for device in ("cuda", "cpu"):
        with Engine(folder, device=device, dtype="float32", slots=8, prefill_chunk=32) as engine:
            results.append([engine.generate(TEXTS, stop_token_ids=[*range(9)], top_p=p, **settings) for p in (1, 0.8)])
    assert results[0] == results[1]


def test_a_mixture_of_experts_is_right_with_graphs_or_without(tiny):
    check_greedy(tiny("mixtral", num_local_experts=4), "cuda")


def test_half_precision_sampling(folder, caplog):
    settings = {"seed": 1, "top_p": 0.9, "max_tokens": 30, "allowed_token_ids": [3, 4, 5], "top_logprobs": 2}
    with Engine(folder) as engine:
        results = engine.generate(TEXTS, min_p=0.01, logit_bias={3: 1}, **settings)
        assert engine._model.dtype in (torch.float16, torch.bfloat16)
        assert engine.load().peak_gpu_memory > 0
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert {token for result in results for token in result.token_ids} <= {3, 4, 5}
    assert "falls back" not in caplog.text


def test_a_scored_prompt_and_a_schema(folder):
    pytest.importorskip("llguidance")
    answer = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    with Engine(folder, dtype="float32", prefill_chunk=16) as engine:
        (result,) = engine.generate(TEXTS[2], prompt_logprobs=0, response_format=answer, temperature=0)
    ids = torch.tensor(result.prompt_token_ids, device="cuda")
    logprobs = reference(folder, "cuda")(ids[None]).logits[0].log_softmax(1)
    expected = logprobs[:-1].gather(1, ids[1:, None])[:, 0].tolist()
    assert [item.logprob for item in result.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    assert result.text in ('"yes"', '"no"')


@pytest.mark.parametrize("form", FORMATS)
def test_an_fp8_checkpoint(folder, tmp_path, form):
    if form == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    widened = quantize(folder, tmp_path / "fp8", form).to("cuda")
    with Engine(tmp_path / "fp8", dtype="float32") as engine:
        (result,) = engine.generate(TEXTS[1], **GREEDY)
    assert result.token_ids == their_ids(widened, result.prompt_token_ids)
