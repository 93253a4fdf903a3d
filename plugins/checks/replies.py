"""What the checks share: a prompt that any model answers at length, and ways to read a reply."""

import json
from collections.abc import Mapping
from typing import Any

from evalkit.plugin import Finding, Observed, Turn

BRIEF = "Answer with one word. What colour is snow?"
STORY = "Write a long story about a lighthouse keeper and the ships that pass by."


def story(cap: int, fields: Mapping[str, Any] | None = None) -> Turn:
    return Turn(STORY, cap, fields=fields or {})


def quoted(text: str, size: int = 40) -> str:
    return json.dumps(text[:size] + ("…" if len(text) > size else ""), ensure_ascii=False)


def trouble(*replies: Observed) -> Finding | None:
    """The finding for the first of them that did not end properly."""
    for reply in replies:
        if reply.error is not None:
            complaint = " ".join(reply.error.split())[:200]
            if reply.refused:
                return Finding("unsupported", f"The server refuses it: {complaint}")
            if reply.http_status == 429:
                return Finding("skipped", f"The server is too busy: {complaint}")
            return Finding("fail", f"A request failed: {complaint}")
    return None


def words_in(reply: Observed) -> int:
    """It has at least that many tokens, whatever its usage says."""
    return len(reply.said.split())


def size_of(reply: Observed) -> int:
    """About how many tokens its text is, without trusting its usage."""
    return max(len(reply.pieces), words_in(reply), len(reply.said.encode()) // 4)


def ran_to(reply: Observed, cap: int) -> bool:
    """Whether anything suggests that it reached its cap."""
    return reply.finish_reason == "length" or reply.usage.get("completion") == cap or size_of(reply) >= 0.8 * cap


def in_ascii(text: str) -> str:
    return " ".join(text.encode("ascii", "ignore").decode().split())
