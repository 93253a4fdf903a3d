"""Chooses the device that a model runs on, and checks Apple's GPU before it is trusted."""

import logging

import torch

from ..generation import Prompt, Sampling, StartError, first_line
from ..reply_parser import Detokenizer
from . import sampler
from .attention import KVCache, PlainStep, Span
from .sequence import Sequence

log = logging.getLogger("evalkit_server")
_TRIAL_SAMPLINGS = (
    Sampling(temperature=0, top_logprobs=2, logit_bias={3: 1.0}),
    Sampling(seed=1, repetition_penalty=1.3, frequency_penalty=0.5),
    Sampling(seed=2, top_k=20, top_p=0.9, min_p=0.01),
    Sampling(seed=3, allowed_token_ids=[5, 6, 7]),
)


def pick_device(name: str) -> torch.device:
    """Return the device of this name, or for `auto` the best that there is and that works."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(kind for kind, there in available.items() if there) if name == "auto" else name.partition(":")[0]
    if not available.get(kind):
        raise StartError(f"This torch has no {name} device. Use --device cpu, or install a build that has one.")
    device = torch.device(kind if name == "auto" else name)
    if kind == "cuda":
        # cuDNN's attention builds a plan for each new shape, and the keys are one longer at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if kind == "mps" and (fault := _fault_of(device)):
        if name != "auto":
            raise StartError(f"Apple's GPU fails the start-up check ({fault}). Use --device cpu, or a newer torch.")
        log.warning("Apple's GPU fails the start-up check (%s), so the model runs on the CPU.", fault)
        return torch.device("cpu")
    return device


def _fault_of(device: torch.device) -> str | None:
    """Return why a device cannot be trusted: the engine's own attention and sampling must give what the CPU gives."""
    try:
        for got, expected in zip(_trial(device), _trial(torch.device("cpu")), strict=True):
            if not torch.allclose(got, expected, atol=1e-3):
                return "its results differ from the CPU's"
    except Exception as error:
        return first_line(error)
    return None


@torch.inference_mode()
def _trial(device: torch.device) -> list[torch.Tensor]:
    """Return the attention of a step of prompts and of a step of decoding, and some sampled tokens."""
    generator, cache, results = torch.Generator().manual_seed(0), KVCache(8), []

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator).to(device)

    for spans in ([Span([4, 2, 0, 1, 3], 0, 65), Span([5], 0, 9)], [Span([4, 2, 0, 1, 3], 65, 1), Span([5], 9, 1)]):
        tokens = sum(span.size for span in spans)
        query, key, value = noise(tokens, 4, 64), noise(tokens, 2, 64), noise(tokens, 2, 64)
        results.append(PlainStep(cache, spans, [0], device).attend(query, key, value, None, 40))
    batch = [
        Sequence(Prompt([1, 2, 2]), sampling, 0, lambda _: None, Detokenizer(lambda _: "", []), ())
        for sampling in _TRIAL_SAMPLINGS
    ]
    results.append(sampler.sample(noise(len(batch), 1000), batch))
    return [result.cpu() for result in results]
