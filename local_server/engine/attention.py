"""Takes over a model's attention, so that it runs on the paged KV cache.

A step lays all its tokens side by side in one row: first one from each sequence that is generating, then
chunks of prompts. The model's own layers need to know nothing of this, except attention, which is replaced.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import msgspec
import torch
import transformers

from ..prefixes import BLOCK_SIZE

NAME = "evalkit_paged"


class KVCache:
    """The keys and values of all sequences: for each layer, as [place, head, feature].

    A block is `BLOCK_SIZE` places in a row. The memory is never cleared, since attention reads only what was written.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.spare_block = blocks  # one more, for the tokens that only pad a step to a fixed shape
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def token_bytes(self) -> int:
        return sum(tensor[0].numel() * tensor.element_size() for layer in self.layers for tensor in layer)

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's keys and values. They are made at their first use, in the shape of the model's own."""
        if index == len(self.layers):
            size = (self.blocks + 1) * BLOCK_SIZE
            self.layers.append((value.new_empty(size, *key.shape[1:]), value.new_empty(size, *value.shape[1:])))
        return self.layers[index]


class Span(msgspec.Struct, gc=False):
    """The tokens of one sequence that a step computes."""

    blocks: Sequence[int]
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


class Step:
    """One forward pass, as attention sees it. A subclass says how the cache is written and read."""

    def __init__(self, cache: KVCache, positions: torch.Tensor, wanted: torch.Tensor) -> None:
        self.positions, self.wanted = positions, wanted
        self.windows: list[int | None] = []  # of the layers that have attended so far
        self._cache = cache

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Store the next layer's keys and values, and return its attention. All are [token, head, feature]."""
        keys, values = self._cache.layer(len(self.windows), key, value)
        self.windows.append(window)
        self._write(key.to(keys.dtype), value, keys, values)
        return self._attend(query.to(keys.dtype), keys, values, scale or query.shape[2] ** -0.5, window)

    def _write(self, key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        raise NotImplementedError

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        raise NotImplementedError


STEP: ContextVar[Step] = ContextVar("step")


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Attend as transformers expects: from [1, head, token, feature] to [1, token, head, feature]."""
    if attention_mask is not None or any(
        options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")
    ):
        raise NotImplementedError("its attention has a mask, a cap, sinks or a bias of its own")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return STEP.get().attend(query, key, value, options.get("scaling"), options.get("sliding_window"))[None], None


transformers.AttentionInterface.register(NAME, _attention)
