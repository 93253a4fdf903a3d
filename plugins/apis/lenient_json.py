"""Parses the invalid JSON that some servers write, and extracts error messages."""

import json
from typing import Any

import msgspec


def loads(data: bytes) -> Any:
    """Accepts NaN, Infinity, unpaired surrogates, raw control characters and invalid UTF-8."""
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except RecursionError:
        raise ValueError("the reply's JSON is nested too deeply") from None
    except ValueError:
        raise ValueError(f"the reply is not JSON: {excerpt(data)}") from None


def excerpt(data: bytes) -> str:
    """The start of a reply. It is long so as not to cut a secret; evalkit shortens it after redacting it."""
    return data[:16384].decode(errors="replace")


def message_of(error: Any) -> str:
    if isinstance(error, dict):
        for key in ("error", "message", "detail", "msg"):
            if error.get(key) and error[key] is not True:
                return message_of(error[key])
    return error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)


def error_message(body: bytes) -> str:
    try:
        error = loads(body)
    except ValueError:
        return excerpt(body)
    message = message_of(error)
    inner = error.get("error", error) if isinstance(error, dict) else None
    field = inner.get("param") if isinstance(inner, dict) else None
    return f"{message} ({field})" if isinstance(field, str) and field not in message else message
