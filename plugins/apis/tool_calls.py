"""Groups the fragments of a chat reply's tool calls, and keeps the reasoning to send back with their results."""

from collections.abc import Sequence
from typing import Any

import msgspec

from evalkit.plugin import Reply

_SIGNATURES = ("extra_content", "provider_specific_fields", "thought_signature")  # Gemini's, directly and by gateways

_DETAIL_TEXTS = ("text", "summary", "signature")


def _is_complete_json(arguments: str) -> bool:
    try:
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


class _Call:
    def __init__(self, number: int) -> None:
        self.number, self.id, self.name = number, "", ""
        self.arguments: list[str] = []

    def is_continued_by(self, call_id: str, name: str, arguments: str) -> bool:
        if call_id and self.id and call_id != self.id:
            return bool(arguments) and not name  # some servers make up an id for every fragment
        if not name or (call_id and call_id == self.id) or (name == self.name and not arguments):
            return True
        return not _is_complete_json("".join(self.arguments))


class ToolCalls:
    """The calls of one choice, which it reports to the reply."""

    def __init__(self, reply: Reply, choice: int) -> None:
        self._reply, self._choice = reply, choice
        self._by_id: dict[str, _Call] = {}
        self._by_index: dict[str, _Call] = {}
        self._last: _Call | None = None
        self._count = 0

    def read(self, fragment: Any, *, whole: bool) -> None:
        """Report what a fragment adds, and to which call."""
        function = fragment.get("function") or fragment  # older servers have no wrapping
        name, call_id = str(function.get("name") or ""), str(fragment.get("id") or "")
        arguments = function.get("arguments")
        if arguments is None:
            arguments = function.get("parameters")
        if not isinstance(arguments, str):
            if arguments is not None:
                self._reply.extra(irregular_calls="has a call whose arguments are not a string")
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        signatures = {key: fragment[key] for key in _SIGNATURES if fragment.get(key)}
        if not (name or arguments or call_id or (signatures and self._last)):
            return
        index = None if fragment.get("index") is None else str(fragment["index"])
        call = None if whole else self._continued(call_id, index, name, arguments)
        if not whole and call is not (self._last if index is None else self._by_index.get(index)):
            self._reply.extra(irregular_calls="has pieces of calls whose index does not tell the calls apart")
        if call is None:
            call = _Call(self._count)
            self._count += 1
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments.append(arguments)
        if call_id:
            self._by_id[call_id] = call
        if index is not None:
            self._by_index[index] = call
        self._last = call
        self._reply.tool_call(call.number, name, arguments, self._choice)
        self._reply.tool_call_id(call.number, call.id, self._choice)
        if signatures:
            self._reply.send_back(signatures, call.number, self._choice)

    def _continued(self, call_id: str, index: str | None, name: str, arguments: str) -> _Call | None:
        numbered = self._last if index is None else self._by_index.get(index)
        if numbered is None:  # a new index with a name is a new call, even under an id that is used again
            return None if name else self._by_id.get(call_id)
        if call_id in self._by_id and call_id != numbered.id:
            return self._by_id[call_id]
        return numbered if numbered.is_continued_by(call_id, name, arguments) else None


class Thinking:
    """A reply's reasoning as the server wrote it, since many want it back with the results of tool calls."""

    def __init__(self) -> None:
        self._field = ""
        self._pieces: list[str] = []
        self._details: list[dict[str, Any]] = []
        self._extra_content: Any = None

    def add(self, field: str, text: Any) -> None:
        """Add a piece of reasoning, which came in this field of a message."""
        if text and isinstance(text, str):
            self._field = field
            self._pieces.append(text)

    def takes(self, pieces: Sequence[str]) -> bool:
        """Add pieces from the fast path, unless it is still unknown in which field they came."""
        if self._field:
            self._pieces += pieces
        return bool(self._field) or not any(pieces)

    def add_details(self, details: Any, extra_content: Any) -> None:
        """Add signed or encrypted blocks. A stream gives the text of one block in many."""
        self._extra_content = extra_content or self._extra_content
        for block in [block for block in details if isinstance(block, dict)] if isinstance(details, list) else ():
            last = self._details[-1] if self._details else {}
            if last and "data" not in block and all(block.get(key) == last.get(key) for key in ("type", "index")):
                joined = {
                    key: (last.get(key) or "") + block[key] for key in _DETAIL_TEXTS if isinstance(block.get(key), str)
                }
                last |= {key: value for key, value in block.items() if value} | joined
            else:
                self._details.append(block)

    def fields(self) -> dict[str, Any]:
        """Return the fields of the assistant's message that hold it all."""
        text = "".join(self._pieces)
        fields = {self._field: text, "reasoning_details": self._details, "extra_content": self._extra_content}
        return {name: value for name, value in fields.items() if value}
