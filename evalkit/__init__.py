"""Load-test and evaluate LLM servers. Names load on first use, so that the command starts fast."""

from .errors import EvalkitError
from .version import VERSION

__version__ = VERSION
__all__ = [
    "EvalkitError",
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
    "predict",
    "profile",
    "show",
    "tune",
]

_HOMES = {"Run": "analysis.run", "check_api": "api.conformance"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
