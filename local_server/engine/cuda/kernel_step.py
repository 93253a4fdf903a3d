"""A step whose attention runs in the kernel."""

from collections.abc import Sequence

import torch

from ..attention import KVCache, Span, Step
from ..transfers import to_device
from . import attention_kernels
from .layout import Layout, Tables


class KernelStep(Step):
    """A forward pass that reads the cache in place. All that varies between steps is in its tables, on the device."""

    def __init__(self, cache: KVCache, tables: Tables) -> None:
        super().__init__(cache, tables.positions.long(), tables.wanted.long())
        self._tables = tables

    @classmethod
    def of(cls, cache: KVCache, spans: Sequence[Span], wanted: Sequence[int], device: torch.device) -> "KernelStep":
        layout = Layout(spans, wanted)
        return cls(cache, Tables.of(to_device(layout.packed(layout.shape, cache.spare_block), device), layout.shape))

    def _write(self, key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        attention_kernels.write(key, value, keys, values, self._tables)

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        return attention_kernels.attend(query, keys, values, self._tables, scale, window)
