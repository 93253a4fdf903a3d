"""Expected errors. Each message gives the cause and the fix in a line or two."""

import importlib
import os
import re
from collections.abc import Iterable
from types import ModuleType

_CLOSE = 0.75  # one typo in four letters; a looser match gives misleading suggestions


class EvalkitError(Exception):
    """Bad usage, bad input or a failed probe. The command line exits with status 2."""


class BadRowError(EvalkitError):
    """Raised by a dataset for one row of a file; the reader adds the file and the line."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest choice, to append to an error. It is empty if none is close."""
    import difflib

    bare, spelled = word.lstrip("-").lower(), {choice.lstrip("-").lower(): choice for choice in choices}
    near = difflib.get_close_matches(bare, spelled, n=1, cutoff=_CLOSE)
    near = near or [choice for choice in spelled if len(bare) >= 3 and choice.startswith(bare)]
    return f" Did you mean {spelled[near[0]]}?" if near else ""


def suggest_task(word: str, tasks: Iterable[str]) -> str:
    """Like `suggest`, but only for a slip of the hand, or for a version of a task such as mmmu_pro.

    Benchmarks of different kinds are a letter apart, as MMMU and MMLU are, or GQA and GPQA.
    """
    import difflib

    parts = re.findall(r"[^\W_]+", word.lower())
    bare, spelled = "".join(parts), {re.sub(r"[\W_]", "", task.lower()): task for task in tasks}
    near = [name for name in spelled if name[:1] == bare[:1] and set(name) == set(bare)]  # letters swapped or doubled
    near = difflib.get_close_matches(bare, near, n=1, cutoff=_CLOSE)
    near += [name for count in range(len(parts), 0, -1) if (name := "".join(parts[:count])) in spelled]
    near += [name for name in difflib.get_close_matches(bare, spelled, cutoff=0.9) if name[0] == bare[0]]
    near += [name for name in spelled if len(bare) >= 3 and name.startswith(bare)]
    return f" Did you mean {spelled[near[0]]}?" if near else ""


def explain(error: Exception) -> str:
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
