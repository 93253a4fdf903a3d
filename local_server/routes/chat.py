"""/v1/chat/completions."""

import uuid
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from ..generation import Logprob, Output, RequestError, Result, checked
from ..reply_parser import Parsed, ReplyParser
from .answering import Answer
from .chat_request import FIELDS, ChatRequest
from .service import SERVICE, Service


class _Chat(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    own_fields = ("top_logprobs", *FIELDS)

    def __init__(self, service: Service, body: dict[str, Any]) -> None:
        wanted = checked(body.get("logprobs", False), bool)
        if body.get("top_logprobs") and not wanted:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        super().__init__(service, body, top_logprobs=body.get("top_logprobs", 0) if wanted else None)
        self.request = ChatRequest(body, service.backend)
        self._parsers: dict[int, ReplyParser] = {}
        self._calls = [0] * self.sampling.n

    def opening_choices(self) -> list[dict[str, Any]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.sampling.n)]

    def beside_choices(self, first: Result | None = None) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.delivery.return_token_ids:
            fields["prompt_token_ids"] = self.prompts[0].ids
        if first and self.sampling.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.prompt_logprobs(first.prompt_logprobs, self.sampling.prompt_logprobs)
        return fields

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        parsed = self._parse(index, result.text, last=True)
        message = {"role": "assistant", "content": None if parsed.calls else "", **self._fields(index, parsed)}
        if parsed.calls and not parsed.content.strip():
            message["content"] = None
        return {"message": message, **self._ending(index, result.logprobs, result.finish_reason)}

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        delta = self._fields(output.index, self._parse(output.index, output.text, last=bool(output.finish_reason)))
        if not (delta or output.finish_reason or self.sends_every_token):
            return None
        logprobs = [output.logprob] if output.logprob else []
        return {"delta": delta, **self._ending(output.index, logprobs, output.finish_reason)}

    def _parse(self, index: int, text: str, last: bool) -> Parsed:
        request = self.request
        if index not in self._parsers:
            self._parsers[index] = ReplyParser(request.tool_format, self.prompts[0].thinking, request.opening)
        parsed = self._parsers[index].feed(text, last)
        if not request.reply_format.parallel_calls:
            parsed.calls = [] if self._calls[index] else parsed.calls[:1]
        if request.tool_format:
            self.service.metrics.parsed(self.delivery.stream, parsed.outcome)
        return parsed

    def _fields(self, index: int, parsed: Parsed) -> dict[str, Any]:
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": given}}
            | ({"index": number} if self.delivery.stream else {})
            for number, (name, given) in enumerate(parsed.calls, self._calls[index])
        ]
        self._calls[index] += len(calls)
        # Clients know reasoning by one name or the other.
        fields = {"content": parsed.content, "reasoning": parsed.reasoning, "reasoning_content": parsed.reasoning}
        return {name: value for name, value in (*fields.items(), ("tool_calls", calls)) if value}

    def _ending(self, index: int, logprobs: Sequence[Logprob], reason: str | None) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            token = self.token_text(token_id)
            encoded = None if "\ufffd" in token else list(token.encode())
            return {"token": self.token_name(token_id), "logprob": logprob, "bytes": encoded}

        content = [entry(p.token_id, p.logprob) | {"top_logprobs": [entry(*top) for top in p.top]} for p in logprobs]
        return {
            "logprobs": {"content": content} if content else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason,
        }


async def chat(request: web.Request) -> web.StreamResponse:
    service = request.app[SERVICE]
    answer = _Chat(service, await service.read(request))
    prompt = await service.off_loop(answer.request.prompt)
    return await answer.respond(request, [prompt], answer.request.reply_format)
