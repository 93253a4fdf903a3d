"""Whether a reply shows that its server ignored `allowed_token_ids`."""

import functools
from collections.abc import Callable, Sequence

from ..load.record import Record

Decode = Callable[[Sequence[int]], str]
_CHECKED = 200  # characters; a server that ignores the mask shows it early


def _bare(text: str) -> str:
    """The text without white space, which depends on a token's neighbours."""
    return "".join(text.split())


@functools.lru_cache(maxsize=8)
def _pieces(allowed: tuple[int, ...], decode: Decode) -> frozenset[str]:
    return frozenset(_bare(decode([token])) for token in allowed) - {""}


def _can_spell(text: str, pieces: frozenset[str]) -> bool:
    longest, reached = max(map(len, pieces), default=0), {0}
    for at in range(min(len(text), _CHECKED)):
        if at in reached:
            reached |= {at + size for size in range(1, longest + 1) if text[at : at + size] in pieces}
    return max(reached) >= min(len(text), _CHECKED)


def mask_ignored(record: Record, allowed: Sequence[int], decode: Decode | None) -> bool | None:
    """Whether the reply has tokens outside the mask. None if there was no mask, or the reply cannot tell."""
    choices = record.choices
    if not allowed or record.failure or not choices:
        return None
    if any(choice.token_ids for choice in choices):
        return not all(set(choice.token_ids) <= set(allowed) for choice in choices)
    if decode and not any("\ufffd" in piece for piece in _pieces(tuple(allowed), decode)):
        return not all(_can_spell(_bare(choice.text), _pieces(tuple(allowed), decode)) for choice in choices)
    # With one token to an event, there can be no more different texts than tokens, but for the first's spacing.
    one_each = record.usage.get("completion") == sum(len(choice.times) // 8 for choice in choices)
    return (one_each and any(choice.distinct_texts > len(set(allowed)) + 1 for choice in choices)) or None
