"""The engine, as the routes and Python programs see it."""

import logging
import os
import queue
from collections.abc import Callable
from collections.abc import Sequence as Many
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch

from ..generation import Deliver, Load, Output, Prompt, ReplyFormat, RequestError, Result, Sampling, StartError, checked
from ..prefixes import blocks_for
from ..reply_parser import TAGS, Detokenizer
from . import loading, memory
from .blocks import BlockManager
from .cuda import speedups
from .devices import pick_device
from .paged_model import PagedModel, UnbatchableError
from .prompts import ChatPrompts
from .scheduler import Scheduler
from .sequence import Sequence
from .speech import Speech
from .steppers import Batcher, OneAtATime

if TYPE_CHECKING:
    from .grammars import Grammar, Grammars

log = logging.getLogger("evalkit_server")
_UNSTATED_CONTEXT = 2048
_COSTLIEST = Sampling(top_p=0.9, top_logprobs=20, prompt_logprobs=20)


class Engine:
    """A model that generates in a thread of its own. The arguments are the flags of `evalkit serve`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        attn_implementation: str | None = None,
        max_model_len: int | None = None,
        slots: int = 256,
        max_queue: int = 4096,
        prefill_chunk: int | None = None,
        kv_cache_tokens: int | None = None,
        prefix_cache: bool = True,
        tool_call_parser: str | None = None,
        processor_args: dict[str, Any] | None = None,
        data_source: str | None = None,
        trust_remote_code: bool = False,
        random_weights: bool = False,
    ) -> None:
        self._device = pick_device(device)
        checkpoint = loading.Checkpoint(os.fspath(model), data_source, trust_remote_code, random_weights)
        loaded = loading.load(checkpoint, self._device, dtype, attn_implementation)
        self._model, self._tokenizer = loaded.model, loaded.tokenizer
        self._where = f"{self._device} in {str(loaded.model.dtype).removeprefix('torch.')}"
        self._decode = loading.decoder(loaded.tokenizer)
        config = loaded.model.config.get_text_config()
        self.vocabulary_size: int = config.vocab_size
        stated = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        if stated and max_model_len and max_model_len > stated:
            raise StartError(f"--max-model-len {max_model_len} is above the model's own {stated}. Lower it.")
        self.max_model_len: int = max_model_len or stated or _UNSTATED_CONTEXT
        ends = loaded.model.generation_config.eos_token_id
        self._eos = {*(ends if isinstance(ends, list) else [ends]), loaded.tokenizer.eos_token_id} - {None}
        special = {i for i, token in loaded.tokenizer.added_tokens_decoder.items() if token.special}
        # A reply's text has no special tokens, but for those that its parser looks for.
        self._hidden_ids = {i for i in {*special, *loaded.tokenizer.all_special_ids} if self.decode([i]) not in TAGS}
        self.speech = Speech(loaded) if config.model_type == "whisper" else None
        self._has_encoder = getattr(loaded.model.config, "is_encoder_decoder", False)
        chunk = prefill_chunk or (256 if self._device.type == "cpu" else 2048)
        sizes = memory.Sizes(slots, chunk, self.max_model_len, max_model_len is None, kv_cache_tokens)
        with torch.inference_mode():
            try:
                paged = PagedModel(self._model, attn_implementation, self.max_model_len)
            except UnbatchableError as reason:
                batched, self._scheduler = False, self._one_at_a_time(str(reason), max_queue)
            else:
                wants_kernel = attn_implementation is None and speedups.apply_to(self._device)
                batched, self._scheduler = True, self._batching(paged, sizes, wants_kernel, prefix_cache, max_queue)
        self._prompts = ChatPrompts(loaded, processor_args or {}, embed_images=batched)
        self.tool_format = tool_call_parser or self._prompts.tool_format

    def _one_at_a_time(self, reason: str, max_queue: int) -> Scheduler:
        log.warning(
            "This model cannot be batched (%s), so it falls back to generate() on %s: "
            "one request at a time, and no prefix cache.",
            reason,
            self._where,
        )
        blocks = BlockManager(blocks_for(self.max_model_len), prefix_cache=False)
        return Scheduler(OneAtATime(self._model), blocks, 1, self.max_model_len, max_queue)

    def _batching(
        self, paged: PagedModel, sizes: memory.Sizes, wants_kernel: bool, prefix_cache: bool, max_queue: int
    ) -> Scheduler:
        has_kernel = wants_kernel and speedups.use_kernels(paged, sizes.context)
        sampled = Sequence(Prompt([0]), _COSTLIEST, 0, lambda _: None, Detokenizer(self._decode, []), ())
        sizes, peak = memory.size_cache(paged, sizes, sampled)
        assert sizes.cache_tokens
        self.max_model_len = sizes.context
        blocks = BlockManager(blocks_for(sizes.cache_tokens), prefix_cache)
        paged.allocate(blocks.count)
        log.info(
            "Batching on %s, with a context of %s tokens and a KV cache of %s (%.2f GiB). A full step takes %.2f GiB.",
            self._where,
            f"{sizes.context:,}",
            f"{sizes.cache_tokens:,}",
            sizes.cache_tokens * paged.cache.token_bytes / 2**30,
            peak / 2**30,
        )
        graphs = speedups.record_graphs(paged, sizes) if has_kernel else None
        return Scheduler(Batcher(paged, graphs), blocks, sizes.slots, sizes.chunk, max_queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the thread. Requests that are still running fail."""
        self._scheduler.close()

    def generate(self, prompts: Any, **sampling: Any) -> list[Result]:
        """Return `n` results for a prompt, or for each of a list. A prompt is text, token ids or chat messages.

        `sampling` takes the fields of a request, such as `max_tokens`, `seed` and `allowed_token_ids`.
        """
        known = (*Sampling.__struct_fields__, "response_format")
        if unknown := sampling.keys() - known:
            raise TypeError(f"generate() takes no {unknown.pop()}, but {', '.join(known)}")
        settings = Sampling.of(sampling)
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        several = not isinstance(prompts, str) and not any(isinstance(item, int | dict) for item in prompts)
        made = [self._prompt(item) for item in (prompts if several else [prompts])]
        for prompt in made:
            prompt.grammar = self.grammar(ReplyFormat.of(sampling), prompt.thinking)
        results = [Result(list(prompt.ids)) for prompt in made for _ in range(settings.n)]
        outputs: queue.SimpleQueue[tuple[int, Output | RequestError]] = queue.SimpleQueue()

        def deliver(first: int, item: Output | RequestError) -> None:
            outputs.put((first, item))

        sequences = [
            sequence
            for place, prompt in enumerate(made)
            for sequence in self._sequences(prompt, settings, partial(deliver, place * settings.n))
        ]
        self._scheduler.add(sequences, limited=False)
        try:
            left = len(results)
            while left:
                first, item = outputs.get()
                if isinstance(item, RequestError):
                    raise item
                results[first + item.index].add(item)
                left -= item.finish_reason is not None
        finally:
            self._scheduler.cancel(sequences)
        return results

    def _prompt(self, given: Any) -> Prompt:
        if isinstance(given, str):
            return Prompt(self.encode(given))
        given = given.tolist() if hasattr(given, "tolist") else list(given)
        if not (given and isinstance(given[0], dict)):
            return Prompt(checked(given, list[int]))
        parts = [m | {"content": [{"type": "text", "text": checked(m.get("content"), str)}]} for m in given]
        return self.chat_prompt(parts, [], "", {})

    # What the routes use.

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def decode(self, ids: Many[int]) -> str:
        return self._decode(list(ids))

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        return self._prompts.make(messages, tools, opening, variables, self.max_model_len)

    @cached_property
    def _grammars(self) -> "Grammars":
        try:
            from .grammars import Grammars
        except ModuleNotFoundError as error:
            raise loading.not_installed(error) from None
        return Grammars(self._tokenizer, self.vocabulary_size, self._eos, self._hidden_ids)

    def grammar(self, reply_format: ReplyFormat, thinking: bool) -> "Grammar | None":
        return None if reply_format.is_free else self._grammars.compile(reply_format, self.tool_format, thinking)

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        sequences = self._sequences(prompt, sampling, deliver)
        self._scheduler.add(sequences)
        return partial(self._scheduler.cancel, sequences)

    def load(self) -> Load:
        scheduler = self._scheduler
        running = [sequence for sequence in scheduler.running if not sequence.done]
        usage = 1 - scheduler.blocks.free / scheduler.blocks.count
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
        return Load(len(running), len(scheduler.waiting), usage, peak, scheduler.preemptions)

    def _sequences(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> list[Sequence]:
        sampling = sampling.fitted(prompt.ids, self.vocabulary_size, self.max_model_len)
        if self._has_encoder and sampling.prompt_logprobs is not None:
            raise RequestError("A model with an encoder gives its prompt no probabilities.", param="prompt_logprobs")
        if prompt.grammar and sampling.allowed_token_ids:
            message = "allowed_token_ids cannot go with response_format, or with a forced or strict tool."
            raise RequestError(message, param="allowed_token_ids")
        before = [] if self._has_encoder else prompt.ids
        return [
            Sequence(prompt, sampling, i, deliver, Detokenizer(self._decode, before, self._hidden_ids), self._eos)
            for i in range(sampling.n)
        ]
