"""`--rescore`: scores stored replies again. It sends nothing, unless a judge is named."""

import json
import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import msgspec

from ...analysis.load_names import id_list
from ...config.build import Config
from ...config.output import local_database
from ...config.settings import EvalSettings, JudgeSettings
from ...errors import EvalkitError
from ...load.repairs import split_reasoning
from ...plugin import Answer, Sample
from ...redact import MASK
from ...report.terminal import Terminal
from ...results.runs import Runs
from ...results.summaries import store_summary, summaries_of
from ...run.signals import Signals
from ...store.rows import WAITING, Json, RequestRow, RunRow, ScoreRow, prompt_of
from ...store.store import Store
from ...workload.token_counter import TokenCounter
from .earlier import Earlier
from .judge import judge_run
from .samples import SampleSet
from .scoring import RowScorer, was_cut_off, with_verdict
from .steps import Grading, gradings_of


def _could_be(stored: Any, fresh: Any) -> bool:
    """Return whether two JSON values are equal, apart from masked secrets."""
    pattern = ".+".join(map(re.escape, json.dumps(stored).split(MASK)))
    return bool(re.fullmatch(pattern, json.dumps(fresh)))


def _sample(score: ScoreRow, samples: dict[str, Sample] | None) -> Sample:
    if samples is None:
        return Sample("", score.reference or "", score.subset, details=score.details)
    if prompt_of(score.sample_id) not in samples:
        raise EvalkitError(f"--dataset-path lacks questions of run {score.run_id}. Only the references may change.")
    return samples[prompt_of(score.sample_id)]


def _score_again(scorer: RowScorer, score: ScoreRow, request: RequestRow, sample: Sample) -> ScoreRow:
    """Score a stored reply. A judge's verdict is kept if the judge and the reference are unchanged."""
    text = split_reasoning(request.output or "").answer  # by the marks that are known today
    answer = Answer(text, request.tool_calls or (), was_cut_off(request))
    made = scorer.row(score.sample_id, score.seq, sample, answer if score.answered else None)
    is_same_case = (made.judge, made.reference) == (score.judge, score.reference)
    if made.unscored and is_same_case and score.unscored != WAITING:
        made = with_verdict(made, None if score.unscored else score.score, score.explanation)
    return msgspec.structs.replace(made, run_id=score.run_id, output_hash=score.output_hash)


def _rescored_rows(
    grading: Grading, stored: Json, rows: Sequence[tuple[ScoreRow, RequestRow]], samples: dict[str, Sample] | None
) -> list[ScoreRow]:
    """Return the new rows. A reply whose stored text has a masked secret keeps its score, and is left out."""
    config, scorer, rescored = grading.config, grading.scorer, []
    assert config.task
    same_options = all(stored.get(name) == config.redacted.get(name) for name in config.task.declared())
    for score, request in rows:
        sample = _sample(score, samples)
        # A judge only ever sees the stored text.
        if not score.redacted or not config.task.has_own_score:
            made = _score_again(scorer, score, request, sample)
            if grading.judge and made.unscored:  # a judge that is named again has another try
                made.unscored = WAITING
            rescored.append(made)
            continue
        same_answer = _could_be([score.reference, score.details], [sample.reference, sample.details])
        if not (same_options and same_answer and (score.scorer, score.judge) == (scorer.name, scorer.judge)):
            raise EvalkitError(
                f"Run {score.run_id} has replies or references in which a secret, such as a header's value, is "
                f"stored as {MASK}. They cannot be scored in a new way, so nothing was changed. Run the eval again."
            )
    return rescored


def bring_up_to_date(grading: Grading, store: Store, run_id: int, samples: dict[str, Sample]) -> str | None:
    """Score again what an earlier version of a task scored, before its run is resumed. Return a note on that."""
    config, scorer = grading.config, grading.scorer
    old = [(score, request) for score, request in store.scored_requests(run_id) if score.scorer != scorer.name]
    if not old:
        return None
    whole = [pair for pair in old if config.settings.store_text == "full" and not pair[0].redacted]
    scored = [_score_again(scorer, score, request, samples[score.sample_id]) for score, request in whole]
    if scored:
        store.replace_scores([run_id], scored)
    changed = sum(before.score != after.score for (before, _), after in zip(whole, scored, strict=True))
    note = f"Run {run_id} was scored by an earlier version of the task. {len(whole):,} replies were scored again"
    if len(whole) < len(old):
        return f"{note}; {len(old) - len(whole):,} keep their old score, since their text was not stored in full."
    return f"{note}, and {changed:,} scores changed."


