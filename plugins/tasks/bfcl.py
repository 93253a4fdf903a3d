"""The single-turn Python categories of the Berkeley Function Calling Leaderboard (BFCL)."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Files, Message, Row, Sample, Score, Task

from ..scorers.bfcl import ANY_CALL, NO_CALL, Bfcl, expected_calls, functions_of, tool_name
from ..scorers.cells import structured
from . import columns

_ANSWERS = "possible_answer"
_FILE = re.compile(
    r"BFCL_v(\d+)_(?:live_)?(?:simple(?:_python)?|multiple|parallel(?:_multiple)?|(?:ir)?relevance)\.json"
)
_OTHER_KINDS = re.compile(r"java|multi_turn|memory|web_search|^(exec|rest|sql|chatable)")
_IN_ONE_TABLE = "data/train-00000-of-00001.parquet"  # ModelScope's copy, with every category and its answers
# That copy may have the system prompt that asks for calls as text. A row's own follows it after empty lines.
_FOR_MODELS_WITHOUT_TOOLS = re.compile(r"^\s*You are an expert in composing functions.*?(?:\n{3,}|\Z)", re.DOTALL)
_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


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
    names = [name for name in files.find("*") if _ANSWERS not in PurePosixPath(name).parts]
    versions = {name: int(match[1]) for name in names if (match := _FILE.fullmatch(PurePosixPath(name).name))}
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
    if not (file := files.get(str(path.parent / _ANSWERS / path.name))).is_file():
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
            raise BadRowError(f"its id is not among those of the answers in {_ANSWERS}")
        else:
            raise BadRowError(f"it has no allowed answers; keep its file beside the folder {_ANSWERS}, as published")
        tools = list(map(_tool, functions))
        return Sample(asked.text, reference, category or None, details=expected, tools=tools, history=history)
