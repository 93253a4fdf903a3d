"""The guide's two recipes for a gate, as typed, on a server that batches and on candidates with known faults.

python -m benchmarks.recipes [TRIALS]
"""

import asyncio
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import count

import msgspec

from evalkit_server.generation import Output
from evalkit_server.simulator import BatchingSimulator
from tests.support.batching import A
from tests.support.hosting import hosted
from tests.support.processes import started

from .verdicts import Verdicts

AT_ONCE = 14  # a trial mostly waits
FAULTS = ("replies half as long", "4% empty replies", "4% of requests wait 300 ms longer")


class Candidate(BatchingSimulator):
    def __init__(self, fault=None):
        super().__init__(A.profile, 4096, 4096)
        self._fault, self._count = fault, count(1)

    def submit(self, prompt, sampling, deliver):
        is_picked = next(self._count) % 25 == 0
        if self._fault == FAULTS[0]:
            sampling = msgspec.structs.replace(sampling, max_tokens=max(1, sampling.max_tokens // 2))
        elif self._fault == FAULTS[1] and is_picked:
            deliver(Output(0, 0, "", finish_reason="stop"))
            return lambda: None
        elif self._fault == FAULTS[2] and is_picked:
            return asyncio.get_running_loop().call_later(0.3, super().submit, prompt, sampling, deliver).cancel
        return super().submit(prompt, sampling, deliver)


def evalkit(folder, *words):
    """Returns whether it exits with 0, and the start of what it says."""
    with started(*words, "--db", f"{folder}/evalkit.db") as command:
        said = command.communicate()[0]
    return command.returncode == 0, " ".join(said.partition("\n\n")[0].split())


def trial(recipe, fault):
    with hosted(Candidate()) as before, hosted(Candidate(fault)) as after, tempfile.TemporaryDirectory() as folder:
        if recipe == "ab":
            return evalkit(folder, "ab", before, after, "--parallel", 8)
        for name, url in (("before", before), ("after", after)):
            evalkit(folder, "perf", "--url", url, "--parallel", 8, "--name", name)
        return evalkit(folder, "compare", "before", "after")


def main():
    trials, verdicts = int(sys.argv[1]) if sys.argv[1:] else 10, Verdicts()
    with ProcessPoolExecutor(AT_ONCE) as pool:
        faulty = {
            (recipe, fault): pool.submit(trial, recipe, fault) for recipe in ("ab", "compare") for fault in FAULTS
        }
        equal = {recipe: [pool.submit(trial, recipe, None) for _ in range(trials)] for recipe in ("ab", "compare")}
        for recipe, results in equal.items():
            passes = [result.result()[0] for result in results]
            verdicts.at_least(f"{recipe}: equal servers that pass, of {trials}", sum(passes), 0.9 * trials)
            for result in results:
                if not result.result()[0]:
                    print(f"     {result.result()[1]}")
        for (recipe, fault), result in faulty.items():
            verdicts.holds(f"{recipe} stops {fault}", not result.result()[0], result.result()[1])
    verdicts.exit()


if __name__ == "__main__":
    main()
