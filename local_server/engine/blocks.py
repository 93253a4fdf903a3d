"""Which sequence holds which blocks of the KV cache, and which blocks the prefix cache can still serve.

Only a full block is shared, and only once it is computed. A sequence writes only beyond such blocks, so a shared block
is never written and nothing needs copying.
"""

from array import array
from collections import Counter, OrderedDict

from ..prefixes import BLOCK_SIZE, blocks_for
from .sequence import Sequence


class BlockManager:
    """Hands out the KV cache's blocks, and keeps the full ones for the prefix cache."""

    def __init__(self, count: int, prefix_cache: bool) -> None:
        self.count, self._prefix_cache = count, prefix_cache
        self._holders: Counter[int] = Counter()
        self._empty = list(reversed(range(count)))  # a stack, so that memory that was never needed stays untouched
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, the next to be evicted first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._published: dict[Sequence, int] = {}  # for those that feed the prefix cache, the blocks offered so far

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def admit(self, sequence: Sequence, headroom: int = 0) -> bool:
        """Give it its cached prefix and blocks for its other tokens, if that leaves `headroom` blocks free."""
        hits = self._cached_prefix(sequence)
        needed = blocks_for(len(sequence.ids)) - len(hits)
        if needed + sum(block in self._idle for block in hits) + headroom > self.free:
            return False
        if self._is_being_computed(sequence, len(hits)):
            return False
        for block in hits:
            self._idle.pop(block, None)
            self._holders[block] += 1
        sequence.blocks = array("i", hits + [self._take() for _ in range(needed)])
        sequence.computed = sequence.launched = len(hits) * BLOCK_SIZE
        if self._prefix_cache:
            self._published[sequence] = len(hits)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make room for the next token that it computes. Return False if no block is free."""
        if sequence.launched == len(sequence.blocks) * BLOCK_SIZE:
            if not self.free:
                return False
            sequence.blocks.append(self._take())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that it has filled to later requests."""
        full = sequence.computed // BLOCK_SIZE
        if self._published.get(sequence, full) == full:
            return
        for index in range(self._published[sequence], full):
            key, block = sequence.keys[index], sequence.blocks[index]
            if key not in self._by_key:
                self._by_key[key], self._keys[block] = block, key
        self._published[sequence] = full

    def release(self, sequence: Sequence) -> None:
        # The last block goes first, since a block is of no use without those before it.
        for block in reversed(sequence.blocks):
            if sequence.failed:  # what overflowed there must not reach another request
                self._forget(block)
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._empty.append(block)
        self._published.pop(sequence, None)
        sequence.blocks, sequence.computed, sequence.launched = array("i"), 0, 0

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Running sequences keep their blocks, but no later request gets them."""
        self._empty += self._idle
        self._idle.clear()
        self._by_key.clear()
        self._keys.clear()
        self._published.clear()

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        for index in range(sequence.reusable // BLOCK_SIZE if self._prefix_cache else 0):
            if sequence.keys[index] not in self._by_key:
                break
            hits.append(self._by_key[sequence.keys[index]])
        return hits

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether another sequence is about to publish that block. Waiting a step is cheaper than computing it too."""
        if index >= sequence.reusable // BLOCK_SIZE:
            return False
        return any(
            published <= index < len(other.ids) // BLOCK_SIZE and other.keys[index] == sequence.keys[index]
            for other, published in self._published.items()
        )

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def _forget(self, block: int) -> None:
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
