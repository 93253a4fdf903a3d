"""Both readers on real sockets, with seeded random input. `make sanitize` runs these under the sanitizers."""

import asyncio
import math
import os
import posix
import re
import select
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from evalkit.load import oneshot
from evalkit.load.messages import Network
from evalkit.load.transports.reader import best_reader
from evalkit.plugin import Target, Turn
from evalkit_plugins.apis.openai import OpenAI
from tests.support.processes import ROOT, query, wait_for
from tests.support.scripted import DONE, STOP, Reply, text

ENDINGS = [b"\n\n\r\n", b"\r\n\r\n\r\n", b"}\n\r\n", b"0\r\n\r\n", b"\n\r\n", b"\r\n", b"\0"]


class Connection:
    """A reader's owner, which keeps all that it is handed."""

    def __init__(self, reader, door, encrypted=False):
        self.reader, self.near = reader, socket.create_connection(door.getsockname())
        self.far = door.accept()[0]
        self.far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.near.setblocking(False)
        self.near.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
        self.reads, self.stamps, self.ending, self.over = [], [], None, asyncio.Event()
        reader.add(self.near, self, encrypted)

    def catch_up(self):
        if not self.over.is_set():
            reads, stamps, _ = self.reader.take(self.near)
            self.reads += reads
            self.stamps += stamps

    def hung_up(self, clean):
        if not self.over.is_set():
            self.catch_up()
            self.ending = "closed" if clean else "broken"
            self.leave()

    def leave(self):
        self.over.set()
        self.reader.remove(self.near)
        self.near.close()


def with_reader(name, play):
    async def main():
        reader = best_reader()
        assert reader.name == name, "the native reader is not built; install a C compiler, and then evalkit again"
        if name == "native" and "SANITIZER" in os.environ:
            assert f"lib{os.environ['SANITIZER'][0]}san" in Path("/proc/self/maps").read_text()
            assert not Path(sys.modules["evalkit.load.transports._reader"].__file__).is_relative_to(ROOT)
        try:
            with socket.create_server(("127.0.0.1", 0)) as door:
                await asyncio.wait_for(play(reader, door), 200)
        finally:
            reader.close()

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(40 if "SANITIZER" in os.environ else 3))
def test_any_bytes_come_through_while_sockets_come_and_go(reader, seed):
    """The fuzz run: all that the native reader parses is how a read ends, and the kernel's stamp."""
    random = Random(seed)

    def write(far, pieces, reset):
        with far, suppress(OSError):
            for piece in pieces:
                far.sendall(piece)
                time.sleep(0.0002)
            if reset:
                far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def lane(reader, door):
        for _ in range(6):  # each descriptor is used again, perhaps while its last owner is still queued
            sizes = random.choices([0, 1, 2, 5, 200, 2**16 - 4, 2**16, 2**21], [9, 9, 9, 9, 50, 2, 2, 0.2], k=30)
            pieces = [random.randbytes(size) + random.choice(ENDINGS)[random.randrange(2) :] for size in sizes]
            fate, made = (
                random.choice(["closed", "closed", "broken", "left"]),
                Connection(reader, door, random.random() < 0.3),
            )
            writing = asyncio.create_task(asyncio.to_thread(write, made.far, pieces, fate == "broken"))
            await asyncio.sleep(random.random() / 100)
            made.catch_up()
            if fate == "left" and not made.over.is_set():
                made.leave()
            await made.over.wait()
            await writing
            assert b"".join(pieces).startswith(b"".join(made.reads))
            if fate == "closed":
                assert b"".join(made.reads) == b"".join(pieces)
            if fate != "left":
                assert made.ending == fate

    with_reader(reader, lambda *given: asyncio.gather(*(lane(*given) for _ in range(12))))


def test_the_native_reader_keeps_stamps_while_python_is_held_up():
    async def play(reader, door):
        made, sent = Connection(reader, door), []
        time.sleep(0.1)  # the kernel takes a moment to begin stamping
        for _ in range(5):
            sent.append(time.time())
            made.far.sendall(b"data: a\n\n\r\n")
            wait_for(lambda: not select.select([made.near], [], [], 0)[0])  # it was read, though this loop stands still
        made.catch_up()
        assert len(made.reads) == 5
        assert all(
            begin <= stamp < end for stamp, (begin, end) in zip(made.stamps, pairwise([*sent, math.inf]), strict=True)
        )
        made.leave()

    with_reader("native", play)


def test_the_native_reader_holds_a_bounded_amount_and_owns_up_to_the_wait():
    async def play(reader, door):
        made = Connection(reader, door)
        writer = threading.Thread(target=lambda: (made.far.sendall(bytes(2**26)), made.far.close()))
        writer.start()
        time.sleep(1)
        made.catch_up()
        assert 0 < sum(map(len, made.reads)) <= 2**20 + 2**16
        await made.over.wait()
        assert sum(map(len, made.reads)) == 2**26
        assert reader.stalls()

    with_reader("native", play)


def test_a_reply_is_the_same_wherever_tcp_splits_it(reader, serve):
    """Cuts fall inside the head, the chunks' sizes, the events and their characters."""
    random, words = Random(0), [f"词{n} " for n in range(24)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*map(text, words), STOP, DONE, b""])
    whole = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks
    between_events = [match.end() for match in re.finditer(rb"\n\n\r\n", whole)]
    server, api = serve(), OpenAI()
    for _ in range(40):
        cuts = {*random.sample(range(len(whole)), random.choice([0, 2, 40])), *random.sample(between_events, 22)}
        pieces = [whole[start:end] for start, end in pairwise([0, *sorted(cuts), len(whole)])]
        server.answer = Reply([step for piece in pieces for step in (piece, 0.0003)], framing="raw")
        request = api.request(Turn("hi", max_tokens=99), Target("", "m"))
        record = oneshot.send(api, Network((server.url,), "direct"), server.url, request)
        assert record.failure is None
        assert record.choices[0].pieces == words


def test_a_run_stores_its_reader_and_leaves_the_callers_priority_alone(perf, server, reader, monkeypatch):
    monkeypatch.setattr(os, "nice", posix.nice)  # the real one, which other tests do without
    before = os.getpriority(os.PRIO_PROCESS, 0)
    perf(server, number=2)
    assert query("select reader from runs") == [{"reader": reader}]
    assert os.getpriority(os.PRIO_PROCESS, 0) == before
