"""Picks the next token of a whole batch on the device. That waits for the device only once, in `choose`."""

import math
from collections.abc import Sequence as Many
from typing import Any

import torch

from ..generation import Logprob
from .sequence import Sequence

_GREEDY_BELOW = 1e-5
_SUPPRESSED = -1e30  # worse than any real logit, but still better than a masked one
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_SCORED_AT_ONCE = 256  # each row takes a whole vocabulary in float32
_NOT_FINITE = "the model's logits are not finite; try --dtype float32"


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """A blocking copy to CUDA would wait for all the work before it."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def _penalize(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    places, terms = [], []
    for row, sequence in enumerate(batch):
        given, counts = sequence.sampling, sequence.output_counts
        if given.repetition_penalty != 1 or given.frequency_penalty or given.presence_penalty:
            for token in set(sequence.ids) if given.repetition_penalty != 1 else counts:
                cost = given.frequency_penalty * counts[token] + (given.presence_penalty if token in counts else 0.0)
                places.append((row, token))
                terms.append((given.repetition_penalty, cost))
    if places:
        rows, tokens = upload(places, logits.device).unbind(1)
        factor, costs = upload(terms, logits.device, torch.float32).unbind(1)
        seen = logits[rows, tokens]
        logits[rows, tokens] = torch.where(seen > 0, seen / factor, seen * factor) - costs


def _bias(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    for row, sequence in enumerate(batch):
        if biases := sequence.sampling.logit_bias:
            amounts = upload(list(biases.values()), logits.device, torch.float32)
            logits[row].index_add_(0, upload(list(biases), logits.device), amounts)


def _constrain(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    for row, sequence in enumerate(batch):
        if suppressed := sequence.suppressed:
            logits[row].index_fill_(0, upload(list(suppressed), logits.device), _SUPPRESSED)
        if sequence.grammar:
            allowed = torch.frombuffer(sequence.grammar.allowed(), dtype=torch.uint8, count=logits.shape[1])
            logits[row].masked_fill_(allowed.to(logits.device, non_blocking=logits.is_cuda) == 0, -torch.inf)
        if ids := sequence.sampling.allowed_token_ids:
            if sequence.allowed is None:
                nothing = torch.zeros_like(logits[row], dtype=torch.bool)
                sequence.allowed = nothing.index_fill_(0, upload(ids, logits.device), True)
            logits[row].masked_fill_(~sequence.allowed, -torch.inf)


def _draw(logits: torch.Tensor, batch: Many[Sequence]) -> torch.Tensor:
    size = logits.shape[1]
    settings = [
        (s.sampling.temperature, s.sampling.top_p, min(s.sampling.top_k, size), s.sampling.min_p, s.uniform_draw)
        for s in batch
    ]
    temperature, top_p, top_k, min_p, uniform = upload(settings, logits.device, torch.float32)[:, :, None].unbind(1)
    ordered, tokens = logits.sort(dim=1, descending=True, stable=True)
    rank = torch.arange(size, device=logits.device)
    scaled = (ordered - ordered[:, :1]) / temperature
    dropped = ((rank >= top_k) & (top_k > 0)) | (scaled < min_p.log())
    probabilities = scaled.masked_fill(dropped, -torch.inf).softmax(1)
    probabilities = probabilities.masked_fill(
        (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1) & (rank > 0), 0
    )
    totals = probabilities.cumsum(1)
    drawn = (totals <= uniform * totals[:, -1:]).sum(1, keepdim=True)
    last_possible = ((probabilities > 0).sum(1, keepdim=True) - 1).clamp(min=0)
    return tokens.gather(1, torch.minimum(drawn, last_possible))[:, 0]


def sample(raw: torch.Tensor, batch: Many[Sequence]) -> torch.Tensor:
    """A row for each sequence: the token, whether its logits were numbers, and any log probabilities."""
    raw = raw.float()
    logits = raw.clamp(min=_SUPPRESSED / 1e3)
    _bias(logits, batch)
    _penalize(logits, batch)
    _constrain(logits, batch)
    best, tokens = logits.max(1)
    if drawing := [row for row, sequence in enumerate(batch) if sequence.sampling.temperature >= _GREEDY_BELOW]:
        rows = upload(drawing, logits.device)
        tokens[rows] = _draw(logits[rows], [batch[row] for row in drawing])
    columns = [tokens[:, None].float(), best.isfinite()[:, None].float()]  # float32 holds any id exactly
    if wanted := [s.sampling.top_logprobs for s in batch if s.sampling.top_logprobs is not None]:
        logprobs = raw.log_softmax(1).clamp(min=_LEAST_LOGPROB)  # the model's own, before any setting
        columns += _logprob_columns(logprobs, tokens, max(wanted))
    return torch.cat(columns, 1)


def _logprob_columns(logprobs: torch.Tensor, tokens: torch.Tensor, count: int) -> list[torch.Tensor]:
    """The token's log probability and its rank, and then the id and log probability of each of the likeliest."""
    own = logprobs.gather(1, tokens[:, None])
    rank = (logprobs > own).sum(1, keepdim=True, dtype=torch.float32) + 1
    values, ids = logprobs.topk(min(count, logprobs.shape[1]), 1)
    return [own, rank, torch.stack([ids.float(), values], 2).flatten(1)]


def _logprob(token: int, columns: list[float], count: int) -> Logprob:
    own, rank, *rest = columns
    top = [(int(other), value) for other, value in zip(rest[::2], rest[1::2], strict=True)]
    return Logprob(token, own, top[:count], rank=int(rank))


def choose(logits: torch.Tensor, batch: Many[Sequence]) -> list[tuple[int, Logprob | None]]:
    chosen = []
    for sequence, (token, is_finite, *rest) in zip(batch, sample(logits, batch).tolist(), strict=True):
        if not is_finite:
            raise FloatingPointError(_NOT_FINITE)
        count = sequence.sampling.top_logprobs
        chosen.append((int(token), None if count is None else _logprob(int(token), rest, count)))
    return chosen


def score(logits: torch.Tensor, scored: Many[tuple[Sequence, int]]) -> list[Logprob]:
    """How likely each row of logits makes the token that follows it in a prompt."""
    scores = []
    for at in range(0, len(scored), _SCORED_AT_ONCE):
        tokens = [token for _, token in scored[at : at + _SCORED_AT_ONCE]]
        counts = [sequence.sampling.prompt_logprobs or 0 for sequence, _ in scored[at : at + _SCORED_AT_ONCE]]
        logprobs = logits[at : at + len(tokens)].float().log_softmax(1).clamp(min=_LEAST_LOGPROB)
        rows = torch.cat(_logprob_columns(logprobs, upload(tokens, logits.device), max(counts)), 1).tolist()
        scores += [_logprob(token, row, count) for token, row, count in zip(tokens, rows, counts, strict=True)]
    if any(math.isnan(item.logprob) for item in scores):
        raise FloatingPointError(_NOT_FINITE)
    return scores
