"""`--resume`: the planner that sends the samples that stored runs are missing."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ...config.build import Config
from ...config.output import local_database
from ...config.settings import EvalSettings
from ...errors import EvalkitError
from ...redact import MASK
from ...run.planners.base import Note, Planner
from ...run.runner import Runner
from ...store.rows import RunRow
from ...store.store import Store
from .earlier import Earlier
from .rescore import scored_again
from .scoring import Case, RowScorer, is_answered, is_whole, stored_answer
from .steps import EvalStep, planned_runs
from .workload import EvalWorkload


def has_only_scoring_left(earlier: Earlier, config: Config[EvalSettings]) -> bool:
    """Return whether an eval with a second pass has nothing left to send to the server."""
    has_second_pass = config.settings.judge_url or any(task.task and task.task.is_slow for task in config.by_task)
    if not has_second_pass or (earlier.whole and len(earlier.runs) < planned_runs(config)):
        return False
    with Store(local_database(config.settings.db)) as store:
        return all(
            run.status == "complete"
            and sum(is_answered(row, config.settings) for row in store.scores(run.id)) == run.samples
            for run in earlier.runs
        )


def require_same_judge(earlier: Earlier, store: Store, scorers: Sequence[RowScorer]) -> None:
    """Refuse to add to runs that another judge, or another rubric, has graded."""
    judges = {scorer.settings.task_name: scorer.judge_name for scorer in scorers if scorer.judge}
    for run in earlier.runs if judges else ():
        name = judges.get(run.dataset or "")
        if others := {row.judge for row in store.scores(run.id)} - {name}:
            raise EvalkitError(
                f"The judge of run {run.id} was {others.pop() or 'none'}, and is now {name or 'none'}. Give the same "
                f"one, or have the new one judge every reply: --rescore {run.id} with --judge-url."
            )


def resumed(earlier: Earlier, steps: Sequence[EvalStep], runner: Runner) -> Planner[None]:
    """Finish the runs that were named; and for a whole command, also those that it never began."""
    store, note = runner.store, runner.terminal.note
    for run in earlier.runs:
        _require_same_questions(run, steps[run.step], store)
    begun = {(run.step, run.repeat): run for run in reversed(earlier.runs)}
    for step, repeat in product(steps, range(runner.config.settings.repeat)):
        if stored := begun.get((step.index, repeat)):
            _bring_up_to_date(stored.id, step, store, note)
            _score_the_unscored(stored.id, step, store)
            done = {row.sample_id for row in store.scores(stored.id) if is_answered(row, step.scorer.settings)}
            rest = EvalWorkload(step.workload.sample_set, step.workload.lengths, done)
            note(f"Run {stored.id} has {len(rest.left):,} of its {len(step.workload.left):,} samples left to ask.")
            yield replace(step.asking(rest), repeat=repeat, continues=stored)
        elif earlier.whole:
            yield replace(step, repeat=repeat)


def _require_same_questions(run: RunRow, step: EvalStep, store: Store) -> None:
    """Refuse a changed model, prompts or references, which comparing the options does not reveal."""
    scorer, redactor = step.scorer, step.scorer.config.redactor
    if run.model != (model := redactor.text(step.target.model or "")):
        raise EvalkitError(f"Run {run.id} used {run.model}, and the server now has {model}. Start a new run.")
    if run.workload_hash != step.workload_hash(redactor, forced_length=False):
        raise EvalkitError(
            f"Run {run.id} had other samples or prompts, or they cannot be shown to be the same. Give it the same "
            "data, or start a new run."
        )
    for row in store.scores(run.id):
        reference = scorer.text(step.workload.sample_set.samples[row.sample_id].reference)
        # An earlier version may have parsed the same reference differently, and its rows are scored again.
        if row.scorer == scorer.name and row.reference != reference:
            raise EvalkitError(
                f"Run {run.id} was scored by other references. First bring it up to date with --rescore {run.id} "
                "and --dataset-path."
            )


def _bring_up_to_date(run_id: int, step: EvalStep, store: Store, note: Note) -> None:
    """Score again what an earlier version of the task scored."""
    scorer = step.scorer
    if not (old := [pair for pair in store.scored_requests(run_id) if pair[0].scorer != scorer.name]):
        return
    whole = [pair for pair in old if is_whole(pair[0], scorer.settings)]
    if rows := scored_again(scorer, scorer.stored_cases(store, whole, step.workload.sample_set.samples)):
        store.replace_scores([run_id], rows)
    before = {score.sample_id: score.score for score, _ in whole}
    text = f"Run {run_id} was scored by an earlier version of the task. {len(rows):,} replies were scored again"
    if kept := len(old) - len(rows):
        note(f"{text}; {kept:,} keep their old score, since their text was not stored in full.")
    else:
        note(f"{text}, and {sum(row.score != before[row.sample_id] for row in rows):,} scores changed.")


def _score_the_unscored(run_id: int, step: EvalStep, store: Store) -> None:
    """Score the replies that a run stored but did not get to. Masked ones are asked again."""
    scorer, samples, rows = step.scorer, step.workload.sample_set.samples, {}
    if scorer.settings.store_text != "full" or scorer.task.scores_prompts:
        return
    unanswered = samples.keys() - {row.sample_id for row in store.scores(run_id) if row.answered}
    for row in [row for row in store.requests([run_id]) if row.ends_conversation and row.prompt_id in unanswered]:
        key, is_masked = row.prompt_id or "", MASK in json.dumps([row.output, row.tool_calls])
        if not (is_masked or row.mask_ignored) and (row.logprobs or not scorer.task.top_logprobs):
            rows[key] = scorer.first_row(Case(run_id, row.seq, key, samples[key], stored_answer(row)))
    if rows:
        store.replace_scores([run_id], list(rows.values()))
