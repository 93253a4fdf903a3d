"""/v1/completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from ..generation import Logprob, Output, Prompt, ReplyFormat, RequestError, Result, checked
from ..reply_parser import Detokenizer
from .answering import Responder
from .service import Service


class _Row(NamedTuple):
    """What a reply's `logprobs` lists for one token, under these names."""

    tokens: str
    token_logprobs: float | None
    top_logprobs: dict[str, float] | None
    text_offset: int


class _Completion(Responder):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    default_cap = 16
    route_fields = ("prompt", "add_special_tokens", "echo")

    def __init__(self, service: Service, body: dict[str, Any]) -> None:
        wanted = body.get("logprobs", False)
        top = (0 if wanted else None) if isinstance(wanted, bool) else wanted
        self._echo = checked(body.get("echo", False), bool)
        self._prompt_only = self._echo and body.get("max_tokens") == 0
        if self._prompt_only:
            body = body | {"max_tokens": 1}  # as in vLLM, that token is counted and not shown
        super().__init__(service, body, top_logprobs=top)
        self._listed = self.sampling.prompt_logprobs  # the alternatives under `prompt_logprobs`
        if self._echo and top is not None:
            self.sampling = msgspec.structs.replace(self.sampling, prompt_logprobs=max(top, self._listed or 0))
            if self._listed is None:
                self._listed = top
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        choice = self._choice(index, result)
        if self._listed is not None:
            choice["prompt_logprobs"] = self.prompt_logprobs(result.prompt_logprobs, self._listed)
        return choice

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        echoes = self._echo and output.prefill
        if not (output.text or output.finish_reason or self.sends_every_token or echoes):
            return None
        part = Result([])
        part.add(output)
        return self._choice(output.index, part)

    def _choice(self, index: int, part: Result) -> dict[str, Any]:
        """Return the choice object for a whole reply, or for one streamed token."""
        if self._prompt_only:
            part = Result([], finish_reason="length", prompt_logprobs=part.prompt_logprobs)
        choice: dict[str, Any] = {"text": part.text, "logprobs": None, "finish_reason": part.finish_reason}
        rows: list[_Row] = []
        if index not in self._offsets:
            prompt = self.prompts[index // self.sampling.n]
            self._offsets[index] = 0
            if self.delivery.return_token_ids:
                choice["prompt_token_ids"] = prompt.ids
            if self._echo:
                text = self.service.backend.decode(prompt.ids) if prompt.text is None else prompt.text
                choice["text"], self._offsets[index] = text + part.text, len(text)
                if self.sampling.top_logprobs is not None:
                    rows = self._prompt_rows(prompt.ids, text, part.prompt_logprobs)
        for item in part.logprobs:
            rows.append(self._row(item, self._offsets[index]))
            self._offsets[index] += item.characters
        if rows:
            choice["logprobs"] = dict(zip(_Row._fields, zip(*rows, strict=True), strict=True))
        return choice

    def _prompt_rows(self, ids: list[int], text: str, scores: Sequence[Logprob]) -> list[_Row]:
        detokenizer = Detokenizer(self.service.backend.decode, [])
        pieces = [detokenizer.add(token, last=False) for token in ids]
        decoded = "".join(pieces)
        added = max(0, decoded.find(text))  # such as the tokenizer's own first token, which the text does not show
        starts = [min(max(0, start - added), len(text)) for start in accumulate(map(len, pieces))]
        rows = [self._row(score, start) for score, start in zip(scores, starts, strict=False)]
        return [_Row(self.token_name(ids[0]), None, None, 0), *rows]

    def _row(self, item: Logprob, offset: int) -> _Row:
        top: dict[str, float] = {}
        for token_id, logprob in dict([(item.token_id, item.logprob), *item.top[: self.sampling.top_logprobs]]).items():
            name = self.token_name(token_id)
            top[f"token_id:{token_id}" if name in top else name] = logprob  # parts of characters all look alike
        return _Row(self.token_name(item.token_id), item.logprob, top, offset)


def _prompts(service: Service, body: dict[str, Any]) -> list[Prompt]:
    given = body.get("prompt")
    if not isinstance(given, str | list) or given == []:
        raise RequestError("prompt must be text, token ids, or a list of either.", param="prompt")
    several = isinstance(given, list) and isinstance(given[0], str | list)
    special = checked(body.get("add_special_tokens", True), bool)
    return [
        Prompt(service.backend.encode(item, special), text=item)
        if isinstance(item, str)
        else Prompt(checked(item, list[int]))
        for item in (given if several else [given])
    ]


async def completions(service: Service, request: web.Request) -> web.StreamResponse:
    """Answer a request for the completions of one or more prompts."""
    body = await service.read(request)
    responder = _Completion(service, body)
    prompts = await service.off_loop(_prompts, service, body)
    return await responder.respond(request, prompts, ReplyFormat.of(body))
