"""Keeps imported requests in a temporary file, so that any number of them can be stored in the order of sending."""

import hashlib
import math
from array import array
from collections.abc import Iterator
from typing import IO

import msgspec
import numpy as np

from ...errors import EvalkitError
from ...store.rows import RequestRow
from .request_rows import TIMES


class _Packed(RequestRow, array_like=True, kw_only=True, gc=False):
    """A row that is read from a list of its values."""


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Packed).decode


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


def _microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


class Spool:
    """One run's requests. Iterating gives them by their start times, each with its `seq`.

    The spools of one import share a file, and all are filled before any is read.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._times, self._places, self._sizes = array("d"), array("q"), array("q")
        self._timings = self._lengths = 0  # sums of hashes, which do not depend on the rows' order
        self.first_start, self.last_end = math.inf, -math.inf
        self.has_conversations = False
        self.shift = 0.0  # from the file's clock to Unix time

    def add(self, row: RequestRow) -> None:
        packed = _encode(msgspec.structs.astuple(row))
        try:
            self._places.append(self._file.tell())
            self._sizes.append(self._file.write(packed))
        except OSError as error:
            raise EvalkitError(
                f"The requests do not fit in a temporary file ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error
        sent = row.due_time if row.start_time is None else row.start_time
        self._times.append(math.inf if sent is None else sent)
        if row.start_time is not None and row.end_time is not None:
            self.first_start, self.last_end = min(self.first_start, row.start_time), max(self.last_end, row.end_time)
        self.has_conversations |= bool(row.turn)
        lengths = _hash(row.prompt_tokens, row.completion_tokens)
        times = map(_microseconds, (row.start_time, row.ttft, row.latency, row.max_itl, row.queue_time))
        self._lengths += lengths
        self._timings += _hash(row.status, lengths, *times)

    def __len__(self) -> int:
        return len(self._times)

    @property
    def has_start_times(self) -> bool:
        return math.isfinite(self.first_start)

    @property
    def source_hash(self) -> str:
        """A hash that is the same for the same requests, in any order and any format."""
        return f"{self._timings % 2**64:016x}"

    @property
    def workload_hash(self) -> str:
        """A hash that is the same for runs whose prompts and replies had the same lengths."""
        return f"{self._lengths % 2**64:016x}"

    def __iter__(self) -> Iterator[RequestRow]:
        for seq, index in enumerate(map(int, np.argsort(self._times, kind="stable"))):
            self._file.seek(self._places[index])
            row = _decode(self._file.read(self._sizes[index]))
            row.seq = seq
            for name in TIMES if self.shift else ():
                if (time := getattr(row, name)) is not None:
                    setattr(row, name, time + self.shift)
            yield row