def score_the_unscored(grading: Grading, store: Store, run_id: int, samples: dict[str, Sample]) -> None:
    """Before a run is resumed, score the replies that it stored but did not get to. Masked ones are asked again."""
    scorer, made = grading.scorer, {}
    if grading.config.settings.store_text != "full":
        return
    answered = {row.sample_id for row in store.scores(run_id) if row.answered}
    waiting = [
        row
        for row in store.requests([run_id])
        if row.ends_conversation and row.prompt_id in samples and row.prompt_id not in answered and not row.mask_ignored
    ]
    for row in waiting:
        if row.prompt_id and MASK not in json.dumps([row.output, row.tool_calls]):
            answer = Answer(row.output or "", row.tool_calls or (), was_cut_off(row))
            made[row.prompt_id] = scorer.row(row.prompt_id, row.seq, samples[row.prompt_id], answer)
    if made:
        store.replace_scores([run_id], [msgspec.structs.replace(score, run_id=run_id) for score in made.values()])


def _samples(config: Config[EvalSettings], earlier: Earlier, terminal: Terminal) -> dict[str, Sample] | None:
    assert config.task
    if "dataset_path" in earlier.given and config.settings.dataset_path:
        return SampleSet(config.task, config.settings, TokenCounter(None, chat=True), terminal.note).every
    terminal.note("The references are the stored ones. To read them again, give --dataset-path.")
    return None


def _reconfigured(config: Config[EvalSettings], changeable: Collection[str], stored: Json, run: RunRow | None) -> Json:
    """Return a run's or a command's stored options, with those that `--rescore` may change as they now are."""
    task = next((task for task in config.tasks if run and task.settings.task_name == run.dataset), config)
    kept = {name: value for name, value in stored.items() if name not in changeable}
    return kept | {name: value for name, value in task.redacted.items() if name in changeable}


def rescore(config: Config[EvalSettings], criteria: Json, earlier: Earlier, terminal: Terminal) -> Runs:
    """Score a command's stored replies again: those of all its runs, so that they stay comparable, or of none."""
    from .result import EvalResult, judged_anew  # with NumPy, which a new eval need not wait for

    settings = config.settings
    task_options = [name for task in config.by_task if task.task for name in task.task.declared()]
    earlier.require_same(config, but=[*task_options, "skip_bad_rows", "score_timeout"])
    if settings.store_text != "full":
        raise EvalkitError(f"--store-text {settings.store_text} kept too little of the replies to score them again.")
    if settings.dry_run:
        raise EvalkitError("--rescore sends nothing to the server anyway. Leave out --dry-run.")
    judge_options = list(JudgeSettings.declared())
    is_judge_named = any(name in earlier.given for name in judge_options)
    gradings = {task.name: task for task in gradings_of(config, terminal.note)} if is_judge_named else {}
    with Store(local_database(settings.db), note=terminal.note) as store, Signals() as signals:
        runs, scored = store.runs_of(earlier.invocation_id), []
        before = {(run.id, row.sample_id): row.score for run in runs for row in store.scores(run.id)}
        for task in config.by_task:
            name = task.settings.task_name
            own_runs = [run for run in runs if run.dataset == name or not config.tasks]
            if rows := [pair for run in own_runs for pair in store.scored_requests(run.id)]:
                grading = gradings.get(name) or Grading(task, RowScorer(task, rows[0][0].judge), None)
                scored += _rescored_rows(grading, own_runs[0].config or {}, rows, _samples(task, earlier, terminal))
        run_ids = [run.id for run in runs]
        store.replace_scores(run_ids, scored, partial(_reconfigured, config, [*task_options, *judge_options]))
        signals.defer = True
        for run in runs:
            if (judging := gradings.get(run.dataset or "")) and judging.judge:
                judge_run(judging.judge, store, run.id, terminal, config.redactor, lambda: signals.received)
            store_summary(store, run.id)
        changed = sum(before[run.id, row.sample_id] != row.score for run in runs for row in store.scores(run.id))
        terminal.note(f"{changed:,} of {len(before):,} scores changed, in run {id_list(run_ids)}.")
        if kept := len(before) - len(scored):
            terminal.note(f"{kept:,} were left as they are, since their stored text has {MASK} for a secret.")
        shown = summaries_of(store, [store.runs(run.id)[0] for run in earlier.runs])
        store.update_invocation(earlier.invocation_id, **judged_anew(store, earlier.invocation_id, config, criteria))
        result = EvalResult(shown, criteria, config.redacted, store)
        result.interrupted = signals.received
        return result
