"""Single waits by cause: those of a spike, of a chart and of one request, and every request's for a frame."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..causes import CAUSES
from ..rows import Mask
from ..timeline import Spike, Windows, spikes
from ..values import Floats
from .gaps import BATCH, OTHER_PREFILL
from .slow import MATTERS, slow_waits
from .stretches import Stretch, Subject, stretches_of
from .tally import Tally

_ROUNDING = 1e-6  # seconds
_MOST_DESCRIBED = 3  # spikes


def _of_a_spike(subject: Subject, wait: str, begin: float, end: float, least: float) -> Tally:
    """Return the causes of the TTFTs or the gaps that began between two Unix times, and lasted at least `least`."""
    rows, tally, none = subject.rows, Tally(), np.empty(0, np.intp)
    wanted = (rows["warmup"] == 0) & (rows["start_time"] <= end)
    if wait == "ttft":
        wanted &= (rows["start_time"] >= begin) & (rows["ttft"] >= least)
    else:
        wanted &= (rows["end_time"] >= begin) & (rows["max_itl"] >= least)
    for stretch in stretches_of(subject, wanted, wanted * 1.0):
        streams = stretch.streams
        if wait == "ttft":
            chosen = np.flatnonzero(stretch.core & wanted[stretch.places] & streams.answered)
            tally.add_ttfts(stretch, chosen, np.zeros(len(streams), bool), none)
        else:
            gaps = stretch.gaps_from(np.where(wanted, least, np.inf))
            began = streams.origin + streams.gap_ends[gaps] - streams.gaps[gaps]
            tally.add_gaps(stretch, gaps[(begin <= began) & (began <= end)], none)
    return tally


class ExplainedSpike(NamedTuple):
    """A spike. Only a run's largest are `described`, by the causes of the waits that were at least half its longest."""

    spike: Spike
    described: bool = False
    fractions: Mapping[str, float] = {}
    prompt_tokens: int | None = None  # behind the first cause


def explain_spikes(subject: Subject, windows: Windows) -> list[ExplainedSpike]:
    """Return a run's spikes in the order of time."""

    def described(spike: Spike) -> ExplainedSpike:
        if not (waits := [wait for wait in spike.waits if wait.name != "latency"]):
            return ExplainedSpike(spike, True)
        wait, origin = max(waits, key=lambda wait: wait.reached), windows.origin
        tally = _of_a_spike(subject, wait.name, origin + spike.start, origin + spike.end, wait.reached / 2)
        fractions = tally.fractions()
        prompt_tokens = tally.prompt_tokens(int(tally.seconds.argmax())) if fractions else None
        return ExplainedSpike(spike, True, fractions, prompt_tokens)

    in_order = spikes(windows)
    by_size = sorted(in_order, key=lambda spike: (-spike.errors, -max((w.reached for w in spike.waits), default=0)))
    return [described(spike) if spike in by_size[:_MOST_DESCRIBED] else ExplainedSpike(spike) for spike in in_order]


class Spans(NamedTuple):
    """Parts of requests, each with its cause. Times are Unix times."""

    seq: Floats
    begins: Floats
    ends: Floats
    causes: NDArray[Any]  # indices into `CAUSES`
    with_gaps: Floats  # the requests whose time after their first token is divided


def _notable_causes(seconds: Floats) -> NDArray[np.intp]:
    """Return the cause that each gap is put down to. Every gap has an ordinary step, so that counts last."""
    others = np.where(np.arange(len(CAUSES))[:, None] == BATCH, 0, seconds)
    return np.where(others.sum(axis=0) > MATTERS * seconds.sum(axis=0), others.argmax(axis=0), BATCH)


def spans(stretches: Iterable[Stretch], seqs: Floats) -> Spans:
    """Return the parts of some requests' TTFTs, in the order of `CAUSES`, and their gaps that were not ordinary."""
    parts, with_gaps = [np.empty((4, 0))], [np.empty(0)]
    for stretch in stretches:
        streams, seq = stretch.streams, stretch.streams.rows["seq"]
        wanted = stretch.core & np.isin(seq, seqs)
        chosen = np.flatnonzero(wanted & streams.answered)
        seconds = stretch.first_tokens.causes[:, chosen]
        ends = streams.origin + streams.sent[chosen] + seconds.cumsum(axis=0)
        cause, request = np.nonzero(seconds > _ROUNDING)
        parts.append(np.vstack([seq[chosen][request], (ends - seconds)[cause, request], ends[cause, request], cause]))

        gaps = np.flatnonzero(wanted[streams.owners] & (streams.gaps >= streams.usual_gap))
        cause = _notable_causes(stretch.engine.divide(gaps))
        gaps, cause = gaps[cause != BATCH], cause[cause != BATCH]
        ends = streams.origin + streams.gap_ends[gaps]
        parts.append(np.vstack([seq[streams.owners[gaps]], ends - streams.gaps[gaps], ends, cause]))
        with_gaps.append(seq[wanted & (streams.gap_counts > 0)])
    seq, begins, ends, causes = np.hstack(parts)
    return Spans(seq, begins, ends, causes, np.concatenate(with_gaps))


