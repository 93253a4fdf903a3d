"""The keys and values of all sequences, in one pool of blocks."""

import torch

from ..prefixes import BLOCK_SIZE


class KVCache:
    """For each layer, keys and values as [place, head, feature]. A block is `BLOCK_SIZE` places in a row.

    The memory is never cleared, since attention reads only places that were written.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.spare_block = blocks  # one more, for the rows that only pad a step to a fixed shape
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def token_bytes(self) -> int:
        return sum(tensor[0].numel() * tensor.element_size() for layer in self.layers for tensor in layer)

    def write(self, layer: int, places: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """A layer is made at its first use, when the model has shown its shape."""
        if layer == len(self.layers):
            size = (self.blocks + 1) * BLOCK_SIZE
            self.layers.append((value.new_empty(size, *key.shape[1:]), value.new_empty(size, *value.shape[1:])))
        keys, values = self.layers[layer]
        keys.index_copy_(0, places, key.to(keys.dtype))
        values.index_copy_(0, places, value)

    def read(self, layer: int, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From places as [row, position], keys and values as [row, head, position, feature]."""
        keys, values = (
            tensor.index_select(0, places.flatten()).view(*places.shape, *tensor.shape[1:]).transpose(1, 2)
            for tensor in self.layers[layer]
        )
        return keys, values
