"""The options of a tuning's file that are not those of `perf`."""

from functools import partial
from typing import Any

from ..plugin.options import Options, fraction, option

_private = partial(option, roles=("private",))


class TuneSettings(Options):
    command: Any = _private(None, "What starts the server, as a line or a list of arguments.")
    grid: Any = _private(None, "For each {name} in the command, its values.")
    max_kl: float | None = option(None, "The highest KL from the first setting that a winner may have.", minimum=0)
    fidelity: dict[str, Any] = _private({}, "Options of `evalkit fidelity`, for max_kl.")
    min_score: float | None = option(None, "The lowest score that a winner may have.", parse=fraction, minimum=0)
    eval: dict[str, Any] = _private({}, "Options of `evalkit eval`, for min_score.")
