"""What chat and completions have in common: their fields, their envelope and their usage."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from aiohttp import web

from ..generation import Output, Prompt, RequestError, Result, Sampling, checked
from .service import Service, reply, stream

# Fields that would change the output if they were honoured, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "min_p": (0,),
    "functions": ([],),
    **dict.fromkeys(["structured_outputs", "guided_choice", "guided_json", "guided_regex", "guided_grammar"], (None,)),
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Delivery(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    return_token_ids: bool = False


class Answer:
    """One request's reply. A subclass gives the shape of a choice."""

    id_prefix = whole_object = chunk_object = ""
    default_cap: int | None = None

    def __init__(self, service: Service, body: dict[str, Any], top_logprobs: Any) -> None:
        for name, harmless in _UNSUPPORTED.items():
            if body.get(name, harmless[0]) not in harmless:
                raise RequestError(f"This server does not support {name}.", param=name)
        if service.backend.transcribes:
            raise RequestError("This model only transcribes. Use /v1/audio/transcriptions.")
        self.service, self.arrived = service, time.monotonic()
        self.delivery: _Delivery = checked(body, _Delivery)
        cap = body.get("max_completion_tokens", body.get("max_tokens", self.default_cap))
        self.sampling = Sampling.of(body | {"max_tokens": cap, "top_logprobs": top_logprobs})
        self.prompts: Sequence[Prompt] = ()
        self._envelope = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": service.model}

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        raise NotImplementedError

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        """None if the token gives nothing to send yet."""
        raise NotImplementedError

    def opening_choices(self) -> list[dict[str, Any]]:
        return []

    def beside_choices(self) -> dict[str, Any]:
        """More top-level fields, for a whole reply or a stream's opening."""
        return {}

    @property
    def sends_every_token(self) -> bool:
        return self.delivery.return_token_ids or self.sampling.top_logprobs is not None

    async def respond(self, request: web.Request, prompts: Sequence[Prompt]) -> web.StreamResponse:
        self.prompts = prompts
        with self.service.generate(prompts, self.sampling, self.arrived) as outputs:
            if self.delivery.stream:
                return await stream(request, self._chunks(outputs))
            results = [Result(prompt.ids) for prompt in prompts for _ in range(self.sampling.n)]
            async for output in outputs:
                results[output.index].add(output)
        choices = [
            {"index": index, **self.whole_choice(index, result), **self._ids(result.token_ids)}
            for index, result in enumerate(results)
        ]
        usage = self._usage(sum(len(result.token_ids) for result in results))
        fields = {"object": self.whole_object, "choices": choices, "usage": usage}
        return reply(self._envelope | fields | self.beside_choices())

    def _ids(self, ids: list[int]) -> dict[str, Any]:
        return {"token_ids": ids} if self.delivery.return_token_ids else {}

    def _usage(self, made: int) -> dict[str, Any]:
        given = sum(len(prompt.ids) for prompt in self.prompts)
        counts = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": 0}}  # there is no prefix cache

    async def _chunks(self, outputs: AsyncIterator[Output]) -> AsyncIterator[dict[str, Any]]:
        options, made = self.delivery.stream_options, 0

        def chunk(*choices: dict[str, Any]) -> dict[str, Any]:
            counted = options.include_usage and (options.continuous_usage_stats or not choices)
            fields = {"object": self.chunk_object, "choices": choices}
            return self._envelope | fields | ({"usage": self._usage(made)} if counted else {})

        for opening in self.opening_choices():
            yield chunk(opening) | self.beside_choices()
        async for output in outputs:
            made += 1
            if (choice := self.streamed_choice(output)) is not None:
                yield chunk({"index": output.index, **choice, **self._ids([output.token_id])})
        if options.include_usage:
            yield chunk()
