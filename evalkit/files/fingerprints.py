"""Fingerprints of the contents of files and folders, for a workload's hash."""

import hashlib
import re
from pathlib import Path

from .folders import names_under

_FILE_BYTES, _FOLDER_BYTES = 2**22, 2**26  # the most that is hashed; beyond that, only names and sizes count


def fingerprint(path: Path) -> str:
    if not path.is_file():
        return path.name
    with path.open("rb") as file:
        return f"{path.stat().st_size} {hashlib.sha256(file.read(_FILE_BYTES)).hexdigest()}"


def folder_fingerprint(folder: Path) -> dict[str, str]:
    found, read = {}, 0
    for name in sorted(names_under(folder)):
        if re.search(r"\.db(-wal|-shm|-journal)?$", name):  # the results may be kept beside the data
            continue
        size = (folder / name).stat().st_size
        found[name] = fingerprint(folder / name) if read < _FOLDER_BYTES else str(size)
        read += min(size, _FILE_BYTES)
    return found
