"""A tuning's runs, with its ranking and the sizing of its winner."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis import capacity
from ..analysis.ranking import Ranking
from ..analysis.run import Run
from ..analysis.sizing import sizing_at, unsized
from ..analysis.sweeps import load_of
from ..config.sizing import assumed_by
from ..store.store import Store
from .runs import Runs


def tuned(store: Store, runs: Sequence[Run], ranking: Ranking, given: Mapping[str, Any]) -> Runs:
    """`given` are sizing options, which override those that the winner was measured with."""
    winner, found = ranking.winner, Runs(runs, tune=ranking)
    best = next((run for run in runs if winner and run.id == winner.run), None)
    if not runs:
        return found
    measured = best or next((run for run in runs if run.kind == "perf"), runs[0])
    assumed = assumed_by(store.runs(measured.id)[0].config or {}, given)
    if winner and best and any(assumed):
        own = [run for run in runs if run.id in winner.runs and run.kind == "perf"]
        searched = "search" in (store.invocation(best.invocation_id).config or {})
        at_best = [best] if searched else [run for run in own if load_of(run) == load_of(best)]
        command = f"evalkit tune FILE --search rate --expected-rate {assumed.expected_rate or 1:g}"
        found.sizing = sizing_at(capacity.at(at_best, searched), own, assumed, command)
    elif any(assumed):
        found.sizing = unsized("no setting won.", measured.rate_unit, assumed)
    return found
