"""The bookkeeping of the KV cache's blocks, which needs no model."""

import random
from collections import Counter

import pytest

from evalkit_server.engine.blocks import BlockManager
from evalkit_server.engine.sequence import Sequence
from evalkit_server.generation import Prompt, Sampling
from evalkit_server.prefixes import BLOCK_SIZE
from evalkit_server.reply_parser import Detokenizer


def sequence_of(ids, images=None):
    return Sequence(Prompt(ids, images=images or {}), Sampling(), 0, print, Detokenizer(str, []), ())


@pytest.mark.parametrize("seed", range(40))
def test_no_block_is_leaked_or_written_while_shared(seed):
    """Each place of a make-believe cache holds the whole history that its key and value were computed from."""
    draw = random.Random(seed)
    manager, places, running, hits = BlockManager(draw.randint(12, 40), prefix_cache=True), {}, [], 0
    histories = [[draw.randrange(2) for _ in range(70)] for _ in range(3)]

    def history(sequence, position):
        return sequence.ids[: position + 1], [image for at, image in sequence.prompt.images.items() if at <= position]

    def compute(sequence):
        holders = Counter(block for other in running for block in other.blocks)
        for position in range(sequence.computed, draw.randint(sequence.computed + 1, len(sequence.ids))):
            block = sequence.blocks[position // BLOCK_SIZE]
            assert holders[block] == 1
            places[block, position % BLOCK_SIZE] = history(sequence, position)
            sequence.computed = sequence.launched = position + 1
        if sequence.computed == len(sequence.ids):
            sequence.ids.append(draw.randrange(2))
        manager.publish(sequence)

    for _ in range(500):
        luck = draw.random()
        if luck < 0.3 or not running:
            new = sequence_of(
                draw.choice(histories[:3] + histories[-1:])[: draw.randint(1, 70)], {20: draw.choice([b"a", b"b"])}
            )
            if manager.admit(new):
                running.append(new)
                hits += new.computed
                assert new.computed < len(new.ids)
        elif luck < 0.31:
            manager.reset_prefix_cache()
        else:
            chosen = draw.choice(running)
            if luck < 0.85 and manager.grow(chosen):
                compute(chosen)
            else:
                chosen.failed = luck > 0.98
                histories.append(chosen.ids)
                running.remove(chosen)
                manager.release(chosen)
        assert manager.free == manager.count - len({block for sequence in running for block in sequence.blocks})
        for sequence in running:
            for position in range(0, sequence.computed, 5):
                held = places[sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE]
                assert held == history(sequence, position)
    for sequence in running:
        manager.release(sequence)
    whole = sequence_of([2] * manager.count * BLOCK_SIZE)
    assert manager.admit(whole)
    assert sorted(whole.blocks) == list(range(manager.count))
    assert hits >= 10 * BLOCK_SIZE
