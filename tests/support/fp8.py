"""Writes a model in the two layouts that FP8 checkpoints are published in."""

import json
import shutil

import safetensors.torch
import torch

from .greedy import reference

_BLOCK = 32
_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
_GROUP = {
    "targets": ["Linear"],
    "weights": _WEIGHTS,
    "input_activations": _WEIGHTS | {"strategy": "token", "dynamic": True},
}
FORMATS = {
    "fp8": {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]},
    "compressed-tensors": {
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": _GROUP},
    },
}


def quantize(folder, target, form):
    """Returns a plain model with the weights that the checkpoint stands for."""
    shutil.copytree(folder, target)
    model, saved = reference(folder), {}
    for name, weight in model.state_dict().items():
        saved[name] = weight
        if not name.endswith("_proj.weight"):
            continue
        rows, columns = (_BLOCK, _BLOCK) if form == "fp8" else (1, weight.shape[1])
        scale = weight.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3)) / 448
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        saved[name] = (weight / spread).to(torch.float8_e4m3fn)
        saved[name + ("_scale_inv" if form == "fp8" else "_scale")] = scale
        weight.copy_(saved[name].float() * spread)
    safetensors.torch.save_file(saved, target / "model.safetensors", {"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    config["quantization_config"] = {"quant_method": form, **FORMATS[form]}
    (target / "config.json").write_text(json.dumps(config))
    return model
