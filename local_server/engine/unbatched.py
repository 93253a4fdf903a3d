"""For models that cannot be batched: transformers' `generate()`, one sequence at a time, with our sampler."""

from collections.abc import Sequence as Many
from typing import Any

import torch
import transformers

from . import sampler
from .scheduler import Work
from .transfers import upload

_KEPT = ("decoder_start_token_id", "bos_token_id", "suppress_tokens", "begin_suppress_tokens")


class OneAtATime:
    """A `Stepper` whose one step generates a whole reply."""

    is_running = False

    def __init__(self, model: Any) -> None:
        self._model = model
        # A model's own defaults for sampling and stopping would be applied on top of the request's.
        kept = {name: getattr(model.generation_config, name, None) for name in _KEPT}
        model.generation_config = transformers.GenerationConfig(**kept, do_sample=False)

    def finish(self) -> None:
        """Do nothing, since `launch` returns only when its reply has ended."""

    def launch(self, batch: Many[Work]) -> None:
        sequence, model = batch[0][0], self._model

        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            forced = torch.full_like(scores, -torch.inf)
            if not sequence.done:  # `generate()` may run a step ahead of its stopping check
                sequence.accept(*sampler.chosen(sampler.sample(scores, [sequence])[0].tolist(), sequence))
                sequence.computed = len(sequence.ids)
            forced[0, sequence.ids[-1]] = 0
            return forced

        def stop(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.full((1,), sequence.done, device=ids.device)

        ids, inputs = upload([sequence.prompt.ids], model.device), dict(sequence.prompt.inputs)
        if "input_features" in inputs:
            inputs["decoder_input_ids"] = ids
        else:
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if sequence.sampling.prompt_logprobs is not None:
            logits = model(**inputs, use_cache=False).logits[0]
            sequence.scores = sampler.score(logits, [(sequence, token) for token in sequence.prompt.ids[1:]])
        # Whisper's own `generate` would choose the language and the windows again.
        generate = transformers.GenerationMixin.generate if "input_features" in inputs else type(model).generate
        generate(
            model,
            **inputs,
            max_new_tokens=sequence.sampling.max_tokens,
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([stop]),
        )
        if not sequence.done:
            raise RuntimeError("generate() stopped before the sequence ended")
