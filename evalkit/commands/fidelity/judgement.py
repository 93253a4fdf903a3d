"""Is a candidate still the same model as a reference? docs/fidelity.md gives the method."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import msgspec
import numpy as np

from ...analysis import intervals
from ...analysis.run import JsonStruct
from ...plugin import Logprob
from ...store.rows import RunRow
from . import divergence

_RESAMPLES, _WORST, _CONTEXT, _ALTERNATIVES = 2000, 3, 60, 3
_NEAR_TIE = 0.25  # between two log probabilities; rounding can reverse so small a lead
_MOST_UNEXPLAINED = 0.1  # some servers do not list the end token, at which two sound replies may part
_MOST_UNCOVERED = 0.1
TOO_FEW_POSITIONS = (
    "too few usable positions: the log probabilities cover only part of the replies. Some servers leave them out for "
    "drafted tokens or for reasoning, so turn those off; or compare accuracy with `evalkit eval`."
)


class Greedy(NamedTuple):
    """A server's reply to one prompt."""

    prompt: str
    prompt_tokens: int | None  # by the server's own count
    text: str
    positions: Sequence[Logprob]
    completion_tokens: int | None = None  # by the server's own count

    @property
    def token_ids(self) -> list[int] | None:
        """None unless every token has one. llama.cpp lists a character of several tokens once, with its last id."""
        ids = [position.id for position in self.positions if position.id is not None]
        return ids if len(ids) == len(self.positions) == self.completion_tokens else None


class Kl(JsonStruct, frozen=True):
    """In nats for each position, with its 95% interval. It is a lower bound."""

    mean: float
    low: float | None
    high: float | None


class Divergence(JsonStruct, frozen=True):
    prompt_id: str
    prompt: str
    position: int
    before: str  # the end of the reference's reply so far
    kl: float
    reference: list[tuple[str, float]]  # the likeliest tokens, with their probabilities
    candidate: list[tuple[str, float]]


class Fidelity(JsonStruct, frozen=True, kw_only=True):
    verdict: str  # pass, fail or inconclusive
    message: str
    kl: Kl | None
    max_kl: float
    top1_agreement: float | None
    positions: int
    prompts: int  # that were compared
    identical: int  # of those, the replies
    scored: int  # of the others, those where the candidate scored the reference's reply to its end
    unanswered: int  # prompts that only the reference answered
    skipped: int = 0  # prompts that both answered, but without a position that can be compared
    unexplained: int  # replies that part where the log probabilities show no reason to
    prompt_token_mismatches: int
    concurrency: int | None
    reference_run: int
    candidate_run: int
    reference_server: str = ""  # its model and its URL
    candidate_server: str = ""
    worst: list[Divergence]
    levels: "list[Fidelity]" = []  # with several loads, each of them; the fields above are then the worst one's


class _Position(NamedTuple):
    place: int
    reference: Logprob
    candidate: Logprob
    agrees: bool


def server_of(run: RunRow) -> str:
    return f"{run.model} at {run.url}"


def shared_length(reference: Greedy, candidate: Greedy) -> int:
    """How many tokens open both replies."""
    for place, (one, other) in enumerate(zip(reference.positions, candidate.positions, strict=False)):
        same = divergence.same_token(one, other)
        if same is False or (same is None and reference.text != candidate.text):
            return place
    return min(len(reference.positions), len(candidate.positions))


def scored_length(reference: Greedy, scored: Sequence[Logprob]) -> int:
    """How far a scored prompt's ending really is the reference's reply."""
    pairs = enumerate(zip(reference.positions, scored, strict=False))
    length = min(len(reference.positions), len(scored))
    return next((place for place, (one, other) in pairs if divergence.same_token(one, other) is False), length)


