"""Two servers, each with its own model and key, and with the other options of `perf` in common."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..plugin.options import Options, option
from ..redact import Redactor
from .build import Config, build_config
from .settings import PerfSettings

_side = partial(option, group="two servers")


class SideSettings(Options):
    model_a: str | None = _side(None, "The first server's model. Default: --model.", metavar="NAME")
    model_b: str | None = _side(None, "The second server's model.", metavar="NAME")
    api_key_a: str | None = _side(None, "The first server's key. Default: --api-key.", metavar="KEY", secret=True)
    api_key_b: str | None = _side(None, "The second server's key.", metavar="KEY", secret=True)


def side_configs(
    urls: Sequence[str | None], values: Mapping[str, Any], redactor: Redactor
) -> list[Config[PerfSettings]]:
    """`values` are the options of `perf`, and those of the two sides."""
    own = SideSettings.build(values)
    for key in filter(None, [own.api_key_a, own.api_key_b]):
        redactor.add(key)
    shared = {name: value for name, value in values.items() if name not in SideSettings.declared()}
    sides = zip(urls, (own.model_a, own.model_b), (own.api_key_a, own.api_key_b), strict=False)
    named = (dict(zip(("url", "model", "api_key"), side, strict=True)) for side in sides)
    return [build_config(shared | {k: v for k, v in side.items() if v}, redactor, PerfSettings) for side in named]
