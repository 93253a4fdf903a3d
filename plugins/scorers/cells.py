"""The values in a row's cells, as people and their tools write them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from evalkit.plugin import BadRowError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def text_of(value: Any) -> str:
    """Return a cell as text. A spreadsheet writes the whole number 3 as 3.0."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float):
        raise BadRowError(f"it has {json.dumps(value, default=str)[:40]} where text is needed")
    return str(value).strip()


def is_blank(value: Any) -> bool:
    """Return whether a cell is null, NaN or only white space."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def from_json(value: Any) -> Any:
    """Return what a text holds as JSON. Text that is not JSON, and any other value, is returned unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def tool_definitions(value: Any) -> list[dict[str, Any]]:
    """Return a row's `tools`, after checking that they are a list of objects."""
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise BadRowError('its "tools" are not a list of definitions')
    return value


def structured(value: Any) -> Any:
    """Parse a list or an object that a table holds as JSON or as pandas writes it. Anything else is unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if re.fullmatch(rf"\s*\[\s*(?:(?:{_QUOTED})\s*)+\]\s*", value):  # an array of NumPy's has no commas
            value = f"[{', '.join(re.findall(_QUOTED, value))}]"
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value
