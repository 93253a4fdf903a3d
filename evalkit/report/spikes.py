"""A run's spikes in words."""

import time
from collections.abc import Sequence

from ..analysis.explanation.waits import ExplainedSpike
from ..analysis.metrics import METRICS
from .cells import clock, listed, number, plural
from .explanation import causes_text

_A_DATE = 1e9  # an earlier time is one since the start of a log


def _causes(explained: ExplainedSpike) -> str:
    """Return where the time of a spike's longest waits went."""
    if {wait.name for wait in explained.spike.waits} == {"latency"}:
        return " Without first tokens, the rows do not show why."
    return (
        f" That time went to {causes_text(explained.fractions, explained.prompt_tokens)}."
        if explained.fractions
        else ""
    )


def sentence(explained: ExplainedSpike, origin: float) -> str:
    """Return when a spike was, what rose in it, and why. `origin` is the Unix time of the run's first request."""
    spike = explained.spike
    start, end = (f"{at:g} s" if spike.end < 600 else clock(at) for at in (spike.start, spike.end))
    moment = time.strftime(" (%H:%M:%S UTC)", time.gmtime(origin + spike.start)) if origin > _A_DATE else ""
    what = [
        f"{METRICS[wait.name].label} reached {number(wait.reached, 1e3)} ms "
        f"(a typical window's p99: {number(wait.usual, 1e3)})"
        for wait in reversed(spike.waits)
    ]
    if spike.errors:
        what.append(f"{plural(spike.errors, 'request')} failed")
    when = f"A spike at {start} into the run{moment}, until {end}"
    if spike.lasted:
        when = f"From {start} into the run{moment} it was worse, and did not recover"
    return f"{when}: {listed(what)}.{_causes(explained)}"


def sentences(spikes: Sequence[ExplainedSpike], origin: float) -> list[str]:
    """Return a sentence for each of a run's largest spikes, and one for the rest."""
    named = [sentence(explained, origin) for explained in spikes if explained.described]
    if smaller := [f"{explained.spike.start:g}" for explained in spikes if not explained.described]:
        named.append(f"Smaller spikes began at {listed(smaller)} s.")
    return named
