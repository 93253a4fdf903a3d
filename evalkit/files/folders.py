"""The data files in a folder, and the subset that each one is."""

import re
from collections.abc import Callable, Sequence
from os.path import commonpath
from pathlib import Path

from ..errors import EvalkitError

_DATA = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab|parquet|pq|xls[xm])(\.gz)?$", re.IGNORECASE)
_TEXT = re.compile(r"\.txt(\.gz)?$", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"~\$|(readme|licen[cs]e)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\S*$")
_SPLIT = re.compile(r"[_/-](test|dev|val|validation|train)$")


def names_under(folder: Path) -> list[str]:
    """Its files at any depth, but for hidden ones."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)]


def data_files(folder: Path, note: Callable[[str], None]) -> list[Path]:
    """Plain text counts only where there is nothing else, since it is more often a note."""
    paths = [folder / name for name in sorted(names_under(folder)) if not _ABOUT_THE_DATA.match(Path(name).name)]
    found = [path for path in paths if _DATA.search(path.name)] or [path for path in paths if _TEXT.search(path.name)]
    if not found:
        raise EvalkitError(f"{folder} holds no file of JSON, CSV, TSV, Parquet, .xlsx or .txt. Check --dataset-path.")
    if others := sorted(path.relative_to(folder).as_posix() for path in set(paths).difference(found)):
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        note(
            f"Left out of {folder}: {', '.join(others[:5])}{more}. A folder is read for its JSON, CSV, TSV, Parquet "
            "and .xlsx files, and for .txt only if it has none of those."
        )
    return found


def subset_names(paths: Sequence[Path]) -> list[str]:
    """Each file's path in the folder, without its suffix, its shard's number, or a split's name that all share."""
    folder = commonpath([path.parent for path in paths])
    names = [path.relative_to(folder).as_posix() for path in paths]
    names = [_SHARD.sub("", _TEXT.sub("", _DATA.sub("", name))) for name in names]
    splits = {match[1] if (match := _SPLIT.search(name)) else None for name in names}
    return [_SPLIT.sub("", name) for name in names] if len(splits) == 1 else names
