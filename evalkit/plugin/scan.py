"""Cuts the frames off a batch of a stream's bytes. Where `_scan.c` is built, its functions take the place of these."""

import re
from contextlib import suppress
from itertools import takewhile


def lines_between(items: list[bytes], opening: bytes, closing: bytes) -> list[bytes]:
    """Return the line in each of the leading items that are exactly `opening`, some bytes without LF, and `closing`."""
    is_framed = re.compile(re.escape(opening) + b"(.+)" + re.escape(closing)).fullmatch
    return [match[1] for match in takewhile(bool, map(is_framed, items)) if match]


def whole_chunks(reads: list[bytes]) -> list[bytes]:
    """Return the data of leading reads that are each exactly one HTTP chunk: none here, since httptools is quicker."""
    return []


with suppress(ImportError):
    from ._scan import lines_between, whole_chunks  # noqa: F401
