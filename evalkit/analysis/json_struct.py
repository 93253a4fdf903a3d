"""The base of every result that is also JSON."""

from typing import Any

import msgspec


class JsonStruct(msgspec.Struct, frozen=True, kw_only=True):
    """A result whose fields are the keys of its JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return it as the plain dicts, lists and numbers of its JSON."""
        result: dict[str, Any] = msgspec.to_builtins(self)
        return result
