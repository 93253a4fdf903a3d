"""How far one server's next-token probabilities are from another's, as far as their likeliest tokens show."""

import math
from collections import Counter
from collections.abc import Sequence

from ...plugin import Logprob

_LEAST_CHANCE = 1e-6  # what is left beside a list is lost in rounding below this
_LEAST_LOGPROB = -50.0


def is_unclear(token: str) -> bool:
    """Return whether several tokens may have this name, as special ones and parts of characters do."""
    return not token or "\ufffd" in token or "\\x" in token or token.startswith(("token_id:", "bytes:"))


def _probability(logprob: float) -> float:
    return math.exp(min(0.0, max(logprob, _LEAST_LOGPROB)))


def _chances(position: Logprob) -> dict[str, float]:
    names = Counter(token for token, _ in position.top)
    return {
        token: _probability(logprob) for token, logprob in position.top if names[token] == 1 and not is_unclear(token)
    }


def _over(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the KL over these tokens, and one bucket for all the rest."""
    rests = [max(_LEAST_CHANCE, 1 - math.fsum(side)) for side in (one, other)]
    return max(0.0, math.fsum(p * math.log(p / q) for p, q in zip([*one, rests[0]], [*other, rests[1]], strict=True)))


def _most_unlisted(position: Logprob) -> float:
    """Return the most that a token can have, if it is not in the list."""
    chances = [_probability(logprob) for _, logprob in position.top]
    return max(_LEAST_CHANCE, min(*chances, 1 - math.fsum(chances)))


def kl(reference: Logprob, candidate: Logprob) -> float:
    """Return a lower bound on KL(reference ‖ candidate), in nats.

    It is taken over the tokens that both lists name. If neither names the other's likeliest, both of those fall in the
    bucket for the rest, and would look alike. The reference's then gives a bound of its own.
    """
    one, other = _chances(reference), _chances(candidate)
    shared = [token for token in one if token in other]
    bound = _over([one[token] for token in shared], [other[token] for token in shared])
    best, theirs = (max(side.top, key=lambda entry: entry[1])[0] for side in (reference, candidate))
    if best not in one or best in dict(candidate.top) or theirs in dict(reference.top):
        return bound
    most = _most_unlisted(candidate)
    return max(bound, _over([one[best]], [most])) if one[best] > most else bound


def same_token(one: Logprob, other: Logprob) -> bool | None:
    """Return whether two positions chose the same token, or None if their names cannot tell."""
    if not (is_unclear(one.token) and is_unclear(other.token)):
        is_unnamed = is_unclear(one.token) or is_unclear(other.token)  # servers name the end token, or do not
        return one.token == other.token or (is_unnamed and one.id is not None and one.id == other.id)
    if one.id is not None and other.id is not None:
        return one.id == other.id
    return one.token == other.token if "\\x" in one.token and "\\x" in other.token else None


def is_sound(position: Logprob) -> bool:
    """Return whether a position's alternatives are those of its token.

    llama.cpp reports a character of several tokens as one position, with the alternatives to its last byte.
    """
    return len(position.top) > 1 and (is_unclear(position.token) or position.token in dict(position.top))
