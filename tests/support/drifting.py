"""Two servers on a machine whose speed drifts, in simulated time. The real planner of `ab` measures them."""

import math

import numpy as np

from evalkit.analysis.comparison.compare import compare
from evalkit.commands.ab.alternation import Alternation, BlockLimits
from evalkit.load.schedule import Load
from tests.support.simulated import log_normal, pattern, request, stored

STREAMS, RUN = 8, 320
BUDGET = 3 * RUN  # the requests that --repeat 3 sends to each side
RESTART, BETWEEN_BLOCKS = 60.0, 0.2  # seconds


class Drift:
    """A factor on every time. Its logarithm wanders with a deviation of `size`, and forgets in two minutes."""

    def __init__(self, random, size=0.1):
        keep, values = math.exp(-1 / 120), [random.normal()]
        for step in random.normal(size=3600):
            values.append(keep * values[-1] + math.sqrt(1 - keep**2) * step)
        self._factors = np.exp(size * np.array(values))

    def at(self, seconds):
        return self._factors[int(seconds) % len(self._factors)]


class Machine:
    def __init__(self, random):
        self._random, self._drift, self.now = random, Drift(random), 0.0

    def closed_loop(self, slowdown, count, warmup=0, **more):
        """With the requests of `simulated`."""
        free, rows = [self.now] * STREAMS, []
        luck = zip(log_normal(self._random, count), log_normal(self._random, count), strict=True)
        for seq, (first, later) in enumerate(luck):
            stream = free.index(min(free))
            factor = slowdown * self._drift.at(free[stream])
            ttft, tpot = 0.1 * factor * first, 0.02 * factor * later
            rows.append(
                request(free[stream], ttft, ttft + 9 * tpot, [tpot] * 9, tpot=tpot, warmup=seq < warmup, **more)
            )
            free[stream] += ttft + 9 * tpot
        self.now = max(free) + BETWEEN_BLOCKS
        return rows

    def repeats(self, slowdown):
        """Three runs, a restart of the server, and three more."""
        sides = []
        for factor in (1.0, slowdown):
            sides.append([stored(self.closed_loop(factor, RUN), concurrency=STREAMS, repeat=n) for n in range(3)])
            self.now += RESTART
        return compare(*sides)

    def ab(self, slowdown):
        """Returns the comparison, and the requests that each side was sent, with the warm-ups."""
        rows, blocks, runs = ([], []), [0, 0], {}

        def data(side):
            return stored(rows[side], id=side, concurrency=STREAMS, config={"interleaved": "x"})

        steps = [tuple(pattern(Load(STREAMS, None, None, None), side) for side in (0, 1))]
        limits = BlockLimits(600, BUDGET * 4 // 5, None)  # a fifth goes to the warm-ups
        alternation = Alternation(
            steps, limits, lambda *_: compare([data(0)], [data(1)]), lambda _: None, lambda: self.now
        )
        plan, run = alternation.plan(), None
        try:
            while step := plan.send(run):
                side, load = step.index, step.load
                factor = slowdown if side else 1.0
                rows[side].extend(
                    self.closed_loop(factor, load.number + load.warmup, load.warmup, sitting=blocks[side])
                )
                blocks[side] += 1
                run = runs[side] = runs.get(side) or data(side).run  # the planner reads only the first one's times
        except StopIteration:
            return alternation.comparison(), len(rows[1])
