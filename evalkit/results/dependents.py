"""The stored results that rest on some runs, of which whoever deletes those must know."""

from collections.abc import Iterator, Sequence

from ..analysis.comparison.sides import ab_id
from ..commands.fidelity.judgement import server_of
from ..store.rows import FIDELITY, SCORING, InvocationRow, RunRow
from ..store.store import Store


def _result_of(command: InvocationRow, run: RunRow) -> str | None:
    """Return what a command concluded from several runs, such as this one, if anything."""
    if "tune" in (command.findings or {}):
        return "tuning"
    if run.kind in (FIDELITY, SCORING):
        return "fidelity test"
    return "search" if command.search else "A/B test" if ab_id(run.config) else None


def _is_a_side(command: InvocationRow, run: RunRow) -> bool:
    """Return whether a fidelity test names this run. The same id in another file is told apart by its server."""
    verdict = (command.findings or {}).get("fidelity")
    return any(
        level[f"{side}_run"] == run.id and level.get(f"{side}_server") in (None, "", server_of(run))
        for level in ([verdict, *verdict.get("levels", ())] if verdict else ())
        for side in ("reference", "candidate")
    )


def dependents(store: Store, deleted: Sequence[RunRow]) -> Iterator[str]:
    """Yield a sentence for each result that would stay in the database without a run that it rests on."""
    ids = {run.id for run in deleted}
    commands = {command.id: command for command in store.invocations_with("fidelity")}
    commands |= {command_id: store.invocation(command_id) for command_id in {run.invocation_id for run in deleted}}
    for command_id, command in sorted(commands.items()):
        lost = [str(run.id) for run in deleted if run.invocation_id == command_id or _is_a_side(command, run)]
        left = [run for run in store.runs_of(command_id) if run.id not in ids] if lost else []
        if left and (result := _result_of(command, left[0])):
            yield (
                f"The {result} {left[0].name or f'of run {left[0].id}'} rests on run {', '.join(lost)}, and cannot be "
                "judged again without that."
            )
