"""A transformers model whose attention runs on the paged KV cache, and the trial that shows that it may."""

from collections.abc import Sequence
from typing import Any

import torch

from . import attention
from .attention import Group, Span, Step
from .kv_cache import KVCache
from .sampler import upload

# Vision models whose images are plain embeddings, at ordinary positions and under a causal mask.
_PLAIN_VISION = ("idefics3", "smolvlm")


class UnbatchableError(Exception):
    """The reason why a model must go through `generate()`."""


def trial_ids(count: int, seed: int = 0) -> list[int]:
    """Varied ids that every vocabulary has."""
    return [3 + 7 * (seed + i) % 29 for i in range(count)]


class PagedModel:
    def __init__(self, model: Any, implementation: str | None, length: int) -> None:
        """Takes over the model's attention, and checks that the result is still the model's."""
        self._model, self._fused = model, implementation != "eager"
        self._config = config = model.config.get_text_config()
        self.vocabulary_size: int = config.vocab_size
        self.cache = KVCache(2)
        self._refuse_known_limits(implementation, length)
        ids = trial_ids(12)
        expected = model(input_ids=upload([ids], model.device), use_cache=False).logits[0]
        original, config._attn_implementation = config._attn_implementation, attention.NAME
        try:
            self._compare(ids, expected, length)
        except Exception as error:
            config._attn_implementation = original
            raise UnbatchableError(str(error).partition("\n")[0] or type(error).__name__) from error

    @property
    def device(self) -> torch.device:
        device: torch.device = self._model.device
        return device

    def allocate(self, blocks: int) -> None:
        self.cache = KVCache(blocks)
        self.forward([Span([0], 0, 1)], [0], [0])  # makes the layers now, so that a shortage shows at the start

    def forward(
        self,
        spans: Sequence[Span],
        ids: list[int],
        wanted: list[int],
        embedded: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> torch.Tensor:
        """The logits at the places in `wanted`. `embedded` gives ready embeddings, each with its place."""
        inputs = {"input_ids": upload([ids], self.device)}
        if embedded:
            inputs = {"inputs_embeds": self._model.get_input_embeddings()(inputs["input_ids"])}
            for at, ready in embedded:
                inputs["inputs_embeds"][0, at : at + len(ready)] = ready
        logits = self.run(attention.grouped(spans, self.device), upload(wanted, self.device), **inputs)
        if len(logits) != len(wanted):
            raise UnbatchableError("it cannot give logits for chosen positions")
        return logits

    def run(self, groups: Sequence[Group], wanted: torch.Tensor | int, **inputs: torch.Tensor) -> torch.Tensor:
        """The part of a step that is all on the device. A `wanted` of 0 is every place."""
        step = Step(self.cache, groups, self._fused)
        token = attention.STEP.set(step)
        try:
            output = self._model(**inputs, position_ids=step.positions[None], use_cache=False, logits_to_keep=wanted)
        finally:
            attention.STEP.reset(token)  # or the step would keep its cache alive
        self._windows = step.windows
        logits: torch.Tensor = output.logits[0]
        return logits

    def agree(self, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether two ways to compute logits differ only by rounding."""
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        got, expected = got.float(), expected.float()
        return bool((got - expected).norm() <= tolerance * (expected - expected.mean()).norm())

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
        self.forward([Span([1], 0, 8)], ids[:8], [0])
        got = self.forward([Span([1], 8, 1), Span([0], 0, 5)], [ids[8], *ids[:5]], [0, 5])
        if not self.cache.layers or not self.agree(got, expected[[8, 4]]):
            raise UnbatchableError("its layers keep state outside attention")
        config = self._config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if slides and 0 < (getattr(config, "sliding_window", None) or 0) < length and self._windows == {None}:
            raise UnbatchableError("its sliding window is applied outside attention")
