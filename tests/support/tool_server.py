"""Answers that call a tool in three APIs, and refuse a history that those APIs would refuse."""

import json
from itertools import count

from tests.support.scripted import DONE, Reply, delta, error, event, says, usage


def _chat_history(body):
    messages, rounds = body["messages"], []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            assert message["role"] == "assistant"
            results = messages[place + 1 : place + 1 + len(calls)]
            assert [(r["role"], r["tool_call_id"]) for r in results] == [("tool", call["id"]) for call in calls]
            assert all(call["type"] == "function" for call in calls)
            arguments = [json.loads(call["function"]["arguments"]) for call in calls]
            rounds += [(r["tool_call_id"], given, r["content"]) for r, given in zip(results, arguments, strict=True)]
    assert len(rounds) == sum(message["role"] == "tool" for message in messages)
    return rounds


def _responses_history(body):
    calls, rounds = {}, []
    for item in [] if isinstance(body["input"], str) else body["input"]:
        if item.get("type") == "function_call":
            calls[item["call_id"]] = json.loads(item["arguments"])
        elif item.get("type") == "function_call_output":
            rounds.append((item["call_id"], calls.pop(item["call_id"]), item["output"]))
        else:
            assert item["role"] != "tool"
            assert not calls
    assert not calls
    return rounds


def _messages_history(body):
    messages, rounds, calls = body["messages"], [], {}
    assert [message["role"] for message in messages] == (["user", "assistant"] * len(messages))[: len(messages)]
    for message in messages:
        blocks = [] if isinstance(message["content"], str) else message["content"]
        for block in blocks[: len(calls)]:
            assert block["type"] == "tool_result"
            rounds.append((block["tool_use_id"], calls.pop(block["tool_use_id"]), block["content"]))
        assert not calls
        calls = {block["id"]: block["input"] for block in blocks if block["type"] == "tool_use"}
    assert not calls
    return rounds


def _chat_reply(calls):
    if not calls:
        return says("Sunny.")
    fragments = [
        {"index": index, "id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for index, (call_id, arguments) in enumerate(calls)
    ]
    return Reply([*(delta(tool_calls=[one]) for one in fragments), delta("tool_calls"), usage(9), DONE])


def _responses_reply(calls):
    events = [] if calls else [{"type": "response.output_text.delta", "delta": "Sunny."}]
    for index, (call_id, arguments) in enumerate(calls):
        item = {"type": "function_call", "id": f"fc_{index}", "call_id": call_id, "name": "weather", "arguments": ""}
        events += [
            {"type": "response.output_item.added", "output_index": index, "item": item},
            {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": arguments},
        ]
    response = {"status": "completed", "output": [], "usage": {"input_tokens": 5, "output_tokens": 9}}
    return Reply(list(map(event, [*events, {"type": "response.completed", "response": response}])))


def _messages_reply(calls):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 5, "output_tokens": 1}}}]
    blocks = [
        ({"type": "tool_use", "id": i, "name": "weather", "input": {}}, {"type": "input_json_delta", "partial_json": a})
        for i, a in calls
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": "Sunny."})]
    for index, (block, part) in enumerate(blocks):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": part},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": {"output_tokens": 9}}
    return Reply(list(map(event, [*events, {"type": "message_delta", **ending}, {"type": "message_stop"}])))


_ROUTES = {
    "/v1/chat/completions": (_chat_history, _chat_reply),
    "/v1/responses": (_responses_history, _responses_reply),
    "/v1/messages": (_messages_history, _messages_reply),
}


class ToolCaller:
    """Makes `width` calls in each reply, until the history has `rounds` of them. It takes back only its own calls."""

    def __init__(self, rounds, width=1):
        self._rounds, self._width, self._numbers, self._made = rounds, width, count(), {}
        self.results = []  # for each request, those in its history

    def __call__(self, seen):
        history, reply = _ROUTES[seen.path]
        try:
            answered = history(seen.body)
            assert seen.body["tools"]
            assert all(self._made[call_id] == arguments for call_id, arguments, _ in answered)
            assert len({call_id for call_id, _, _ in answered}) == len(answered)
        except (AssertionError, LookupError, ValueError) as problem:
            return error(400, f"The history is not valid: {problem!r}")
        self.results.append([result for _, _, result in answered])
        width = self._width if len(answered) < self._rounds * self._width else 0
        calls = {f"call-{(number := next(self._numbers))}": {"city": f"Zürich {number}"} for _ in range(width)}
        self._made |= calls
        return reply([(call_id, json.dumps(arguments)) for call_id, arguments in calls.items()])
