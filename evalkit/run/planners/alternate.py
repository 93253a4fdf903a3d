"""`ab`: the same requests to two servers in turn, in the order ABBA, until the verdict is pass or fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from ...analysis import gate
from ...analysis.changes import Comparison
from ...analysis.run import Run
from ...store.rows import RunRow
from ...workload.base import InBlocks
from ..step import Step
from . import block_size
from .base import Planner
from .probes import Pace

_PAIRS_FOR_A_FAILURE = 8  # a side that cannot pass, as with an unmeasured metric, gets this long to fail

Compare = Callable[[Sequence[int], Sequence[int]], Comparison]  # from the ids of each side's runs


@dataclass(frozen=True)
class Limits:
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
    def __init__(
        self,
        steps: Sequence[tuple[Step, Step]],
        limits: Limits,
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
            found = self.comparison()
            assert found
            requests = sum(state.runs[0].requests.sent for state in self._states if state.runs)
            self._status(f"{states[0].pairs} pairs of blocks, {requests:,} requests to each side. {_brief(found)}")
            if found.verdict != "inconclusive" or self._is_hopeless(found):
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
        if state.pairs and self._clock() + sum(own.seconds for own in self._states) > self._deadline:
            self.ending = "its time was up"
            return False
        return True

    def _pair(self, state: _LoadState) -> Planner[None]:
        limits, began = self._limits, self._clock()
        multi_turn = state.workloads[0].has_conversations or any(run.conversations for run in state.runs.values())
        load = block_size.block_load(
            state.steps[0].load, state.pace, multi_turn, state.measured, limits.requests, limits.warmup
        )
        if load.times:
            load = block_size.next_of_trace(load, state.drawn)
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

    def _is_hopeless(self, found: Comparison) -> bool:
        """Whether something stands in the way of a verdict that more blocks would not remove."""
        runs = [run for state in self._states for run in state.runs.values()]
        if any(not run.requests.ok or run.flattered_by for run in runs):
            return True
        unmeasured = any(gate.unmeasured(run, name) for run in runs for name in found.gated)
        pairs = [([state.runs[0]], [state.runs[1]]) for state in self._states if len(state.runs) == 2]
        return (unmeasured or any(gate.less_work(pairs, found.threshold))) and self.pairs >= _PAIRS_FOR_A_FAILURE


def _brief(found: Comparison) -> str:
    changes = [(name, change.change) for _, name, change in found.gated_changes() if name != gate.FAILURES]
    return ", ".join(f"{name} {change:+.1%}" for name, change in changes[:2] if change is not None)
