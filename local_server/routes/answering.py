"""What the routes that run a model have in common: the fields that they take or refuse, the envelope and the usage."""

import logging
import time
import uuid
from collections.abc import AsyncIterator, Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from aiohttp import web

from ..generation import Logprob, Output, Prompt, ReplyFormat, RequestError, Result, Sampling, Times, checked
from .service import Service, reply, stream

log = logging.getLogger("evalkit_server")

# Fields that other servers honour and this one does not. None is ignored in silence.
# These would change the result, unless they have the value given here.
_NEUTRAL: dict[str, Any] = {
    "add_special_tokens": False,
    "bad_words": [],
    "best_of": 1,
    "cache_prompt": True,
    "documents": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "embed_dtype": "float32",
    "endianness": "native",
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logprob_token_ids": [],
    "media_io_kwargs": {},
    "mirostat": 0,
    "mm_processor_kwargs": {},
    "modalities": ["text"],
    "n_cmpl": 1,
    "no_repeat_ngram_size": 0,
    "no_stop_trim": False,
    "num_beams": 1,
    "repeat_penalty": 1,
    "return_token_offsets": False,
    "return_prompt_text": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stream_interval": 1,
    "suffix": "",
    "tools": [],
    "top_logprobs": 0,
    "top_n_sigma": -1,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "xtc_probability": 0,
}
_NEVER_NEUTRAL_NAMES = """
    audio chat_template custom_logit_processor dimensions ebnf grammar guided_choice guided_grammar guided_json
    guided_regex json_schema logits_processors lora lora_path max_new_tokens min_new_tokens n_predict n_probs normalize
    prompt_embeds regex repeat_last_n repetition_detection samplers stop_regex structural_tag structured_outputs
    thinking_token_budget truncate_prompt_tokens use_activation watermarking web_search_options
"""
_HARMLESS_NAMES = """
    metadata model prediction priority prompt_cache_key request_id safety_identifier service_tier session_id store user
"""
_NEVER_NEUTRAL, _HARMLESS = set(_NEVER_NEUTRAL_NAMES.split()), set(_HARMLESS_NAMES.split())


def refuse_unsupported(body: dict[str, Any], honoured: Collection[str]) -> None:
    """Raise a RequestError for a field that would change the result and is not `honoured`."""
    for name, value in body.items():
        if name in honoured or name in _HARMLESS:
            continue
        if name in _NEVER_NEUTRAL or (name in _NEUTRAL and value != _NEUTRAL[name]):
            raise RequestError(f"This route does not support {name}. Leave it out.", param=name)
        if name not in _NEUTRAL:
            _report_unknown(name[:100])


