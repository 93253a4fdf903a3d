"""A prompt as the engine model needs it: its length, and keys by which a prefix cache finds its opening again."""

import json
from array import array
from functools import lru_cache

from evalkit_server.engine_model import Sequence
from evalkit_server.prefixes import BlockKeys

from ..analysis.token_counts import pieces
from ..plugin import Turn
from ..workload.token_counter import TokenCounter, text_of, tools_of

WORD = " the"  # what a simulated reply consists of; it is one token in any vocabulary
_BETWEEN_TURNS = 10  # tokens, with which a usual template closes a reply and frames the next message
_MOST_REMEMBERED = 2**24  # tokens


@lru_cache(maxsize=4096)
def _guessed_ids(text: str) -> "array[int]":
    # Most of a predicted text is one word, over and over, which need not be cut up.
    head, word, rest = text.partition(WORD * 4)
    if word and rest == WORD * (count := len(rest) // len(WORD)):
        return array("q", map(hash, pieces(head))) + array("q", [hash(WORD)]) * (4 + count)
    return array("q", map(hash, pieces(text)))


def _ids(turn: Turn, counter: TokenCounter) -> "array[int]":
    if counter.tokenizer or turn.token_ids:
        return array("q", counter.encode(turn))
    ids = array("q", [0]) * (counter.overhead or 0)
    if tools := tools_of(turn):
        ids += _guessed_ids(json.dumps(tools, default=str))
    for place, message in enumerate(turn.messages):
        ids += array("q", [0]) * (_BETWEEN_TURNS if place and message.role != "assistant" else 0)
        ids += _guessed_ids(message.text)
    return ids


class Sequences:
    """Makes sequences of turns. It remembers their tokens, since every run of a prediction has the same prompts."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[int, BlockKeys]] = {}
        self._tokens = 0

    def of(self, turn: Turn, counter: TokenCounter, with_keys: bool) -> Sequence:
        """Return a turn's sequence. Keys take far longer than all else, so ask for them only if a cache may hit."""
        output = turn.max_tokens or 1
        if turn.tokens and not with_keys:
            return Sequence(turn.tokens, output)
        name = hash((text_of(turn), *turn.token_ids)), output, turn.model, turn.traffic_class
        if not (known := self._known.get(name)):
            ids = _ids(turn, counter)
            prompt_tokens = turn.tokens or max(1, len(ids) + counter.correction)
            word = counter.tokenizer.encode(WORD)[-1] if counter.tokenizer else hash(WORD)
            known = prompt_tokens, BlockKeys(ids + array("q", [word]) * output, {}, turn.model or "")
            if self._tokens < _MOST_REMEMBERED:
                self._known[name], self._tokens = known, self._tokens + prompt_tokens + output
        return Sequence(known[0], output, known[1] if with_keys else None)
