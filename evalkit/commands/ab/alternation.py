"""`ab`: the same requests to two servers in turn, in the order ABBA, until the verdict is pass or fail."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from ...analysis.comparison import Comparison, gate
from ...analysis.run import Run
from ...load.schedule import Load, Replay
from ...run.planners.base import Planner
from ...run.planners.probes import Pace
from ...run.step import Step
from ...store.rows import RunRow
from ...workload.base import InBlocks

_PAIRS_FOR_A_FAILURE = 8  # a side that cannot pass, as with an unmeasured metric, gets this long to fail
_MIN_REQUESTS, _MIN_SECONDS = 10, 0.5  # of a block
_ROUNDS, _ROUNDS_OF_CONVERSATIONS = 4, 2  # a block's size, as a multiple of the requests in flight
_ROUNDS_TO_FILL = 2  # at a request rate, since a server that batches slows down as it fills
_WANTED_PAIRS = 8  # a small --number is split into this many pairs of blocks
_MAX_EQUAL_BLOCKS = 32  # later ones grow, since each comparison reads both runs in full

Compare = Callable[[Sequence[int], Sequence[int]], Comparison]  # from the ids of each side's runs


@dataclass(frozen=True)
class BlockLimits:
    """When an alternation ends without a verdict, and how its blocks warm up."""

    seconds: float
    requests: int | None  # for each side, at each load
    warmup: int | None  # of each block


@dataclass
class _LoadState:
    """One load. Each side has one run, which every block adds to."""

    steps: tuple[Step, Step]
    workloads: list[InBlocks]
    runs: dict[int, Run] = field(default_factory=dict)  # by side
    pace: Pace = field(default_factory=Pace)
    pairs: int = 0
    measured: int = 0  # requests, on each side
    drawn: int = 0  # the same, with the warm-ups
    seconds: float = 0.0  # how long its last pair took


class Alternation:
    """Plans the blocks of both sides."""

    def __init__(
        self,
        steps: Sequence[tuple[Step, Step]],
        limits: BlockLimits,
        compare: Compare,
        status: Callable[[str], None],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._states = [_LoadState(pair, [InBlocks(step.workload, step.index) for step in pair]) for pair in steps]
        self._limits, self._compare, self._status, self._clock = limits, compare, status, clock
        self._deadline = clock() + limits.seconds
        self.ending = "it was cut short"  # why it stopped, for the message of an inconclusive verdict

    def plan(self) -> Planner[None]:
        states = self._states
        while states := [state for state in states if self._has_room(state)]:
            for state in states:
                yield from self._pair(state)
            if states[0].pairs % 2:  # only a whole ABBA cancels a steady drift
                continue
            comparison = self.comparison()
            assert comparison
            requests = sum(state.runs[0].requests.sent for state in self._states if state.runs)
            self._status(f"{states[0].pairs} pairs of blocks, {requests:,} requests to each side. {_brief(comparison)}")
            if comparison.verdict != "inconclusive" or self._is_hopeless(comparison):
                self.ending = "no more would help"
                return

    def comparison(self) -> Comparison | None:
        sides = [[state.runs[side].id for state in self._states if len(state.runs) == 2] for side in (0, 1)]
        return self._compare(*sides) if sides[0] else None

    @property
    def pairs(self) -> int:
        return max(state.pairs for state in self._states)

    def _has_room(self, state: _LoadState) -> bool:
        if self._limits.requests and state.measured >= self._limits.requests:
            self.ending = "--number was reached"
            return False
        if state.pairs and self._clock() + sum(other.seconds for other in self._states) > self._deadline:
            self.ending = "its time was up, which --max-duration and --duration limit"
            return False
        return True

    def _pair(self, state: _LoadState) -> Planner[None]:
        limits, began = self._limits, self._clock()
        multi_turn = state.workloads[0].has_conversations or any(run.conversations for run in state.runs.values())
        load = block_load(state.steps[0].load, state.pace, multi_turn, state.measured, limits.requests, limits.warmup)
        if load.times:
            load = _next_of_trace(load, state.drawn)
        # No block runs far past the end, however slow the server is.
        load = replace(load, duration=max(self._deadline - began, limits.seconds / 10) / 2)
        for side in (1, 0) if state.pairs % 2 else (0, 1):
            workload, earlier = state.workloads[side], state.runs.get(side)
            workload.block = state.pairs
            continues = RunRow(id=earlier.id, kind=earlier.kind) if earlier else None
            state.runs[side] = yield replace(
                state.steps[side], workload=workload, load=load, continues=continues, is_block=True
            )
        if not state.pace.latency or (load.rate and state.pairs < 2):  # the first blocks at a rate fill no server
            for run in state.runs.values():
                state.pace = state.pace.seen_in(run)
        state.pairs, state.seconds = state.pairs + 1, self._clock() - began
        state.measured += load.number or 0
        state.drawn += (load.number or 0) + load.warmup

    def _is_hopeless(self, comparison: Comparison) -> bool:
        """Return whether something stands in the way of a verdict that more blocks would not remove."""
        runs = [run for state in self._states for run in state.runs.values()]
        if any(not run.requests.ok or run.flattered_by for run in runs):
            return True
        unmeasured = any(gate.unmeasured(run, name) for run in runs for name in comparison.gated)
        pairs = [([state.runs[0]], [state.runs[1]]) for state in self._states if len(state.runs) == 2]
        return (unmeasured or any(gate.less_work(pairs, comparison.threshold))) and self.pairs >= _PAIRS_FOR_A_FAILURE


def _brief(comparison: Comparison) -> str:
    changes = [(name, change.change) for _, name, change in comparison.gated_changes() if name != gate.FAILURES]
    return ", ".join(f"{name} {change:+.1%}" for name, change in changes[:2] if change is not None)


def block_load(load: Load, pace: Pace, conversations: bool, sent: int, most: int | None, warmup: int | None) -> Load:
    """Return the next block's load: just long enough to be steady, since drift cancels best over a short time.

    `sent` counts earlier blocks' requests, `most` is --number and `warmup` is --warmup-num.
    """
    load = replace(load, fills=False, service_times=0.0, cools_down=False)  # both sides must get the same requests
    rounds = _ROUNDS_OF_CONVERSATIONS if conversations else _ROUNDS
    if load.rate:
        in_flight = math.ceil(load.rate * pace.build_up)
        per_second = load.rate
    else:
        in_flight = load.concurrency or 1
        per_second = in_flight / pace.build_up if pace.build_up else 0
    least = 1 if conversations and not load.rate else _MIN_REQUESTS
    number = max(least, rounds * in_flight, math.ceil(per_second * _MIN_SECONDS), sent // _MAX_EQUAL_BLOCKS)
    if most:
        number = min(number, max(most // _WANTED_PAIRS, 2 * in_flight, 1), most - sent)
    if conversations and load.rate and not load.times:
        # A warm-up request has only one turn, so whole conversations build the load up instead.
        return replace(load, number=number, warmup=warmup or 0, build_up=pace.build_up)
    filling = in_flight * (_ROUNDS_TO_FILL if load.rate else 1)
    return replace(load, number=number, warmup=max(1, filling) if warmup is None else warmup)


def _next_of_trace(load: Load, first: int) -> Load:
    """Return the block with the trace's arrivals from `first` on. After its end, the trace begins again."""
    assert load.times
    assert load.number
    recorded, count = load.times.recorded, load.number + load.warmup
    period = (recorded[-1] - recorded[0]) * len(recorded) / (len(recorded) - 1)  # with a mean gap between laps
    laps_and_places = (divmod(index, len(recorded)) for index in range(first, first + count))
    times = array("d", (lap * period + recorded[place] for lap, place in laps_and_places))
    times[-1] += 1e-6  # or a block of requests that all came at once would have no rate
    return replace(load, times=Replay(times, count, load.times.speed))