@lru_cache(256)
def _report_unknown(name: str) -> None:
    """Log an unknown field once. It is not refused, since clients and gateways add fields of their own."""
    log.warning("A request has the unknown field %r, which has no effect here.", name)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Delivery(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


_COMMON_FIELDS = {
    *Sampling.__struct_fields__,
    *_Delivery.__struct_fields__,
    *("logprobs", "max_completion_tokens", "response_format"),
} - {"top_logprobs"}


class Responder:
    """Runs one request, and writes its reply, whole or streamed. A subclass gives the shape of a choice."""

    id_prefix = whole_object = chunk_object = ""
    default_cap: int | None = None
    route_fields: tuple[str, ...] = ()

    def __init__(self, service: Service, body: dict[str, Any], top_logprobs: Any) -> None:
        refuse_unsupported(body, _COMMON_FIELDS.union(self.route_fields))
        if service.backend.speech:
            raise RequestError("This model only transcribes. Use /v1/audio/transcriptions.")
        self.service, self.arrived = service, time.monotonic()
        self.delivery: _Delivery = checked(body, _Delivery)
        cap = body.get("max_completion_tokens", body.get("max_tokens", self.default_cap))
        self.sampling = Sampling.of(body | {"max_tokens": cap, "top_logprobs": top_logprobs})
        if self.delivery.stream and self.sampling.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", param="prompt_logprobs")
        self.prompts: Sequence[Prompt] = ()
        self._cached_tokens = 0
        self._times: Times | None = None
        self._envelope = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": service.model}

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        raise NotImplementedError

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        """Return the choice object for one token, or None if it gives nothing to send yet."""
        raise NotImplementedError

    def opening_choices(self) -> list[dict[str, Any]]:
        return []

    def beside_choices(self, first: Result | None = None) -> dict[str, Any]:
        """Return more top-level fields, for a whole reply with this first choice, or for a stream's opening."""
        return {}

    def token_name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self.delivery.return_tokens_as_token_ids else self.token_text(token_id)

    def token_text(self, token_id: int) -> str:
        """Return a token's text as it reads after another. Alone, SentencePiece's would lose its leading space."""
        before, text = self._letter
        return self.service.backend.decode([*before, token_id]).removeprefix(text)

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self.service.backend.encode("a", special_tokens=False)
        return ids, self.service.backend.decode(ids)

    def prompt_logprobs(self, scores: Sequence[Logprob], count: int) -> list[dict[str, Any] | None]:
        """Return for each token of the prompt but the first: itself and the `count` likeliest, by their ids."""

        def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": logprob, "rank": rank, "decoded_token": self.token_text(token_id)}

        positions: list[dict[str, Any] | None] = [None]
        for score in scores:
            entries = {str(score.token_id): entry(score.token_id, score.logprob, score.rank)}
            for rank, (token_id, logprob) in enumerate(score.top[:count], 1):
                entries[str(token_id)] = entry(token_id, logprob, rank)
            positions.append(entries)
        return positions

    @property
    def sends_every_token(self) -> bool:
        return self.delivery.return_token_ids or self.sampling.top_logprobs is not None

    async def respond(
        self, request: web.Request, prompts: Sequence[Prompt], reply_format: ReplyFormat
    ) -> web.StreamResponse:
        service, self.prompts = self.service, prompts
        if not reply_format.is_free:
            grammar = await service.off_loop(service.backend.grammar, reply_format, prompts[0].thinking)
            for prompt in prompts:
                prompt.grammar = grammar
        with service.generate(prompts, self.sampling, self.arrived) as outputs:
            if self.delivery.stream:
                return await stream(request, self._chunks(outputs))
            results = [Result(prompt.ids) for prompt in prompts for _ in range(self.sampling.n)]
            async for output in outputs:
                self._note(output)
                results[output.index].add(output)
        if self.sampling.prompt_logprobs is None:
            return self._whole(results)
        return await service.off_loop(self._whole, results)  # naming every token of a long prompt takes time

    def _whole(self, results: Sequence[Result]) -> web.Response:
        choices = [
            {"index": index, **self.whole_choice(index, result), **self._ids(result.token_ids)}
            for index, result in enumerate(results)
        ]
        made = sum(len(result.token_ids) for result in results)
        fields = {"object": self.whole_object, "choices": choices, "usage": self._usage(made)} | self._metrics(made)
        return reply(self._envelope | fields | self.beside_choices(results[0]))

    def _note(self, output: Output) -> None:
        """Keep what an output says of the whole request. A prompt counts once, however many choices it has."""
        self._times = output.times
        if output.prefill and output.index % self.sampling.n == 0:
            self._cached_tokens += output.prefill.cached_tokens

    def _ids(self, ids: list[int]) -> dict[str, Any]:
        return {"token_ids": ids} if self.delivery.return_token_ids else {}

    def _usage(self, made: int) -> dict[str, Any]:
        given = sum(len(prompt.ids) for prompt in self.prompts)
        counts = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}

    def _metrics(self, made: int) -> dict[str, Any]:
        """Return the server's own times for the request, as vLLM gives them: only if it had a single choice."""
        times = self._times
        if times is None or len(self.prompts) * self.sampling.n > 1:
            return {"metrics": None}
        generation, served = times.last_token - times.first_token, times.last_token - times.scheduled
        metrics = {
            "queue_time_ms": 1e3 * (times.scheduled - times.queued),
            "time_to_first_token_ms": 1e3 * (times.first_token - times.scheduled),
            "generation_time_ms": 1e3 * generation,
            "mean_itl_ms": 1e3 * generation / (made - 1) if made > 1 else None,
            "tokens_per_second": made / served if served > 0 else None,
        }
        return {"metrics": metrics}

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
            self._note(output)
            if (choice := self.streamed_choice(output)) is not None:
                yield chunk({"index": output.index, **choice, **self._ids([output.token_id])})
        if options.include_usage:
            yield chunk() | self._metrics(made)
