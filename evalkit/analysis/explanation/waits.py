"""Single waits by cause: those of a spike, those that a chart draws, and every request's for a frame."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..causes import CAUSES
from ..rows import Mask
from ..values import Floats
from .gaps import BATCH
from .slow import slow_waits
from .stretches import Subject, stretches_of
from .tally import Tally

_NOTABLE = 0.25  # the fraction of a gap that is not an ordinary step


def of_a_spike(subject: Subject, wait: str, begin: float, end: float, least: float) -> Tally:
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


class Spans(NamedTuple):
    """Parts of requests, each with its cause. Times are Unix times."""

    seq: Floats
    begins: Floats
    ends: Floats
    causes: NDArray[Any]  # indices into `CAUSES`


def spans(subject: Subject, wanted: Mask) -> Spans:
    """Return the parts of some requests' TTFTs, in the order of `CAUSES`, and their gaps that were not ordinary."""
    parts = [np.empty((4, 0))]
    for stretch in stretches_of(subject, wanted):
        streams, seq = stretch.streams, stretch.streams.rows["seq"]
        chosen = np.flatnonzero(stretch.core & wanted[stretch.places] & streams.answered)
        seconds = stretch.first_tokens.causes[:, chosen]
        ends = streams.origin + streams.sent[chosen] + seconds.cumsum(axis=0)
        cause, request = np.nonzero(seconds)
        parts.append(np.vstack([seq[chosen][request], (ends - seconds)[cause, request], ends[cause, request], cause]))

        gaps = stretch.gaps_from(np.where(wanted, streams.usual_gap, np.inf))
        seconds = stretch.engine.divide(gaps)
        seconds[BATCH] = 0
        notable = seconds.sum(axis=0) > _NOTABLE * streams.gaps[gaps]
        gaps, cause = gaps[notable], seconds.argmax(axis=0)[notable]
        ends = streams.origin + streams.gap_ends[gaps]
        parts.append(np.vstack([seq[streams.owners[gaps]], ends - streams.gaps[gaps], ends, cause]))
    return Spans(*np.hstack(parts))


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
        for is_slow, gaps in (
            (True, slow_gaps),
            (False, np.setdiff1d(np.flatnonzero(counted[streams.owners]), slow_gaps)),
        ):
            owners = streams.owners[gaps]
            causes = np.array([np.bincount(owners, seconds, len(seq)) for seconds in stretch.engine.divide(gaps)])
            yield part("itl", seq, np.full(len(seq), is_slow), np.bincount(owners, minlength=len(seq)), causes)
