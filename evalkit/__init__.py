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
    "show",
    "tune",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import Results, Run, Runs, ab, check, check_api, evaluate, fidelity, open_results, perf, show, tune
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
        from . import api

        return getattr(api, name)
