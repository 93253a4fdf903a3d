"""Two servers, each with its own model and key, and with the other options of `perf` in common."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..plugin.options import Options, option
from ..redact import Redactor
from .build import Config, build_config
from .settings import PerfSettings
from .target import key_from

_side = partial(option, group="two servers")
_KEY_VARIABLE = "EVALKIT_API_KEY_{}".format
_KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")


class SideSettings(Options):
    """What each of two servers has for itself."""

    model_a: str | None = _side(None, "The first server's model. Default: --model.", metavar="NAME")
    model_b: str | None = _side(None, "The second server's model.", metavar="NAME")
    api_key_a: str | None = _side(
        None,
        f"The first server's key. Default: ${_KEY_VARIABLE('A')}, or --api-key. A variable such as OPENAI_API_KEY is "
        "used only if the two share a host, and neither has a key of its own.",
        metavar="KEY",
        secret=True,
    )
    api_key_b: str | None = _side(
        None, f"The second server's key. Default: ${_KEY_VARIABLE('B')}, and then likewise.", metavar="KEY", secret=True
    )


def share_a_host(urls: Iterable[str]) -> bool:
    """Return whether all of these URLs are on one host."""
    with suppress(ValueError):  # a bad URL is refused later, with its cure
        return len({urlsplit(url if "://" in url else f"//{url}").hostname for url in map(str.strip, urls)}) < 2
    return False


def side_configs(
    urls: Sequence[str | None], values: Mapping[str, Any], redactor: Redactor
) -> list[Config[PerfSettings]]:
    """Return each side's config. `values` are those of a load test and of the sides; a stored side has no URL."""
    settings = SideSettings.build(values)
    shared = {name: value for name, value in values.items() if name not in SideSettings.declared()}
    models, keys = (settings.model_a, settings.model_b), {}
    for side, given in (("A", settings.api_key_a), ("B", settings.api_key_b)):
        if given is not None or _KEY_VARIABLE(side) in os.environ:
            keys[side] = key_from(given, _KEY_VARIABLE(side), redactor) or ""
    # Nothing says which of two vendors the environment's key is for.
    servers = list(filter(None, urls))
    is_withheld = len(servers) > 1 and (any(keys.values()) or not share_a_host(servers)) and "api_key" not in shared
    configs = []
    for side, url, model in zip("AB", urls, models, strict=False):
        key = keys.get(side, "" if is_withheld else None)
        options: dict[str, Any] = {"url": url, "model": model or None, "api_key": key}
        if side in keys and "headers" in shared:  # a header would take the place of its own key
            headers = PerfSettings.declared()["headers"].convert(shared["headers"])
            options["headers"] = {name: value for name, value in headers.items() if name.lower() not in _KEY_HEADERS}
        config = build_config(shared | {k: v for k, v in options.items() if v is not None}, redactor, PerfSettings)
        if len(servers) > 1 or side in keys:
            config = replace(config, key_cure=_key_cure(side, config, is_withheld and side not in keys))
        configs.append(config)
    return configs


def _key_cure(side: str, config: Config[PerfSettings], is_withheld: bool) -> str:
    cure, variable = f"--api-key-{side.lower()} or {_KEY_VARIABLE(side)}.", config.api.key_variable
    if config.key:
        return f"Check the key that it was sent, or give another in {cure}"
    if is_withheld and os.environ.get(variable or ""):
        return (
            f"It was not sent {variable}, which goes to two servers only if they share a host and neither has a key "
            f"of its own. Give {cure}"
        )
    return f"Give {cure}"