def _positions(reference: Greedy, candidate: Greedy, scored: Sequence[Logprob]) -> Iterator[_Position]:
    """Those at which both had the same text before them. The generated ones go first, since load affects those."""
    shared = shared_length(reference, candidate)
    generated = min(shared + 1, len(candidate.positions))
    for place, one in enumerate(reference.positions[: max(generated, scored_length(reference, scored))]):
        other = candidate.positions[place] if place < generated else scored[place]
        if not (divergence.is_sound(one) and divergence.is_sound(other)):
            continue
        if place < generated:
            yield _Position(place, one, other, place < shared or divergence.same_token(one, other) is None)
        else:  # a scored token is listed however unlikely it is, and the two kinds of position must be measured alike
            top = sorted(other.top, key=lambda entry: -entry[1])[: len(one.top)]
            yield _Position(place, one, other._replace(top=top), other.logprob >= top[0][1])


def _is_covered(reply: Greedy) -> bool:
    return 2 * sum(len(own.token) or 1 for own in reply.positions if len(own.top) > 1) >= len(reply.text)


def has_too_few_positions(replies: Collection[Greedy]) -> bool:
    """Return whether a side's usable log probabilities cover too little of its replies to speak for the model."""
    soundness = [divergence.is_sound(position) for reply in replies for position in reply.positions]
    uncovered = sum(not _is_covered(reply) for reply in replies)
    return uncovered > _MOST_UNCOVERED * len(replies) or 2 * sum(soundness) < len(soundness)


def _is_explained(reference: Greedy, candidate: Greedy) -> bool:
    """A KL of the positions that agree says nothing of a reply that turns to rubbish, or just stops."""
    if reference.text.strip() == candidate.text.strip():
        return True
    place = shared_length(reference, candidate)
    if place >= min(len(reference.positions), len(candidate.positions)):
        return False
    one, other = reference.positions[place], candidate.positions[place]
    # Greedy decoding cannot pass over the reference's token for a much less likely one.
    return len(other.top) > 1 and dict(other.top).get(one.token, -math.inf) - other.logprob < _NEAR_TIE


def _mean_and_interval(sums: np.ndarray, counts: np.ndarray) -> Kl:
    """Prompts are resampled, since the positions of one reply are alike."""
    mean, size = float(sums.sum() / counts.sum()), len(sums)
    if size < 2:
        return Kl(mean, None, None)
    draws = np.random.default_rng(0).multinomial(size, [1 / size] * size, _RESAMPLES)
    low, high = np.percentile(draws @ sums / (draws @ counts), [2.5, 97.5]).tolist()
    # Resampling a few prompts gives too narrow an interval.
    wider = intervals.t_quantile(0.975, size - 1) / NormalDist().inv_cdf(0.975) * math.sqrt(size / (size - 1))
    return Kl(mean, max(0.0, mean - (mean - low) * wider), mean + max(0.0, high - mean) * wider)


def _divergence(key: str, reference: Greedy, position: _Position, kl: float) -> Divergence:
    def likeliest(own: Logprob) -> list[tuple[str, float]]:
        ranked = sorted(own.top, key=lambda entry: -entry[1])[:_ALTERNATIVES]
        return [(token, math.exp(min(0.0, logprob))) for token, logprob in ranked]

    before = "".join(own.token for own in reference.positions[: position.place])[-_CONTEXT:]
    tops = likeliest(position.reference), likeliest(position.candidate)
    return Divergence(key, reference.prompt[:200], position.place, before, kl, *tops)


