"""Describes a step to the attention kernel in one array of integers, so that one copy takes it to the device.

The kernel's work is a list of tiles, each some tokens of one sequence against a range of its keys:

- A chunk of a prompt is cut along its tokens, and each tile sees all the keys before it.
- A single token is cut along its keys, into segments whose results are then merged. Otherwise a few long sequences
  would leave most of the GPU idle.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...prefixes import BLOCK_SIZE
from ..attention import Span

TILE_TOKENS = 64
SEGMENTS = 128  # that a step's single tokens are cut into, give or take one for each sequence
_SHORTEST_SEGMENT = 128
_KEYS_AT_ONCE = 64  # a segment's length is a multiple of this, so that the kernel's loop has no short turns
_ALIGNMENT = 4  # Triton compiles a kernel again for a tensor that does not begin at a multiple of 16 bytes

# The columns of a tile. A row of zeros is no work.
TABLE_START, FIRST_TOKEN, TOKEN_COUNT, POSITION, KEY_START, KEY_END, MERGED_SEGMENTS = range(7)
COLUMNS = 8

Integers = NDArray[np.int64]
_Amount = TypeVar("_Amount", int, Integers)


class Shape(NamedTuple):
    """How many of each thing a step has, or has room for."""

    tokens: int
    wanted: int
    segments: int
    chunk_tiles: int

    def holds(self, other: "Shape") -> bool:
        return all(room >= needed for room, needed in zip(self, other, strict=True))

    @property
    def sections(self) -> list[int]:
        """The length of each part of the array but the last, in the order of `Tables`."""
        return [self.tokens, self.tokens, self.wanted, self.segments * COLUMNS, self.chunk_tiles * COLUMNS]

    @property
    def starts(self) -> list[int]:
        starts = [0]
        for length in self.sections:
            starts.append(starts[-1] + _divide_up(length, _ALIGNMENT) * _ALIGNMENT)
        return starts


class Tables(NamedTuple):
    """The parts of a packed layout, on the device."""

    positions: torch.Tensor  # of each token in its sequence
    places: torch.Tensor  # in the cache, for each token's key and value
    wanted: torch.Tensor  # the tokens whose logits are needed
    segments: torch.Tensor
    chunk_tiles: torch.Tensor
    blocks: torch.Tensor  # of all sequences, end to end

    @classmethod
    def of(cls, packed: torch.Tensor, shape: Shape) -> "Tables":
        *starts, end = shape.starts
        positions, places, wanted, segments, chunk_tiles = (
            packed[start : start + length] for start, length in zip(starts, shape.sections, strict=True)
        )
        return cls(positions, places, wanted, segments.view(-1, COLUMNS), chunk_tiles.view(-1, COLUMNS), packed[end:])


def _divide_up(amount: _Amount, by: int) -> _Amount:
    return -(-amount // by)


def _numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For the counts [2, 3], return the owner of each item, [0, 0, 1, 1, 1], and its number there, [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class Layout:
    """The tables of one step, on the host."""

    def __init__(self, spans: Sequence[Span], wanted: Sequence[int]) -> None:
        blocks = array("i")
        for span in spans:
            blocks.extend(span.blocks)
        self.blocks, self._wanted = np.asarray(blocks), wanted
        widths = np.array([len(span.blocks) for span in spans])
        self._starts, self._sizes = np.array([span.start for span in spans]), np.array([span.size for span in spans])
        self._table_starts, self._first_tokens = widths.cumsum() - widths, self._sizes.cumsum() - self._sizes
        owners, numbers = _numbered(self._sizes)
        self._positions = self._starts[owners] + numbers
        token_blocks = self.blocks[self._table_starts[owners] + self._positions // BLOCK_SIZE]
        self._places = token_blocks * BLOCK_SIZE + self._positions % BLOCK_SIZE
        self._segments, self._chunk_tiles = self._cut_single_tokens(), self._cut_chunks()
        self.shape = Shape(len(owners), len(wanted), len(self._segments), len(self._chunk_tiles))

    def packed(self, shape: Shape, spare_block: int) -> torch.Tensor:
        """Return the array, padded to a shape. The keys of the tokens that pad it go to the spare block."""
        starts = shape.starts
        packed = np.zeros(starts[-1] + len(self.blocks), np.int32)
        packed[starts[1] : starts[2]] = spare_block * BLOCK_SIZE
        tables = self._segments.ravel(), self._chunk_tiles.ravel(), self.blocks
        parts: list[Integers] = [self._positions, self._places, np.asarray(self._wanted, np.int64), *tables]
        for start, part in zip(starts, parts, strict=True):
            packed[start : start + len(part)] = part
        return torch.from_numpy(packed)

    def _cut_single_tokens(self) -> Integers:
        lengths = np.where(self._sizes == 1, self._starts + 1, 0)
        counts = _divide_up(lengths, max(_SHORTEST_SEGMENT, _divide_up(int(lengths.sum()), SEGMENTS)))
        owners, numbers = _numbered(counts)
        keys = _divide_up(lengths[owners], _KEYS_AT_ONCE)
        tiles = self._tiles(owners, 0, 1)
        tiles[:, KEY_START] = keys * numbers // counts[owners] * _KEYS_AT_ONCE
        tiles[:, KEY_END] = np.minimum(keys * (numbers + 1) // counts[owners] * _KEYS_AT_ONCE, lengths[owners])
        tiles[:, MERGED_SEGMENTS] = np.where(numbers == 0, counts[owners], 0)
        return tiles

    def _cut_chunks(self) -> Integers:
        owners, numbers = _numbered(np.where(self._sizes > 1, _divide_up(self._sizes, TILE_TOKENS), 0))
        skipped = numbers * TILE_TOKENS
        tiles = self._tiles(owners, skipped, np.minimum(TILE_TOKENS, self._sizes[owners] - skipped))
        tiles[:, KEY_END] = tiles[:, POSITION] + tiles[:, TOKEN_COUNT]
        return tiles[::-1]  # later tokens see more keys, and the longest work should start first

    def _tiles(self, owners: Integers, skipped: Integers | int, counts: Integers | int) -> Integers:
        tiles = np.zeros((len(owners), COLUMNS), np.int64)
        tiles[:, TABLE_START] = self._table_starts[owners]
        tiles[:, FIRST_TOKEN] = self._first_tokens[owners] + skipped
        tiles[:, TOKEN_COUNT] = counts
        tiles[:, POSITION] = self._starts[owners] + skipped
        return tiles
