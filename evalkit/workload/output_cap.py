"""Lowers the default output cap to fit the server's context length, since servers reject requests that exceed it."""

import json
from collections.abc import Sequence

from ..plugin import Turn
from .token_counter import TokenCounter, text_of

_UNKNOWN_TEMPLATE = 64
_TOKENS_PER_MESSAGE = 16
_BYTES_PER_TOKEN = 2.5  # on the safe side, for when there is no tokenizer
_MIN_ESTIMATED_CAP = 16


def _size(turn: Turn, counter: TokenCounter, context: int) -> int:
    media = sum(getattr(part, "tokens", None) or context // 4 for part in turn.media)
    if (counted := turn.tokens or counter.count(turn)) is not None:
        margin = 0 if turn.tokens else _TOKENS_PER_MESSAGE  # the server's template may not be ours
        return counted + media + margin
    template = _UNKNOWN_TEMPLATE if counter.overhead is None else counter.overhead
    return round(_bytes(turn) / _BYTES_PER_TOKEN) + media + template + _TOKENS_PER_MESSAGE * len(turn.messages)


def _bytes(turn: Turn) -> int:
    beside = json.dumps([turn.fields.get("tools", turn.tools), [m.fields for m in turn.messages]], default=str)
    return len(text_of(turn).encode(errors="replace")) + len(beside) + len(turn.token_ids)


def fitted(cap: int, turns: Sequence[Turn], counter: TokenCounter, context: int) -> int:
    """The cap for each turn, such that the whole conversation, with all its replies, fits in the context."""
    most = sum(_bytes(turn) + cap + (counter.overhead or 0) + _UNKNOWN_TEMPLATE * len(turn.messages) for turn in turns)
    if most <= context and not any(turn.media for turn in turns):
        return cap  # a token has at least a byte, so nothing needs tokenizing
    room = (context - sum(_size(turn, counter, context) for turn in turns)) // len(turns)
    return min(cap, max(room, 1 if counter.tokenizer else _MIN_ESTIMATED_CAP))
