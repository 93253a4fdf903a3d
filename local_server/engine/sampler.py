"""Picks the next token of a whole batch on the device. `sample` queues that work, and never waits for it."""

import math
from array import array
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Many
from functools import cache

import numpy as np
import torch

from ..generation import Logprob
from .sequence import Sequence
from .transfers import to_device, upload

_GREEDY_BELOW = 1e-5
_SUPPRESSED = -1e30  # worse than any real logit, but still better than a masked one
_BELOW_ONE = 1 - 2**-24  # in float32
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_SCORED_AT_ONCE = 256  # each row takes a whole vocabulary in float32
_NOT_FINITE = "the model's logits are not finite; try --dtype float32"


def _places(logits: torch.Tensor, tokens: Mapping[int, Collection[int]]) -> torch.Tensor:
    """Return where some tokens of some rows lie in the flattened logits."""
    ids = array("q")
    for row_tokens in tokens.values():
        ids.extend(row_tokens)
    rows = np.repeat(list(tokens), [len(row_tokens) for row_tokens in tokens.values()])
    return upload(rows * logits.shape[1] + ids, logits.device)


def _bias(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    if biases := {row: s.sampling.logit_bias for row, s in enumerate(batch) if s.sampling.logit_bias}:
        amounts = upload([amount for bias in biases.values() for amount in bias.values()], logits.device, np.float32)
        logits.view(-1).index_add_(0, _places(logits, biases), amounts)


def _penalize(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    """Apply the penalties. A token has a place for each time that it came, and each is assigned the same value."""
    flat, size = logits.view(-1), logits.shape[1]
    if seen := {row: s.ids for row, s in enumerate(batch) if s.sampling.repetition_penalty != 1}:
        places = _places(logits, seen)
        factors = upload([s.sampling.repetition_penalty for s in batch], logits.device, np.float32)[places // size]
        before = flat[places]
        flat[places] = torch.where(before > 0, before / factors, before * factors)
    if outputs := {
        row: s.ids[s.prompt_length :]
        for row, s in enumerate(batch)
        if s.sampling.frequency_penalty or s.sampling.presence_penalty
    }:
        places = _places(logits, outputs)
        costs = [(s.sampling.presence_penalty, s.sampling.frequency_penalty) for s in batch]
        once, each_time = upload(costs, logits.device, np.float32)[places // size].unbind(1)
        flat[places] = flat[places] - once
        flat.index_add_(0, places, each_time, alpha=-1)


def _keep_only(logits: torch.Tensor, rows: list[int], allowed: torch.Tensor) -> None:
    index = upload(rows, logits.device)
    logits[index] = logits[index].masked_fill(allowed == 0, -torch.inf)


def _constrain(logits: torch.Tensor, batch: Many[Sequence]) -> None:
    size, device = logits.shape[1], logits.device
    if suppressed := {row: tokens for row, sequence in enumerate(batch) if (tokens := sequence.suppressed)}:
        logits.view(-1).index_fill_(0, _places(logits, suppressed), _SUPPRESSED)
    if grammars := {row: s.grammar for row, s in enumerate(batch) if s.grammar and not s.done}:
        masks = bytearray().join(grammar.allowed()[:size] for grammar in grammars.values())
        _keep_only(logits, list(grammars), to_device(torch.frombuffer(masks, dtype=torch.uint8).view(-1, size), device))
    if limited := {row: s for row, s in enumerate(batch) if s.sampling.allowed_token_ids}:
        for sequence in limited.values():
            if sequence.allowed is None:
                ids = upload(sequence.sampling.allowed_token_ids, device)
                sequence.allowed = torch.zeros(size, dtype=torch.bool, device=device).index_fill_(0, ids, True)
        _keep_only(logits, list(limited), torch.stack([sequence.allowed for sequence in limited.values()]))


@cache
def _token_keys(size: int, device: torch.device) -> torch.Tensor:
    """Return a random odd number of 64 bits for each token, the same on every device."""
    return upload(np.random.PCG64(0).random_raw(size).view(np.int64) | 1, device)


def _draw(logits: torch.Tensor, batch: Many[Sequence], by_rank: bool) -> torch.Tensor:
    """Draw a token for each row. Sorting costs far more than the rest, so only top_k and top_p go `by_rank`.

    Each token waits an exponential time at the rate of its weight, and the first wins. Rounding then changes a seeded
    draw only at a near tie, whereas it would move a draw from a running sum to any neighbouring token.
    """
    size, device = logits.shape[1], logits.device
    settings = [
        (s.sampling.temperature, s.sampling.top_p, min(s.sampling.top_k, size), s.sampling.min_p) for s in batch
    ]
    temperature, top_p, top_k, min_p = upload(settings, device, np.float32)[:, :, None].unbind(1)
    keys = _token_keys(size, device)
    if by_rank:
        logits, ids = logits.sort(dim=1, descending=True, stable=True)
        keys = keys[ids]
    weights = (logits - logits.amax(1, keepdim=True)).div_(temperature).exp_()
    weights.masked_fill_(weights < min_p, 0)
    if by_rank:
        rank = torch.arange(size, device=device)
        weights.masked_fill_((rank >= top_k) & (top_k > 0), 0)
        totals = weights.cumsum(1)
        weights.masked_fill_((totals - weights >= top_p * totals[:, -1:]) & (top_p < 1) & (rank > 0), 0)
    # The product of two random odd numbers wraps around to a uniform one, which is never zero.
    hashed = keys * upload([s.draw_key for s in batch], device)[:, None]
    negative_waits = hashed.float().abs_().mul_(-_BELOW_ONE / 2**63).log1p_()
    drawn = weights.div_(negative_waits).argmin(1, keepdim=True)
    return (ids.gather(1, drawn) if by_rank else drawn)[:, 0]


def sample(raw: torch.Tensor, batch: Many[Sequence]) -> torch.Tensor:
    """Return a row for each sequence: the token, whether its logits were numbers, and any log probabilities."""
    raw = raw.float()
    logits = raw.clamp(min=_SUPPRESSED / 1e3).contiguous()
    _bias(logits, batch)
    _penalize(logits, batch)
    _constrain(logits, batch)
    best, picked = logits.max(1)
    drawing: dict[bool, list[int]] = {}
    for row, sequence in enumerate(batch):
        if (sampling := sequence.sampling).temperature >= _GREEDY_BELOW:
            drawing.setdefault(sampling.top_k > 0 or sampling.top_p < 1, []).append(row)
    for by_rank, rows in drawing.items():
        index = upload(rows, logits.device)
        picked[index] = _draw(logits[index], [batch[row] for row in rows], by_rank)
    columns = [picked[:, None].float(), best.isfinite()[:, None].float()]  # float32 holds any id exactly
    if wanted := [s.sampling.top_logprobs for s in batch if s.sampling.top_logprobs is not None]:
        logprobs = raw.log_softmax(1).clamp(min=_LEAST_LOGPROB)  # the model's own, before any setting
        columns += _logprob_columns(logprobs, picked, max(wanted))
    return torch.cat(columns, 1)


def tokens(samples: torch.Tensor) -> torch.Tensor:
    """Return the token of each row of `sample`, on the device."""
    return samples[:, 0].long()


def chosen(row: list[float], sequence: Sequence) -> tuple[int, Logprob | None]:
    """Return the token in a row of `sample`, and its log probability if the sequence asked for that."""
    token, count = int(row[0]), sequence.sampling.top_logprobs
    if not row[1]:
        raise FloatingPointError(_NOT_FINITE)
    return token, None if count is None else _logprob(token, row[2:], count)


def _logprob_columns(logprobs: torch.Tensor, picked: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Return the token's log probability and its rank, and then the id and log probability of each of the likeliest."""
    picked_logprobs = logprobs.gather(1, picked[:, None])
    rank = (logprobs > picked_logprobs).sum(1, keepdim=True, dtype=torch.float32) + 1
    values, ids = logprobs.topk(min(count, logprobs.shape[1]), 1)
    return [picked_logprobs, rank, torch.stack([ids.float(), values], 2).flatten(1)]


def _logprob(token: int, columns: list[float], count: int) -> Logprob:
    logprob, rank, *rest = columns
    top = [(int(other), value) for other, value in zip(rest[::2], rest[1::2], strict=True)]
    return Logprob(token, logprob, top[:count], rank=int(rank))


def score(logits: torch.Tensor, scored: Many[tuple[Sequence, int]]) -> list[Logprob]:
    """Return how likely each row of logits makes the token that follows it in a prompt. This waits for the device."""
    scores = []
    for at in range(0, len(scored), _SCORED_AT_ONCE):
        ids = [token for _, token in scored[at : at + _SCORED_AT_ONCE]]
        counts = [sequence.sampling.prompt_logprobs or 0 for sequence, _ in scored[at : at + _SCORED_AT_ONCE]]
        logprobs = logits[at : at + len(ids)].float().log_softmax(1).clamp(min=_LEAST_LOGPROB)
        rows = torch.cat(_logprob_columns(logprobs, upload(ids, logits.device), max(counts)), 1).tolist()
        scores += [_logprob(token, row, count) for token, row, count in zip(ids, rows, counts, strict=True)]
    if any(math.isnan(item.logprob) for item in scores):
        raise FloatingPointError(_NOT_FINITE)
    return scores
