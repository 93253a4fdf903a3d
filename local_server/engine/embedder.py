"""An encoder's embeddings: its states, pooled by the steps that its sentence-transformers files list."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
import transformers
from torch.nn import functional

from ..generation import Load, RequestError, StartError
from . import loading
from .devices import pick_device

# Each has a flag in older files, and a name in newer ones. Several are joined, in this order.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_USUAL_STEPS = [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Normalize", "path": ""}]
_TOKENS_A_PASS = 8192  # bounds the memory that a request with many inputs takes

log = logging.getLogger("evalkit_server")


def _file(where: str, name: str) -> str | None:
    try:
        return str(transformers.utils.cached_file(where, name))
    except OSError:
        return None


def _settings(where: str, name: str) -> Any:
    path = _file(where, name)
    return json.loads(Path(path).read_bytes()) if path else None


def _pool(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    lengths = mask.sum(1)
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), lengths - 1]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = mask * mask.cumsum(1) if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True)
    return (states * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = [named] if isinstance(named, str) else named or ["mean"]
    if unknown := set(modes) - set(_MODES):
        raise StartError(f"This model pools by {unknown.pop()}, which this server cannot. Serve it with another.")
    return modes


def _dense(where: str, folder: str, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    config, path = _settings(where, f"{folder}/config.json") or {}, _file(where, f"{folder}/model.safetensors")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if path is None or activation not in _ACTIVATIONS:
        raise StartError(f"The model's {folder} needs model.safetensors, and one of {', '.join(_ACTIVATIONS)}.")
    weights = {name: tensor.to(device, torch.float32) for name, tensor in safetensors.torch.load_file(path).items()}
    activate = getattr(torch.nn, activation)()
    return lambda vectors: activate(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))


def differences(where: str, context: int) -> list[str]:
    """Return what sentence-transformers would do to an input, and a server does not."""
    notes = []
    trained = (_settings(where, "sentence_bert_config.json") or {}).get("max_seq_length")
    if trained and trained < context:
        notes.append(f"cuts an input at {trained} tokens, and this server embeds up to {context} whole")
    config = _settings(where, "config_sentence_transformers.json") or {}
    if prompt := (config.get("prompts") or {}).get(config.get("default_prompt_name")):
        notes.append(f"puts {prompt!r} before each input, which here is left to the client")
    return notes


class Pooling:
    """Turns an encoder's states into vectors. A model without sentence-transformers' files gets the unit mean."""

    def __init__(self, where: str, device: torch.device) -> None:
        self._modes = ["mean"]
        self._after: list[Callable[[torch.Tensor], torch.Tensor]] = []
        for step in _settings(where, "modules.json") or _USUAL_STEPS:
            kind = step["type"].rpartition(".")[2]
            if kind == "Pooling":
                self._modes = _modes(_settings(where, f"{step['path']}/config.json") or {})
            elif kind == "Dense":
                self._after.append(_dense(where, step["path"], device))
            elif kind == "Normalize":
                self._after.append(partial(functional.normalize, dim=1))
            elif kind != "Transformer":
                raise StartError(f"This model has a step of {kind}, which this server lacks. Serve it with another.")

    def __call__(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = torch.cat([_pool(mode, states, mask) for mode in self._modes], 1)
        for step in self._after:
            vectors = step(vectors)
        return vectors


class Embedder:
    """A `Backend` that generates nothing."""

    tool_format, speech = "", None

    def __init__(
        self, checkpoint: loading.Checkpoint, device: str, dtype: str, attention: str | None, max_model_len: int | None
    ) -> None:
        loaded = loading.load(checkpoint, pick_device(device), dtype, attention, encoder=True)
        self._model, self._tokenizer = loaded.model, loaded.tokenizer
        self._pooling = Pooling(loaded.where, loaded.model.device)
        config = loaded.model.config
        self.vocabulary_size: int = config.vocab_size
        limits = (max_model_len, getattr(config, "max_position_embeddings", None), loaded.tokenizer.model_max_length)
        self.max_model_len: int = min(filter(None, limits))
        for difference in differences(loaded.where, self.max_model_len):
            log.warning("For this model, sentence-transformers %s.", difference)
        self._lock = threading.Lock()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def embed(self, inputs: Sequence[Sequence[int]]) -> Any:
        """Return a vector for each list of ids, as a NumPy array."""
        for ids in inputs:
            if not ids or not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
                raise RequestError("An input is empty, or has an id outside the vocabulary.", param="input")
            if len(ids) > self.max_model_len:
                message = f"An input's {len(ids)} tokens exceed the context of {self.max_model_len}. Shorten it."
                raise RequestError(message, param="input", code="context_length_exceeded")
        step = max(1, _TOKENS_A_PASS // max(map(len, inputs)))
        with self._lock, torch.inference_mode():
            vectors = torch.cat([self._pass(inputs[at : at + step]) for at in range(0, len(inputs), step)])
        return vectors.cpu().numpy()

    def _pass(self, inputs: Sequence[Sequence[int]]) -> torch.Tensor:
        width, pad, device = max(map(len, inputs)), self._tokenizer.pad_token_id or 0, self._model.device
        ids = torch.tensor([[*row, *[pad] * (width - len(row))] for row in inputs], device=device)
        lengths = torch.tensor([len(row) for row in inputs], device=device)
        mask = torch.arange(width, device=device) < lengths[:, None]
        states: torch.Tensor = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        return self._pooling(states, mask)

    def load(self) -> Load:
        return Load(int(self._lock.locked()), 0, 0.0)

    def reset_prefix_cache(self) -> None:
        """Do nothing, since an encoder has no prefix cache."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RequestError("This model only embeds. Use /v1/embeddings.")

    chat_prompt = grammar = submit = _refuse
