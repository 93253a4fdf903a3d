"""The regression gate's false alarms and its power, by simulation.

python -m benchmarks.gate [PAIRS]
"""

import sys

import numpy as np

from evalkit.analysis.compare import compare
from tests.support.simulated import simulated

from .verdicts import Verdicts


def alarms(pairs, slowdown, random):
    return np.mean(
        [bool(compare([simulated(random)], [simulated(random, slowdown)]).regressions) for _ in range(pairs)]
    )


def main():
    pairs, random, verdicts = int(sys.argv[1]) if sys.argv[1:] else 1000, np.random.default_rng(1), Verdicts()
    verdicts.at_most(f"false alarms in {pairs} pairs of like runs, %", 100 * alarms(pairs, 1.0, random), 5)
    verdicts.at_least("20% slowdowns caught, %", 100 * alarms(pairs, 1.2, random), 95)
    verdicts.exit()


if __name__ == "__main__":
    main()
