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
from torch.nn.functional import scaled_dot_product_attention

from ..prefixes import BLOCK_SIZE, blocks_for
from .transfers import upload

NAME = "evalkit_paged"
_SHORT = 256  # below this length, padding costs less than another group does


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


def gather_limit(device: torch.device) -> int:
    """Return the most tokens that a group of several sequences gathers, which bounds the memory of a step."""
    return 2**13 if device.type == "cpu" else 2**17


class _Group:
    """What attends in one call: a token from each of several sequences, or a chunk of one."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        length = max(span.end for span in spans)
        width = blocks_for(length)
        self._tables = upload([[*span.blocks[:width], *[0] * (width - len(span.blocks))] for span in spans], device)
        self.positions = upload([range(span.start, span.end) for span in spans], device)
        self._seen = torch.arange(length, device=device)
        self._masks: dict[int | None, torch.Tensor] = {}
        self.writes = self._places(self.positions)
        # A mask does not hide NaN, so a short row is padded with its own last token, and never with unwritten memory.
        self._reads = self._places(torch.minimum(self._seen, self.positions[:, -1:]))

    def _places(self, positions: torch.Tensor) -> torch.Tensor:
        return self._tables.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE

    def gathered(self, cached: torch.Tensor) -> torch.Tensor:
        """Return the group's part of a layer's keys or values, as [row, head, position, feature]."""
        return torch.unflatten(cached.index_select(0, self._reads.flatten()), 0, self._reads.shape).transpose(1, 2)

    def mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            asking = self.positions[:, None, :, None]
            mask = self._seen <= asking
            if window:
                mask &= self._seen > asking - window
            self._masks[window] = mask
        return self._masks[window]


def _grouped(spans: Sequence[Span], device: torch.device) -> list[_Group]:
    """Group the spans. Neighbouring single tokens go together while their lengths are alike, so give longest first."""
    groups: list[list[Span]] = []
    for span in spans:
        if groups and _may_join(groups[-1], span, gather_limit(device)):
            groups[-1].append(span)
        else:
            groups.append([span])
    return [_Group(group, device) for group in groups]


def _may_join(group: list[Span], span: Span, limit: int) -> bool:
    longest = group[0].end
    if span.size > 1 or group[0].size > 1 or (len(group) + 1) * longest > limit:
        return False
    return longest <= max(_SHORT, 2 * span.end)


class PlainStep(Step):
    """A forward pass for any device, which copies some sequences' keys and values together and hands them to torch.

    Its attention is torch's own kernel, or with `eager` plain arithmetic.
    """

    def __init__(
        self, cache: KVCache, spans: Sequence[Span], wanted: Sequence[int], device: torch.device, eager: bool = False
    ) -> None:
        self._groups, self._eager = _grouped(spans, device), eager
        self._writes = torch.cat([group.writes.flatten() for group in self._groups])
        positions = torch.cat([group.positions.flatten() for group in self._groups])
        super().__init__(cache, positions, upload(wanted, device))

    def _write(self, key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        keys.index_copy_(0, self._writes, key)
        values.index_copy_(0, self._writes, value)

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        by_key_head = torch.unflatten(query, 1, (keys.shape[1], -1))
        parts, sizes = [], [group.positions.numel() for group in self._groups]
        for group, queries in zip(self._groups, torch.split(by_key_head, sizes), strict=True):
            key, value, mask = group.gathered(keys), group.gathered(values), group.mask(window)
            if group.positions.shape[1] == 1:
                # Query heads that share a key head stand in for positions, which spares repeating the keys.
                parts.append(self._mix(queries, key, value, mask, scale).flatten(1, 2))
            else:
                # Here they stand in for the batch. If keys repeat along the heads instead, torch's CUDA kernel gets
                # the last token wrong in a chunk that is one longer than its tiles, such as 65.
                key, value = (tensor.expand(queries.shape[2], -1, -1, -1) for tensor in (key, value))
                mixed = self._mix(queries.transpose(0, 2), key, value, mask, scale)
                parts.append(mixed.transpose(0, 2).flatten(1, 2))
        return torch.cat(parts)

    def _mix(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if not self._eager:
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        scores = query @ keys.transpose(2, 3) * scale
        return scores.masked_fill(~mask, -torch.inf).softmax(3, dtype=torch.float32).to(values.dtype) @ values
