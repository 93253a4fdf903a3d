"""Attention for any device: it copies some sequences' keys and values together, and hands them to torch."""

from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..prefixes import BLOCK_SIZE, blocks_for
from .attention import KVCache, Span, Step
from .transfers import upload

_SHORT = 256  # below this length, padding costs less than another group does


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
    """A forward pass whose attention is torch's own kernel, or with `eager` plain arithmetic."""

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
                key, value = (tensor[0, :, None].expand(-1, queries.shape[2], -1, -1) for tensor in (key, value))
                mixed = self._mix(queries.permute(1, 2, 0, 3), key, value, mask, scale)
                parts.append(mixed.flatten(0, 1).transpose(0, 1))
        return torch.cat(parts)

    def _mix(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if not self._eager:
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        scores = query @ keys.transpose(2, 3) * scale
        return scores.masked_fill(~mask, -torch.inf).softmax(3, dtype=torch.float32).to(values.dtype) @ values
