"""What the groups of settings share: kinds of values, and checks of one option against another."""

from collections.abc import Sequence

from ..errors import EvalkitError
from ..plugin.options import Options, flag_of, seconds

TIME = {"metavar": "SECONDS", "parse": seconds, "maximum": 1e8}
COUNT = {"metavar": "N", "minimum": 1}
HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"
LENGTH = {"metavar": "N", "maximum": 10_000_000}


def refuse_together(settings: Options, one: str, *others: str) -> None:
    for other in others:
        if getattr(settings, one) and getattr(settings, other):
            raise EvalkitError(f"{flag_of(one)} and {flag_of(other)} do not go together. Leave one out.")


def require(settings: Options, needed: str, *, by: Sequence[str], example: str = "") -> None:
    for name in by:
        if getattr(settings, name) and not getattr(settings, needed):
            raise EvalkitError(f"{flag_of(name)} needs {flag_of(needed)}{example}.")
