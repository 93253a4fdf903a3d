"""`--rescore`: scores stored replies again, and sends nothing."""

import json
import re
from typing import Any

from .. import reasoning, results
from ..config import Config
from ..config_file import is_masked
from ..errors import EvalkitError
from ..eval_settings import EvalSettings
from ..plugin import Answer, Sample
from ..redact import MASK
from ..report.terminal import Terminal
from ..results import Runs
from ..settings import database_path
from ..store import queries
from ..store.database import Database
from ..workload.exam import Exam
from ..workload.lengths import Ruler
from .earlier import Earlier
from .grader import Grader, was_cut_off

_REPLY = ("output", "tool_calls", "finish_reason", "completion_tokens", "reasoning_tokens", "max_tokens")


def _is_masked(row: dict[str, Any], had_secrets: bool) -> bool:
    """Whether the stored text differs from what was scored. Format 1 did not record that."""
    if row["redacted"] is not None:
        return bool(row["redacted"])
    return had_secrets and MASK in json.dumps([row["output"], row["tool_calls"], row["reference"], row["details"]])


def _could_be(stored: Any, fresh: Any) -> bool:
    """Whether two JSON values are equal, but for what a mask hides."""
    pattern = ".+".join(map(re.escape, json.dumps(stored).split(MASK)))
    return bool(re.fullmatch(pattern, json.dumps(fresh)))


def _sample(row: dict[str, Any], samples: dict[str, Sample] | None) -> Sample:
    if samples is None:
        return Sample("", row["reference"], row["subset"], details=row["details"])
    if row["sample_id"] not in samples:
        raise EvalkitError(f"--dataset-path lacks questions of run {row['run_id']}. Only the references may change.")
    return samples[row["sample_id"]]


def _again(grader: Grader, row: dict[str, Any], sample: Sample) -> dict[str, Any]:
    text = reasoning.split(row["output"] or "").answer  # format 1 left some kinds in the output
    answer = Answer(text, row["tool_calls"] or (), was_cut_off(row))
    made = grader.row(row["sample_id"], row["seq"], sample, answer if row["answered"] else None)
    return made | {"run_id": row["run_id"], "output_hash": row["output_hash"]}


def _scored_again(
    config: Config, earlier: Earlier, rows: list[dict[str, Any]], samples: dict[str, Sample] | None
) -> tuple[list[tuple[float, dict[str, Any]]], int]:
    """Each old score with its new row, and how many rows keep their score because a mask hides what was scored."""
    assert config.task
    grader, found, kept = Grader(config), [], 0
    had_secrets = any(is_masked(name, value) for name, value in earlier.stored.items())
    same_options = all(earlier.stored.get(name) == config.redacted.get(name) for name in config.task.declared())
    for row in rows:
        sample = _sample(row, samples)
        if not _is_masked(row, had_secrets):
            found.append((row["score"], _again(grader, row, sample)))
            continue
        same_answer = _could_be([row["reference"], row["details"]], [sample.reference, sample.details])
        if not (same_options and same_answer and row["scorer"] == grader.scorer):
            raise EvalkitError(
                f"Run {row['run_id']} has replies or references in which a secret, such as a header's value, is "
                f"stored as {MASK}. They cannot be scored in a new way, so nothing was changed. Run the eval again."
            )
        kept += 1
    return found, kept


def bring_up_to_date(config: Config, database: Database, run_id: int, samples: dict[str, Sample]) -> str | None:
    """Before a run is resumed, scores again what an earlier version of its task scored. Returns a note on that."""
    grader = Grader(config)
    with database.reading() as connection:
        old = [row for row in queries.run_scores(connection, run_id, *_REPLY) if row["scorer"] != grader.scorer]
    if not old:
        return None
    had_secrets = any(is_masked(name, value) for name, value in config.redacted.items())
    whole = [row for row in old if config.settings.store_text == "full" and not _is_masked(row, had_secrets)]
    scored = [_again(grader, row, samples[row["sample_id"]]) for row in whole]
    if scored:
        with database.writing() as connection:
            queries.set_scores(connection, scored)
    changed = sum(before["score"] != after["score"] for before, after in zip(whole, scored, strict=True))
    note = f"Run {run_id} was scored by an earlier version of the task. {len(whole):,} replies were scored again"
    if len(whole) < len(old):
        return f"{note}; {len(old) - len(whole):,} keep their old score, since their text was not stored whole."
    return f"{note}, and {changed:,} scores changed."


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

    with Database(database_path(settings.db), note=terminal.note) as database:
        with database.reading() as connection:
            runs = queries.runs_of(connection, earlier.invocation_id)
            rows = [row for run in runs for row in queries.run_scores(connection, run["id"], *_REPLY)]
        scored, kept = _scored_again(config, earlier, rows, samples)
        after = [row for _, row in scored]
        with database.writing() as connection:
            queries.require_over(queries.runs_of(connection, earlier.invocation_id))
            queries.set_scores(connection, after)
            queries.set_config(connection, earlier.invocation_id, with_options(earlier.stored))
            for run in runs:
                queries.update_run(connection, run["id"], config=with_options(run["config"]), status=run["status"])
                results.store_summary(connection, run["id"])
        changed = sum(old != new["score"] for old, new in scored)
        ids = ", ".join(str(run["id"]) for run in runs)
        terminal.note(f"{changed:,} of {len(rows):,} scores changed, in run {ids}.")
        if kept:
            terminal.note(f"{kept:,} were left as they are, since their stored text has {MASK} for a secret.")
        shown = [results.load(database, run["id"])[0] for run in earlier.runs]
        return Runs(shown, under_load=results.load_effect(database, shown), min_score=settings.min_score)
