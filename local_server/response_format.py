"""Reads a request's `response_format`."""

from typing import Any, Literal

import msgspec

from .generation import RequestError, checked


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp takes it


class _Request(msgspec.Struct):
    response_format: _Format | None = None


def response_schema(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The JSON Schema that the answer must follow, or None for any text."""
    given: _Format | None = checked(fields, _Request).response_format
    if given is None:
        return None
    schema = given.json_schema.schema if given.json_schema else given.schema
    if given.type == "json_object" and schema is None:
        return {"type": "object"}
    if (given.type == "text") != (schema is None):
        example = '{"type": "json_schema", "json_schema": {"name": "answer", "schema": {...}}}'
        raise RequestError(f"To give a schema, write response_format as {example}.", param="response_format")
    return schema
