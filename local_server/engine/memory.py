"""Sizes the KV cache from the memory that a full step leaves free."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import cgroup
from ..generation import StartError
from ..prefixes import BLOCK_SIZE, blocks_for
from . import sampler
from .attention import KVCache, Span, gather_limit
from .paged_model import PagedModel
from .sequence import Sequence
from .transfers import upload

# The cache's fraction of the free memory. A prefix cache fills whatever it is given, and other programs need RAM too.
_USUAL_FRACTION = {"cuda": 0.9, "mps": 0.6, "cpu": 0.3}
_MOST_FRACTION = 0.9  # that it may take to hold one context, or what --kv-cache-tokens asks for
_LEAST_CONTEXT = 2048  # a default context is not shortened below this
_MOST_TRIAL_ROWS = 1024


@dataclass(frozen=True)
class Sizes:
    """The limits that decide an engine's memory. All but `slots` are in tokens."""

    slots: int
    chunk: int
    context: int
    may_shorten: bool  # the context is the model's own, and nobody asked for it
    cache_tokens: int | None


def size_cache(model: PagedModel, sizes: Sizes, sampled: Sequence) -> tuple[Sizes, int]:
    """Return the sizes that fit, and the bytes that a full step took. `sampled` stands for the costliest request."""
    device, token_bytes = model.device, model.cache.token_bytes
    free = free_bytes(device)
    context = fit_cache(free, _MOST_FRACTION, token_bytes, sizes).context
    while (peak := _step_peak(model, replace(sizes, context=context), sampled)) is None:
        if not sizes.may_shorten or context <= _LEAST_CONTEXT:
            raise StartError("A full step does not fit in memory. Lower --prefill-chunk, --slots or --max-model-len.")
        context = max(_LEAST_CONTEXT, context // 2)
    reserved = 2 * peak if device.type == "cuda" else peak  # CUDA graphs keep working memory of their own
    return fit_cache(free - reserved, _USUAL_FRACTION[device.type], token_bytes, replace(sizes, context=context)), peak


def fit_cache(free: int, fraction: float, token_bytes: int, sizes: Sizes) -> Sizes:
    """Size the cache at `fraction` of the free bytes: no more than the slots can fill, and at least one context."""
    context, asked = sizes.context, sizes.cache_tokens
    tokens = asked or min(int(fraction * free) // token_bytes, sizes.slots * blocks_for(context) * BLOCK_SIZE)
    if sizes.may_shorten:
        context = min(context, asked or max(tokens, _LEAST_CONTEXT))
    if asked and asked < context:
        raise StartError(f"--kv-cache-tokens {asked} cannot hold one context of {context}. Lower --max-model-len.")
    tokens = max(tokens, context)
    most = max(0, int(_MOST_FRACTION * free)) // token_bytes
    if tokens > most:
        flag = "--kv-cache-tokens" if asked else "--max-model-len"
        raise StartError(
            f"Free memory holds {most:,} tokens, not {tokens:,}. Lower {flag}, "
            "or leave more free with a lower --prefill-chunk or --slots."
        )
    return replace(sizes, context=context, cache_tokens=blocks_for(tokens) * BLOCK_SIZE)


def free_bytes(device: torch.device) -> int:
    """Return the memory that is free on a device, within a container's limit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return cgroup.free_memory()


def _peak_resident() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _peak_bytes(device: torch.device, work: Callable[[], None]) -> int:
    """Return how far memory rises during the work. It is 0 for a CPU outside Linux, which keeps no such record."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or the work would reuse what is reserved, and seem to need nothing
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        work()
        peak = torch.cuda.max_memory_reserved(device) - before
        torch.cuda.empty_cache()
        return peak
    if device.type == "mps":
        before = torch.mps.driver_allocated_memory()
        work()
        return max(0, torch.mps.driver_allocated_memory() - before)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark afresh
        before = _peak_resident()
    except (OSError, IndexError):
        return 0
    work()
    return max(0, _peak_resident() - before)


class _LayerDoneError(Exception):
    """Ends a trial step early."""


class _TrialCache(KVCache):
    """One block stands for all. On a CPU a whole step can take minutes, so the first layer stands for all too."""

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if index and key.device.type == "cpu":
            raise _LayerDoneError
        keys, values = super().layer(index, key, value)
        return keys.zero_(), values.zero_()


def _step_peak(model: PagedModel, sizes: Sizes, sampled: Sequence) -> int | None:
    """Return the peak bytes of a step that fills every slot and scores a last chunk, or None if out of memory."""
    rows, context = min(sizes.slots, _MOST_TRIAL_ROWS), sizes.context
    chunk, blocks = min(sizes.chunk, context), [0] * blocks_for(context)
    long_rows = min(rows, max(1, gather_limit(model.device) // context))  # further groups would reuse its memory
    spans = [Span(blocks, context - 1 if row < long_rows else 0, 1) for row in range(rows)]
    spans.append(Span(blocks, context - chunk, chunk))

    def step() -> None:
        try:
            logits = model.forward(spans, upload([0] * (rows + chunk), model.device), range(rows + chunk))
        except _LayerDoneError:
            logits = torch.zeros(rows + chunk, model.vocabulary_size)
        sampler.sample(logits[:rows], [sampled] * rows)
        sampler.score(logits[rows:], [(sampled, 0)] * chunk)

    model.cache = _TrialCache(1)
    try:
        return _peak_bytes(model.device, step)
    except torch.OutOfMemoryError:
        return None
