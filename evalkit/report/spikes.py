"""A run's spikes in words."""

import time

from ..analysis.explanation.waits import of_a_spike
from ..analysis.metrics import METRICS
from ..analysis.run_data import RunData
from ..analysis.timeline import Spike
from .cells import clock, listed, number, plural
from .explanation import shares

_MOST_SPIKES = 3


def _causes(stored: RunData, spike: Spike, origin: float) -> str:
    """Return where the time of a spike's longest waits went."""
    if not (waits := [wait for wait in spike.waits if wait.name != "latency"]):
        return " Without first tokens, the rows do not show why." if spike.waits else ""
    wait = max(waits, key=lambda wait: wait.reached)
    tally = of_a_spike(stored.subject, wait.name, origin + spike.start, origin + spike.end, wait.reached / 2)
    if not (fractions := tally.fractions()):
        return ""
    return f" That time went to {shares(fractions, tally.prompt_tokens(int(tally.seconds.argmax())))}."


def _sentence(stored: RunData, spike: Spike, origin: float) -> str:
    start, end = (f"{at:g} s" if spike.end < 600 else clock(at) for at in (spike.start, spike.end))
    moment = time.strftime("%H:%M:%S", time.gmtime(origin + spike.start))
    what = [
        f"{METRICS[wait.name].label} reached {number(wait.reached, 1e3)} ms (usual p99: {number(wait.usual, 1e3)})"
        for wait in reversed(spike.waits)
    ]
    if spike.errors:
        what.append(f"{plural(spike.errors, 'request')} failed")
    text = f"A spike at {start} into the run ({moment} UTC), until {end}: {listed(what)}."
    if spike.lasted:
        text = f"From {start} into the run ({moment} UTC) it was worse, and did not recover: {listed(what)}."
    return text + _causes(stored, spike, origin)


def sentences(stored: RunData) -> list[str]:
    """Return a sentence for each of a run's largest spikes, in the order of time."""
    if (windows := stored.windows) is None:
        return []
    spikes = stored.spikes
    largest = sorted(spikes, key=lambda spike: (-spike.errors, -max((wait.reached for wait in spike.waits), default=0)))
    named = [_sentence(stored, spike, windows.origin) for spike in spikes if spike in largest[:_MOST_SPIKES]]
    if smaller := [f"{spike.start:g}" for spike in spikes if spike not in largest[:_MOST_SPIKES]]:
        named.append(f"Smaller spikes began at {listed(smaller)} s.")
    return named
