"""Convert a SmolLM2 (Llama architecture, byte-level BPE) folder to GGUF."""

from __future__ import annotations

import argparse
import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object stored at `path`."""
    data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    return data


def interleave_rope(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorder each head's rows from two rotary halves to adjacent rotary pairs."""
    rows, columns = weight.shape
    halves = weight.reshape(heads, 2, rows // heads // 2, columns)
    return halves.transpose(0, 2, 1, 3).reshape(rows, columns)


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    """Describe the network's shape."""
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def add_tokenizer(writer: gguf.GGUFWriter, model_dir: Path, config: dict[str, Any]) -> None:
    """Store the vocabulary, merges, special tokens and chat template."""
    spec = read_json(model_dir / "tokenizer.json")
    text_of = {index: text for text, index in spec["model"]["vocab"].items()}
    text_of.update({token["id"]: token["content"] for token in spec["added_tokens"]})
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text_of[i] for i in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(model_dir / "tokenizer_config.json")["chat_template"])


def add_weights(writer: gguf.GGUFWriter, model_dir: Path, config: dict[str, Any]) -> None:
    """Store matrices as Q8_0 and norm vectors as float32."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for source, tensor in load_file(model_dir / "model.safetensors").items():
        name = names.get_name(source, try_suffixes=(".weight",))
        if name is None:
            raise SystemExit(f"no GGUF name for tensor {source}")
        weight = tensor.float().numpy()
        if source.endswith("q_proj.weight"):
            weight = interleave_rope(weight, config["num_attention_heads"])
        elif source.endswith("k_proj.weight"):
            weight = interleave_rope(weight, config["num_key_value_heads"])
        if weight.ndim == 1:
            writer.add_tensor(name, weight)
        else:
            writer.add_tensor(name, gguf.quantize(weight, q8), raw_dtype=q8)


def convert(model_dir: Path, out: Path) -> None:
    """Write the model in `model_dir` to the file `out`."""
    config = read_json(model_dir / "config.json")
    writer = gguf.GGUFWriter(out, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, model_dir, config)
    add_weights(writer, model_dir, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_toy(model_dir: Path, folder: Path) -> None:
    """Write a model with the tokenizer and template of `model_dir`, and one small layer of random weights.

    It writes only whole words, so its replies are valid text and never end.
    """
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model_dir / name, folder)
    config, width = read_json(model_dir / "config.json"), 64
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config |= {"hidden_size": width, "intermediate_size": width}
    (folder / "config.json").write_text(json.dumps(config))
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    weights = {f"model.layers.0.{name}_proj.weight": noise(width, width) / width**0.5 for name in matrices}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}.weight"] = torch.ones(width)
    weights["model.embed_tokens.weight"] = noise(config["vocab_size"], width)
    vocabulary = read_json(model_dir / "tokenizer.json")["model"]["vocab"]
    words = [index for text, index in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", text)]
    weights["lm_head.weight"] = torch.zeros(config["vocab_size"], width)
    weights["lm_head.weight"][words] = noise(len(words), width)
    save_file(weights, folder / "model.safetensors")


def main() -> None:
    """Convert MODEL_DIR to OUT."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", metavar="MODEL_DIR", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    args = parser.parse_args()
    convert(args.model_dir, args.out)


if __name__ == "__main__":
    main()
