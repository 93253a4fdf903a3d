"""Continuous batching: one forward pass a step, for every running sequence and a chunk of new prompts."""

from collections.abc import Sequence as Many
from typing import Any

import torch

from ..generation import StartError
from . import attention, sampler
from .attention import SlotCache, Span, Step
from .sequence import Sequence

# Vision models whose images are plain embeddings, at ordinary positions and under a causal mask.
_PLAIN_VISION = ("idefics3", "smolvlm")
_LEAST_SLOTS, _LEAST_LENGTH = 16, 2048  # what a default context gives way for, and to


class UnbatchableError(Exception):
    """The reason why a model must go through `generate()`."""


def fit_cache(budget: int, token_bytes: int, slots: int, length: int, may_shorten: bool) -> tuple[int, int]:
    while may_shorten and length > _LEAST_LENGTH and budget // (length * token_bytes) < min(slots, _LEAST_SLOTS):
        length = max(_LEAST_LENGTH, length // 2)
    if budget < length * token_bytes:
        raise StartError(
            f"Free memory holds {max(0, budget) // token_bytes:,} tokens, not {length:,}. Lower --max-model-len."
        )
    return min(slots, budget // (length * token_bytes)), length


class Batcher:
    def __init__(self, model: Any, chunk: int, implementation: str | None, length: int) -> None:
        """Takes over the model's attention, and checks that the result is still the model's."""
        self._model, self._chunk, self._fused = model, chunk, implementation != "eager"
        self._config = config = model.config.get_text_config()
        self.cache = SlotCache(2, 16)
        self._refuse_known_limits(implementation, length)
        ids = [3 + 7 * i % 29 for i in range(12)]
        expected = model(input_ids=sampler.upload([ids], model.device), use_cache=False).logits[0].float()
        original, config._attn_implementation = config._attn_implementation, attention.NAME
        try:
            self._compare(ids, expected, length)
        except Exception as error:
            config._attn_implementation = original
            raise UnbatchableError(str(error).partition("\n")[0] or type(error).__name__) from error

    @property
    def slots(self) -> int:
        return self.cache.slots

    def allocate(self, slots: int, length: int) -> None:
        self.cache = SlotCache(slots, length)
        self.forward([Span(0, 0, 1)], [0], [0])  # makes the layers now, so that a shortage shows at the start

    def _refuse_known_limits(self, implementation: str | None, length: int) -> None:
        """What a trial on a short prompt would not show."""
        whole, config = self._model.config, self._config
        if implementation not in (None, "sdpa", "eager"):
            raise UnbatchableError(f"only sdpa and eager attention are batched, not {implementation}")
        if getattr(whole, "is_encoder_decoder", False):
            raise UnbatchableError("it has an encoder")
        if whole is not config and whole.model_type not in _PLAIN_VISION:
            raise UnbatchableError("its images have positions or masks of their own")
        if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise UnbatchableError(f"it has layers of {others.pop()}")
        rope = getattr(config, "rope_parameters", None) or {}
        trained = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", length)
        if rope.get("rope_type") in ("dynamic", "longrope") and length > trained:
            raise UnbatchableError(f"its positions are scaled by the length beyond {trained}; see --max-model-len")

    def _compare(self, ids: list[int], expected: torch.Tensor, length: int) -> None:
        self.forward([Span(1, 0, 8)], ids[:8], [0])
        got, step = self.forward([Span(1, 8, 1), Span(0, 0, 5)], [ids[8], *ids[:5]], [0, 5])
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        wanted = expected[[8, 4]]
        if not self.cache.layers or not (got - wanted).norm() <= tolerance * (wanted - wanted.mean()).norm():
            raise UnbatchableError("its layers keep state outside attention")
        config = self._config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if slides and 0 < (getattr(config, "sliding_window", None) or 0) < length and step.windows == {None}:
            raise UnbatchableError("its sliding window is applied outside attention")

    def forward(
        self, spans: Many[Span], ids: list[int], wanted: list[int], embedded: Many[tuple[int, torch.Tensor]] = ()
    ) -> tuple[torch.Tensor, Step]:
        """The logits at the places in `wanted`. `embedded` gives ready embeddings, each with its place."""
        model, device = self._model, self._model.device
        step = Step(self.cache, spans, device, self._fused)
        inputs = {"input_ids": sampler.upload([ids], device)}
        if embedded:
            inputs = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
            for at, ready in embedded:
                inputs["inputs_embeds"][0, at : at + len(ready)] = ready
        attention.STEP.set(step)
        keep = sampler.upload(wanted, device)
        logits = model(**inputs, position_ids=step.positions[None], use_cache=False, logits_to_keep=keep).logits[0]
        if len(logits) != len(wanted):
            raise UnbatchableError("it cannot give logits for chosen positions")
        return logits, step

    def step(self, running: Many[Sequence]) -> None:
        """Nothing changes unless the whole step succeeds, so it can be tried again."""
        work, room = [], self._chunk
        for sequence in running:
            size = len(sequence.ids) - sequence.cached
            if not sequence.length:
                size = min(size, room)
                room -= size
            if size:
                work.append((sequence, Span(sequence.slot, sequence.cached, size)))
        work.sort(key=lambda item: item[1].size > 1)
        ids: list[int] = []
        wanted, ready, embedded = [], [], []
        for sequence, (_, start, size) in work:
            if sequence.prompt.embeddings is not None and not sequence.length:
                embedded.append((len(ids), sequence.prompt.embeddings[start : start + size]))
            ids += sequence.ids[start : start + size]
            if start + size == len(sequence.ids):
                wanted.append(len(ids) - 1)
                ready.append(sequence)
        logits, _ = self.forward([span for _, span in work], ids, wanted or [0], embedded)
        chosen = sampler.choose(logits, ready) if ready else []
        for sequence, span in work:
            sequence.cached += span.size
        for sequence, (token, logprob) in zip(ready, chosen, strict=True):
            sequence.accept(token, logprob)

    def release(self, sequence: Sequence) -> None:
        self.cache.wipe(sequence.slot, len(sequence.ids))  # what overflowed there must not reach the slot's next user
