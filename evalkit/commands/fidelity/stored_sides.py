"""The stored runs that a word means as a side of `fidelity`. Their roles decide, and never their order."""

from ...analysis.run import server_of
from ...errors import EvalkitError
from ...results.selection import Selection
from ...store.rows import CANDIDATE, FIDELITY, RECORDING, REFERENCE, SCORING, RunRow
from .recording import Recording
from .result import stored_fidelity

_BY_ID = "Record it again, or give a run's id; `evalkit runs` lists them."


def _role(run: RunRow, selection: Selection) -> str:
    """Return a run's role in its command. Where none is stored, step 0 is the first server's."""
    if run.role:
        return run.role
    if not any(other.step == 0 and server_of(other) == server_of(run) for other in selection.rows):
        return CANDIDATE
    if any(server_of(other) != server_of(run) for other in selection.rows):
        return REFERENCE
    if not (verdict := stored_fidelity(selection)):
        return RECORDING
    steps = {other.id: other.step for other in selection.rows}
    tested = [steps[at_load.candidate_run] for at_load in verdict.levels or [verdict] if at_load.candidate_run in steps]
    return REFERENCE if not tested else CANDIDATE if 0 in tested else RECORDING


def _reference_in(selection: Selection) -> RunRow:
    first = next((run for run in selection.rows if run.step == 0), None)
    if first is None:
        raise EvalkitError(f"The reference of {selection.label} was deleted, or not copied with it. {_BY_ID}")
    if _role(first, selection) == CANDIDATE and not (
        (tested := stored_fidelity(selection)) and tested.verdict == "pass"
    ):
        raise EvalkitError(f"{selection.label} is a candidate that did not pass, so it is no reference. {_BY_ID}")
    return first


def _candidate_in(selection: Selection) -> RunRow:
    if selection.mixes_servers:
        raise EvalkitError(f"{selection.label} has several settings of a tuning. Name one run, by its id.")
    if tested := [run for run in selection.rows if run.kind == FIDELITY and _role(run, selection) != REFERENCE]:
        return tested[0]
    raise EvalkitError(f"{selection.label} has a reference, but no run of its candidate. {_BY_ID}")


def stored_side(selection: Selection, *, is_candidate: bool, is_tested: bool) -> Recording:
    """Return the runs of a stored side. `is_tested` says that each of its loads gets a verdict."""
    if doubt := selection.superseded():
        raise EvalkitError(doubt)
    if selection.rows[0].invocation_id != selection.rows[-1].invocation_id:
        raise EvalkitError(f"{selection.label} names several commands. Give one at a time.")
    # Whoever picks a run from its command, as by its id, has chosen its role.
    is_named = selection.is_one_command and any(run.kind == FIDELITY for run in selection.rows)
    anchor = (_candidate_in if is_candidate else _reference_in)(selection) if is_named else selection.rows[0]

    def is_of_the_side(run: RunRow) -> bool:
        return (server_of(run), run.tags) == (server_of(anchor), anchor.tags) and run.role in (anchor.role, None)

    loads = sorted(
        (run for run in selection.rows if run.kind == FIDELITY and is_of_the_side(run)), key=lambda run: run.step
    )
    # A run that is named by its id must get the verdict that it got when it was made.
    scoring = [
        run for run in selection.store.runs_of(anchor.invocation_id) if run.kind == SCORING and is_of_the_side(run)
    ]
    side = Recording(selection.store, loads + scoring)
    if not loads:
        raise EvalkitError(
            f"Run {anchor.id} is not a fidelity run. Record one with `evalkit fidelity URL --name NAME`."
        )
    if not any(row.logprobs for row in side.answered(loads[0])):
        raise EvalkitError(f"{selection.label} has no replies with log probabilities. Record it again.")
    if unfinished := [run.id for run in loads if run.status != "complete"]:
        raise EvalkitError(f"Run {unfinished[0]} is unfinished. Record it again.")
    planned = len(selection.config().get("parallel", ())) if is_named and "tune" not in selection.findings else 0
    if is_tested and _role(anchor, selection) != REFERENCE and len(loads) < planned:
        raise EvalkitError(f"{selection.label} has runs at only {len(loads)} of its {planned} loads. {_BY_ID}")
    return side
