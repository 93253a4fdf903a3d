"""Output files, which are checked before a run, and replaced only once they are completely written."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from ..errors import EvalkitError
from ..postgres_url import is_connection_string

_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")
_OPENS_A_VERDICT = re.compile(rb'\{\s*"verdict": |<\?xml .*\s*<testsuites name="evalkit ')
_NEVER_DATA = (".xml", ".html", ".htm")  # no reader of a folder opens these


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _is_device(path: str) -> bool:
    """Return whether it exists and is no regular file. One such as /dev/null may take any number of outputs."""
    return os.path.exists(os.path.expanduser(path)) and not os.path.isfile(_real(path))


def _is_same(one: Path, other: Path) -> bool:
    """Return whether two paths are one file, by a link of either kind."""
    with suppress(OSError, ValueError):
        return one.samefile(other)
    return False


def _head(file: Path) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(1024)
    return b""


def _is_beside_a_database(file: Path) -> bool:
    """Return whether it is the log of a SQLite file, which holds that file's newest rows."""
    stems = (str(file).removesuffix(suffix) for suffix in _BESIDE_A_DATABASE if file.name.endswith(suffix))
    return any(_head(Path(stem)).startswith(b"SQLite") for stem in stems)


def _holds(source: Path, output: Path) -> bool:
    """Return whether an input is this existing file, or a folder that has it."""
    if not os.path.isdir(source):
        return _is_same(source, output)
    entries = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
    return any(not entry.name.endswith(_NEVER_DATA) and _is_same(entry, output) for entry in entries)


def _check_writable(path: str, flag: str) -> None:
    """Reject a path that cannot be written, or must not be, before any load is sent."""
    file = Path(os.path.expanduser(path))
    if (head := _head(file)).startswith(b"SQLite") or _is_beside_a_database(_real(file)):
        raise EvalkitError(f"{flag} {path} would overwrite a database. Choose another file.")
    if b"\0" in head and not (flag == "--output" and head.startswith(b"PAR1")):  # such as a clip that a row names
        raise EvalkitError(f"{flag} {path} would overwrite a binary file, which is no earlier output. Choose another.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            _real(file).touch()
            _real(file).unlink()
        elif file.is_file() or file.is_dir():
            file.open("rb+").close()
    except OSError as error:
        raise EvalkitError(f"{flag} {path} cannot be written: {error.strerror}. Choose another file.") from error


def check_outputs(outputs: Mapping[str, str | None], database: str, inputs: Iterable[tuple[str, str]] = ()) -> None:
    """Reject outputs that would replace an input, the database or one another, or that cannot be written.

    `outputs` are paths by their flags. Each of `inputs` is a flag and the path of a file or a folder.
    """
    named = {flag: path for flag, path in outputs.items() if path and path != "-"}
    for flag, path in named.items():
        if is_connection_string(path):  # as a path it would make a folder named after its password, so it is not quoted
            raise EvalkitError(
                f"{flag} takes a file here, not a URL. Name a file; `evalkit export --output postgresql://…` is what "
                "sends runs to PostgreSQL."
            )
    files = [(flag, _real(path)) for flag, path in named.items() if not _is_device(path)]
    if not is_connection_string(database):
        if _is_beside_a_database(_real(database)):
            raise EvalkitError(f"--db {database} is the log of another database. Choose another file.")
        files += [("--db", Path(f"{_real(database)}{suffix}")) for suffix in ("", *_BESIDE_A_DATABASE)]
    for (flag, one), (other_flag, other) in combinations(files, 2):
        if flag != other_flag and (one.is_relative_to(other) or other.is_relative_to(one) or _is_same(one, other)):
            victim = "a database" if other_flag == "--db" else f"the output of {other_flag}"
            raise EvalkitError(f"{flag} {named[flag]} would overwrite {victim}. Choose another file.")
    for source_flag, source in dict.fromkeys(inputs):
        for flag, file in files:
            is_at_risk = os.path.isfile(file) and not (flag == "--db" and os.path.isdir(_real(source)))
            if is_at_risk and _holds(_real(source), file):
                raise EvalkitError(
                    f"{flag} {named.get(flag, database)} would overwrite an input, which {source_flag} gives. "
                    "Choose another place for it."
                )
    for flag, path in named.items():
        _check_writable(path, flag)


def is_console(path: str) -> bool:
    """Return whether standard output or standard error goes to this file, which may then be a log with more in it."""
    return any(_is_same(Path(path).expanduser(), Path(stream)) for stream in ("/dev/stdout", "/dev/stderr"))


def discard_verdicts(*paths: Any) -> None:
    """Remove what an earlier command wrote to these files, or CI would take it for the verdict of one that fails."""
    for path in (os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)):
        with suppress(OSError, ValueError):
            if _OPENS_A_VERDICT.match(_head(_real(path))) and not is_console(path):
                _real(path).unlink()


@contextmanager
def replacing(path: str) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, it replaces `path`, or is added to the console."""
    final = Path(path).expanduser().resolve()
    draft = final.with_name(f".{final.name}.part") if final.is_file() or not final.exists() else final
    try:
        if is_console(path):
            with tempfile.NamedTemporaryFile() as written, open(os.path.expanduser(path), "ab") as console:
                yield Path(written.name)
                console.writelines(written)
        else:
            yield draft
            draft.replace(final)
    except OSError as error:
        raise EvalkitError(f"{path} cannot be written: {error.strerror or error}. Choose another file.") from error
    finally:
        if draft != final:
            draft.unlink(missing_ok=True)
