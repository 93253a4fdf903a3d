"""What only a GPU can run. `make gpu` runs these."""

import logging

import pytest
import torch

from evalkit_server import Engine
from tests.support.fp8 import FORMATS, quantize
from tests.support.greedy import GREEDY, TEXTS, check_greedy, check_preempted, reference, their_ids

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def test_greedy_ids_through_cuda_graphs(folder, caplog):
    with caplog.at_level(logging.INFO, "evalkit_server"):
        check_greedy(folder, "cuda")
        check_preempted(folder, "cuda")
    assert "replays CUDA graphs" in caplog.text
    assert "falls back" not in caplog.text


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
    widened = quantize(folder, tmp_path / "fp8", form).to("cuda")
    with Engine(tmp_path / "fp8", dtype="float32") as engine:
        (result,) = engine.generate(TEXTS[1], **GREEDY)
    assert result.token_ids == their_ids(widened, result.prompt_token_ids)
