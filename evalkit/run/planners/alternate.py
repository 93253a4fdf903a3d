"""`ab`: the same requests to two servers in turn, in the order ABBA, until the verdict is settled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from ...analysis import gate
from ...analysis.changes import Comparison
from ...analysis.run import Run
from ...store.rows import RunRow
from ...workload.twins import InBlocks
from ..step import Step
from . import block_size
from .base import Planner
from .probe_size import Pace

_PAIRS_FOR_A_FAILURE = 8  # a side whose pace is hidden can still be shown to be worse

Judge = Callable[[Sequence[int], Sequence[int]], Comparison]  # from the ids of each side's runs


@dataclass(frozen=True)
class Limits:
    seconds: float
    requests: int | None  # for each side, at each load
    warmup: int | None  # of each block


@dataclass
class _Level:
    """One load. Each side has one run, which every block adds to."""

    steps: tuple[Step, Step]
    workloads: list[InBlocks]
    runs: dict[int, Run] = field(default_factory=dict)  # by side
    pace: Pace = field(default_factory=Pace)
    pairs: int = 0
    measured: int = 0
    drawn: int = 0
    seconds: float = 0.0  # that its last pair took


class Alternation:
    def __init__(
        self,
        steps: Sequence[tuple[Step, Step]],
        limits: Limits,
        judge: Judge,
        status: Callable[[str], None],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._levels = [_Level(pair, [InBlocks(step.workload, step.index) for step in pair]) for pair in steps]
        self._limits, self._judge, self._status, self._clock = limits, judge, status, clock
        self._deadline = clock() + limits.seconds
        self.ending = "it was cut short"

    def plan(self) -> Planner[None]:
        levels = self._levels
        while levels := [level for level in levels if self._has_room(level)]:
            for level in levels:
                yield from self._pair(level)
            if levels[0].pairs % 2:  # only a whole ABBA cancels a steady drift
                continue
            found = self.comparison()
            assert found
            requests = sum(level.runs[0].requests.sent for level in self._levels if level.runs)
            self._status(f"{levels[0].pairs} pairs of blocks, {requests:,} requests to each side. {_brief(found)}")
            if found.verdict != "inconclusive" or self._is_hopeless(found):
                self.ending = "the verdict was settled" if found.verdict != "inconclusive" else "no more would help"
                return

    def comparison(self) -> Comparison | None:
        sides = [[level.runs[side].id for level in self._levels if len(level.runs) == 2] for side in (0, 1)]
        return self._judge(*sides) if sides[0] else None

    @property
    def pairs(self) -> int:
        return max(level.pairs for level in self._levels)

    def _has_room(self, level: _Level) -> bool:
        if self._limits.requests and level.measured >= self._limits.requests:
            self.ending = "--number was reached"
            return False
        if level.pairs and self._clock() + sum(own.seconds for own in self._levels) > self._deadline:
            self.ending = "its time was up"
            return False
        return True

    def _pair(self, level: _Level) -> Planner[None]:
        limits, began = self._limits, self._clock()
        talks = level.workloads[0].has_conversations or any(run.conversations for run in level.runs.values())
        load = block_size.block_load(
            level.steps[0].load, level.pace, talks, level.measured, limits.requests, limits.warmup
        )
        if load.times:
            load = block_size.next_of_trace(load, level.drawn)
        # No block runs far past the end, however slow the server is.
        load = replace(load, duration=max(self._deadline - began, limits.seconds / 10) / 2)
        for side in (1, 0) if level.pairs % 2 else (0, 1):
            workload, earlier = level.workloads[side], level.runs.get(side)
            workload.block = level.pairs
            continues = RunRow(id=earlier.id, kind=earlier.kind) if earlier else None
            level.runs[side] = yield replace(
                level.steps[side], workload=workload, load=load, continues=continues, is_block=True
            )
        for run in level.runs.values() if not level.pace.latency else ():
            level.pace = level.pace.seen_in(run)
        level.pairs, level.seconds = level.pairs + 1, self._clock() - began
        level.measured += load.number or 0
        level.drawn += (load.number or 0) + load.warmup

    def _is_hopeless(self, found: Comparison) -> bool:
        """Whether something stands in the way of a verdict that more blocks would not remove."""
        runs = [run for level in self._levels for run in level.runs.values()]
        if any(not run.requests.ok or run.warns("prompt_truncated") for run in runs):
            return True
        hidden = any(gate.unmeasured(run, name) for run in runs for name in found.gated)
        return hidden and self.pairs >= _PAIRS_FOR_A_FAILURE


def _brief(found: Comparison) -> str:
    changes = [(name, change.change) for _, name, change in found.gated_changes() if name != gate.FAILURES]
    return ", ".join(f"{name} {change:+.1%}" for name, change in changes[:2] if change is not None)
