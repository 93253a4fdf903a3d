"""How well an engine model holds for loads that it was not fitted to."""

from collections.abc import Sequence

import numpy as np

from evalkit_server.engine_model import Profile

from ...prediction.server_profile import HeldOut
from .streams import Streams

_LONG = 2.5  # times a stream's usual gap
_WATCHED, _LEAST_SEEN = 40, 10  # streams whose long gaps are looked at; and the others beside those, in all


def held_out(measured: Streams, rate: float | None, engine: Profile) -> HeldOut:
    """Return how well an engine predicts one load."""
    predicted = measured.replayed(engine)
    # In order of length, since which request meets which prompt is a matter of chance.
    ratios = np.log(np.sort(predicted.tpots) / np.sort(measured.tpots))
    return HeldOut(
        concurrency=measured.concurrency,
        rate=rate,
        requests=len(measured),
        prompt_tokens=float(measured.prompt.mean()),
        output_tokens=float(measured.output.mean()),
        measured=measured.metrics(),
        predicted=predicted.metrics(),
        scatter=float(np.abs(ratios - ratios.mean()).mean()),
    )


def out_of_step(loads: Sequence[Streams]) -> float | None:
    """Return the fraction of other streams that went on while one waited for a prompt, or None if few did wait.

    A long step holds up every stream of its engine, so those that go on are another engine's. Only younger ones count,
    since older ones also go on while a stream is preempted.
    """
    went_on = beside = 0
    for streams in loads:
        for times in streams.times[:: 1 + len(streams) // _WATCHED]:
            if len(gaps := np.diff(times)) < 2:
                continue
            usual = float(np.median(gaps))
            long = np.flatnonzero(gaps > _LONG * usual)
            begins, ends = times[long] + usual / 4, times[long + 1] - usual / 4
            for index in np.flatnonzero((times[0] < streams.first) & (streams.first < times[-1])).tolist():
                other = streams.times[index]
                spans = (other[0] < begins) & (other[-1] > ends)
                chunks = np.searchsorted(other, ends) - np.searchsorted(other, begins)
                went_on, beside = went_on + int((spans & (chunks >= 2)).sum()), beside + int(spans.sum())
    return went_on / beside if beside >= _LEAST_SEEN else None
