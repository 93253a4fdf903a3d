"""Prompts made of blocks, as traces describe them without giving their text."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

_MOST_REMEMBERED = 2**18  # blocks; of 512 tokens each, that is more than any server's cache holds


def scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))


def block_sizes(count: int, size: float, template: int, tokens: int) -> Iterator[int]:
    """The words in each block of a prompt. The template takes its tokens from the first, so the others stay put."""
    for place in range(count):
        yield max(0, min(round((place + 1) * size), tokens) - max(round(place * size), template))


class SentBlocks:
    """Which prefixes have been sent before, so that a prefix cache may hold them."""

    def __init__(self) -> None:
        self._words: OrderedDict[int, int] = OrderedDict()  # by the hash of a chain of ids, the most of its last block

    def shared(self, ids: Sequence[Any], sizes: Sequence[int]) -> int:
        """The words of this prompt that opened an earlier one too. It now counts as sent."""
        shared = chain = 0
        for block, size in zip(ids, sizes, strict=True):
            chain = hash((chain, str(block)))
            before = self._words.pop(chain, 0)
            shared += min(size, before)
            self._words[chain] = max(size, before)
        while len(self._words) > _MOST_REMEMBERED:
            self._words.popitem(last=False)
        return shared
