"""Writes a reply's format as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any

from ..generation import ReplyFormat
from ..reply_parser import CLOSE_CALL, OPEN_CALL, call_opening

# Enough to indent with. Given any amount of white space, a weak model writes nothing else.
_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": ("maximum", 1), "exclusiveMaximum": ("minimum", -1)}
_JUST_INSIDE = 1e-9


def _with_closed_bounds(schema: Any) -> Any:
    """llguidance allows an exclusive bound that is a whole number, if the other is near: 0 is in its (0, 0.5]."""
    if isinstance(schema, list):
        return [_with_closed_bounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: value if key in ("const", "enum") else _with_closed_bounds(value) for key, value in schema.items()}
    for name, (opposite, inwards) in _EXCLUSIVE_BOUNDS.items():
        bound, others = schema.get(name), [schema.get(opposite), schema.get(f"exclusive{opposite.title()}")]
        if not isinstance(bound, int | float) or bound % 1:
            continue
        if any(isinstance(other, int | float) and abs(other - bound) <= 1 for other in others):
            schema[name] = bound + inwards * _JUST_INSIDE
    return schema


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """`lenient` passes over the keywords that llguidance cannot enforce."""
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(_with_closed_bounds(schema) | {"x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def lark(reply_format: ReplyFormat, arguments: Sequence[str], tool_format: str, thinking: bool) -> str:
    """`arguments` has a rule for each function's. A forced call goes on from `call_opening`, which ends the prompt."""
    rules = {"start": "thought SPACE? reply" if thinking else "reply"}
    rules["thought[lazy]"] = 'TEXT "</think>"'
    rules["answer"] = "TEXT" if reply_format.schema is None else json_rule(reply_format.schema)
    rules["reply"] = "answer"
    rules["TEXT"] = r"/(.|\n)*/"
    rules["SPACE"] = r"/[ \n]{1,4}/"
    if reply_format.functions:
        rules |= _call_rules(reply_format, arguments, tool_format)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(reply_format: ReplyFormat, arguments: Sequence[str], tool_format: str) -> dict[str, str]:
    tagged = tool_format == "hermes"
    opening = call_opening(tool_format, None)
    rules = {"opening": _literal(opening), "closing": _literal(f"}}\n{CLOSE_CALL}" if tagged else "}")}
    names = []
    for index, function in enumerate(reply_format.functions):
        rules[f"arguments_{index}"] = arguments[index]
        name = call_opening(tool_format, function.name).removeprefix(opening)
        names.append(f"{_literal(name + ' ')} arguments_{index}")
    rules["call"] = f"({' | '.join(names)}) closing"
    rules["calls"] = "call"
    if reply_format.parallel_calls:
        rules["calls"] = f"call ({_literal(chr(10) if tagged else '; ')} opening call)*"

    if reply_format.tool_choice == "named":
        rules["reply"] = '" " arguments_0 closing'
    elif reply_format.tool_choice == "required":
        rules["reply"] = "calls"
    elif reply_format.schema is not None:
        rules["reply"] = "answer | opening calls"
    elif tagged:
        rules["up_to_tag[lazy]"] = f"TEXT {_literal(OPEN_CALL)}"
        rules["reply"] = f"(up_to_tag {_literal(opening.removeprefix(OPEN_CALL))} call)* TEXT"
    else:
        rules["reply"] = r"/\s*([^{\s](.|\n)*)?/ | opening calls"  # here any reply that begins with { is a call
    return rules
