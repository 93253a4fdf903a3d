"""What earlier requests tell of a prompt: the fewest tokens that it can have, and how many a prefix cache may hold."""

import json
import re
from functools import lru_cache

from ..analysis.token_counts import at_least
from ..load.conversation import NextTurn
from ..load.record import Record
from ..plugin import Turn
from ..workload.marks import SHORT_PROMPT
from ..workload.token_counter import TokenCounter, text_of, tools_of

_WORTH_TOKENIZING = 200  # bytes
_RUNS = re.compile(r"[A-Za-z]+|[0-9]{1,4}")  # a token seldom spans two of these, even in code or tables

_SMALLEST_STEP, _GROWTH = 8, 1.05  # prefixes are compared at lengths this far apart, in bytes and as a factor
_MOST_REMEMBERED = 500_000
_BYTES_PER_TOKEN = 3  # at the least, for text beside media


class ConversationTokens:
    """The tokens so far of each agent of each open conversation, which its next prompt includes."""

    def __init__(self) -> None:
        self._tokens: dict[int, dict[int, int]] = {}

    def before(self, record: Record) -> int:
        return self._tokens.get(record.job, {}).get(record.agent, 0)

    def keep(self, record: Record, tokens: int) -> None:
        if record.last:
            self._tokens.pop(record.job, None)
        else:
            self._tokens.setdefault(record.job, {})[record.agent] = tokens


class PromptFloor:
    """A lower bound on a prompt's tokens. A server that reports fewer has truncated the prompt.

    Only the text is counted, since a server's template and its way of writing tools may not be ours.
    """

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._tokens = lru_cache(maxsize=4)(self._count)  # one prompt may be sent again and again
        self._conversations = ConversationTokens()

    def of(self, turn: NextTurn, record: Record) -> int | None:
        """Return the lower bound for one request."""
        before = self._conversations.before(record) if turn.follows_history else 0
        if record.failure or not (counted := record.usage.get("prompt")):
            self._conversations.keep(record, before)
            return None
        new = turn.new if turn.follows_history else turn.whole
        if new.token_ids:
            return len(new.token_ids)
        exact = new.tokens if isinstance(new.prompt, str) and self._counter.tokenizer else None
        least = before + (max(0, exact - (self._counter.overhead or 0)) if exact else self._tokens(text_of(new)))
        replied = self._tokens(record.choices[0].text) if record.choices and not record.last else 0
        self._conversations.keep(record, max(least, counted) + replied)
        return least

    def _count(self, text: str) -> int:
        tokenizer = self._counter.tokenizer
        if tokenizer and len(text.encode(errors="replace")) > _WORTH_TOKENIZING:
            return len(tokenizer.encode(text))
        return max(at_least(text), _RUNS.subn("", text)[1] * 9 // 10)


class SharedPrefixes:
    """Remembers a hash of each prefix that a command has sent, to tell what a prefix cache may rightly hold."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def tokens(self, turn: Turn, prompt_tokens: int) -> int:
        """Return about how many of a prompt's tokens had been sent before, and remember the prompt."""
        tools = tools_of(turn)
        text = (json.dumps(tools, default=str) if tools else "") + (" ".join(map(str, turn.token_ids)) or text_of(turn))
        data, key, end, shared = text.encode(errors="replace"), hash(turn.model), 0, 0
        while end < len(data):
            start, end = end, min(len(data), max(end + _SMALLEST_STEP, int(end * _GROWTH)))
            key = hash((key, data[start:end]))
            if key in self._recent or key in self._older:
                shared = end
            self._recent.add(key)
        if len(self._recent) > _MOST_REMEMBERED / 2:
            self._older, self._recent = self._recent, set()
        if shared <= SHORT_PROMPT:
            return 0
        if turn.media:
            return min(prompt_tokens, shared // _BYTES_PER_TOKEN)
        return prompt_tokens * shared // max(1, len(data))
