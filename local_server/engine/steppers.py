"""What runs the scheduler's steps: continuous batching, or `generate()` for models that cannot be batched."""

from collections.abc import Sequence as Many
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers

from . import sampler
from .attention import Span
from .paged_model import PagedModel
from .sequence import Sequence
from .transfers import Download, upload

if TYPE_CHECKING:
    from .cuda.graphs import StepGraphs

Work = tuple[Sequence, int]  # a sequence, and how many more of its tokens a step computes
_KEPT = ("decoder_start_token_id", "bos_token_id", "suppress_tokens", "begin_suppress_tokens")


class _Inputs:
    """What a forward pass takes, and whose logits it gives."""

    def __init__(self, batch: Many[Work]) -> None:
        self.spans: list[Span] = []
        self.ids: list[int] = []
        self.unread: dict[Sequence, int] = {}  # those whose token is still on the device, with its place in `ids`
        self.embedded: list[tuple[int, torch.Tensor]] = []
        self.ready: list[Sequence] = []  # those that get their next token
        self.ready_places: list[int] = []
        self.scored: list[tuple[Sequence, int]] = []  # the tokens of prompts that are scored
        self.scored_places: list[int] = []
        for sequence, size in batch:
            start, at = sequence.launched, len(self.ids)
            self.spans.append(Span(sequence.blocks, start, size))
            if start == len(sequence.ids):
                self.unread[sequence] = at
                self.ids.append(0)
            else:
                self.ids += sequence.ids[start : start + size]
            if start + size >= len(sequence.ids):
                self.ready.append(sequence)
                self.ready_places.append(at + size - 1)
            if start < sequence.prompt_length:
                self._add_prompt_chunk(sequence, start, start + size, at)

    def _add_prompt_chunk(self, sequence: Sequence, start: int, end: int, at: int) -> None:
        if sequence.prompt.embeddings is not None:
            self.embedded.append((at, sequence.prompt.embeddings[start:end]))
        for position in sequence.unscored(end):
            self.scored.append((sequence, sequence.ids[position + 1]))
            self.scored_places.append(at + position - start)


class _Launched(NamedTuple):
    """A step whose results have not been read."""

    batch: Many[Work]
    ready: list[Sequence]
    samples: torch.Tensor  # on the device, a row for each that is ready
    download: Download


class Batcher:
    """Runs a step as one forward pass, for every running sequence and a chunk of new prompts.

    The device need not wait for the host. A forward pass is queued while the step before it still runs, and takes
    that step's tokens on the device. The host then reads those tokens and sends them out, and only after that queues
    the sampling, which may depend on them through a penalty or a grammar.
    """

    def __init__(self, model: PagedModel, graphs: "StepGraphs | None") -> None:
        self._model, self._graphs = model, graphs
        self._launched: _Launched | None = None

    @property
    def launches_first(self) -> bool:
        """Whether the next step starts before the last one's tokens are sent out.

        A step that has ended, as each has on a CPU, does not hold its tokens back, unless the next is only a graph
        to replay. That takes less time than sending them, in which the device would otherwise stand idle.
        """
        return self._launched is not None and (self._graphs is not None or not self._launched.download.has_arrived)

    def launch(self, batch: Many[Work]) -> None:
        """Start a step, and finish the one before it. If this raises an error, the step can be tried again."""
        batch = sorted(batch, key=lambda work: (work[1] > 1, -work[0].launched))
        inputs = _Inputs(batch)
        logits = self._forward(inputs)
        self.finish()
        ready, scored = inputs.ready, inputs.scored
        # Without a token to sample, one logit is read, to learn when the step has ended.
        samples = sampler.sample(logits[: len(ready)], ready) if ready else logits[:1, :1].clone()
        download = Download(samples)
        for (sequence, _), score in zip(scored, sampler.score(logits[len(ready) :], scored), strict=True):
            sequence.scores.append(score)
        for sequence, size in batch:
            sequence.launched += size
        self._launched = _Launched(batch, ready, samples, download)

    def finish(self) -> None:
        """Wait for the step that was launched, and give its tokens to their sequences."""
        step, self._launched = self._launched, None
        if step is None:
            return
        try:
            rows = step.download.read()
        except Exception as error:
            for sequence, _ in step.batch:
                sequence.abort(error)
            return
        for sequence, size in step.batch:
            if not sequence.done:  # one that stopped in the step before ran this one for nothing
                sequence.computed += size
        for sequence, row in zip(step.ready, rows, strict=False):
            try:
                if not sequence.done:
                    sequence.accept(*sampler.chosen(row, sequence))
            except Exception as error:
                sequence.abort(error)

    def _forward(self, inputs: _Inputs) -> torch.Tensor:
        device = self._model.device
        ids, wanted = upload(inputs.ids, device), inputs.ready_places + inputs.scored_places or [0]
        if inputs.unread:
            assert self._launched
            rows = {sequence: row for row, sequence in enumerate(self._launched.ready)}
            places, sources = upload([list(inputs.unread.values()), [rows[each] for each in inputs.unread]], device)
            ids[places] = sampler.tokens(self._launched.samples)[sources]
        logits = self._graphs.replay(inputs.spans, ids, wanted) if self._graphs and not inputs.embedded else None
        return self._model.forward(inputs.spans, ids, wanted, inputs.embedded) if logits is None else logits


class OneAtATime:
    """Generates a whole reply in one step, through transformers' `generate()` with our sampler."""

    launches_first = False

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
