"""Options as they are stored: their roles, and their form without secrets or prompts."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from ..plugin import registry
from ..plugin.options import Option, Role
from ..redact import MASK, Redactor
from .output import OutputSettings
from .settings import EvalSettings, PerfSettings, TuneSettings

NOT_STORED = f"{MASK} (not stored)"
_PROMPT_FIELDS = ("messages", "system", "prompt", "input", "instructions")  # of a request's body
# No flag sets this one: see `RunData.interleaved`.
_INTERLEAVED = Option("interleaved", str, None, roles=("incidental", "local"))


def redact_option(option: Option, value: Any, redactor: Redactor) -> Any:
    """Return an option's value without its secrets, which the redactor learns."""
    if "address" in option.roles:
        return redactor.url(value) if isinstance(value, str) else [redactor.url(url) for url in value]
    if option.secret:
        return redactor.fields(value, secret=True)
    if "verbatim" in option.roles:
        return redactor.text(value) if isinstance(value, str) else redactor.fields(value)
    return redactor.fields(redactor.assignments(value))


def without_prompt(option: Option, value: Any) -> Any:
    """Return an option's value without any prompt in it."""
    if "prompt" in option.roles and not str(value).startswith("@"):
        return NOT_STORED
    if option.kind == dict[str, Any]:
        return {name: NOT_STORED if name in _PROMPT_FIELDS else field for name, field in value.items()}
    return value


def is_masked(name: str, value: Any) -> bool:
    """Return whether a stored option lost a secret to the redactor, or its text to `--store-text none`."""
    if MASK not in json.dumps(value, default=str):
        return False
    return value == NOT_STORED or not has_role(name, "verbatim")


@cache
def _core() -> dict[str, Option]:
    options = OutputSettings.declared() | TuneSettings.declared() | PerfSettings.declared() | EvalSettings.declared()
    return options | {_INTERLEAVED.name: _INTERLEAVED}


@cache
def _of_built_in_plugins() -> dict[str, Option]:
    """Return the options of every built-in plugin. This loads them all, so the core is asked first."""
    return {
        name: option
        for kind in registry.KINDS
        for plugin in registry.names(kind, built_in_only=True)
        for name, option in registry.find(kind, plugin).declared().items()
    }


def declared_anywhere(name: str) -> Option | None:
    """Return the option of this name, of the core or of a built-in plugin."""
    return _core().get(name) or _of_built_in_plugins().get(name)


def has_role(name: str, role: Role) -> bool:
    """Return whether the option of this name has a role."""
    option = declared_anywhere(name)
    return option is not None and role in option.roles


def names_with(role: Role) -> set[str]:
    """Return the names of the core's options that have a role."""
    return {name for name, option in _core().items() if role in option.roles}


def without_role(options: Mapping[str, Any], role: Role) -> dict[str, Any]:
    """Return the options, without those of the core that have this role."""
    dropped = names_with(role)
    return {name: value for name, value in options.items() if name not in dropped}
