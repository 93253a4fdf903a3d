"""The `logprobs` column: zlib over MessagePack, with each number as a float32."""

import struct
import zlib
from collections.abc import Sequence

import msgspec

from ..plugin import Logprob

_Packed = list[tuple[str, int | None, list[str], bytes]]  # the token, its id, the alternatives, and all their numbers


def pack(positions: Sequence[Logprob]) -> bytes | None:
    packed: _Packed = []
    for token, logprob, top, token_id in positions:
        numbers = struct.pack(f"<{1 + len(top)}f", logprob, *(value for _, value in top))
        packed.append((token, token_id, [name for name, _ in top], numbers))
    return zlib.compress(msgspec.msgpack.encode(packed)) if packed else None


def unpack(blob: bytes | None) -> list[Logprob]:
    found = []
    for token, token_id, names, numbers in msgspec.msgpack.decode(zlib.decompress(blob), type=_Packed) if blob else ():
        own, *others = struct.unpack(f"<{1 + len(names)}f", numbers)
        found.append(Logprob(token, own, list(zip(names, others, strict=True)), token_id))
    return found
