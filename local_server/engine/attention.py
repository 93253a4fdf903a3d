"""Attention over the paged KV cache.

A step lays all its tokens side by side in one row: first one from each sequence that is generating, then
chunks of prompts. The model's own layers need to know nothing of this, except attention, which is replaced.
It gathers the keys and values of a group of sequences from their blocks, and hands them to torch's own kernel.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from ..prefixes import BLOCK_SIZE, blocks_for
from .kv_cache import KVCache
from .sampler import upload

NAME = "evalkit_paged"
_SHORT = 256  # below this length, padding costs less than another group does


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    blocks: Sequence[int]
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def table(self, width: int) -> list[int]:
        return [*self.blocks[:width], *[0] * (width - len(self.blocks))]


def gather_limit(device: torch.device) -> int:
    """The most tokens that a group of several sequences gathers, which bounds the memory of a step."""
    return 2**13 if device.type == "cpu" else 2**17


class Group:
    """What attends in one call: a token from each of several sequences, or a chunk of one."""

    def __init__(self, tables: torch.Tensor, positions: torch.Tensor, length: int) -> None:
        """`tables` is [row, block] and `positions` [row, token]. Only the device reads them, as a CUDA graph needs."""
        self.positions = positions
        self._seen = torch.arange(length, device=positions.device)
        self._masks: dict[int | None, torch.Tensor] = {}
        self.writes = self._places(tables, positions)
        # A mask does not hide NaN, so a short row is padded with its own last token, and never with unwritten memory.
        self.reads = self._places(tables, torch.minimum(self._seen, positions[:, -1:]))

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "Group":
        length = max(span.end for span in spans)
        tables = upload([span.table(blocks_for(length)) for span in spans], device)
        return cls(tables, upload([range(span.start, span.end) for span in spans], device), length)

    @staticmethod
    def _places(tables: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return tables.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE

    def mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            asking = self.positions[:, None, :, None]
            mask = self._seen <= asking
            if window:
                mask &= self._seen > asking - window
            self._masks[window] = mask
        return self._masks[window]


def grouped(spans: Sequence[Span], device: torch.device) -> list[Group]:
    """Neighbouring single tokens share a group while their lengths are alike, so give them longest first."""
    groups: list[list[Span]] = []
    for span in spans:
        if groups and _may_join(groups[-1], span, gather_limit(device)):
            groups[-1].append(span)
        else:
            groups.append([span])
    return [Group.of(group, device) for group in groups]


def _may_join(group: list[Span], span: Span, limit: int) -> bool:
    longest = group[0].end
    if span.size > 1 or group[0].size > 1 or (len(group) + 1) * longest > limit:
        return False
    return longest <= max(_SHORT, 2 * span.end)


class Step:
    """What attention needs to know of one forward pass."""

    def __init__(self, cache: KVCache, groups: Sequence[Group], fused: bool) -> None:
        self.windows: set[int | None] = set()
        self.positions = torch.cat([group.positions.flatten() for group in groups])
        self._writes = torch.cat([group.writes.flatten() for group in groups])
        self._cache, self._groups, self._fused, self._layer = cache, groups, fused, 0

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """From [1, head, token, feature] to [1, token, head, feature]."""
        layer = self._layer
        self._layer += 1
        self.windows.add(window)
        self._cache.write(layer, self._writes, key[0].transpose(0, 1), value[0].transpose(0, 1))
        queries = torch.unflatten(query[0].to(value.dtype), 0, (key.shape[1], -1))  # by the key head that they share
        parts, at = [], 0
        for group in self._groups:
            keys, values = self._cache.read(layer, group.reads)
            rows, size = group.positions.shape
            own = queries[:, :, at : at + rows * size]
            if size == 1:
                # Query heads that share a key head stand in for positions, which spares repeating the keys.
                mixed = self._mix(own.permute(2, 0, 1, 3), keys, values, group.mask(window), scale)
                parts.append(mixed.flatten(1, 2))
            else:
                keys, values = (tensor[0, :, None].expand(-1, own.shape[1], -1, -1) for tensor in (keys, values))
                mixed = self._mix(own, keys, values, group.mask(window), scale)
                parts.append(mixed.flatten(0, 1).transpose(0, 1))
            at += rows * size
        return torch.cat(parts)[None]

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
