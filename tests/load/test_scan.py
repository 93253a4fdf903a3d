"""The native functions that cut frames off, against regular expressions."""

import re
import runpy
import sys
from itertools import takewhile
from random import Random

import pytest

from evalkit.plugin import _scan, scan


def damaged(random, item):
    """Return the item, or now and then with a piece cut out, put in or changed."""
    at = random.randrange(len(item) + 1)
    noise = random.choice([b"", b"\n", b"\r\n", b"0", b"g", b"\0", b";"])
    return item if random.random() < 0.8 else item[:at] + noise + item[at + random.choice([0, 1, 99]) :]


def test_the_native_lines_between_equals_pythons(monkeypatch):
    monkeypatch.setitem(sys.modules, _scan.__name__, None)
    in_python, random = runpy.run_path(scan.__file__, run_name="evalkit.plugin.copy")["lines_between"], Random(0)
    assert in_python is not scan.lines_between is _scan.lines_between
    for _ in range(3000):
        opening, closing = random.choice([b"data: ", b"", b"a.\n"]), random.choice([b"\n\n", b"\r\n\r\n", b"", b"a"])
        items = [damaged(random, opening + random.randbytes(random.randrange(5)) + closing) for _ in range(5)]
        assert _scan.lines_between(items, opening, closing) == in_python(items, opening, closing)


def data_of(read):
    chunk = re.fullmatch(rb"([0-9a-fA-F]{1,6})\r\n(.+)\r\n", read, re.DOTALL)
    return chunk[2] if chunk and int(chunk[1], 16) == len(chunk[2]) else None


def test_the_native_whole_chunks_takes_only_exact_ones():
    random = Random(0)
    for _ in range(3000):
        sizes = [random.choice([0, 1, 10, 171, 256]) for _ in range(5)]
        reads = [random.choice([b"%x", b"%X", b"%06x"]) % size + b"\r\n" + random.randbytes(size) for size in sizes]
        reads = [damaged(random, read + b"\r\n") for read in reads]
        assert _scan.whole_chunks(reads) == list(takewhile(bool, map(data_of, reads)))
    with pytest.raises(TypeError):
        _scan.whole_chunks(["1\r\na\r\n"])
