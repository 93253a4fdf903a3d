"""What the checks share: a prompt that any model answers at length, and ways to read a reply."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from evalkit.plugin import Endpoint, Finding, Observed, Turn

BRIEF = "Answer with one word. What colour is snow?"
STORY = "Write a long story about a lighthouse keeper and the ships that pass by."

# Each makes a finding from its evidence.
passed, failed, skipped = partial(Finding, "pass"), partial(Finding, "fail"), partial(Finding, "skipped")


def story(cap: int, fields: Mapping[str, Any] | None = None) -> Turn:
    """Return a turn that any model answers at length."""
    return Turn(STORY, cap, fields=fields or {})


def ways(server: Endpoint) -> dict[str, bool]:
    """Return the ways in which a server answers, each with its value of `stream`."""
    return ({} if server.only_streams else {"not streamed": False}) | ({"streamed": True} if server.streams else {})


def in_all_ways(server: Endpoint) -> str:
    """Return the words for all the ways in which a server answers."""
    return " and ".join(reversed(ways(server))).replace("and not streamed", "and not")


def quoted(text: str, size: int = 40) -> str:
    """Return the start of a text in quotes, for a finding."""
    return json.dumps(text[:size] + ("…" if len(text) > size else ""), ensure_ascii=False)


def trouble(*replies: Observed) -> Finding | None:
    """Return the finding for the first reply that failed, if any did."""
    for reply in replies:
        if reply.error is not None:
            complaint = _complaint(reply)
            if reply.refused:
                return Finding("unsupported", f"The server refuses it: {complaint}")
            return rate_limited(reply) or failed(f"A request failed: {complaint}")
    return None


def rate_limited(*replies: Observed) -> Finding | None:
    """Return a finding of `skipped` if any reply is a 429, which says nothing about the request itself."""
    for reply in replies:
        if reply.http_status == 429:
            return skipped(f"The server is too busy: {_complaint(reply)}")
    return None


def _complaint(reply: Observed) -> str:
    return " ".join((reply.error or "").split())[:200]


def words_in(reply: Observed) -> int:
    """Return a reply's word count, a lower bound on its tokens that does not depend on its usage."""
    return len(reply.said.split())


def size_of(reply: Observed) -> int:
    """Estimate a reply's tokens from its text, without trusting its usage."""
    return max(len(reply.pieces), words_in(reply), len(reply.said.encode()) // 4)


def ran_to(reply: Observed, cap: int) -> bool:
    """Return whether anything suggests that it reached its cap."""
    return reply.finish_reason == "length" or reply.usage.get("completion") == cap or size_of(reply) >= 0.8 * cap


def in_ascii(text: str) -> str:
    """Return a text's ASCII characters, with single spaces between its words."""
    return " ".join(text.encode("ascii", "ignore").decode().split())
