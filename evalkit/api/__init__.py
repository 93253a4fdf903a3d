"""The Python API."""

from ..analysis.run import Run
from ..results.results import Results
from ..results.runs import Runs
from .commands import ab, check, evaluate, fidelity, open_results, perf, show, tune
from .conformance import check_api

__all__ = [
    "Results",
    "Run",
    "Runs",
    "ab",
    "check",
    "check_api",
    "evaluate",
    "fidelity",
    "open_results",
    "perf",
    "show",
    "tune",
]
