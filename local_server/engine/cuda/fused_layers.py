"""Decoder layers of the commonest shape, in a dozen kernels where transformers' own launch about forty.

Each small kernel costs a GPU a few microseconds, which over all layers is a quarter of a decoding step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn.functional import linear, rms_norm

from ..attention import STEP

# A short trial would miss what another family does only to long prompts or large values.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_GATED_AT_ONCE = 1024


@triton.jit
def _rotate_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    """Apply the rotary embedding to one token's queries or keys, in place."""
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        start, count = queries + token * query_stride, HEADS
    else:
        start, count = keys + token * key_stride, KEY_HEADS
    heads, features = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    cosine = tl.load(cosines + token * 2 * HALF + features, features < HALF).to(tl.float32)
    sine = tl.load(sines + token * 2 * HALF + features, features < HALF).to(tl.float32)
    firsts, is_there = start + heads * 2 * HALF + features, (heads < count) & (features < HALF)
    first, second = tl.load(firsts, is_there).to(tl.float32), tl.load(firsts + HALF, is_there).to(tl.float32)
    tl.store(firsts, first * cosine - second * sine, is_there)
    tl.store(firsts + HALF, second * cosine + first * sine, is_there)


@triton.jit
def _gate_kernel(both: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    """Multiply the second half of a token's row by the SiLU of its first half."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    gate = tl.load(both + token * 2 * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    gated = tl.load(both + token * 2 * WIDTH + WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + at, gate * tl.sigmoid(gate) * gated, at < WIDTH)


def rotate(query: torch.Tensor, key: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> None:
    """Apply the rotary embedding in place, to tensors of [token, head, feature]."""
    tokens, heads, features = query.shape
    sizes = heads, key.shape[1], features // 2, triton.next_power_of_2(heads), triton.next_power_of_2(features // 2)
    angles = cosines.contiguous(), sines.contiguous()
    _rotate_kernel[tokens, 2](query, key, *angles, query.stride(0), key.stride(0), *sizes)


def gate(both: torch.Tensor) -> torch.Tensor:
    """Return silu(left half) * right half."""
    tokens, width = len(both), both.shape[1] // 2
    output = both.new_empty(tokens, width)
    _gate_kernel[tokens, triton.cdiv(width, _GATED_AT_ONCE)](both, output, width, _GATED_AT_ONCE)
    return output


def _joined(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the parameters as one tensor. Each becomes a view of it, so that they take no more memory."""
    whole = torch.cat(list(parameters))
    for parameter, part in zip(parameters, torch.split(whole, [len(each) for each in parameters]), strict=True):
        parameter.data = part
    return whole


def _normed(tensor: torch.Tensor, norm: Any) -> torch.Tensor:
    return rms_norm(tensor, norm.weight.shape, norm.weight, norm.variance_epsilon)


class _FusedLayer:
    """Stands in for the `forward` of a decoder layer."""

    def __init__(self, layer: Any, window: int | None) -> None:
        self._layer, self._window = layer, window
        attention = layer.self_attn
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self._head_counts = [projection.out_features // attention.head_dim for projection in projections]
        self._qkv_weight = _joined([projection.weight for projection in projections])
        self._qkv_bias = None if attention.q_proj.bias is None else _joined([each.bias for each in projections])
        self._gate_up_weight = _joined([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])

    def __call__(
        self, hidden_states: torch.Tensor, *, position_embeddings: tuple[torch.Tensor, torch.Tensor], **_: Any
    ) -> torch.Tensor:
        layer, attention, residual = self._layer, self._layer.self_attn, hidden_states[0]
        qkv = linear(_normed(residual, layer.input_layernorm), self._qkv_weight, self._qkv_bias)
        query, key, value = torch.split(qkv.view(len(qkv), -1, attention.head_dim), self._head_counts, 1)
        if hasattr(attention, "q_norm"):
            query, key = _normed(query, attention.q_norm).contiguous(), _normed(key, attention.k_norm).contiguous()
        rotate(query, key, *position_embeddings)
        mixed = STEP.get().attend(query, key, value, attention.scaling, self._window)
        residual.addmm_(mixed.flatten(1), attention.o_proj.weight.T)
        gated = gate(linear(_normed(residual, layer.post_attention_layernorm), self._gate_up_weight))
        residual.addmm_(gated, layer.mlp.down_proj.weight.T)
        return hidden_states


def can_fuse(model: Any) -> bool:
    """Return whether a model's layers have the shape that `fusing` takes."""
    config = model.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return False
    if not type(model).__module__.startswith("transformers.") or getattr(config, "quantization_config", None):
        return False
    layer = model.model.layers[0]
    return layer.self_attn.o_proj.bias is None and layer.mlp.down_proj.bias is None


@contextmanager
def fusing(model: Any, windows: Sequence[int | None]) -> Iterator[None]:
    """Fuse a model's layers for good, unless the block raises an error. `windows` has each layer's sliding window."""
    try:
        for layer, window in zip(model.model.layers, windows, strict=True):
            layer.forward = _FusedLayer(layer, window)
        yield
    except Exception:
        for layer in model.model.layers:
            vars(layer).pop("forward", None)
        raise
