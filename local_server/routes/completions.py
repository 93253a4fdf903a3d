"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from ..generation import Logprob, Output, Prompt, RequestError, Result, checked
from .answering import Answer
from .service import SERVICE, Service


class _Completion(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    default_cap = 16

    def __init__(self, service: Service, body: dict[str, Any]) -> None:
        wanted = body.get("logprobs", False)
        top = (0 if wanted else None) if isinstance(wanted, bool) else wanted
        super().__init__(service, body, top_logprobs=top)
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        return self._choice(index, result.text, result.logprobs, result.finish_reason)

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        if not (output.text or output.finish_reason or self.sends_every_token):
            return None
        return self._choice(output.index, output.text, [output.logprob] if output.logprob else [], output.finish_reason)

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob], reason: str | None) -> dict[str, Any]:
        choice: dict[str, Any] = {"text": text, "logprobs": None, "finish_reason": reason}
        if index not in self._offsets:
            self._offsets[index] = 0
            if self.delivery.return_token_ids:
                choice["prompt_token_ids"] = self.prompts[index // self.sampling.n].ids
        if logprobs:
            decode = self.service.backend.decode
            tokens, offsets = [decode([item.token_id]) for item in logprobs], []
            for item in logprobs:
                offsets.append(self._offsets[index])
                self._offsets[index] += item.characters
            choice["logprobs"] = {
                "tokens": tokens,
                "token_logprobs": [item.logprob for item in logprobs],
                "top_logprobs": [{decode([token]): value for token, value in item.top} for item in logprobs],
                "text_offset": offsets,
            }
        return choice


def _prompts(service: Service, body: dict[str, Any]) -> list[Prompt]:
    given = body.get("prompt")
    if not isinstance(given, str | list) or given == []:
        raise RequestError("prompt must be text, token ids, or a list of either.", param="prompt")
    several = isinstance(given, list) and isinstance(given[0], str | list)
    special = checked(body.get("add_special_tokens", True), bool)
    return [
        Prompt(service.backend.encode(item, special) if isinstance(item, str) else checked(item, list[int]))
        for item in (given if several else [given])
    ]


async def completions(request: web.Request) -> web.StreamResponse:
    service = request.app[SERVICE]
    body = await service.read(request)
    answer = _Completion(service, body)
    return await answer.respond(request, await service.off_loop(_prompts, service, body))
