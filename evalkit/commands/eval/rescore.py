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
from ...plugin import PER_TOKEN, Sample
from ...redact import MASK
from ...report.terminal import Terminal
from ...results.runs import Runs
from ...results.summaries import store_summary, summaries_of
from ...run.signals import Signals
from ...store.rows import STILL_TO_SCORE, WAITING, Json, RunRow, ScoreRow
from ...store.store import Store
from ...workload.token_counter import TokenCounter
from .earlier import Earlier
from .samples import SampleSet
from .scoring import Case, RowScorer, with_verdict
from .second_pass import in_parallel, scoring_threads, second_pass
from .steps import scorers_of


def _could_be(stored: Any, fresh: Any) -> bool:
    """Return whether two JSON values are equal, apart from masked secrets."""
    pattern = ".+".join(map(re.escape, json.dumps(stored).split(MASK)))
    return bool(re.fullmatch(pattern, json.dumps(fresh)))


def scored_again(scorer: RowScorer, cases: Sequence[tuple[ScoreRow, Case]]) -> list[ScoreRow]:
    """Return new scores for stored ones. A judge's verdict is kept if the judge and the reference are unchanged."""

    def again(pair: tuple[ScoreRow, Case]) -> ScoreRow:
        score, made = pair[0], scorer.row(pair[1])
        is_same_case = (made.judge, made.reference) == (score.judge, score.reference)
        if made.unscored and is_same_case and score.unscored not in STILL_TO_SCORE:
            made = with_verdict(made, None if score.unscored else score.score, score.explanation)
        return msgspec.structs.replace(made, output_hash=score.output_hash)

    # A quick scorer stays in this thread, where a signal can end it.
    return list(in_parallel(again, cases, scoring_threads()) if scorer.task.is_slow else map(again, cases))


def _rescored(scorer: RowScorer, cases: Sequence[tuple[ScoreRow, Case]], options: Json) -> list[ScoreRow]:
    """Return new scores for those made with these `options`. One whose stored text has a masked secret is left out."""
    same_options = all(options.get(name) == scorer.config.redacted.get(name) for name in scorer.task.declared())
    whole = []
    for score, case in cases:
        if not score.redacted or not scorer.task.has_own_score:  # a judge only ever sees the stored text
            whole.append((score, case))
            continue
        same_answer = _could_be([score.reference, score.details], [case.sample.reference, case.sample.details])
        if not (same_options and same_answer and (score.scorer, score.judge) == (scorer.name, scorer.judge_name)):
            raise EvalkitError(
                f"Run {score.run_id} has replies or references in which a secret, such as a header's value, is "
                f"stored as {MASK}. They cannot be scored in a new way, so nothing was changed. Run the eval again."
            )
    rows = scored_again(scorer, whole)
    for row in rows:
        if scorer.judge and row.unscored:  # a judge that is named again has another try
            row.unscored = WAITING
    return rows


def _samples(scorer: RowScorer, earlier: Earlier, terminal: Terminal) -> dict[str, Sample] | None:
    """Return a task's samples, if their references are to be read again."""
    if scorer.task.metric == PER_TOKEN:  # which has no references
        return None
    if "dataset_path" in earlier.given and scorer.settings.dataset_path:
        return SampleSet(scorer.task, scorer.settings, TokenCounter(None, chat=True), terminal.note).every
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
    declared = (option for task in config.by_task if task.task for option in task.task.declared().values())
    task_options = [option.name for option in declared if "workload" not in option.roles]  # those change what is asked
    earlier.require_same(config, but=[*task_options, "skip_bad_rows", "score_timeout"])
    if settings.store_text != "full":
        raise EvalkitError(f"--store-text {settings.store_text} kept too little of the replies to score them again.")
    if settings.dry_run:
        raise EvalkitError("--rescore sends nothing to the server anyway. Leave out --dry-run.")
    judge_options = list(JudgeSettings.declared())
    with_judge = scorers_of(config, terminal.note) if earlier.given.keys() & judge_options else []
    scorers = {scorer.settings.task_name: scorer for scorer in with_judge}
    with Store(local_database(settings.db), note=terminal.note) as store, Signals() as signals:
        runs, scored = store.runs_of(earlier.invocation_id), []
        before = {(run.id, row.sample_id): row.score for run in runs for row in store.scores(run.id)}
        for task in config.by_task:
            name = task.settings.task_name
            its_runs = [run for run in runs if run.dataset == name or not config.tasks]
            if rows := [pair for run in its_runs for pair in store.scored_requests(run.id)]:
                scorer = scorers.get(name) or RowScorer(task, judge_name=rows[0][0].judge)
                cases = scorer.stored_cases(store, rows, _samples(scorer, earlier, terminal))
                scored += _rescored(scorer, cases, its_runs[0].config or {})
        run_ids = [run.id for run in runs]
        store.replace_scores(run_ids, scored, partial(_reconfigured, config, [*task_options, *judge_options]))
        signals.defer = True
        for run in runs:
            if (judging := scorers.get(run.dataset or "")) and judging.judge:
                second_pass(judging, store, run.id, terminal, signals)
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
