"""The Python API: each command as a function, whose keywords are its options."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ..analysis.comparison import Comparison
from ..commands import load
from ..commands.check.result import CheckedEndpoint, CheckResults
from ..commands.fidelity.judgement import Fidelity
from ..commands.fidelity.result import FidelityResult
from ..config.evalscope import EvalscopeFlags
from ..errors import EvalkitError
from ..results.runs import Runs
from .data import as_file
from .results import Results, running

_SAVED = "The runs so far are saved; evalkit.show() returns them."
_NO_COMPARISON = "A dry run has no comparison to return. Use evalkit.perf(dry_run=True) for one side."
_NOT_FOR_ROWS = ("prompt", "prompts", "dataset", "dataset_path", "samples")
F = TypeVar("F", bound=Callable[..., Any])


def _taking_options_of(command: str) -> Callable[[F], F]:
    """Give a function the signature that `help` and notebooks show: its own parameters, and the command's options."""

    def sign(function: F) -> F:
        signature, declared = inspect.signature(function), load(command)
        *named, rest = signature.parameters.values()
        hidden = {*signature.parameters, *declared.arguments, *EvalscopeFlags.declared()}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.kind)
            for name, option in declared.options().items()
            if name not in hidden
        ]
        function.__signature__ = signature.replace(parameters=[*named, *keywords, rest])  # type: ignore[attr-defined]
        return function

    return sign


@_taking_options_of("perf")
def perf(*, data: Any = None, **options: Any) -> Runs:
    """Run a load test. The keywords are the flags of `evalkit perf`, with underscores.

    `data` is a list or a DataFrame, whose items are read as the rows of a file would be.

    Raises `EvalkitError` where the command exits with 2. Where it exits with 1, `problems` says why.
    After Ctrl-C the runs are saved, and then `KeyboardInterrupt` is raised.
    """
    return _measure("perf", options, data)


@_taking_options_of("eval")
def evaluate(*, data: Any = None, **options: Any) -> Runs:
    """Score a server's answers, as `perf` measures its speed. The keywords are the flags of `evalkit eval`."""
    return _measure("eval", options, data)


@_taking_options_of("profile")
def profile(**options: Any) -> Runs:
    """Fit a model of the engine to a server. The keywords are the flags of `evalkit profile`.

    The result's `profile` is what `export` writes, and its `verdict` says whether anything is predicted from that.
    """
    return _measure("profile", options)


@_taking_options_of("predict")
def predict(profile: str | int | os.PathLike[str], *, data: Any = None, **options: Any) -> Runs:
    """Predict what `perf` would return, from a profile's name or file. The result's `prediction` has the ranges."""
    return _measure("predict", options | {"profile": profile}, data)


@_taking_options_of("tune")
def tune(file: str | os.PathLike[str] | None = None, *, data: Any = None, **options: Any) -> Runs:
    """Try each setting of a grid. The keywords override the file's keys. The winner is the result's `tune.best`."""
    return _measure("tune", {"config": file} | options, data)


@_taking_options_of("ab")
def ab(url_a: str, url_b: str, *, data: Any = None, **options: Any) -> Comparison:
    """Compare two servers in alternating blocks. The keywords are the flags of `evalkit ab`."""
    verdict = _measure("ab", options | {"url_a": url_a, "url_b": url_b}, data).judgement
    if not isinstance(verdict, Comparison):
        raise EvalkitError(verdict.message or _NO_COMPARISON)
    return verdict


@_taking_options_of("fidelity")
def fidelity(
    reference: str | int, candidate: str | int | None = None, *, data: Any = None, **options: Any
) -> Fidelity | None:
    """Test whether a server is still the same model. Each side is a URL or a stored run.

    Returns None if it only recorded a reference.
    """
    result = _measure("fidelity", options | {"reference": reference, "candidate": candidate}, data)
    assert isinstance(result, FidelityResult)
    if result.problems and not result.fidelity:
        raise EvalkitError(" ".join(result.problems))
    return result.fidelity


@_taking_options_of("check")
def check(**options: Any) -> CheckResults:
    """Test an endpoint, and return each check's result. The keywords are the flags of `evalkit check`."""
    result = _measure("check", options)
    assert isinstance(result, CheckedEndpoint)
    return CheckResults(result.checks, result.judgement)


@_taking_options_of("show")
def show(run: str | int = "latest", **options: Any) -> Runs:
    """Return the result of a stored run, by its id, or of the latest command with that name."""
    if flags := options.keys() & {"config", "wrong", "slowest"}:
        raise EvalkitError(f"Only the command line has --{min(flags)}. `open_results()` gives the scores and requests.")
    return running("show", options | {"run": run})


def open_results(path: str | os.PathLike[str] | None = None) -> Results:
    """Open a database, for pandas frames, comparisons and charts."""
    return Results(path)


def _measure(command: str, options: dict[str, Any], data: Any = None) -> Runs:
    for name in _NOT_FOR_ROWS:
        if isinstance(options.get(name), list) or hasattr(options.get(name), "iloc"):
            raise EvalkitError(f"{name} takes no list or DataFrame. Give that as data.")
    if data is not None and (other := next(filter(options.get, ("dataset_path", "prompt")), None)):
        raise EvalkitError(f"data and {other} do not go together. Leave one out.")
    with as_file(data, options.get("image_column")) as file:
        result = running(command, options, file)
    if result.interrupted:
        raise KeyboardInterrupt(_SAVED)
    if result.judgement.error:
        raise EvalkitError(result.judgement.error)
    return result
