"""The checks of replies whose content a request dictates: by a schema, by a tool, or as a phrase to repeat."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from ..user_rows import from_json
from .replies import failed, in_all_ways, in_ascii, passed, quoted, ran_to, skipped, trouble, ways

_CAP = 96
# No model would guess these names, and no value can run on, so only a server that enforces the schema passes.
_ZONES = ["north-7", "south-2"]
_PROPERTIES = {"zone": {"type": "string", "enum": _ZONES}, "is_wet": {"type": "boolean"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES), "additionalProperties": False}
_TOOL = {"name": "report_weather", "description": "Report the weather.", "parameters": _SCHEMA, "strict": True}

_RARE = "🦩龘🧭ꙮ"  # few vocabularies have a token for any of them
_PHRASE = "a 🦩 b 龘 c 🧭 d ꙮ e"
_REPEAT = f"Repeat this exactly, and write nothing else: {_PHRASE}"
_PHRASE_CAP = 48


def _following(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields that force a reply to follow a schema."""
    named = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _is_valid(text: str) -> bool:
    value = from_json(text)
    if not (isinstance(value, dict) and value.keys() == _PROPERTIES.keys()):
        return False
    return value["zone"] in _ZONES and isinstance(value["is_wet"], bool)


def _is_unfinished(text: str) -> bool:
    """Return whether it may be the start of a valid answer."""
    answers = [f'{{"zone":"{zone}","is_wet":{wet}}}' for zone in _ZONES for wet in ("true", "false")]
    return any(answer.startswith("".join(text.split())) for answer in answers)


class JsonSchema(Check):
    """A reply follows its `response_format`, streamed and not."""

    order = 9

    def run(self, server: Endpoint) -> Finding:
        unjudged = None
        for way, stream in ways(server).items():
            reply = server.ask(Turn("Describe the weather.", _CAP, fields=_following(_SCHEMA)), stream=stream)
            if finding := trouble(reply):
                return finding
            if _is_valid(reply.text):
                continue
            if not (ran_to(reply, _CAP) and _is_unfinished(reply.text)):
                return failed(f"A reply ({way}) does not follow the schema: {quoted(reply.text, 80)}.")
            unjudged = skipped(f"The model did not finish its answer within {_CAP} tokens.")
        answer = " ".join(reply.text.split())
        return unjudged or passed(f"{in_all_ways(server).capitalize()}, the reply follows the schema: {answer}")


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
                return failed(f"A reply ({way}) {problem}.")
            if any(_is_valid(call["arguments"]) for call in reply.tool_calls):
                continue
            if reply.text and reply.said == server.ask(Turn(prompt, _CAP), stream=stream).said:
                return failed(f"A reply ({way}) has no call, and is the same as without any tools.")
            # Some servers let a model talk before the call that it owes.
            unjudged = skipped(f"The model did not get to the end of a call within {_CAP} tokens.")
        evidence = f"{in_all_ways(server).capitalize()}, it called {_TOOL['name']} with valid arguments."
        return unjudged or passed(evidence)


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


class Unicode(Check):
    """Characters survive being split over tokens."""

    order = 7

    def run(self, server: Endpoint) -> Finding:
        # A weak model cannot repeat them, but a schema can make it.
        finding = skipped("The model wrote no character of several tokens.")
        forced = Turn(_REPEAT, _PHRASE_CAP, fields=_following({"type": "string", "enum": [_PHRASE]}))
        for turn in (Turn(_REPEAT, _PHRASE_CAP), forced):
            whole, streamed = server.ask(turn, stream=False), server.ask(turn)
            if problem := trouble(whole, streamed):
                return finding if turn.fields else problem
            if damage := _damage(whole, streamed) or (_not_as_forced(whole.text) if turn.fields else None):
                return failed(damage)
            intact = [letter for letter in _RARE if letter in whole.said and letter in streamed.said]
            if intact and "\ufffd" not in whole.said.rstrip("\ufffd"):
                finding = passed(f"{' '.join(intact)} came through whole, {in_all_ways(server)}.")
            if len(intact) == len(_RARE):
                break
        return finding


def _not_as_forced(text: str) -> str | None:
    """Describe how a reply differs from the forced phrase. Its quotes show that the model had no say in it."""
    with suppress(ValueError):
        if isinstance(said := json.loads(text), str) and said != _PHRASE and in_ascii(said) == in_ascii(_PHRASE):
            return f"A schema allows only {quoted(_PHRASE)}, and the reply is {quoted(said)}."
    return None


def _damage(whole: Observed, streamed: Observed) -> str | None:
    """Describe the characters that the server broke, and not the model by writing bad bytes, or the cap by a cut."""
    one, other = (reply.said.strip().rstrip("\ufffd") for reply in (whole, streamed))
    if one != other and in_ascii(one.replace("?", "")) == in_ascii(other.replace("?", "")):
        lost = [letter for letter in set(one + other) if not letter.isascii() and (letter in one) != (letter in other)]
        valid = [{letter for letter in text if not letter.isascii()} - {"\ufffd"} for text in (one, other)]
        if lost and (valid[0] <= valid[1] or valid[1] <= valid[0]):
            return f"The whole reply is {quoted(one)}, and the stream {quoted(other)}."
    for text in (one, other):
        if re.search(r"a \ufffd+ b \ufffd+ c \ufffd+ d", text):
            return f"Every such character is broken, as in {quoted(text)}."
        with suppress(UnicodeError):
            if any(letter in text.encode("latin-1").decode() for letter in _RARE):
                return f"UTF-8 has been read as Latin-1, as in {quoted(text)}."
    return None
