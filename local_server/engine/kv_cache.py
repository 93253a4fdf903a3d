"""The keys and values of all sequences, in one pool of blocks."""

import torch

from ..prefixes import BLOCK_SIZE


class KVCache:
    """For each layer, keys and values as [place, head, feature]. A block is `BLOCK_SIZE` places in a row.

    The memory is never cleared, since attention reads only places that were written.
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
