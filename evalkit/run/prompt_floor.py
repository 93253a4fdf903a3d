"""A lower bound on a prompt's tokens. A server that reports fewer has truncated the prompt."""

import re
from functools import lru_cache

from ..analysis.token_counts import at_least
from ..load.conversation import NextTurn
from ..load.record import Record
from ..workload.token_counter import TokenCounter, text_of
from .histories import Histories

_WORTH_TOKENIZING = 200  # bytes
_RUNS = re.compile(r"[A-Za-z]+|[0-9]{1,4}")  # a token seldom spans two of these, even in code or tables


class PromptFloor:
    """Counts a prompt's text alone, since a server's template and its way of writing tools may not be ours."""

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._tokens = lru_cache(maxsize=4)(self._count)  # one prompt may be sent again and again
        self._history = Histories()

    def of(self, turn: NextTurn, record: Record) -> int | None:
        """The lower bound for one request."""
        before = self._history.before(record) if turn.follows_history else 0
        if record.failure or not (counted := record.usage.get("prompt")):
            self._history.keep(record, before)
            return None
        new = turn.new if turn.follows_history else turn.whole
        if new.token_ids:
            return len(new.token_ids)
        exact = new.tokens if isinstance(new.prompt, str) and self._counter.tokenizer else None
        least = before + (max(0, exact - (self._counter.overhead or 0)) if exact else self._tokens(text_of(new)))
        replied = self._tokens(record.choices[0].text) if record.choices and not record.last else 0
        self._history.keep(record, max(least, counted) + replied)
        return least

    def _count(self, text: str) -> int:
        tokenizer = self._counter.tokenizer
        if tokenizer and len(text.encode(errors="replace")) > _WORTH_TOKENIZING:
            return len(tokenizer.encode(text))
        return max(at_least(text), _RUNS.subn("", text)[1] * 9 // 10)
