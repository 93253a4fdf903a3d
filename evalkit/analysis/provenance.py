"""What only a comparison shows of where replies came from: another model, a cache, or a broken server's loop."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ..load.endings import LOOP
from .reply_origin import Sighting, is_same_model
from .rows import Rows
from .run import Run, fraction_of_replies
from .run_data import RunData

_NEGLIGIBLE_LOOPS = 0.02  # of the replies


def reasons_not_to_pass(baseline: Sequence[RunData], candidate: Sequence[RunData]) -> Iterator[str]:
    """Yield a sentence for each sign that one side's replies are not those of the model that the other has."""
    before, after = baseline[-1].run, candidate[0].run
    if before.model == after.model and _names_itself(before) and after.reply_models and not _names_itself(after):
        named = next(iter(after.reply_models))
        yield f"{before.model} answered the baseline, but the candidate's replies name {named}."
    for one, other in product(baseline, candidate):
        if count := _replayed(one, other):
            yield (
                f"Runs {one.run.id} and {other.run.id} have {count:,} replies with the same response ids, so a cache "
                "replayed them. Turn off the gateway's cache, or measure the server directly."
            )


def _names_itself(run: Run) -> bool:
    return any(is_same_model(run.model or "", named) for named in run.reply_models)


def _replayed(one: RunData, other: RunData) -> int:
    """Return how many replies of either run are copies of the other's."""
    ids, other_ids = (np.unique(side.rows.ok.known("response_id")) for side in (one, other))
    if min(len(ids), len(other_ids)) < 2:  # the server may have one id for every reply
        return 0
    shared = np.intersect1d(ids, other_ids)
    if one.run.url != other.run.url:  # two servers may each count their replies from 1
        shared = shared[shared > 0]
    first, second = (_sightings(side.rows.ok, shared) for side in (one, other))
    by_id = {reply.key: reply for reply in first}
    return sum(reply.copies(by_id[reply.key]) or by_id[reply.key].copies(reply) for reply in second)


def _sightings(rows: Rows, ids: np.ndarray) -> list[Sighting]:
    rows = rows.where(np.isin(rows["response_id"], ids))
    columns = [rows[name] for name in ("response_id", "output_characters", "start_time", "latency")]
    streaming = np.nan_to_num(rows["latency"] - rows["ttft"])
    return [Sighting(*row) for row in np.column_stack([*columns, streaming]).tolist()]


def more_loops(baseline: Sequence[Run], candidate: Sequence[Run]) -> str | None:
    """Return a sentence if far more of the candidate's replies loop than of the baseline's, or far more tightly.

    Forced lengths make sound models loop too, so only the baseline can show what is usual.
    """
    usual, seen = (max(run.repetition or 0 for run in side) for side in (baseline, candidate))
    (was, had), (now, has) = (fraction_of_replies(side, "looped") for side in (baseline, candidate))
    opening = f"{now:.0%} of the candidate's replies loop on one token or phrase"
    cure = "A broken server does that, and speculative decoding then makes it look fast."
    if not usual:  # the baseline was stored without this measure
        return f"{opening}. {cure}" if any(run.warns("looping") for run in candidate) else None
    both = (was * had + now * has) / (had + has)
    if now - was > max(_NEGLIGIBLE_LOOPS, was, 3 * math.sqrt(both * (1 - both) * (1 / had + 1 / has))):
        return f"{opening}, against {was:.0%} of the baseline's. {cure}"
    is_tighter = now > 0.9 and seen > max(LOOP, 2 * usual)
    return f"{opening}, and with far less text in the loop than the baseline's. {cure}" if is_tighter else None
