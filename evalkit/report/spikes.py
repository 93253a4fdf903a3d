"""A run's spikes in words."""

import time
from collections.abc import Sequence

from ..analysis.metrics import METRICS
from ..analysis.run_data import RunData
from ..analysis.timeline import Move, Spike
from .cells import clock, number, plural

_MOST_SPIKES, _MOST_MOVES = 3, 6
_OWN = {
    "in_flight": ("requests in flight", 1.0, ""),
    "throughput.output_tokens": ("output", 1.0, "tokens/s"),
    "prompt_tokens.mean": ("the mean prompt", 1.0, "tokens"),
}
_ECHOES = ("tokens_in", "tokens_out", "prefix_queries", "spec_drafted", "spec_accepted")  # of the run's own throughput
_SERVER_UNITS = {
    **dict.fromkeys(["requests_running", "requests_waiting"], (1.0, "requests")),
    **dict.fromkeys(["cache_usage", "gpu_utilization", "spec_acceptance"], (100.0, "%")),
    **dict.fromkeys(["tokens_in", "prefix_hits", "prefix_queries"], (1.0, "prompt tokens/s")),
    **dict.fromkeys(["tokens_out", "spec_drafted", "spec_accepted"], (1.0, "output tokens/s")),
    "spec_drafts": (1.0, ""),  # the others say it better
    "spec_length": (1.0, "tokens a step"),
    "gpu_power": (1.0, "W"),
    "gpu_memory": (2.0**-30, "GiB"),
}


def server_unit(series: str) -> tuple[str, float, str]:
    """Return a server's series' metric, the factor to what is shown, and its unit, or none if it is not shown."""
    metric = series.removeprefix("server.").removesuffix("_per_second")
    return metric, *_SERVER_UNITS.get(metric, (1.0, "per second" if series.endswith("_per_second") else "value"))


def _move(move: Move) -> str | None:
    if move.name in _OWN:
        label, scale, unit = _OWN[move.name]
    else:
        metric, scale, unit = server_unit(move.name)
        if not unit or metric in _ECHOES:
            return None
        label, unit = f"the server's {metric}", "" if unit in ("requests", "value") else unit
    way = "rose" if move.reached > move.usual else "fell"
    return f"{label} {way} from {number(move.usual, scale)} to {number(move.reached, scale)} {unit}".strip()


def _listed(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]


def _sentence(spike: Spike, origin: float) -> str:
    start, end = (f"{at:g} s" if spike.end < 600 else clock(at) for at in (spike.start, spike.end))
    moment = time.strftime("%H:%M:%S", time.gmtime(origin + spike.start))
    what = [
        f"{METRICS[wait.name].label} reached {number(wait.reached, 1e3)} ms (usual p99: {number(wait.usual, 1e3)})"
        for wait in reversed(spike.waits)
    ]
    if spike.errors:
        what.append(f"{plural(spike.errors, 'request')} failed")
    text = f"A spike at {start} into the run ({moment} UTC), until {end}: {_listed(what)}."
    if spike.lasted:
        text = f"From {start} into the run ({moment} UTC) it was worse, and did not recover: {_listed(what)}."
    if spike.waits and spike.client_stalled > spike.waits[-1].reached / 2:
        return (
            f"{text} The client itself was stalled for {number(spike.client_stalled)} s, so it may not be the server's."
        )
    moved = list(filter(None, map(_move, spike.moved)))[:_MOST_MOVES]
    return f"{text} With it, {_listed(moved)}." if moved else f"{text} Nothing else that was recorded moved with it."


def sentences(stored: RunData) -> list[str]:
    """Return a sentence for each of a run's largest spikes, in the order of time."""
    if (windows := stored.windows) is None:
        return []
    spikes = stored.spikes
    largest = sorted(spikes, key=lambda spike: (-spike.errors, -max((wait.reached for wait in spike.waits), default=0)))
    named = [_sentence(spike, windows.origin) for spike in spikes if spike in largest[:_MOST_SPIKES]]
    if smaller := [f"{spike.start:g}" for spike in spikes if spike not in largest[:_MOST_SPIKES]]:
        named.append(f"Smaller spikes began at {_listed(smaller)} s.")
    return named
