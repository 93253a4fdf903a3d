"""What wandb and swanlab leave in their offline files."""

import json
import struct
from pathlib import Path


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def wandb_history(folder):
    items = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]


def everything(folder="."):
    return b"".join(
        path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and ".git" not in path.parts
    )
