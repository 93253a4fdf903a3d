"""Continuous batching: one forward pass a step, for every running sequence and a chunk of new prompts."""

from collections.abc import Sequence as Many

from . import sampler
from .attention import Span
from .graphs import DecodeGraphs
from .paged_model import PagedModel
from .scheduler import Work


class Batcher:
    def __init__(self, model: PagedModel, graphs: DecodeGraphs | None) -> None:
        self._model, self._graphs = model, graphs

    def step(self, batch: Many[Work]) -> None:
        """Nothing changes unless the whole step succeeds, so it can be tried again."""
        batch = sorted(batch, key=lambda work: (work.size > 1, -work.sequence.computed))
        spans, embedded = [], []
        ids: list[int] = []
        ready, last_places = [], []  # the sequences that get their next token, and where its logits are
        scored, scored_places = [], []  # likewise for each token of a prompt that is scored
        for sequence, size in batch:
            span, at = Span(sequence.blocks, sequence.computed, size), len(ids)
            spans.append(span)
            ids += sequence.ids[span.start : span.end]
            if sequence.prompt.embeddings is not None and span.start < len(sequence.prompt.ids):
                embedded.append((at, sequence.prompt.embeddings[span.start : span.end]))
            if span.end == len(sequence.ids):
                ready.append(sequence)
                last_places.append(len(ids) - 1)
            for position in sequence.unscored(span.end):
                scored.append((sequence, sequence.ids[position + 1]))
                scored_places.append(at + position - span.start)

        wanted = last_places + scored_places
        if self._graphs and len(ready) == len(ids) and not embedded and self._graphs.fits(spans):
            logits = self._graphs.replay(spans, ids)
        else:
            logits = self._model.forward(spans, ids, wanted or [0], embedded)
        chosen = sampler.choose(logits[: len(ready)], ready) if ready else []
        scores = sampler.score(logits[len(ready) :], scored) if scored else []

        for sequence, size in batch:
            sequence.computed += size
        for (sequence, _), score in zip(scored, scores, strict=True):
            sequence.scores.append(score)
        for sequence, (token, logprob) in zip(ready, chosen, strict=True):
            sequence.accept(token, logprob)
