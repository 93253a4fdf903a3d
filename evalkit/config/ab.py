"""The options of `ab`: those of `perf` for each side, and a gate's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import EvalkitError
from ..plugin.options import flag_of
from ..redact import Redactor
from .build import Config
from .gate import Criteria, GateSettings
from .load import USUAL_MAX_DURATION
from .settings import PerfSettings
from .sides import side_configs
from .sizing import SizingSettings

# These choose a server or the size of a run, which `ab` does itself.
_NOT_FOR_AB = ("url", "port", "repeat", "search", "sweep", "max_level", "ramp_up", "precision")
_LEAST_PATIENCE = 10.0  # seconds for one request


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
    gate, taken, seconds = GateSettings.build(values), {*GateSettings.declared(), "max_duration"}, _seconds(values)
    shared = {name: value for name, value in values.items() if name not in taken}
    # A server that hangs must not hold it far past its end.
    a, b = side_configs(urls, {"total_timeout": max(seconds, _LEAST_PATIENCE)} | shared, redactor)
    if "side" in a.settings.tag:
        raise EvalkitError("ab sets the tag side itself. Choose another name for yours.")
    if len(a.settings.number) > 1 or 0 < (a.settings.warmup_num or 0) < 1:
        raise EvalkitError("In ab, --number is the most for each side, and --warmup-num a count for each block.")
    return AbConfig((a, b), gate, gate.criteria(values), seconds)


def _seconds(values: Mapping[str, Any]) -> float:
    """--duration is each side's."""
    declared, factors = PerfSettings.declared(), {"duration": 2, "max_duration": 1}
    limits = [factor * declared[name].convert(values[name]) for name, factor in factors.items() if name in values]
    return float(min(limits, default=USUAL_MAX_DURATION))
