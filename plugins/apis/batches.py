"""Decodes a batch of events without a Python call for each."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from operator import itemgetter, methodcaller
from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_decode_strings = msgspec.json.Decoder(list[str]).decode


def leading(decode: Callable[[bytes], T], events: Iterable[bytes]) -> list[T]:
    """Decode events up to the first that does not fit the decoder's type, which is left for `Parser.event`."""
    found: list[T] = []
    with suppress(ValueError, RecursionError):
        found.extend(map(decode, events))
    return found


def strings_between(before: bytes, after: bytes, events: Iterable[bytes]) -> list[str]:
    """Decode, in one call, the leading events that are exactly `before`, a JSON string and `after`."""
    opened = takewhile(methodcaller("startswith", before), events)
    closed = takewhile(methodcaller("endswith", after), opened)
    middles = list(map(itemgetter(slice(len(before), -len(after))), closed))
    try:
        strings = _decode_strings(b"[%b]" % b",\n".join(middles))  # no string holds a line break, so none spans two
    except ValueError:
        return []
    return strings if len(strings) == len(middles) else []
