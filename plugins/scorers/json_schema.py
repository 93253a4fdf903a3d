"""Validates a reply against its row's JSON Schema. Nothing is ever fetched."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from ..user_rows import structured
from .words import unwrapped

SCHEMAS = ("json_schema", "schema")
_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*?)```", re.DOTALL | re.IGNORECASE)


def _validator(schema: Mapping[str, Any]) -> Any:
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, registry=Registry())  # without one of its own, it would download what a $ref names


def _refuse_outside_references(schema: Mapping[str, Any], dialect: str) -> None:
    """Refuse a schema that points outside itself. It is not even sent, since a server might fetch a $ref."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    root = specification_with(dialect).create_resource(schema)
    waiting = [(root, Registry().resolver_with_root(root))]
    while waiting:
        resource, resolver = waiting.pop()
        if isinstance(resource.contents, dict):
            for target in filter(None, map(resource.contents.get, ("$ref", "$dynamicRef"))):
                try:
                    resolver.lookup(target)
                except Unresolvable:
                    raise BadRowError(
                        f"its schema refers to {target[:100]!r}, which is not in it; nothing is fetched, so put that "
                        "part under $defs"
                    ) from None
            waiting += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]


def schema_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's JSON Schema, after checking that it is valid and self-contained."""
    import jsonschema

    schema = structured(next((fields[name] for name in SCHEMAS if name in fields), None))
    if not isinstance(schema, dict):
        raise BadRowError('it has no JSON object in "schema" or "json_schema"')
    try:
        validator = _validator(schema)
        validator.check_schema(schema)
        _refuse_outside_references(schema, validator.ID_OF(validator.META_SCHEMA))
    except jsonschema.SchemaError as error:
        raise BadRowError(f"its schema is not valid at {error.json_path}: {error.message[:200]}") from None
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise BadRowError(f"its schema cannot be used: {str(error)[:200]}") from None
    return schema


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


class JsonSchema(Scorer):
    """The reply is JSON that the row's schema accepts."""

    needs_reference = False
    version = 2

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> Any:
        return {"schema": schema_of(fields), "may_be_fenced": True}

    def score(self, answer: Answer, reference: str, details: Any) -> dict[str, Score]:
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        text = answer.text
        if details["may_be_fenced"]:
            fenced = None if text.startswith(("{", "[", '"')) else _FENCED.search(text)
            text = fenced[1] if fenced else unwrapped(text)
        try:
            value = json.loads(text, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            not_json = Score(None, 0, explanation=f"it is not JSON: {error}")
            return {"fits the schema": not_json, "is JSON": Score(None, 0)}
        try:
            fault = best_match(_validator(details["schema"]).iter_errors(value))
            why = fault and f"at {fault.json_path}: {fault.message[:300]}"
        except (Unresolvable, RecursionError, OverflowError, re.error) as error:
            why = f"it could not be validated: {str(error)[:200]}"
        return {"fits the schema": Score(text, why is None, explanation=why), "is JSON": Score(text, 1)}
