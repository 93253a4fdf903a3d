"""Searches and throughput on the simulator, against its own arithmetic.

python -m benchmarks.capacity
"""

import tempfile
import time
from pathlib import Path

import evalkit
from tests.support.processes import served

from .verdicts import Verdicts


def simulator(slots, ttft, gap):
    return served("serve", "--simulate", "--slots", slots, "--ttft-ms", 1000 * ttft, "--gap-ms", 1000 * gap)


def check_searches(verdicts, usual):
    slots, ttft, gap, tokens, turns = 16, 0.15, 0.005, 64, 3
    search = {"search": "rate", "arrival": "constant", "slo": "ttft.p99<=800ms"}
    capacity = slots / (ttft + (tokens - 1) * gap)
    conversations = {"multi_turn": True, "min_turns": turns, "max_turns": turns, "think_time": 1}
    with simulator(slots, ttft, gap) as url:
        for workload, true in (({}, capacity), (conversations, capacity / turns)):
            began = time.monotonic()
            runs = evalkit.perf(url=url, output_tokens=tokens, **search, **workload, **usual)
            found, seconds = runs.search, time.monotonic() - began
            shown = f"{found.best:.3g} of {true:.3g}, which is {found.best / true:.1%}, in {seconds:.0f} s"
            verdicts.holds(f"search for {found.rate_unit}/s", 0.85 * true <= found.best <= true, shown)
            check_ceiling(verdicts, "its probes", runs, capacity * tokens)


def check_overload(verdicts, usual):
    slots, gap, tokens = 4, 0.05, 20
    with simulator(slots, gap, gap) as url:
        runs = evalkit.perf(url=url, rate=[6, 20], arrival="constant", number=[60, 60], output_tokens=tokens, **usual)
        runs += evalkit.perf(url=url, parallel=16, duration=10, output_tokens=tokens, **usual)
    check_ceiling(verdicts, "overload", runs, slots / gap)


def check_ceiling(verdicts, what, runs, ceiling):
    rates = [run.throughput.output_tokens for run in runs]
    verdicts.at_most(f"highest throughput of {what}, % of the ceiling", 100 * max(rates) / ceiling, 102)


def main():
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        usual = {"quiet": True, "db": Path(folder, "evalkit.db")}
        check_overload(verdicts, usual)
        check_searches(verdicts, usual)
    verdicts.exit()


if __name__ == "__main__":
    main()