def fidelity(
    reference: Mapping[str, Greedy],
    candidate: Mapping[str, Greedy],
    scored: Mapping[str, Sequence[Logprob]],
    max_kl: float,
    runs: tuple[int, int],
    concurrency: int | None,
) -> Fidelity:
    """Each mapping is by a prompt's id. `scored` has the candidate's log probabilities for the reference's replies."""
    sums, counts, worst, agreeing, identical, whole, mismatches = [], [], [], 0, 0, 0, []
    for key, one in reference.items():
        if (other := candidate.get(key)) is None:
            continue
        if one.prompt_tokens and other.prompt_tokens and one.prompt_tokens != other.prompt_tokens:
            mismatches.append((one.prompt_tokens, other.prompt_tokens))
        if not (positions := list(_positions(one, other, scored.get(key, ())))):
            continue
        kls = [divergence.kl(position.reference, position.candidate) for position in positions]
        sums.append(math.fsum(kls))
        counts.append(len(kls))
        agreeing += sum(position.agrees for position in positions)
        identical += one.text == other.text
        whole += one.text != other.text and scored_length(one, scored.get(key, ())) >= max(1, len(one.positions) - 1)
        worst.append(_divergence(key, one, positions[kls.index(max(kls))], max(kls)))
    pairs = [(one, candidate[key]) for key, one in reference.items() if key in candidate]
    found = Fidelity(
        verdict="fail",
        message="",
        kl=_mean_and_interval(np.array(sums), np.array(counts)) if sums else None,
        max_kl=max_kl,
        top1_agreement=agreeing / sum(counts) if counts else None,
        positions=sum(counts),
        prompts=len(sums),
        identical=identical,
        scored=whole,
        unanswered=len(reference.keys() - candidate.keys()),
        skipped=len(pairs) - len(sums),
        unexplained=sum(all(map(_is_covered, pair)) and not _is_explained(*pair) for pair in pairs),
        prompt_token_mismatches=len(mismatches),
        concurrency=concurrency,
        reference_run=runs[0],
        candidate_run=runs[1],
        worst=sorted((own for own in worst if own.kl > 1e-6), key=lambda own: -own.kl)[:_WORST],
    )
    sides = {"reference": reference.values(), "candidate": candidate.values()}
    verdict, message = _verdict(found, mismatches, [name for name in sides if has_too_few_positions(sides[name])])
    return msgspec.structs.replace(found, verdict=verdict, message=message)


def kl_text(kl: float) -> str:
    """Anything smaller is rounding."""
    return f"{kl:.2g}" if kl >= 1e-4 or not kl else "<0.0001"


def _verdict(found: Fidelity, mismatches: Sequence[tuple[int, int]], thin_sides: Sequence[str]) -> tuple[str, str]:
    kl, limit = found.kl, f"--max-kl is {found.max_kl:g}"
    if mismatches:
        return "fail", (
            f"FAIL: the chat template or the tokenizer has changed. The two count {len(mismatches)} prompts "
            f"differently, such as {mismatches[0][0]:,} against {mismatches[0][1]:,} tokens, "
            "so the KL is not that of the model alone."
        )
    if found.unanswered:
        return "fail", f"FAIL: the candidate gave no scored reply to {found.unanswered} of the prompts. See its run."
    if found.unexplained > _MOST_UNEXPLAINED * max(1, found.prompts):
        return "fail", (
            f"FAIL: the log probabilities do not account for {found.unexplained} of the replies. The candidate stops "
            "early, or does not decode greedily. Export the requests to see."
        )
    if thin_sides:
        return "inconclusive", f"Inconclusive: the {' and the '.join(thin_sides)} gave {TOO_FEW_POSITIONS}"
    if kl is None or kl.low is None or kl.high is None:
        return "inconclusive", "Inconclusive: an interval needs two prompts that can be compared. Raise --number."
    if found.skipped > found.prompts:
        return "inconclusive", (
            f"Inconclusive: too few positions are usable, as {found.skipped} prompts have none that can be compared."
        )
    measured = f"KL is {kl_text(kl.mean)} ({kl_text(kl.low)} to {kl_text(kl.high)})"
    if kl.high <= found.max_kl:
        return "pass", f"Pass: {measured}, and {limit}."
    if kl.low > found.max_kl:
        return "fail", f"FAIL: it is not the same model. {measured}, and {limit}."
    return "inconclusive", (
        f"Inconclusive: {measured}, and {limit}. More prompts narrow the interval: record the reference with a "
        "--dataset-path and a larger --number."
    )


def worst_of(levels: Sequence[Fidelity]) -> Fidelity:
    order = ("pass", "inconclusive", "fail")
    worst = max(levels, key=lambda level: (order.index(level.verdict), level.kl.mean if level.kl else math.inf))
    return msgspec.structs.replace(worst, levels=list(levels)) if len(levels) > 1 else worst
