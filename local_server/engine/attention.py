"""Attention over a cache with a slot for each sequence.

A step lays all its tokens side by side in one row: first one from each sequence that is generating, then
chunks of prompts. The model's own layers need to know nothing of this, except attention, which is replaced.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from .sampler import upload

NAME = "evalkit_slots"


class Span(NamedTuple):
    slot: int
    start: int
    size: int


class SlotCache:
    """For each layer, keys and values as [slot, head, position, feature]."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._clean = (0, 0)

    def add_layer(self, key: torch.Tensor, value: torch.Tensor) -> None:
        keys, values = (t.new_empty(self.slots, t.shape[1], self.length, t.shape[3]) for t in (key, value))
        for tensor in (keys, values):
            tensor[: self._clean[0], :, : self._clean[1]] = 0
        self.layers.append((keys, values))

    @property
    def token_bytes(self) -> int:
        return sum(tensor[0, :, 0].numel() * tensor.element_size() for layer in self.layers for tensor in layer)

    def reach(self, slots: int, length: int) -> None:
        """Zero the cache as use extends into it: a mask does not hide NaN, and untouched pages cost no memory."""
        had_slots, had_length = self._clean
        slots, length = max(slots, had_slots), max(min(self.length, -(-length // 64) * 64), had_length)
        if (slots, length) != self._clean:
            for tensor in (tensor for layer in self.layers for tensor in layer):
                tensor[had_slots:slots, :, :length] = 0
                tensor[:had_slots, :, had_length:length] = 0
            self._clean = (slots, length)

    def wipe(self, slot: int, length: int) -> None:
        for tensor in (tensor for layer in self.layers for tensor in layer):
            tensor[slot, :, :length] = 0


class Step:
    """What attention needs to know of one forward pass. Spans of one token come first."""

    def __init__(self, cache: SlotCache, spans: Sequence[Span], device: torch.device, fused: bool) -> None:
        self.windows: set[int | None] = set()
        self._cache, self._device, self._fused, self._layer = cache, device, fused, 0
        self._singles = [span for span in spans if span.size == 1]
        self._chunks = spans[len(self._singles) :]
        cache.reach(max(span.slot for span in spans) + 1, max(span.start + span.size for span in spans))
        places = [(span.slot, span.start + i) for span in spans for i in range(span.size)]
        self._slots, self.positions = upload(places, device).unbind(1)
        # Single tokens attend as one batch over the leading slots, idle ones too, so nothing is copied.
        self._rows = max((span.slot + 1 for span in self._singles), default=0)
        self._reach = max((span.start + 1 for span in self._singles), default=0)
        ends = {span.slot: span.start for span in self._singles}
        self._ends = upload([ends.get(slot, 0) for slot in range(self._rows)], device)
        self._masks: dict[tuple[Span | None, int | None], torch.Tensor] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        if self._layer == len(self._cache.layers):
            self._cache.add_layer(key, value)
        keys, values = self._cache.layers[self._layer]
        self._layer += 1
        self.windows.add(window)
        keys[self._slots, :, self.positions] = key[0].transpose(0, 1).to(keys.dtype)
        values[self._slots, :, self.positions] = value[0].transpose(0, 1)
        query, heads, at = query[0].to(keys.dtype), key.shape[1], len(self._singles)
        parts = []
        if self._singles:
            slots, seen = self._slots[:at], (slice(self._rows), slice(None), slice(self._reach))
            padded = query.new_zeros(self._rows, query.shape[0], query.shape[2])
            padded[slots] = query[:, :at].transpose(0, 1)
            # Query heads that share a key head stand in for positions, which spares repeating the keys.
            mixed = self._mix(
                torch.unflatten(padded, 1, (heads, -1)), keys[seen], values[seen], self._mask(None, window), scale
            )
            parts.append(mixed.flatten(1, 2)[slots])
        for span in self._chunks:
            grouped = torch.unflatten(query[:, at : at + span.size], 0, (heads, -1))
            shape = (-1, grouped.shape[1], -1, -1)
            own = (tensor[span.slot, :, None, : span.start + span.size].expand(shape) for tensor in (keys, values))
            mixed = self._mix(grouped, next(own), next(own), self._mask(span, window), scale)
            parts.append(mixed.flatten(0, 1).transpose(0, 1))
            at += span.size
        return torch.cat(parts)[None]

    def _mask(self, span: Span | None, window: int | None) -> torch.Tensor:
        if (span, window) not in self._masks:
            if span is None:
                asking, length = self._ends[:, None, None, None], self._reach
            else:
                length = span.start + span.size
                asking = torch.arange(span.start, length, device=self._device)[:, None]
            behind = asking - torch.arange(length, device=self._device)
            self._masks[span, window] = (behind >= 0) & (behind < (window or length))
        return self._masks[span, window]

    def _mix(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        if self._fused:
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        scores = query @ keys.transpose(2, 3) * (scale or query.shape[3] ** -0.5)
        return scores.masked_fill(~mask, -torch.inf).softmax(3, dtype=torch.float32).to(values.dtype) @ values


STEP: ContextVar[Step] = ContextVar("step")


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(
        options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")
    ):
        raise NotImplementedError("its attention has a mask, a cap, sinks or a bias of its own")
    return STEP.get().attend(query, key, value, options.get("scaling"), options.get("sliding_window")), None


transformers.AttentionInterface.register(NAME, _attention)
