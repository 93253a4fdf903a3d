"""The causes of one kind of wait, added up over a run's stretches."""

import numpy as np

from ..causes import CAUSES, SlowWaits
from ..rows import Mask
from ..values import Floats, weighted_quantile
from .gaps import BATCH, OTHER_PREFILL, PREFILL, UNEXPLAINED
from .slow import MATTERS
from .streams import Indices
from .stretches import Stretch

_EXAMPLES = 100  # of each stretch's slow waits, for what is typical of them


class Tally:
    """The seconds of the slow waits by cause, with what is needed to say what is typical of them."""

    def __init__(self) -> None:
        self.seconds, self._led = np.zeros(len(CAUSES)), np.zeros(len(CAUSES))
        self._count = self._in_further_steps = 0.0
        self._samples: list[Floats] = []  # of all the waits: each one's causes, and its weight
        self._examples: list[Floats] = []  # of the slow: a weight, the streams, its own prompt, and the one in its way

    def _add(self, stretch: Stretch, slow: Floats, owners: Indices, ends: Floats, sample: Floats) -> None:
        streams, weight = stretch.streams, stretch.weight
        self.seconds += weight * slow.sum(axis=1)
        self._count += weight * len(owners)
        self._led += weight * (slow >= MATTERS * slow.sum(axis=0)).sum(axis=1)
        self._samples.append(np.vstack([sample, np.full(sample.shape[1], weight)]))
        some = slice(None, None, every := 1 + len(owners) // _EXAMPLES)
        slow, owners, ends = slow[:, some], owners[some], ends[some]
        facts = [stretch.engine.occupancy.at(ends - streams.spread)[0], streams.uncached[owners]]
        others = stretch.engine.in_the_way(owners, ends - slow.sum(axis=0), ends)
        facts.append(np.where(others < 0, 0, streams.uncached[others]))
        self._examples.append(np.vstack([slow * weight * every, *facts]))

    def add_ttfts(self, stretch: Stretch, chosen: Indices, from_due: Mask, sample: Indices) -> None:
        """Add a stretch's slow TTFTs, and a sample of all."""
        causes = stretch.ttft_causes(from_due)[:, chosen]
        self._in_further_steps += stretch.weight * float(stretch.first_tokens.in_further_steps[chosen].sum())
        self._add(stretch, causes, chosen, stretch.streams.first[chosen], stretch.first_tokens.causes[:, sample])

    def add_gaps(self, stretch: Stretch, chosen: Indices, sample: Indices) -> None:
        """Add a stretch's slow gaps, and a sample of all."""
        divide, owners = stretch.engine.divide, stretch.streams.owners[chosen].astype(np.intp)
        self._add(stretch, divide(chosen), owners, stretch.streams.gap_ends[chosen], divide(sample))

    def prompt_tokens(self, cause: int) -> int | None:
        """Return the typical length of the prompts behind a cause, if prompts are that cause."""
        *slow, _, its_prompt, other_prompt = np.hstack(self._examples)
        prompts = {PREFILL: its_prompt, OTHER_PREFILL: other_prompt}.get(cause)
        tokens = 0 if prompts is None else round(weighted_quantile(prompts, slow[cause], 0.5))
        return tokens if tokens > 1 else None  # 1 stands for a length that is not known

    def fractions(self) -> dict[str, float]:
        total = self.seconds.sum()
        return dict(zip(CAUSES, (self.seconds / total).round(4).tolist(), strict=True)) if total > 0 else {}

    def first_cause(self, count: int, limit: float) -> int:
        """Return the cause that made `count` waits slow: that with the most time, unless that is ordinary steps.

        Every wait has those, so they are the cause only if little else is, or they alone are beyond the `limit`.
        """
        others = np.where(np.arange(len(CAUSES)) == BATCH, 0, self.seconds)
        is_other = others.max() >= MATTERS * self.seconds.sum() and self.seconds[BATCH] <= count * limit
        return int((others if is_other else self.seconds).argmax())

    def slow_waits(self, count: int, total: int, seconds: float, slos: list[str], limit: float) -> SlowWaits:
        cause = self.first_cause(count, limit)
        if not self._count:
            return SlowWaits(count, total, slos, seconds / count, CAUSES[cause], count)
        *causes, weights = np.hstack(self._samples)
        *slow, streaming, _, _ = np.hstack(self._examples)
        is_avoidable = cause not in (PREFILL, BATCH, UNEXPLAINED) and len(weights) > 0
        return SlowWaits(
            count,
            total,
            slos,
            mean=seconds / count,
            cause=CAUSES[cause],
            with_it=round(count * self._led[cause] / self._count),
            p99_without_it=weighted_quantile(sum(causes) - causes[cause], weights, 0.99) if is_avoidable else None,
            prompt_tokens=self.prompt_tokens(cause),
            by_small_chunks=bool(self._in_further_steps > self.seconds.sum() / 2),
            streaming=round(weighted_quantile(streaming, slow[cause], 0.5)),
        )
