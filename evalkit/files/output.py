"""Files that a command writes: checked before the work, and replaced only when whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import EvalkitError


def check_writable(path: str | None, flag: str = "--json") -> None:
    """Refuses a file that cannot be written before the load, so that a typing slip does not cost the results."""
    if path and path != "-":
        file = Path(path).expanduser()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.exists():
                file.touch()
                file.unlink()
            elif file.is_file() or file.is_dir():
                with file.open("rb+") as opened:
                    if opened.read(6) == b"SQLite":
                        raise EvalkitError(f"{flag} {path} would overwrite a database. Choose another file.")
        except OSError as error:
            raise EvalkitError(f"{flag} {path} cannot be written: {error.strerror}. Choose another file.") from error


@contextmanager
def replacing(path: str) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    final = Path(path).expanduser().resolve()
    draft = final.with_name(f".{final.name}.part") if final.is_file() or not final.exists() else final
    try:
        yield draft
        draft.replace(final)
    except OSError as error:
        raise EvalkitError(f"{path} cannot be written: {error.strerror or error}. Choose another file.") from error
    finally:
        if draft != final:
            draft.unlink(missing_ok=True)


def clear_junit(path: str | None) -> None:
    """If the command fails, an earlier file must not be published as its result."""
    check_writable(path, "--junit")
    if path and (file := Path(path).expanduser()).is_file():
        file.resolve().unlink()
