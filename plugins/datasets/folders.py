"""A user's folder of images or sounds."""

from pathlib import Path

from evalkit.plugin import EvalkitError


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the matching files at any depth, sorted, without hidden ones. `folder` may also be one file."""
    if not folder.is_dir():
        if not folder.is_file():
            raise EvalkitError(f"{folder} does not exist. Give --dataset-path a folder.")
        return [folder]
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise EvalkitError(f"{folder} has no file ending in {', '.join(suffixes)}. Give --dataset-path another folder.")
    return paths


def read(path: Path) -> bytes:
    """Return a file's bytes, or raise an error that names it."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}. Fix or remove it.") from None
