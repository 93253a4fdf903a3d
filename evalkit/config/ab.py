"""The options of `ab`: those of `perf` for each side, and a gate's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import EvalkitError
from ..plugin.options import Options, flag_of, option
from ..redact import Redactor
from .build import Config
from .common import TIME
from .gate import Criteria, GateSettings
from .load import DEFAULT_TIME_LIMIT
from .settings import PerfSettings
from .sides import side_configs
from .sizing import SizingSettings

# These choose a server or the size of a run, which `ab` does itself.
_NOT_FOR_AB = ("url", "port", "repeat", "search", "sweep", "max_level", "ramp_up", "precision")
_SHORTEST_TIMEOUT = 10.0  # seconds for one request


class AbSettings(Options):
    max_duration: float | None = option(
        None, "Stop after this long, even without a verdict. Default: 10m.", above=0, **TIME
    )


class AbConfig(NamedTuple):
    sides: tuple[Config[PerfSettings], Config[PerfSettings]]
    gate: GateSettings
    criteria: Criteria
    seconds: float


def build_ab(urls: tuple[str, str], values: Mapping[str, Any], redactor: Redactor) -> AbConfig:
    if refused := [name for name in _NOT_FOR_AB if name in values]:
        raise EvalkitError(f"ab has its two URLs, and sizes its blocks by itself. Leave out {flag_of(refused[0])}.")
    if sized := [name for name in SizingSettings.declared() if name in values]:
        raise EvalkitError(f"ab compares two servers, and sizes neither. Give {flag_of(sized[0])} to `evalkit perf`.")
    if values.get("fail_on_slo"):
        raise EvalkitError("The blocks of ab are too short to vouch for an SLO. Give --fail-on-slo to `evalkit perf`.")
    gate, seconds = GateSettings.build(values), _time_limit(values)
    own = GateSettings.declared() | AbSettings.declared()
    shared = {name: value for name, value in values.items() if name not in own}
    # A server that hangs must not keep the command running far past its time limit.
    a, b = side_configs(urls, {"total_timeout": max(seconds, _SHORTEST_TIMEOUT)} | shared, redactor)
    if "side" in a.settings.tag:
        raise EvalkitError("ab sets the tag side itself. Choose another name for yours.")
    if len(a.settings.number) > 1 or 0 < (a.settings.warmup_num or 0) < 1:
        raise EvalkitError("In ab, --number is the most for each side, and --warmup-num a count for each block.")
    return AbConfig((a, b), gate, gate.criteria(values), seconds)


def _time_limit(values: Mapping[str, Any]) -> float:
    """--max-duration is for the whole command, and --duration for each of its two sides."""
    limits = [AbSettings.build(values).max_duration]
    if "duration" in values:
        limits.append(2 * PerfSettings.declared()["duration"].convert(values["duration"]))
    return min(filter(None, limits), default=DEFAULT_TIME_LIMIT)
