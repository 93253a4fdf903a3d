"""`evalkit ab` from end to end, on two simulators whose speed drifts together.

python -m benchmarks.ab [TRIALS]
"""

import json
import math
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from time import monotonic

import numpy as np

from evalkit_server.simulator import Behaviour, Simulator
from tests.support.drifting import BUDGET, STREAMS, Drift
from tests.support.hosting import hosted
from tests.support.processes import started
from tests.support.simulated import log_normal

from .verdicts import Verdicts

AT_ONCE = 4  # a trial mostly waits


class Drifting(Simulator):
    """Its requests are those of the simulation in gate.py."""

    def __init__(self, random, drift, slowdown):
        super().__init__(Behaviour(), STREAMS, 1000, 1000)
        self._drift, self._slowdown, self._gaps, self.served = drift, slowdown, {}, 0
        self._luck = zip(log_normal(random, 2000), log_normal(random, 2000), strict=True)

    def _schedule(self, stream, due):
        if not stream.made:
            factor, (first, later) = self._slowdown * self._drift.at(monotonic()), next(self._luck)
            self._gaps[stream], self.served = 0.02 * factor * later, self.served + 1
            due = monotonic() + 0.1 * factor * first
        else:
            due += self._gaps[stream] - Behaviour.gap_ms / 1e3
        super()._schedule(stream, due)


def trial(seed, slowdown):
    random = np.random.default_rng([seed, round(100 * slowdown)])
    drift = Drift(random)
    a, b = Drifting(random, drift, 1.0), Drifting(random, drift, slowdown)
    with hosted(a) as url_a, hosted(b) as url_b, tempfile.TemporaryDirectory() as folder:
        flags = ("--parallel", STREAMS, "--output-tokens", 10, "--number", BUDGET * 4 // 5, "--no-test-connection")
        with started("ab", url_a, url_b, *flags, "--db", f"{folder}/ab.db", "--json", "-") as command:
            found = json.loads(command.communicate()[0])
    latency = found["levels"][0]["metrics"]["latency.p50"]
    return found["verdict"], latency["change"], latency["low"] <= slowdown - 1 <= latency["high"], b.served


def main():
    trials, verdicts = int(sys.argv[1]) if sys.argv[1:] else 20, Verdicts()
    with ProcessPoolExecutor(AT_ONCE) as pool:
        for slowdown in (1.0, 1.1, 1.2):
            words, changes, covered, sent = zip(*pool.map(trial, range(trials), [slowdown] * trials), strict=True)
            counts = Counter(words)
            print(
                f"     at {slowdown:g} times the time: {dict(counts)}; latency {np.mean(changes):+.1%} on average, "
                f"with the truth in {sum(covered)} of {trials} intervals"
            )
            verdicts.at_most(f"requests to a side, by its own count (mean {np.mean(sent):.0f})", max(sent), BUDGET)
            if slowdown == 1.0:
                verdicts.at_most("false alarms", counts["fail"], math.ceil(0.05 * trials))
            elif slowdown == 1.1:
                verdicts.at_least("10% slowdowns caught", counts["fail"], math.floor(0.9 * trials))
            else:
                verdicts.at_most("20% slowdowns passed", counts["pass"], 0)
    verdicts.exit()


if __name__ == "__main__":
    main()
