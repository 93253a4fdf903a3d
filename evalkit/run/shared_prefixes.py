"""How much of a user's own prompt an earlier one began with, and so what a prefix cache may rightly hold."""

import json

from ..plugin import Turn
from ..workload.cache_marks import SHORT_PROMPT
from ..workload.token_counter import text_of

_SMALLEST_STEP, _GROWTH = 8, 1.05  # prefixes are compared at lengths this far apart, in bytes and as a factor
_MOST_REMEMBERED = 500_000
_BYTES_PER_TOKEN = 3  # at the least, for text beside media


class SharedPrefixes:
    """Remembers a hash of each prefix that a command has sent."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def tokens(self, turn: Turn, prompt_tokens: int) -> int:
        """Return about how many of a prompt's tokens had been sent before, and remember the prompt."""
        tools = turn.fields.get("tools") or turn.tools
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
