"""The options of `ab`: those of `perf` for each side, and a gate's."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from ..errors import EvalkitError
from ..plugin.options import Options, flag_of, option
from ..redact import Redactor
from .build import Config, build_config
from .gate import Criteria, GateSettings
from .load import USUAL_MAX_DURATION
from .settings import PerfSettings

_side = partial(option, group="sides")
# These choose a server or the size of a run, which `ab` does itself.
_NOT_FOR_AB = ("url", "port", "repeat", "search", "sweep", "max_level", "ramp_up", "precision")


class SideSettings(Options):
    model_a: str | None = _side(None, "The baseline's model. Default: --model.", metavar="NAME")
    model_b: str | None = _side(None, "The candidate's.", metavar="NAME")
    api_key_a: str | None = _side(None, "The baseline's key. Default: --api-key.", metavar="KEY", secret=True)
    api_key_b: str | None = _side(None, "The candidate's.", metavar="KEY", secret=True)


class AbConfig(NamedTuple):
    sides: tuple[Config[PerfSettings], Config[PerfSettings]]
    gate: GateSettings
    criteria: Criteria
    seconds: float


def build_ab(urls: tuple[str, str], values: Mapping[str, Any], redactor: Redactor) -> AbConfig:
    own = SideSettings.build(values)
    for key in filter(None, [own.api_key_a, own.api_key_b]):
        redactor.add(key)
    if refused := [name for name in _NOT_FOR_AB if name in values]:
        raise EvalkitError(f"ab has its two URLs, and sizes its blocks by itself. Leave out {flag_of(refused[0])}.")
    gate, taken = GateSettings.build(values), {*GateSettings.declared(), *SideSettings.declared(), "max_duration"}
    shared = {name: value for name, value in values.items() if name not in taken}
    a, b = (
        build_config(shared | {name: value for name, value in side.items() if value}, redactor, PerfSettings)
        for side in (
            {"url": urls[0], "model": own.model_a, "api_key": own.api_key_a},
            {"url": urls[1], "model": own.model_b, "api_key": own.api_key_b},
        )
    )
    if len(a.settings.number) > 1 or 0 < (a.settings.warmup_num or 0) < 1:
        raise EvalkitError("In ab, --number is the most for each side, and --warmup-num a count for each block.")
    limits = [2 * a.settings.duration] if a.settings.duration else []
    if "max_duration" in values:
        limits.append(PerfSettings.declared()["max_duration"].convert(values["max_duration"]))
    return AbConfig((a, b), gate, gate.criteria(values), min(limits, default=USUAL_MAX_DURATION))
