"""Joins the fragments of a tool call's arguments, also where a server repeats them or runs two calls together."""

from itertools import pairwise
from typing import NamedTuple

from .record import is_json_object


class Joined(NamedTuple):
    calls: list[str]  # the arguments of each call
    repeated: bool = False


def join(fragments: list[str]) -> Joined:
    """Concatenate the fragments. If that is not a JSON object, try them as cumulative, and then as several calls."""
    pieces, plain = list(filter(None, fragments)), "".join(fragments)
    if len(pieces) < 2 or is_json_object(plain):
        return Joined([plain])
    cumulative = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    if (cumulative or plain == 2 * pieces[-1]) and is_json_object(pieces[-1]):
        return Joined(pieces[-1:], repeated=True)
    if pieces[0] == "{}":  # a placeholder that some servers send before the real arguments
        del pieces[0]
    calls = pieces[:1]
    for piece in pieces[1:]:
        if piece.startswith("{") and calls[-1].endswith("}") and is_json_object(calls[-1]):
            calls.append(piece)
        else:
            calls[-1] += piece
    return Joined(calls if all(map(is_json_object, calls)) else [plain])
