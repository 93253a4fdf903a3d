"""Which of a run's waits are slow, and whether one part of the run holds them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..attainment import meets, subject_to
from ..causes import Holder
from ..metrics import METRICS
from ..rows import Mask, Rows
from ..run import Run
from ..values import Floats, Values
from .streams import first_token_delays

_PERCENTILE = 95  # from which waits are slow, where none is beyond an SLO
MATTERS = 0.25  # the fraction of a wait from which a part of it, or a cause, is worth naming
_TIE = 1e-5
# A holder has so many slow requests, so much of their time and so many times the others' odds, by so many deviations.
_LEAST_HELD, _MOST_OF_THEM, _TIMES_AS_LIKELY, _DEVIATIONS = 5, 0.6, 4, 3
_MOST_GROUPS = 100


@dataclass
class Slow:
    """A choice among the waits of `rows`. Each array has a value for each request."""

    rows: Rows
    counted: Mask  # the requests whose waits count at all
    ttft: Mask
    least_gap: Floats  # from which a gap is slow
    from_due: Mask  # whether its wait includes the delay before it was sent
    slos: dict[str, list[str]] = field(default_factory=dict)  # that each kind of wait is beyond
    hides_a_miss: bool = False  # an SLO was missed after the first token, by requests without gaps

    @property
    def limit(self) -> float:
        """The least that an SLO allows a gap, or infinity if no gap is beyond one."""
        return float(self.least_gap.min()) if self.slos["itl"] else np.inf

    @cached_property
    def gaps(self) -> tuple[Floats, Floats]:
        """The number of each request's slow gaps, and their seconds."""
        counts, seconds, sizes = np.zeros(len(self.rows)), np.zeros(len(self.rows)), self.rows.gap_counts()
        for indices, gaps in self.rows.gap_chunks():
            is_slow = gaps >= np.repeat(self.least_gap[indices], sizes[indices])
            starts = sizes[indices].cumsum() - sizes[indices]
            counts[indices] = np.add.reduceat(is_slow, starts, dtype=float)
            seconds[indices] = np.add.reduceat(gaps * is_slow, starts, dtype=float)
        return counts, seconds


def _least_slow(values: Values, percentile: float) -> float:
    """Return from where a wait is among the slowest. Many that tie at the percentile are usual, if any is longer."""
    below, above = percentile * (1 - _TIE), percentile * (1 + _TIE)
    up_to = values.counts_up_to(np.array([below, above])) / len(values)
    return above if up_to[0] < 1 - 2 * (1 - _PERCENTILE / 100) and up_to[1] < 1 else percentile


def slow_waits(run: Run, rows: Rows) -> Slow:
    """Return the TTFTs and the gaps that are beyond the SLO; or of a kind with none beyond it, the slowest 5%."""
    counted, delays = (rows["warmup"] == 0) & (rows["status"] == "ok"), first_token_delays(rows)
    ttft, counts_sending = np.zeros((2, len(rows)), bool)
    sending, hides_a_miss = rows.send_delays(), False
    least_gap, slos = np.full(len(rows), np.inf), dict[str, list[str]](ttft=[], itl=[])
    for outcome in run.slo.by_slo if run.slo else ():
        slo, subject = outcome.slo, counted & subject_to(rows, outcome)
        if slo.metric == "itl":
            beyond = subject & (rows["max_itl"] > slo.limit)
        else:
            beyond = subject & ~meets(rows, [slo]) & ~np.isnan(rows[slo.metric]) & (rows["filtered"] != 1)
        # Of a limit on a whole reply, the time before its first token and the time after count only if they matter.
        from_due = METRICS[slo.metric].from_due
        before = np.nansum((delays + sending)[beyond]) / (np.nansum((rows["latency"] + sending)[beyond]) or np.inf)
        if from_due and (beyond & ~np.isnan(delays)).any() and (slo.metric == "ttft" or before >= MATTERS):
            ttft |= beyond & ~np.isnan(delays)
            counts_sending |= beyond & (slo.statistic is None)
            slos["ttft"].append(outcome.name)
        if slo.metric != "ttft" and beyond.any() and not (from_due and before > 1 - MATTERS):
            if rows.gap_counts()[beyond].any():
                least_gap[beyond] = np.minimum(least_gap[beyond], 0 if from_due else slo.limit)
                slos["itl"].append(outcome.name)
            else:
                hides_a_miss |= run.generates
    if not slos["ttft"] and len(known := np.flatnonzero(counted & ~np.isnan(delays))):
        # At a rate, a request that is sent late has kept its user waiting.
        counts_sending = (sending > MATTERS * delays) & (run.rate is not None)
        waits = delays + sending * counts_sending
        least = _least_slow(Values.of(waits[known]), float(np.percentile(waits[known], _PERCENTILE)))
        ttft = counted & (waits >= least)
    if not slos["itl"] and run.itl:
        least_gap[counted] = _least_slow(rows.ok.values("itl"), run.itl.p95)
    return Slow(rows, counted, ttft, least_gap, counts_sending, slos, hides_a_miss)


def holders(slow: Slow, delays: Floats, causes: Mapping[str, str]) -> Iterator[Holder]:
    """Yield each replica, class or range of prompt lengths that has most of the slow time, by more than chance."""
    rows = slow.rows
    waits = {
        "ttft": (np.where(slow.ttft, delays, 0), slow.counted * 1.0),
        "itl": (slow.gaps[1], rows.gap_counts() * slow.counted),
    }
    for wait, (slow_ones, everyone) in waits.items():
        if not (requests := np.count_nonzero(slow_ones)):
            continue
        # Whatever befalls all alike falls on longer prompts only by chance.
        by_length = ["prompt_tokens"] * (causes.get(wait) not in ("queue", "stall", "client"))
        for column in ("replica", "traffic_class", *by_length):
            values = rows[column]
            parts = [
                (slow_ones[chosen].sum() / slow_ones.sum(), everyone[chosen].sum() / everyone.sum(), value)
                for value, chosen in _groups(column, values, values[slow_ones > 0])
            ]
            of_slow, of_all, value = max(parts, key=lambda part: part[0] - part[1], default=(0, 0, 0))
            is_likelier = of_slow * (1 - of_all) >= _TIMES_AS_LIKELY * of_all * (1 - of_slow)
            is_clear = of_slow - of_all > _DEVIATIONS * (of_all * (1 - of_all) / requests) ** 0.5 + 1e-9
            # One stall is enough to tell which replica had it.
            is_clear = (is_clear and requests >= _LEAST_HELD) or (column, causes.get(wait)) == ("replica", "stall")
            if of_slow >= _MOST_OF_THEM and is_likelier and is_clear and of_all < of_slow:
                yield Holder(wait, column, value, float(of_slow), float(of_all))


def _groups(column: str, values: np.ndarray, of_the_slow: np.ndarray) -> Iterator[tuple[str | int, Mask]]:
    if column == "traffic_class":
        yield from ((name, values == name) for name in list(dict.fromkeys(filter(None, of_the_slow)))[:_MOST_GROUPS])
    elif len(known := of_the_slow[~np.isnan(of_the_slow)]):
        if column == "replica":
            yield from ((int(replica), values == replica) for replica in np.unique(known)[:_MOST_GROUPS])
        else:
            fewest = np.unique(np.percentile(known, [0, 10, 20, 30, 40], method="lower"))
            yield from ((int(tokens), values >= tokens) for tokens in fewest)
