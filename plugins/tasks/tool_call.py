"""Requests that a model should answer by calling a function."""

import json
from collections.abc import Iterator
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, Row, Sample, Score

from ..scorers.cells import from_json, structured, tool_definitions
from . import columns

_ARGUMENTS, _OF_A_CALL = ("arguments", "parameters", "args", "input"), {"name", "function", "type", "id"}
_CALLS = (*columns.ANSWERS, "tool_calls", "tool_call", "calls", "call")


def _plain(value: Any) -> Any:
    """Return a value with 2 for each 2.0, so that the two are written alike. True and 1 are not."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _written(calls: list[tuple[str, Any]]) -> str:
    """Write calls as a text that is the same in any order of calls and of keys."""
    each = (f"{name}({json.dumps(_plain(arguments), sort_keys=True, ensure_ascii=False)})" for name, arguments in calls)
    return "; ".join(sorted(each)) or "no call"


def _expected(call: Any) -> tuple[str, Any]:
    call = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
    call = call if isinstance(call, dict) else {}
    name = call.get("name") or call.get("function")
    key = next((key for key in _ARGUMENTS if key in call), None)
    # A call with a field that is not known may have its arguments there.
    arguments = structured(call[key] or {}) if key else None if call.keys() - _OF_A_CALL else {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise BadRowError('its answer must be a call such as {"name": "f", "arguments": {"x": 1}}, or a list of calls')
    return name, arguments


class ToolCall(columns.FromRows):
    """Your own requests, each with its tools: the right functions with the right arguments."""

    needs_tools = True

    def load(self, context: Context) -> Iterator[Sample]:
        return columns.read(context, self._sample)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        made = _written([(call["name"], from_json(call["arguments"] or "{}")) for call in answer.tool_calls])
        if not answer.tool_calls and (made != reference or answer.cut_off or not answer.text):
            return Score(None, 0)
        return Score(made, made == reference)

    def _sample(self, row: Row) -> Sample:
        asked, fields = columns.asked(row), columns.fields(row)
        in_columns = "arguments" in fields and not self.answer_column
        given = fields if in_columns else structured(self.answer(row, _CALLS))
        calls = [_expected(call) for call in (given if isinstance(given, list) else [given])]
        tools = tool_definitions(structured(fields.get("tools") or []))
        offered = {(tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name") for tool in tools}
        if tools and (unknown := [name for name, _ in calls if name not in offered]):
            raise BadRowError(f"its answer calls {unknown[0][:40]!r}, which is not among its tools")
        return Sample(asked.whole, _written(calls), self.subset(row), tools=tools, history=asked.history)