class Waits(NamedTuple):
    """One request's waits, in seconds, with a row for each of `CAUSES`."""

    delay: Floats  # before it was sent
    ttft: Floats
    gaps: Floats  # a column for each; none if they say nothing of the server
    behind: dict[int, int]  # the request whose prompt most held up a wait, by its number: 0 is the TTFT

    @classmethod
    def of(cls, stretch: Stretch, seq: int) -> "Waits | None":
        """Return the waits of a request in a stretch's core, or None if it has no first token to divide them at."""
        streams = stretch.streams
        if not streams.answered[place := int(np.searchsorted(streams.rows["seq"], seq))]:
            return None
        its_gaps = np.arange(*np.searchsorted(streams.owners, [place, place + 1]))
        causes = np.column_stack([stretch.first_tokens.causes[:, place], stretch.engine.divide(its_gaps)])
        seconds, ends = causes.sum(axis=0), np.append(streams.first[place], streams.gap_ends[its_gaps])
        held = np.flatnonzero(causes[OTHER_PREFILL] > MATTERS * seconds)
        others = stretch.engine.in_the_way(np.full(len(held), place), (ends - seconds)[held], ends[held])
        behind = dict(zip(held[others >= 0].tolist(), streams.rows["seq"][others[others >= 0]].tolist(), strict=True))
        delay = (stretch.ttft_causes(np.ones(len(streams), bool))[:, place] - causes[:, 0]).clip(0)
        return cls(delay, causes[:, 0], causes[:, 1:], {wait: int(other) for wait, other in behind.items()})

    def fractions(self, metric: str, value: float, *, with_delay: bool) -> dict[str, float]:
        """Return each cause's fraction of the TTFT, of the gap that lasted `value`, or for another metric of all."""
        seconds = self.delay * with_delay + self.ttft * (metric != "tpot") + self.gaps.sum(axis=1) * (metric != "ttft")
        if metric != "ttft" and not self.gaps.size:  # the time after its first token cannot be divided
            return {}
        if metric == "max_itl":
            seconds = self.gaps[:, np.abs(self.gaps.sum(axis=0) - value).argmin()]
        fractions = (seconds / (seconds.sum() or 1)).round(4).tolist()
        return {cause: fraction for cause, fraction in zip(CAUSES, fractions, strict=True) if fraction}

    @property
    def gap_causes(self) -> list[str]:
        """The cause that each gap is put down to."""
        return [CAUSES[cause] for cause in _notable_causes(self.gaps)]


def by_request(subject: Subject) -> Iterator[dict[str, Any]]:
    """Yield the columns of a table, in parts. A request has a row for its TTFT, its slow gaps and its other gaps."""
    slow = slow_waits(subject.run, subject.rows)

    def part(wait: str, seq: Floats, is_slow: Mask, count: NDArray[Any], causes: Floats) -> dict[str, Any]:
        has_any = count > 0
        columns = {"seq": seq.astype(int), "slow": is_slow, "count": count.astype(int), "seconds": causes.sum(axis=0)}
        columns |= dict(zip(CAUSES, causes, strict=True))
        return {"run_id": subject.run.id, "wait": wait} | {name: values[has_any] for name, values in columns.items()}

    for stretch in stretches_of(subject, slow.counted):
        streams, places = stretch.streams, stretch.places
        seq, counted = streams.rows["seq"], stretch.core & slow.counted[places]
        causes = stretch.ttft_causes(slow.from_due[places])
        yield part("ttft", seq, slow.ttft[places], counted & streams.answered, causes)
        slow_gaps = stretch.gaps_from(slow.least_gap)
        other_gaps = np.setdiff1d(np.flatnonzero(counted[streams.owners]), slow_gaps)
        for is_slow, gaps in ((True, slow_gaps), (False, other_gaps)):
            owners = streams.owners[gaps]
            causes = np.array([np.bincount(owners, seconds, len(seq)) for seconds in stretch.engine.divide(gaps)])
            yield part("itl", seq, np.full(len(seq), is_slow), np.bincount(owners, minlength=len(seq)), causes)
