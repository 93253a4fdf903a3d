"""The Python API."""

import os
from typing import Any

from . import results
from .analysis.figures import Run
from .config import Config
from .conformance import check_api
from .errors import EvalkitError
from .eval_settings import EvalSettings
from .notebook import Results
from .redact import Redactor
from .report.terminal import Terminal
from .results import Runs
from .session import attempts, invocation
from .session.earlier import Earlier
from .settings import Settings

__all__ = ["Results", "Run", "Runs", "check_api", "evaluate", "open_results", "perf", "show"]


def perf(**options: Any) -> Runs:
    """Run a load test. The keywords are the flags of `evalkit perf`, with underscores.

    Raises `EvalkitError` where the command exits with 2. Where it exits with 1, `problems` says why.
    After Ctrl-C the runs are saved, and then `KeyboardInterrupt` is raised.
    """
    return _run(Settings, options)


def evaluate(**options: Any) -> Runs:
    """Score a server's answers, as `perf` measures its speed. The keywords are the flags of `evalkit eval`."""
    earlier = Earlier.find(options)
    return _run(EvalSettings, earlier.options() if earlier else options, earlier)


def _run(kind: type[Settings], options: dict[str, Any], earlier: Earlier | None = None) -> Runs:
    redactor = Redactor()
    try:
        with attempts.noted_if_refused(lambda: {} if earlier else options, redactor):
            config = Config.build(options, redactor, kind)
        runs = invocation.run(config, Terminal(redactor, quiet=config.settings.quiet), earlier)
    except EvalkitError as error:
        error.args = (redactor.text(str(error)),)
        raise
    if runs.interrupted:
        raise KeyboardInterrupt("The runs so far are saved; evalkit.show() returns them.")
    results.require_judged(runs)
    return runs


def show(run: str | int = "latest", *, db: str | os.PathLike[str] | None = None) -> Runs:
    """The figures of a stored run, by its id, or of the latest invocation with that name."""
    return Results(db).show(run)


def open_results(path: str | os.PathLike[str] | None = None) -> Results:
    """A database as pandas frames, comparisons and figures."""
    return Results(path)
