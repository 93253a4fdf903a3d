"""Expected errors. Each message gives the cause and the fix in a line or two."""

import importlib
import os
from collections.abc import Iterable
from types import ModuleType

CLOSE_MATCH = 0.75  # one typo in four letters; a looser match gives misleading suggestions
DATA_FOLDER, DATA_FILE = "evalkit-python-data", "data.jsonl"  # where the `data` of a call in Python is written


class EvalkitError(Exception):
    """Bad usage, bad input or a failed probe. The command line exits with status 2."""


class BadRowError(EvalkitError):
    """Raised by a dataset for one row of a file; the reader adds the file and the line."""


class NoSuchRunError(EvalkitError):
    """A word names no run of a database that can be read."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest choice, to append to an error. It is empty if none is close."""
    import difflib

    bare, spelled = word.lstrip("-").lower(), {choice.lstrip("-").lower(): choice for choice in choices}
    near = difflib.get_close_matches(bare, spelled, n=1, cutoff=CLOSE_MATCH)
    near = near or [choice for choice in spelled if len(bare) >= 3 and choice.startswith(bare)]
    return f" Did you mean {spelled[near[0]]}?" if near else ""


def shown_path(path: str | os.PathLike[str]) -> str:
    """Return what a message calls a path. The user has never seen the temporary file that holds Python's `data`."""
    _, is_temporary, rest = os.fspath(path).partition(os.sep + DATA_FOLDER)
    if not is_temporary or rest[:1] not in ("", os.sep):
        return os.fspath(path)
    return "data" if rest == os.sep + DATA_FILE else f"the data's folder{rest}"


def describe_crash(error: Exception) -> str:
    """Describe a plugin's exception, with the file and line of its innermost frame outside evalkit's core."""
    import traceback

    core = os.path.dirname(__file__) + os.sep
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((core, "<"))]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def how_to_install(extra: str) -> str:
    """Return the cure for a missing extra. It never names a bare package: `evalkit` on PyPI is another project."""
    return (
        f'If evalkit came from a git URL, install "evalkit-perf[{extra}] @ git+URL" in the same way. '
        f'In a clone, run: pip install ".[{extra}]"'
    )


def need(module: str, extra: str) -> ModuleType:
    """Import a library that comes with one of evalkit's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EvalkitError(f"{module.partition('.')[0]} is not installed. {how_to_install(extra)}") from error
