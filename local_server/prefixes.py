"""Names for the blocks of a prompt, by which a prefix cache finds them again."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Mapping, Sequence

BLOCK_SIZE = 16
USUAL_CACHE_TOKENS = 2**22  # of a simulated prefix cache whose size is not given


def blocks_for(tokens: int) -> int:
    """Return how many blocks hold this many tokens."""
    return -(-tokens // BLOCK_SIZE)


class BlockKeys:
    """A key for each full block of a growing list of ids. Equal keys mean that all up to the block's end is equal."""

    def __init__(self, ids: Sequence[int], images: Mapping[int, bytes], salt: str) -> None:
        self._ids, self._images = ids, images
        self._chain = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]

    def __getitem__(self, block: int) -> bytes:
        while len(self._chain) <= block + 1:
            start = (len(self._chain) - 1) * BLOCK_SIZE
            digest = hashlib.sha256(self._chain[-1])
            digest.update(array("q", self._ids[start : start + BLOCK_SIZE]))
            # All images have the same token ids, so their pixels must tell them apart.
            for position in range(start, start + BLOCK_SIZE) if self._images else ():
                digest.update(self._images.get(position, b""))
            self._chain.append(digest.digest())
        return self._chain[block + 1]

    def first(self, blocks: int) -> list[bytes]:
        """Return the keys of this many blocks, from the start."""
        _ = self[blocks - 1]
        return self._chain[1 : blocks + 1]


class SimulatedPrefixCache:
    """A prefix cache that hits and evicts as the real one does, but holds only the keys. With 0 tokens it is off."""

    def __init__(self, tokens: int) -> None:
        self.blocks = blocks_for(tokens)
        self.keys: OrderedDict[bytes, None] = OrderedDict()  # the next to be evicted first

    def cached_tokens(self, keys: BlockKeys | None, tokens: int) -> int:
        """Return how many of a prompt's first `tokens` are cached. The last is always computed."""
        if not (self.keys and keys):
            return 0
        # A prompt's blocks are evicted from its end, so those that are left are its first.
        wanted = keys.first((tokens - 1) // BLOCK_SIZE)
        return bisect_left(wanted, True, key=lambda key: key not in self.keys) * BLOCK_SIZE

    def add(self, keys: BlockKeys | None, tokens: int) -> None:
        if not (self.blocks and keys):
            return
        held, known = self.keys, self.cached_tokens(keys, tokens + 1) // BLOCK_SIZE
        chain = keys.first(tokens // BLOCK_SIZE)
        for key in reversed(chain[known:]):
            held[key] = None
        for key in reversed(chain[:known]):
            held.move_to_end(key)
        for _ in range(len(held) - self.blocks):
            held.popitem(False)


class SharedBlocks:
    """The prompts of running sequences, as their blocks' keys. A block takes room once, however many open with it."""

    def __init__(self) -> None:
        self.saved_tokens = 0
        self._prompts: list[list[bytes]] = []  # sorted, so that the one most like any other is its neighbour

    def already_held(self, prompt: list[bytes]) -> int:
        """Return how many of a prompt's tokens would need no room of their own."""
        place = bisect_left(self._prompts, prompt)
        neighbours = self._prompts[max(0, place - 1) : place + 1]
        return BLOCK_SIZE * max((_blocks_in_common(prompt, other) for other in neighbours), default=0)

    def hold(self, prompt: list[bytes]) -> None:
        self.saved_tokens += self.already_held(prompt)
        insort(self._prompts, prompt)

    def release(self, prompt: list[bytes]) -> None:
        del self._prompts[bisect_left(self._prompts, prompt)]
        self.saved_tokens -= self.already_held(prompt)


def _blocks_in_common(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda block: one[block] != other[block])
