"""What the groups of settings share: kinds of values, and checks of one option against another."""

from collections.abc import Sequence

from ..errors import EvalkitError
from ..plugin.options import Options, flag_of, option, seconds

TIME = {"metavar": "SECONDS", "parse": seconds, "maximum": 1e8}
COUNT = {"metavar": "N", "minimum": 1}
HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"
FRACTION = {"metavar": "FRACTION", "fraction": "decimal", "maximum": 1}
LENGTH = {"metavar": "N", "maximum": 10_000_000}


class ConfigFileSettings(Options):
    """The file that holds more of a command's options."""

    config: str | None = option(None, "Read options from a YAML, TOML or JSON file. Flags override it.", metavar="FILE")


class PluginSettings(Options):
    """Plugins that are not installed."""

    plugin: tuple[str, ...] = option((), "Load the plugins in a Python file.", metavar="FILE.py", roles=("resumable",))


def refuse_together(settings: Options, one: str, *others: str) -> None:
    """Raise an error if the option `one` is given with any of the `others`."""
    for other in others:
        if getattr(settings, one) and getattr(settings, other):
            raise EvalkitError(f"{flag_of(one)} and {flag_of(other)} do not go together. Leave one out.")


def require(settings: Options, needed: str, *, by: Sequence[str], example: str = "") -> None:
    """Raise an error if any option in `by` is given without the `needed` one."""
    for name in by:
        if getattr(settings, name) and not getattr(settings, needed):
            raise EvalkitError(f"{flag_of(name)} needs {flag_of(needed)}{example}.")
