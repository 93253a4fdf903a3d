"""`--rescore`: scores stored replies again, and sends nothing."""

from typing import Any

from .. import results
from ..config import Config
from ..errors import EvalkitError
from ..eval_settings import EvalSettings
from ..plugin import Answer, Sample
from ..report.terminal import Terminal
from ..results import Runs
from ..settings import database_path
from ..store import queries
from ..store.database import Database
from ..workload.exam import Exam
from ..workload.lengths import Ruler
from .earlier import Earlier
from .grader import Grader


def _again(grader: Grader, row: dict[str, Any], samples: dict[str, Sample] | None) -> dict[str, Any]:
    if samples is None:
        sample = Sample("", row["reference"], row["subset"], details=row["details"])
    elif row["sample_id"] in samples:
        sample = samples[row["sample_id"]]
    else:
        raise EvalkitError(f"--dataset-path lacks questions of run {row['run_id']}. Only the references may change.")
    answer = Answer(row["output"] or "", row["tool_calls"] or (), row["finish_reason"] == "length")
    made = grader.row(row["sample_id"], row["seq"], sample, answer if row["answered"] else None)
    return made | {"run_id": row["run_id"], "output_hash": row["output_hash"]}


def rescore(config: Config, earlier: Earlier, terminal: Terminal) -> Runs:
    """Every run of the invocation is scored, so that they stay comparable; or else none is."""
    settings, task = config.settings, config.task
    assert task and isinstance(settings, EvalSettings)
    earlier.require_same(config, but=[*task.declared(), "skip_bad_rows"])
    if settings.store_text != "full":
        raise EvalkitError(f"--store-text {settings.store_text} kept too little of the replies to score them again.")
    if settings.dry_run:
        raise EvalkitError("--rescore sends nothing as it is. Leave out --dry-run.")
    samples = None
    if "dataset_path" in earlier.given:
        samples = Exam(task, settings, Ruler(None, chat=True), terminal.note).every
    else:
        terminal.note("The references are the stored ones. To read them again, give --dataset-path.")

    def with_options(stored: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in stored.items() if name not in task.declared()}
        return kept | {name: config.redacted[name] for name in task.changed()}

    grader = Grader(config)
    with Database(database_path(settings.db)) as database:
        with database.reading() as connection:
            runs = queries.runs_of(connection, earlier.invocation_id)
        before = results.scored_replies(database, [run["id"] for run in runs])
        after = [_again(grader, row, samples) for row in before]
        with database.writing() as connection:
            queries.require_over(queries.runs_of(connection, earlier.invocation_id))
            queries.set_scores(connection, after)
            queries.set_config(connection, earlier.invocation_id, with_options(earlier.stored))
            for run in runs:
                queries.update_run(connection, run["id"], config=with_options(run["config"]), status=run["status"])
                results.store_summary(connection, run["id"])
        changed = sum(old["score"] != new["score"] for old, new in zip(before, after, strict=True))
        ids = ", ".join(str(run["id"]) for run in runs)
        terminal.note(f"{changed:,} of {len(after):,} scores changed, in run {ids}.")
        shown = [results.load(database, run["id"])[0] for run in earlier.runs]
        return Runs(shown, under_load=results.load_effect(database, shown), min_score=settings.min_score)
