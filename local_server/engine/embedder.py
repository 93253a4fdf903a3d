"""An encoder's embeddings."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..generation import Deliver, Load, Prompt, ReplyFormat, RequestError, Sampling
from . import loading
from .pooling import Pooling, differences

log = logging.getLogger("evalkit_server")
_TOKENS_A_PASS = 8192


class Embedder:
    """A `Backend` that generates nothing."""

    tool_format, transcribes = "", False

    def __init__(
        self, checkpoint: loading.Checkpoint, device: str, dtype: str, attention: str | None, max_model_len: int | None
    ) -> None:
        loaded = loading.load(checkpoint, loading.pick_device(device), dtype, attention, encoder=True)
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

    def _refuse(self) -> NoReturn:
        raise RequestError("This model only embeds. Use /v1/embeddings.")

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        self._refuse()

    def grammar(self, reply_format: ReplyFormat, thinking: bool) -> None:
        self._refuse()

    def reset_prefix_cache(self) -> None:
        """Do nothing, since an encoder has no prefix cache."""

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        self._refuse()
