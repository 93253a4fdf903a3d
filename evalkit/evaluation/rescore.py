"""`--rescore`: scores stored replies again, and sends nothing."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ..config.build import Config
from ..config.results import local_database
from ..config.settings import EvalSettings
from ..config.stored import is_masked
from ..errors import EvalkitError
from ..load import reasoning
from ..plugin import Answer, Sample
from ..redact import MASK
from ..report.terminal import Terminal
from ..results import selection
from ..results.runs import Runs
from ..results.summaries import store_summary, summaries_of
from ..store.rows import RequestRow, ScoreRow
from ..store.store import Store
from ..workload.token_counter import TokenCounter
from .earlier import Earlier
from .samples import SampleSet
from .scoring import Scorer, was_cut_off


def _is_masked(score: ScoreRow, request: RequestRow, had_secrets: bool) -> bool:
    """Whether the stored text differs from what was scored. Format 1 did not record that."""
    if score.redacted is not None:
        return score.redacted
    return had_secrets and MASK in json.dumps([request.output, request.tool_calls, score.reference, score.details])


def _could_be(stored: Any, fresh: Any) -> bool:
    """Whether two JSON values are equal, but for what a mask hides."""
    pattern = ".+".join(map(re.escape, json.dumps(stored).split(MASK)))
    return bool(re.fullmatch(pattern, json.dumps(fresh)))


def _sample(score: ScoreRow, samples: dict[str, Sample] | None) -> Sample:
    if samples is None:
        return Sample("", score.reference or "", score.subset, details=score.details)
    if score.sample_id not in samples:
        raise EvalkitError(f"--dataset-path lacks questions of run {score.run_id}. Only the references may change.")
    return samples[score.sample_id]


def _again(scorer: Scorer, score: ScoreRow, request: RequestRow, sample: Sample) -> ScoreRow:
    text = reasoning.split(request.output or "").answer  # format 1 left some kinds in the output
    answer = Answer(text, request.tool_calls or (), was_cut_off(request))
    made = scorer.row(score.sample_id, score.seq, sample, answer if score.answered else None)
    return msgspec.structs.replace(made, run_id=score.run_id, output_hash=score.output_hash)


def _scored_again(
    config: Config[EvalSettings],
    earlier: Earlier,
    rows: Sequence[tuple[ScoreRow, RequestRow]],
    samples: dict[str, Sample] | None,
) -> tuple[list[tuple[float, ScoreRow]], int]:
    """Each old score with its new row, and how many rows keep their score because a mask hides what was scored."""
    assert config.task
    scorer, found, kept = Scorer(config.task, config.settings, config.redactor), [], 0
    had_secrets = any(is_masked(name, value) for name, value in earlier.stored.items())
    same_options = all(earlier.stored.get(name) == config.redacted.get(name) for name in config.task.declared())
    for score, request in rows:
        sample = _sample(score, samples)
        if not _is_masked(score, request, had_secrets):
            found.append((score.score, _again(scorer, score, request, sample)))
            continue
        same_answer = _could_be([score.reference, score.details], [sample.reference, sample.details])
        if not (same_options and same_answer and score.scorer == scorer.name):
            raise EvalkitError(
                f"Run {score.run_id} has replies or references in which a secret, such as a header's value, is "
                f"stored as {MASK}. They cannot be scored in a new way, so nothing was changed. Run the eval again."
            )
        kept += 1
    return found, kept


def bring_up_to_date(
    config: Config[EvalSettings], scorer: Scorer, store: Store, run_id: int, samples: dict[str, Sample]
) -> str | None:
    """Before a run is resumed, scores again what an earlier version of its task scored. Returns a note on that."""
    old = [(score, request) for score, request in store.scored_requests(run_id) if score.scorer != scorer.name]
    if not old:
        return None
    had_secrets = any(is_masked(name, value) for name, value in config.redacted.items())
    whole = [pair for pair in old if config.settings.store_text == "full" and not _is_masked(*pair, had_secrets)]
    scored = [_again(scorer, score, request, samples[score.sample_id]) for score, request in whole]
    if scored:
        store.replace_scores([run_id], scored)
    changed = sum(before.score != after.score for (before, _), after in zip(whole, scored, strict=True))
    note = f"Run {run_id} was scored by an earlier version of the task. {len(whole):,} replies were scored again"
    if len(whole) < len(old):
        return f"{note}; {len(old) - len(whole):,} keep their old score, since their text was not stored whole."
    return f"{note}, and {changed:,} scores changed."


def rescore(config: Config[EvalSettings], earlier: Earlier, terminal: Terminal) -> Runs:
    """Every run of the invocation is scored, so that they stay comparable; or else none is."""
    settings, task = config.settings, config.task
    assert task
    earlier.require_same(config, but=[*task.declared(), "skip_bad_rows"])
    if settings.store_text != "full":
        raise EvalkitError(f"--store-text {settings.store_text} kept too little of the replies to score them again.")
    if settings.dry_run:
        raise EvalkitError("--rescore sends nothing as it is. Leave out --dry-run.")
    samples = None
    if "dataset_path" in earlier.given:
        samples = SampleSet(task, settings, TokenCounter(None, chat=True), terminal.note).every
    else:
        terminal.note("The references are the stored ones. To read them again, give --dataset-path.")

    def with_options(stored: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in stored.items() if name not in task.declared()}
        return kept | {name: config.redacted[name] for name in task.changed()}

    with Store(local_database(settings.db), note=terminal.note) as store:
        run_ids = [run.id for run in store.runs_of(earlier.invocation_id)]
        rows = [pair for run_id in run_ids for pair in store.scored_requests(run_id)]
        scored, kept = _scored_again(config, earlier, rows, samples)
        store.replace_scores(run_ids, [row for _, row in scored], with_options)
        for run_id in run_ids:
            store_summary(store, run_id)
        changed = sum(old != new.score for old, new in scored)
        terminal.note(f"{changed:,} of {len(rows):,} scores changed, in run {', '.join(map(str, run_ids))}.")
        if kept:
            terminal.note(f"{kept:,} were left as they are, since their stored text has {MASK} for a secret.")
        shown = summaries_of(store, [store.runs(run.id)[0] for run in earlier.runs])
        return Runs(shown, under_load=selection.load_effect(store, shown), min_score=settings.min_score)
