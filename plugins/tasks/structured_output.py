"""The tasks whose replies have a structure: JSON that must fit a schema, and calls of functions.

BFCL is the Berkeley Function Calling Leaderboard.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Files, Message, Row, Sample, Score, Scores, Task

from ..scorers.bfcl import ANY_CALL, NO_CALL, Bfcl, expected_calls, functions_of, tool_name
from ..scorers.json_schema import SCHEMAS, JsonSchema, schema_of
from ..user_rows import from_json, structured, tool_definitions
from . import columns

_ANY_VALUE = "Make up a realistic example."

_ARGUMENTS, _OF_A_CALL = ("arguments", "parameters", "args", "input"), {"name", "function", "type", "id"}
_CALLS = (*columns.ANSWERS, "tool_calls", "tool_call", "calls", "call")

_ANSWERS_FOLDER = "possible_answer"
_BFCL_FILE = re.compile(
    r"BFCL_v(\d+)_(?:live_)?(?:simple(?:_python)?|multiple|parallel(?:_multiple)?|(?:ir)?relevance)\.json"
)
_OTHER_KINDS = re.compile(r"java|multi_turn|memory|web_search|^(exec|rest|sql|chatable)")
_IN_ONE_TABLE = "data/train-00000-of-00001.parquet"  # ModelScope's copy, with every category and its answers
# That copy may have the system prompt that asks for calls as text. A row's own follows it after empty lines.
_FOR_MODELS_WITHOUT_TOOLS = re.compile(r"^\s*You are an expert in composing functions.*?(?:\n{3,}|\Z)", re.DOTALL)
_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


class JsonSchemaTask(Task):
    """JSONSchemaBench's schemas, or your own: a reply that fits, with and without response_format."""

    template = "{question}\n\nReply only with JSON that fits this JSON Schema:\n{schema}"
    has_data = True
    version = JsonSchema.version

    def load(self, context: Context) -> Iterator[Sample]:
        files = context.files("epfl-dlab/JSONSchemaBench")
        # The published set has a folder for each subset, and all of them again, without their names, in data/.
        has_subsets = any(name.startswith("Github_easy/") for name in files.find("*"))
        patterns = ["[A-Z]*/test*"] if has_subsets else ["data/test*", "test*", "*/test*"]
        for sample in columns.split(context, files, self._sample, *patterns, column=(*columns.QUESTIONS, *SCHEMAS)):
            yield sample
            schema = sample.details["schema"]
            wanted = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
            details = {"schema": schema, "may_be_fenced": False}
            yield replace(sample, variant="response_format", fields={"response_format": wanted}, details=details)

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        return JsonSchema().score(answer, reference, details)

    def _sample(self, row: Row) -> Sample:
        fields = columns.fields(row)
        schema = schema_of(fields)
        asked = columns.Asked(_ANY_VALUE, "", [])
        if not any(row.prompt() is fields.get(name) for name in SCHEMAS):
            asked = columns.asked_in_words(row)
        values, details = {"schema": json.dumps(schema, ensure_ascii=False)}, {"schema": schema, "may_be_fenced": True}
        return asked.sample("", columns.usual_subset(row), values=values, details=details, variant="prompt_only")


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
        asked, fields = self.asked(row), columns.fields(row)
        in_columns = "arguments" in fields and not self.answer_column
        given = fields if in_columns else structured(self.answer(row, _CALLS))
        calls = [_expected(call) for call in (given if isinstance(given, list) else [given])]
        tools = tool_definitions(structured(fields.get("tools") or []))
        offered = {(tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name") for tool in tools}
        if tools and (unknown := [name for name, _ in calls if name not in offered]):
            raise BadRowError(f"its answer calls {unknown[0][:40]!r}, which is not among its tools")
        return asked.sample(_written(calls), self.subset(row), tools=tools)


def _as_schema(part: Any) -> Any:
    """Convert a definition to JSON Schema, since the benchmark names its types as Python does."""
    if not isinstance(part, dict):
        return part
    schema = dict(part)
    if isinstance(schema.get("type"), str):
        schema["type"] = _SCHEMA_TYPES.get(schema["type"], schema["type"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _as_schema(inner) for name, inner in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _as_schema(schema["items"])
    return schema


def _tool(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _as_schema(function.get("parameters") or {"type": "dict", "properties": {}})
    described = {"description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": {"name": tool_name(function["name"]), **described}}


def _messages(question: Any) -> list[Message]:
    turns = [[{"role": "user", "content": question}]] if isinstance(question, str) else question
    if isinstance(turns, list) and len(turns) == 1 and isinstance(turns[0], list):
        turns = turns[0]
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns
    ):
        raise BadRowError('its "question" is not one turn of messages; only single-turn categories are supported')
    messages = [Message(str(turn["role"]), _FOR_MODELS_WITHOUT_TOOLS.sub("", str(turn["content"]))) for turn in turns]
    messages = [message for message in messages if message.text or message.role != "system"]
    messages.sort(key=lambda message: message.role != "system")  # a few rows have it last, which templates refuse
    if not messages or messages[-1].role != "user":
        raise BadRowError("its question does not end in a message from the user")
    return messages


def _question_files(files: Files) -> list[str]:
    """Return the question files of the newest version present. A single file may have any name."""
    names = [name for name in files.find("*") if _ANSWERS_FOLDER not in PurePosixPath(name).parts]
    versions = {name: int(match[1]) for name in names if (match := _BFCL_FILE.fullmatch(PurePosixPath(name).name))}
    if not versions and _IN_ONE_TABLE in names:
        return [_IN_ONE_TABLE]
    if len(names) > 1 and not versions:
        raise EvalkitError("--dataset-path has no file named like BFCL_v4_simple_python.json. Name one file with it.")
    return [name for name in versions if versions[name] == max(versions.values())] or names


def _allowed_answers(files: Files, name: str, context: Context) -> dict[str, Any]:
    """Return the allowed answers by row id. Empty for the categories that have no such file."""
    path = PurePosixPath(name)
    if "relevance" in path.name or name == _IN_ONE_TABLE:
        return {}
    if not (file := files.get(str(path.parent / _ANSWERS_FOLDER / path.name))).is_file():
        return {}
    return dict(context.table(file, lambda row: (str(row.get("id")), row.get("ground_truth")), ["ground_truth"]))


class BfclTask(Task):
    """BFCL's single-turn Python categories, each a subset: calls whose arguments have allowed values."""

    has_data = True
    version = Bfcl.version

    def load(self, context: Context) -> Iterator[Sample]:
        files = context.files("gorilla-llm/Berkeley-Function-Calling-Leaderboard", "AI-ModelScope/bfcl_v3")
        for name in _question_files(files):
            questions = files.get(name)
            parse = partial(self._sample, _allowed_answers(files, name, context))
            yield from filter(None, context.read(questions, parse, ("question", "turns")))

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        return Bfcl().score(answer, reference, details)

    def _sample(self, answers: Mapping[str, Any], row: Row) -> Sample | None:
        """Return a row's sample, or None for a row of another kind in a table of all the categories."""
        fields = columns.fields(row)
        category = re.sub(r"_[\d-]+$", "", str(fields.get("id", "")))
        if _OTHER_KINDS.search(category):
            if "test_category" in fields:
                return None
            raise BadRowError(f"its category is {category[:40]}, and only the single-turn Python ones are supported")
        functions, (*history, asked) = functions_of(fields), _messages(structured(row.prompt()))
        expected: Any
        if category.endswith("relevance"):
            reference = expected = NO_CALL if category.endswith("irrelevance") else ANY_CALL
        elif (truth := structured(fields.get("ground_truth", answers.get(str(fields.get("id")))))) is not None:
            expected = expected_calls(truth, functions)
            reference = "; ".join(f"{tool_name(call['name'])}({call['arguments']})" for call in expected)
        elif answers:
            raise BadRowError(f"its id is not among those of the answers in {_ANSWERS_FOLDER}")
        else:
            raise BadRowError(
                f"it has no allowed answers; keep its file beside the folder {_ANSWERS_FOLDER}, as published"
            )
        tools = list(map(_tool, functions))
        return Sample(asked.text, reference, category or None, details=expected, tools=tools, history=history)
