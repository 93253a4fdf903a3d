"""Reads a reply as it arrives: from its tokens to text, and from that to reasoning, content and tool calls."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

_CONTEXT_TOKENS = 6
_LONGEST_WINDOW = 5  # cutting it costs a second decoding, so that is not done for every token
_INCOMPLETE = "\ufffd"
Decode = Callable[[list[int]], str]
TOOL_FORMATS = ("hermes", "llama3_json")
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
TAGS = (OPEN_CALL, CLOSE_CALL, "<think>", "</think>")
_PYTHON_TAG = "<|python_tag|>"


class Detokenizer:
    """Decodes each token after the one before it, since spacing depends on that, and never splits a character."""

    def __init__(self, decode: Decode, before: list[int], hidden: Collection[int] = ()) -> None:
        """`before` is the prompt, and `hidden` has the tokens that give no text."""
        self._decode, self._hidden = decode, hidden
        self._window = [token for token in before[-_CONTEXT_TOKENS:] if token not in hidden]
        while self._window and _INCOMPLETE in decode(self._window):
            self._window = self._window[1:]
        self._settled = len(self._window)  # tokens up to the last whole character
        self._given = len(decode(self._window))

    def add(self, token: int | None, last: bool) -> str:
        """Return the text that a token completes. The last also gives what was held back."""
        if token is not None and token not in self._hidden:
            self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) and not last:
            whole = text.rstrip(_INCOMPLETE)
            new, self._given = whole[self._given :], max(self._given, len(whole))
        elif new := text[self._given :]:
            if len(self._window) >= _LONGEST_WINDOW:
                self._window = self._window[self._settled :]
                text = self._decode(self._window)
            self._settled, self._given = len(self._window), len(text)
        return new


@dataclass
class Parsed:
    """What a piece of a reply's text turned out to hold."""

    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # each a name and its arguments as JSON
    failed: bool = False  # something began as a call, was none, and is in `content`

    @property
    def outcome(self) -> str:
        return "error" if self.failed else "tool_call" if self.calls else "no_tool_call"


def unfinished(text: str, marks: list[str]) -> int:
    """Return the length of the end of `text` that may turn out to begin a mark."""
    sizes = (size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size]))
    return max(sizes, default=0)


def call_opening(tool_format: str, name: str | None) -> str:
    """Return the text that commits a model to a call, and to a function if `name` is given."""
    start, key = (f"{OPEN_CALL}\n", "arguments") if tool_format == "hermes" else ("", "parameters")
    return start + ('{"name": "' if name is None else f'{{"name": {json.dumps(name)}, "{key}":')


def call_text(name: str, arguments: Any) -> str:
    """Write a tool call in the Hermes format."""
    return f"{OPEN_CALL}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CLOSE_CALL}"


def _no_constants(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _values(text: str) -> list[Any]:
    """Parse JSON values that have white space or semicolons between them."""
    values, decoder = [], json.JSONDecoder(parse_constant=_no_constants)
    while text := text.lstrip("; \t\r\n"):
        value, end = decoder.raw_decode(text)
        values.append(value)
        text = text[end:]
    return values


def _call(value: Any) -> tuple[str, str]:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"]):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    if isinstance(arguments, str):
        (arguments,) = _values(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)


class ReplyParser:
    """Splits one reply. A call is held back until it is whole, so that bad JSON can still be given as content."""

    def __init__(self, tool_format: str | None, thinking: bool = False, opening: str = "") -> None:
        self._format = tool_format
        self._text = opening
        self._state = "thinking" if thinking and not opening else "start"
        self._trim = False  # white space after a block only sets it off

    def feed(self, text: str, last: bool) -> Parsed:
        self._text += text
        parsed = Parsed()
        while getattr(self, f"_in_{self._state}")(parsed, last):
            pass
        return parsed

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _take_safe(self, mark: str, last: bool) -> str:
        return self._take(len(self._text) - (0 if last else unfinished(self._text, [mark])))

    # Each of these reads what it can, and returns True if it has moved to another state.

    def _in_start(self, parsed: Parsed, last: bool) -> bool:
        start = self._text.lstrip()
        if start.startswith("<think>"):
            self._text, self._state = start.removeprefix("<think>"), "thinking"
        elif last or not "<think>".startswith(start):
            self._state = "answer"
        return self._state != "start"

    def _in_thinking(self, parsed: Parsed, last: bool) -> bool:
        thought, closed, rest = self._text.partition("</think>")
        if closed:
            parsed.reasoning += thought
            self._text, self._state, self._trim = rest, "answer", True
        else:
            parsed.reasoning += self._take_safe("</think>", last)
        return bool(closed)

    def _in_answer(self, parsed: Parsed, last: bool) -> bool:
        if self._format == "llama3_json":
            start = self._text.lstrip().removeprefix(_PYTHON_TAG).lstrip()
            if not last and _PYTHON_TAG.startswith(start):
                return False
            if start.startswith("{"):
                self._state = "json"
                return True
        self._state = "content"
        return True

    def _in_content(self, parsed: Parsed, last: bool) -> bool:
        if self._trim:
            self._text = self._text.lstrip()
            self._trim = not self._text
        if self._format != "hermes":
            parsed.content += self._take(len(self._text))
        elif (at := self._text.find(OPEN_CALL)) >= 0:
            parsed.content += self._take(at)
            self._state = "tagged"
        else:
            parsed.content += self._take_safe(OPEN_CALL, last)
        return self._state != "content"

    def _in_tagged(self, parsed: Parsed, last: bool) -> bool:
        # The closing tag may also stand inside a string of the arguments.
        at = self._text.find(CLOSE_CALL)
        while at >= 0 and self._in_string(self._text[:at]):
            at = self._text.find(CLOSE_CALL, at + 1)
        if at < 0 and not last:
            return False
        block = self._take(at + len(CLOSE_CALL) if at >= 0 else len(self._text))
        self._trim = self._read_calls(parsed, block, block.removeprefix(OPEN_CALL).rstrip().removesuffix(CLOSE_CALL))
        self._state = "content"
        return True

    @staticmethod
    def _in_string(text: str) -> bool:
        try:
            _values(text.removeprefix(OPEN_CALL))
        except (ValueError, RecursionError) as error:
            return "Unterminated string" in str(error)
        return False

    def _in_json(self, parsed: Parsed, last: bool) -> bool:
        if last:
            block = self._take(len(self._text))
            self._read_calls(parsed, block, block.lstrip().removeprefix(_PYTHON_TAG))
            parsed.failed &= '"parameters"' in block or '"arguments"' in block  # other JSON is simply an answer
        return False

    @staticmethod
    def _read_calls(parsed: Parsed, block: str, inside: str) -> bool:
        try:
            calls = [_call(value) for value in _values(inside)]
        except (ValueError, RecursionError):
            calls = []
        parsed.calls += calls
        if not calls:
            parsed.content += block
            parsed.failed = True
        return bool(calls)
