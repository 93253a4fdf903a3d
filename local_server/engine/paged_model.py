"""A transformers model whose attention runs on the paged KV cache, and the trial that shows that it may."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..generation import first_line
from . import attention
from .attention import KVCache, PlainStep, Span, Step
from .transfers import upload

# Vision models whose images are plain embeddings, at ordinary positions and under a causal mask.
_PLAIN_VISION = ("idefics3", "smolvlm")


class UnbatchableError(Exception):
    """The reason why a model must go through `generate()`."""


def trial_ids(count: int, seed: int = 0) -> list[int]:
    """Return varied ids that every vocabulary has."""
    return [3 + 7 * (seed + i) % 29 for i in range(count)]


class PagedModel:
    """A model that runs steps over a KV cache of its own."""

    def __init__(self, model: Any, implementation: str | None, length: int) -> None:
        """Take over the model's attention, and check that the result is still the model's."""
        self.module, self._config = model, model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocabulary_size: int = self._config.vocab_size
        self.cache = KVCache(2)
        self.windows: list[int | None] = []  # each layer's sliding window
        self.make_step: Callable[[KVCache, Sequence[Span], Sequence[int], torch.device], Step]
        self.make_step = partial(PlainStep, eager=implementation == "eager")
        self._refuse_known_limits(implementation, length)
        ids = upload(trial_ids(12), self.device)
        expected = model(input_ids=ids[None], use_cache=False).logits[0]
        original, self._config._attn_implementation = self._config._attn_implementation, attention.NAME
        try:
            self._compare(ids, expected, length)
        except Exception as error:
            self._config._attn_implementation = original
            raise UnbatchableError(first_line(error)) from error

    def allocate(self, blocks: int) -> None:
        """Make the cache now, so that a shortage of memory shows at the start."""
        self.cache = KVCache(blocks)
        self.forward([Span([0], 0, 1)], upload([0], self.device), [0])

    def forward(
        self,
        spans: Sequence[Span],
        ids: torch.Tensor,
        wanted: Sequence[int],
        embedded: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> torch.Tensor:
        """Return the logits at the places in `wanted`. `embedded` gives ready embeddings, each with its place."""
        inputs = {"input_ids": ids[None]}
        if embedded:
            inputs = {"inputs_embeds": self.module.get_input_embeddings()(ids[None])}
            for at, ready in embedded:
                inputs["inputs_embeds"][0, at : at + len(ready)] = ready
        logits = self.run(self.make_step(self.cache, spans, wanted, self.device), **inputs)
        if len(logits) != len(wanted):
            raise UnbatchableError("it cannot give logits for chosen positions")
        return logits

    def run(self, step: Step, **inputs: torch.Tensor) -> torch.Tensor:
        """Do the part of a step that is all on the device, and return its logits."""
        token = attention.STEP.set(step)
        try:
            # Triton launches on the thread's current GPU, wherever the tensors are.
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                output = self.module(
                    **inputs, position_ids=step.positions[None], use_cache=False, logits_to_keep=step.wanted
                )
        finally:
            attention.STEP.reset(token)  # or the step would keep its cache alive
        self.windows = step.windows
        logits: torch.Tensor = output.logits[0]
        return logits

    def agree(self, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """Return whether two ways to compute logits differ only by rounding."""
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        got, expected = got.float(), expected.float()
        return bool((got - expected).norm() <= tolerance * (expected - expected.mean()).norm())

    def _refuse_known_limits(self, implementation: str | None, length: int) -> None:
        """Refuse a model for the limits that a trial on a short prompt would not show."""
        whole, config = self.module.config, self._config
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

    def _compare(self, ids: torch.Tensor, expected: torch.Tensor, length: int) -> None:
        self.forward([Span([1], 0, 8)], ids[:8], [0])
        got = self.forward([Span([1], 8, 1), Span([0], 0, 5)], torch.cat([ids[8:9], ids[:5]]), [0, 5])
        if not self.cache.layers or not self.agree(got, expected[[8, 4]]):
            raise UnbatchableError("its layers keep state outside attention")
        config = self._config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if slides and 0 < (getattr(config, "sliding_window", None) or 0) < length and not any(self.windows):
            raise UnbatchableError("its sliding window is applied outside attention")
