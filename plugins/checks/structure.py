"""The checks of replies that a request forces into a shape."""

import json
from collections.abc import Mapping
from typing import Any

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import in_all_ways, quoted, ran_to, trouble, ways

_CAP = 96
# No model would guess these names, and no value can run on, so only a server that enforces the schema passes.
_PROPERTIES: dict[str, Any] = {
    "zone": {"type": "string", "enum": ["north-7", "south-2"]},
    "is_wet": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES), "additionalProperties": False}
_TOOL = {"name": "report_weather", "description": "Report the weather.", "parameters": _SCHEMA, "strict": True}


def following(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields that force a reply to follow a schema."""
    named = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _is_valid(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    if not (isinstance(value, dict) and value.keys() == _PROPERTIES.keys()):
        return False
    return value["zone"] in _PROPERTIES["zone"]["enum"] and isinstance(value["is_wet"], bool)


def _is_unfinished(text: str) -> bool:
    """Return whether it may be the start of a valid answer."""
    bare = "".join(text.split())
    starts = [
        f'{{"zone":"{zone}","is_wet":{wet}}}' for zone in _PROPERTIES["zone"]["enum"] for wet in ("true", "false")
    ]
    return any(start.startswith(bare) for start in starts)


class JsonSchema(Check):
    """A reply follows its `response_format`, streamed and not."""

    order = 9

    def run(self, server: Endpoint) -> Finding:
        unjudged = None
        for way, stream in ways(server).items():
            reply = server.ask(Turn("Describe the weather.", _CAP, fields=following(_SCHEMA)), stream=stream)
            if finding := trouble(reply):
                return finding
            if _is_valid(reply.text):
                continue
            if not (ran_to(reply, _CAP) and _is_unfinished(reply.text)):
                return Finding("fail", f"A reply ({way}) does not follow the schema: {quoted(reply.text, 80)}.")
            unjudged = Finding("skipped", f"The model did not finish its answer within {_CAP} tokens.")
        return unjudged or Finding(
            "pass", f"{in_all_ways(server).capitalize()}, the reply follows the schema: {' '.join(reply.text.split())}"
        )


class Tools(Check):
    """A forced call comes back as a call with valid arguments, streamed and not."""

    order = 8

    def run(self, server: Endpoint) -> Finding:
        prompt, unjudged = "It is raining in the north. Report the weather.", None
        tools = [{"type": "function", "function": _TOOL}]
        choices: list[Any] = ["required", {"type": "function", "function": {"name": _TOOL["name"]}}]
        for way, stream in ways(server).items():
            reply = server.ask(Turn(prompt, _CAP, tools=tools, fields={"tool_choice": choices[0]}), stream=stream)
            if reply.refused and len(choices) > 1:
                del choices[0]
                reply = server.ask(Turn(prompt, _CAP, tools=tools, fields={"tool_choice": choices[0]}), stream=stream)
            if finding := trouble(reply):
                return finding
            if problem := _about_the_calls(reply):
                return Finding("fail", f"A reply ({way}) {problem}.")
            if any(_is_valid(call["arguments"]) for call in reply.tool_calls):
                continue
            if reply.text and reply.said == server.ask(Turn(prompt, _CAP), stream=stream).said:
                return Finding("fail", f"A reply ({way}) has no call, and is the same as without any tools.")
            # Some servers let a model talk before the call that it owes.
            unjudged = Finding("skipped", f"The model did not get to the end of a call within {_CAP} tokens.")
        return unjudged or Finding(
            "pass", f"{in_all_ways(server).capitalize()}, it called {_TOOL['name']} with valid arguments."
        )


def _about_the_calls(reply: Observed) -> str | None:
    was_cut = ran_to(reply, _CAP)
    if not reply.tool_calls:
        return None if was_cut else f"ended without the call that was required: {quoted(reply.text, 80)}"
    if reply.irregular_calls:
        return reply.irregular_calls
    for call in reply.tool_calls:
        if was_cut and call is reply.tool_calls[-1] and _is_unfinished(call["arguments"]):
            break
        if call["name"] != _TOOL["name"]:
            return f"calls {quoted(call['name'])}, which was not offered"
        if not _is_valid(call["arguments"]):
            return f"has arguments that do not follow the tool's strict schema: {quoted(call['arguments'], 80)}"
    return None
