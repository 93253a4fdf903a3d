"""The gates' false alarms and their power, by simulation. docs/benchmarks.md has the results.

python -m benchmarks.gate [TRIALS]
"""

import sys

import numpy as np

from evalkit.analysis.comparison.compare import compare
from tests.support.drifting import BUDGET, Machine
from tests.support.simulated import simulated

from .verdicts import Verdicts

verdicts, random = Verdicts(), np.random.default_rng(1)


def percent(comparisons, verdict):
    return 100 * np.mean([found.verdict == verdict for found in comparisons])


def single_runs(trials):
    def pairs(slowdown):
        return [compare([simulated(random)], [simulated(random, slowdown)]) for _ in range(trials)]

    verdicts.at_most("single runs without drift: false alarms, %", percent(pairs(1.0), "fail"), 5)
    verdicts.at_most("single runs without drift: 20% slowdowns passed, %", percent(pairs(1.2), "pass"), 0)
    verdicts.at_least("single runs without drift: 50% slowdowns failed, %", percent(pairs(1.5), "fail"), 95)


def repeats(trials):
    def runs(count, slowdown, drift, streams=8):
        factors = slowdown * np.exp(drift * random.normal(size=count))
        return [simulated(random, factor, streams=streams, repeat=n) for n, factor in enumerate(factors)]

    for count, slowdown in ((3, 1.0), (3, 1.5), (2, 2.0)):
        found = [compare(runs(count, 1.0, 0.05), runs(count, slowdown, 0.05)) for _ in range(trials)]
        print(f"     {count} repeats, 5% apart, at {slowdown:g} times the time: {percent(found, 'fail'):.1f}% fail")

    def sweep():
        return [run for streams in (2, 4, 8, 16) for run in runs(3, 1.0, 0.15 if streams == 16 else 0.03, streams)]

    found = [compare(sweep(), sweep()) for _ in range(trials)]
    verdicts.at_most("one load of four is five times noisier: false alarms, %", percent(found, "fail"), 5)


def under_drift(trials):
    for slowdown in (1.0, 1.1, 1.2, 2.0):
        paired, sent = zip(*(Machine(random).ab(slowdown) for _ in range(trials)), strict=True)
        apart = [Machine(random).repeats(slowdown) for _ in range(trials)]
        for name, found in (("ab", paired), ("compare", apart)):
            shares = ", ".join(f"{percent(found, word):.1f}% {word}" for word in ("fail", "inconclusive", "pass"))
            print(f"     {name} at {slowdown:g} times the time: {shares}")
        verdicts.at_most(f"ab's requests to a side (mean {np.mean(sent):.0f})", max(sent), BUDGET)
        if slowdown == 1.0:
            verdicts.at_most("ab: false alarms, %", percent(paired, "fail"), 5)
            verdicts.at_most("compare: false alarms, %", percent(apart, "fail"), 5)
        elif slowdown == 2.0:
            verdicts.at_least("compare: doublings failed, %", percent(apart, "fail"), 95)
        elif slowdown == 1.1:
            verdicts.at_least("ab: 10% slowdowns caught, %", percent(paired, "fail"), 90)
        else:
            verdicts.at_most("ab: 20% slowdowns passed, %", percent(paired, "pass"), 1)


def main():
    trials = int(sys.argv[1]) if sys.argv[1:] else 400
    for benchmark in (under_drift, single_runs, repeats):
        benchmark(trials)
    verdicts.exit()


if __name__ == "__main__":
    main()
