"""Output files, which are checked before a run, and replaced only once they are completely written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import EvalkitError


def check_writable(path: str | None, flag: str = "--json") -> None:
    """Reject an unwritable path before any load is sent, so that a typo does not lose the results."""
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
    """Yield a temporary path to write to. It replaces `path` if the block succeeds."""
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
    """Delete an earlier JUnit file, so that CI does not publish it if this command fails."""
    check_writable(path, "--junit")
    if path and (file := Path(path).expanduser()).is_file():
        file.resolve().unlink()
