"""An embedding follows the steps that the model's sentence-transformers files list."""

import json

import pytest
import safetensors.torch
import torch

from evalkit_server.engine.embedder import Pooling, differences
from evalkit_server.generation import StartError

pytestmark = pytest.mark.slow
STATES = torch.tensor([[[3.0, 0.0], [0.0, 6.0], [9.0, 9.0]]])
MASK = torch.tensor([[True, True, False]])


def pooled(folder, steps, config):
    modules = [{"type": f"sentence_transformers.models.{step}", "path": f"{i}_{step}"} for i, step in enumerate(steps)]
    if steps:
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    return Pooling(str(folder), torch.device("cpu"))(STATES, MASK)[0].tolist()


@pytest.mark.parametrize(
    ("config", "vector"),
    [
        ({"pooling_mode_mean_tokens": True}, [1.5, 3]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [3, 0]),
        ({"pooling_mode_lasttoken": True}, [0, 6]),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True}, [3, 6, 1.5, 3]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [3 / 2**0.5, 6 / 2**0.5]),
        ({"pooling_mode": "weightedmean"}, [1, 4]),
    ],
)
def test_without_a_normalize_step_a_vector_keeps_its_length(tmp_path, config, vector):
    assert pooled(tmp_path, ["Transformer", "Pooling"], config) == pytest.approx(vector)


@pytest.mark.parametrize("steps", [["Transformer", "Pooling", "Normalize"], []])
def test_with_one_or_with_no_files_it_has_unit_length(tmp_path, steps):
    assert pooled(tmp_path, steps, {"pooling_mode": "mean"}) == pytest.approx([1 / 5**0.5, 2 / 5**0.5])


def test_a_dense_step(tmp_path):
    (dense := tmp_path / "2_Dense").mkdir()
    (dense / "config.json").write_text('{"activation_function": "torch.nn.modules.activation.ReLU"}')
    weights = {"linear.weight": torch.tensor([[2.0, 1.0], [-1.0, 0.0]]), "linear.bias": torch.ones(2)}
    safetensors.torch.save_file(weights, dense / "model.safetensors")
    assert pooled(tmp_path, ["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}) == [7, 0]


def test_an_unknown_step_is_refused(tmp_path):
    with pytest.raises(StartError, match="step of LSTM"):
        pooled(tmp_path, ["Transformer", "Pooling", "LSTM"], {})


def test_what_sentence_transformers_would_do_to_an_input_is_told(tmp_path):
    assert differences(str(tmp_path), 512) == []
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    (tmp_path / "config_sentence_transformers.json").write_text(
        '{"prompts": {"q": "ask: "}, "default_prompt_name": "q"}'
    )
    cut, prompt = differences(str(tmp_path), 512)
    assert "at 256 tokens" in cut
    assert "'ask: '" in prompt
