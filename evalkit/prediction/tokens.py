"""A prompt as the engine model needs it: its length, and keys by which a prefix cache finds its opening again."""

import json
from array import array
from functools import lru_cache

from evalkit_server.engine_model import Sequence
from evalkit_server.prefixes import BlockKeys

from ..analysis.token_counts import pieces
from ..load.conversation import NextTurn
from ..plugin import Turn
from ..workload.token_counter import TokenCounter, tools_of

WORD = " the"  # what a simulated reply consists of; it is one token in any vocabulary
_BETWEEN_TURNS = 10  # tokens, with which a usual template closes a reply and frames the next message


@lru_cache(maxsize=4096)
def _guessed_ids(text: str) -> "array[int]":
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


def sequence_for(turn: NextTurn, output_tokens: int, counter: TokenCounter, with_keys: bool) -> Sequence:
    """Return a request as a sequence. Keys take far longer than all else, so ask for them only if a cache may hit."""
    whole = turn.whole
    if whole.tokens and not with_keys:
        return Sequence(whole.tokens, output_tokens)
    ids = _ids(whole, counter)
    prompt_tokens = whole.tokens or max(1, len(ids) + counter.correction)
    if not with_keys:
        return Sequence(prompt_tokens, output_tokens)
    word = counter.tokenizer.encode(WORD)[-1] if counter.tokenizer else hash(WORD)
    ids += array("q", [word]) * output_tokens
    return Sequence(prompt_tokens, output_tokens, BlockKeys(ids, {}, whole.model or ""))
