"""Finds the data files in a folder, and names a subset after each."""

import re
from collections.abc import Callable, Sequence
from os.path import commonpath
from pathlib import Path

from ..errors import EvalkitError

_DATA = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab|parquet|pq|xls[xm])(\.gz)?$", re.IGNORECASE)
_TEXT = re.compile(r"\.txt(\.gz)?$", re.IGNORECASE)
_METADATA = re.compile(r"~\$|(readme|licen[cs]e)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\S*$")
_SPLIT = re.compile(r"[_/-](test|dev|val|validation|train)$")


def names_under(folder: Path) -> list[str]:
    """The relative paths of a folder's files, at any depth, without hidden ones."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)]


def data_files(folder: Path, note: Callable[[str], None]) -> list[Path]:
    """A folder's data files. `.txt` files are used only if there are no others, since they are usually notes."""
    paths = [folder / name for name in sorted(names_under(folder)) if not _METADATA.match(Path(name).name)]
    found = [path for path in paths if _DATA.search(path.name)] or [path for path in paths if _TEXT.search(path.name)]
    if not found:
        raise EvalkitError(f"{folder} has no JSON, CSV, TSV, Parquet, .xlsx or .txt file. Check --dataset-path.")
    if others := sorted(path.relative_to(folder).as_posix() for path in set(paths).difference(found)):
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        note(
            f"Left out of {folder}: {', '.join(others[:5])}{more}. Only JSON, CSV, TSV, Parquet and .xlsx files "
            "are read, or .txt files if the folder has none of those."
        )
    return found


def subset_names(paths: Sequence[Path]) -> list[str]:
    """Each file's relative path, without its extension, its shard number, or a split name that all of them share."""
    folder = commonpath([path.parent for path in paths])
    names = [path.relative_to(folder).as_posix() for path in paths]
    names = [_SHARD.sub("", _TEXT.sub("", _DATA.sub("", name))) for name in names]
    splits = {match[1] if (match := _SPLIT.search(name)) else None for name in names}
    return [_SPLIT.sub("", name) for name in names] if len(splits) == 1 else names
