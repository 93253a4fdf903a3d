"""Turns on each speed-up after checking it against the path without it. One that fails is named in the log.

The modules that need Triton are imported here as they are tried, since some builds of torch come without it.
"""

import logging
from typing import TYPE_CHECKING

import torch

from ...generation import first_line
from ...prefixes import blocks_for
from ..attention import KVCache, Span
from ..memory import Sizes
from ..paged_model import PagedModel, trial_ids
from ..transfers import upload

if TYPE_CHECKING:
    from .graphs import StepGraphs

log = logging.getLogger("evalkit_server")
_TRIAL_TOKENS = 200  # enough for several tiles and segments


def _trial_logits(model: PagedModel, context: int) -> torch.Tensor:
    """Return logits from a prompt, and then from a step that has its next token and another prompt."""
    length = min(_TRIAL_TOKENS, context - 1)
    blocks = list(reversed(range(blocks_for(length + 1))))
    model.cache = KVCache(len(blocks) + 1)
    ids = upload(trial_ids(length + 1), model.device)
    first = model.forward([Span(blocks, 0, length)], ids[:length], [0, length // 2, length - 1])
    size = min(length, 5)
    second = model.forward([Span(blocks, length, 1), Span([len(blocks)], 0, size)], ids[-1 - size :], [0, size])
    return torch.cat([first, second])


def use_kernels(model: PagedModel, context: int) -> bool:
    """Give a model the attention kernel, and fused layers if it has their shape. Return whether it has the kernel."""
    expected, plain_steps = _trial_logits(model, context), model.make_step

    def check() -> None:
        if not model.agree(_trial_logits(model, context), expected):
            raise ValueError("the logits differ from those of the plain path")

    try:
        from . import fused_layers
        from .kernel_step import KernelStep

        model.make_step = KernelStep.of
        check()
    except Exception as error:
        model.make_step = plain_steps
        log.warning(
            "The attention kernel is off (%s), so attention falls back to copying each sequence's keys and values, "
            "without CUDA graphs. That is several times slower. The kernel needs Triton and a C compiler.",
            first_line(error),
        )
        return False
    log.info("Attention reads the KV cache in place.")
    if fused_layers.can_fuse(model.module):
        try:
            with fused_layers.fusing(model.module, model.windows):
                check()
        except Exception as error:
            log.warning("Fused layers are off (%s), so the model falls back to its own.", first_line(error))
        else:
            log.info("The layers are fused.")
    return True


def record_graphs(model: PagedModel, sizes: Sizes) -> "StepGraphs | None":
    """Return the CUDA graphs of a model that has the attention kernel, or None if they do not work."""
    from .graphs import StepGraphs, cuda_recorder

    try:
        graphs = StepGraphs(model, cuda_recorder(model.device), sizes)
        graphs.check()
    except Exception as error:
        log.warning("CUDA graphs are off (%s), so the engine falls back to ordinary steps.", first_line(error))
        return None
    log.info("Steps of up to %s tokens replay CUDA graphs.", f"{graphs.shapes[-1].tokens:,}")
    return graphs


def apply_to(device: torch.device) -> bool:
    """Return whether the speed-ups are for this device."""
    return device.type == "cuda"
