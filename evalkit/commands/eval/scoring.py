"""Makes a sample's score from its reply, live or stored."""

import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError, describe_crash
from ...load.endings import ending_of, used_its_cap
from ...load.repairs import split_reasoning
from ...plugin import PER_TOKEN, Answer, Likelihood, Sample, Score
from ...store.rows import NO_VERDICT, PENDING, WAITING, Json, RequestRow, ScoreRow, prompt_of, unpack_logprobs
from ...store.store import Store
from .judge import Judge

PLACE = "continuation"  # the key in a request's `extra` for which of its sample's continuations it scored
_JUDGED = "model-judged score"
_LONGEST_EXPLANATION = 4000
_OUT_OF_TIME = "scoring it took too long, as a pattern that backtracks can; see --score-timeout"
_CHECK_EVERY, _FOR_OTHER_THREADS = 0.05, 0.01  # seconds
_LEAST_SECONDS, _TIMES_THE_SLOWEST = 0.25, 20  # the CPU time that a score gets, once another has run out of time


def was_cut_off(row: RequestRow) -> bool:
    """Return whether a cap or a filter ended a reply."""
    is_stopped = ending_of(row.finish_reason or "") in ("length", "filtered")
    return is_stopped or used_its_cap(row.completion_tokens, row.reasoning_tokens, row.max_tokens)


def stored_answer(request: RequestRow) -> Answer:
    """Return the answer in a stored reply."""
    text = split_reasoning(request.output or "").answer  # by the marks that are known today
    return Answer(text, request.tool_calls or (), was_cut_off(request), unpack_logprobs(request.logprobs))


def _stored_likelihoods(store: Store, run_id: int) -> dict[str, list[Likelihood]]:
    """Return the likelihoods of each sample's continuations, from its latest requests."""
    by_sample: dict[str, dict[int, Likelihood]] = {}
    for row in store.requests([run_id]):
        if row.logprobs and row.extra and PLACE in row.extra:
            likelihood = Likelihood(row.output or "", unpack_logprobs(row.logprobs))
            by_sample.setdefault(row.prompt_id or "", {})[row.extra[PLACE]] = likelihood
    return {key: [by_place[place] for place in sorted(by_place)] for key, by_place in by_sample.items()}


class Case(NamedTuple):
    """A sample and its answer, with the request that gave it."""

    run_id: int
    seq: int
    sample_id: str
    sample: Sample
    answer: Answer | None  # None if the request failed
    seqs: Mapping[str, int] = {}  # where each label had a request, its `seq`; the score then names the chosen one's


def is_whole(score: ScoreRow, settings: EvalSettings) -> bool:
    """Return whether a score's reply and reference are stored just as they were."""
    return settings.store_text == "full" and not score.redacted


def is_answered(score: ScoreRow, settings: EvalSettings) -> bool:
    """Return whether a score's sample need not be asked again."""
    return score.answered and (score.unscored != PENDING or is_whole(score, settings))


def with_verdict(row: ScoreRow, grade: float | None, explanation: str | None) -> ScoreRow:
    """Return the score of a reply that waited for the judge, with its grade."""
    # Not `replace`, since `row` may be a StoredScore, which has a field that the table lacks.
    made = ScoreRow(**{name: getattr(row, name) for name in ScoreRow.__struct_fields__})
    made.explanation = explanation and explanation[-_LONGEST_EXPLANATION:]
    if grade is None:
        made.score, made.weight, made.unscored = 0.0, 0.0, NO_VERDICT
    else:
        made.score, made.weight, made.unscored = grade, 1.0, None
    return made


class _OutOfTime(BaseException):
    """Raised inside a scorer. It is no `Exception`, so that the scorer's own handlers let it through."""


class _TimeLimit:
    """The limit on the time that scoring one reply may take.

    Once a score has run out of time, the later ones get far less of the CPU, or a slow pattern would cost the whole
    limit for every reply.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._slowest, self._has_struck = seconds, 0.0, False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            yield
            return
        most_cpu = max(_LEAST_SECONDS, _TIMES_THE_SLOWEST * self._slowest) if self._has_struck else self._seconds
        deadline, cpu, is_scoring = time.monotonic() + self._seconds, time.thread_time(), True

        def check(*_: object) -> None:
            nonlocal is_scoring
            time.sleep(_FOR_OTHER_THREADS)  # a pattern holds the interpreter's lock, and rows wait to be written
            if is_scoring and (time.monotonic() > deadline or time.thread_time() - cpu > most_cpu):
                is_scoring, self._has_struck = False, True
                raise _OutOfTime

        handler = signal.signal(signal.SIGALRM, check)
        timer = signal.setitimer(signal.ITIMER_REAL, _CHECK_EVERY, _CHECK_EVERY)
        try:
            yield
            self._slowest = max(self._slowest, time.thread_time() - cpu)
        finally:
            is_scoring = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)


class RowScorer:
    """Scores one task's replies. With a judge, each waits for a grade, and the task's scores are `other_scores`."""

    def __init__(self, config: Config[EvalSettings], judge: Judge | None = None, judge_name: str | None = None) -> None:
        """A `judge_name` alone is that of a judge whose stored verdicts are kept, and who is not asked again."""
        assert config.task
        self.config, self.task, self.settings, self._redactor = config, config.task, config.settings, config.redactor
        self.name = f"{config.settings.task_name}/{config.task.version}"
        self.judge, self.judge_name = judge, judge.name if judge else judge_name
        self.has_second_pass = judge is not None or config.task.is_slow
        self._time_limit = _TimeLimit(config.settings.score_timeout)
        # What waits for a slow scorer, by run and sample. The stored text may be masked, cut or left out.
        self.held: dict[tuple[int, str], Case] = {}
        config.task.check()

    def stored_cases(
        self, store: Store, rows: Sequence[tuple[ScoreRow, RequestRow]], samples: Mapping[str, Sample] | None = None
    ) -> list[tuple[ScoreRow, Case]]:
        """Return stored scores, each with its case. Without `samples`, the references are the stored ones."""
        run_ids = {score.run_id for score, _ in rows} if self.task.scores_prompts else ()
        by_run, cases = {run_id: _stored_likelihoods(store, run_id) for run_id in run_ids}, []
        for score, request in rows:
            run_id, key = score.run_id, score.sample_id
            as_stored = Sample("", score.reference or "", score.subset, details=score.details)
            if not (sample := samples.get(prompt_of(key)) if samples else as_stored):
                raise EvalkitError(f"--dataset-path lacks questions of run {run_id}. Only the references may change.")
            likelihoods = by_run.get(run_id, {}).get(key)
            answer = Answer("", likelihoods=likelihoods) if likelihoods else stored_answer(request)
            cases.append((score, Case(run_id, score.seq, key, sample, answer if score.answered else None)))
        return cases

    def text(self, text: str | None) -> str | None:
        """Return a text as it is stored: redacted, or left out."""
        return None if text is None or self.settings.store_text == "none" else self._redactor.text(str(text))

    def first_row(self, case: Case) -> ScoreRow:
        """Score one reply during its run; or for a slow scorer, hold it back and return a row that says so."""
        if not self.task.is_slow:
            return self.row(case)
        self.held[case.run_id, case.sample_id] = case
        row = self._row(case, {self.task.metric: Score(None, 0)})
        row.weight, row.extracted, row.unscored = 0.0, row.answered, PENDING
        return row

    def row(self, case: Case) -> ScoreRow:
        """Score one reply."""
        answer, sample = case.answer, case.sample
        if answer:  # the one token that `--constrain` asks for is the whole answer
            cut_off, limit = answer.cut_off and not self.settings.constrain, self.settings.score_timeout
            answer = replace(answer, text=answer.text.strip(), cut_off=cut_off, time_limit=limit)
        try:
            scores, timed_out = self._scores(answer or Answer(""), sample), False
        except _OutOfTime:
            scores, timed_out = self._zeros(sample), True
        if answer is None:  # a log probability of 0 would be the best there is, so it gets no weight
            scores = {name: Score(None, 0, s.weight * (PER_TOKEN not in scores)) for name, s in scores.items()}
        return self._row(case._replace(answer=answer), scores, timed_out)

    def _row(self, case: Case, scores: Mapping[str, Score], timed_out: bool = False) -> ScoreRow:
        run_id, seq, sample_id, sample, answer, seqs = case
        metric, score = self._headline(scores, answer)
        waits = self.judge_name is not None and score.prediction is not None
        output = answer and json.dumps([answer.text, [[c["name"], c["arguments"]] for c in answer.tool_calls]])
        texts = answer and [answer.text, list(answer.tool_calls), *(each.text for each in answer.likelihoods)]
        if answer and answer.likelihoods:  # their last digits change with the batch
            output = score.prediction
        scored = [sample.reference, sample.details, texts]
        return ScoreRow(
            run_id=run_id,
            sample_id=sample_id,
            seq=seqs.get(str(score.prediction).strip(), seq),
            score=float(score.value),
            weight=0.0 if waits else float(score.weight),
            answered=answer is not None,
            extracted=score.prediction is not None or timed_out,
            cut_off=bool(answer and answer.cut_off),
            metric=metric,
            scorer=self.name,
            subset=sample.subset and self._redactor.text(sample.subset),
            reference=self.text(sample.reference),
            prediction=self.text(score.prediction),
            output_hash=hashlib.sha256(output.encode()).hexdigest()[:16] if output else None,
            details=None if self.settings.store_text == "none" else self._redactor.values(sample.details),
            redacted=json.dumps(self._redactor.values(scored)) != json.dumps(scored),
            explanation=self._explanation(score),
            other_scores=[self._named(name, other) for name, other in scores.items() if name != metric] or None,
            judge=self.judge_name,
            unscored=WAITING if waits else None,
            timed_out=(timed_out and self.judge_name is None) or None,
        )

    def _zeros(self, sample: Sample) -> Mapping[str, Score]:
        """Return a 0 for each of the task's scores, whose names and weights an empty reply shows."""
        try:
            scores = self._scores(Answer(""), sample)
        except _OutOfTime:
            scores = {self.task.metric: Score(None, 0)}
        return {name: Score(None, 0, score.weight, explanation=_OUT_OF_TIME) for name, score in scores.items()}

    def _headline(self, scores: Mapping[str, Score], answer: Answer | None) -> tuple[str, Score]:
        if self.judge_name is None:
            return next(iter(scores.items()))
        if answer is None or not (answer.text or answer.tool_calls):
            return _JUDGED, Score(None, 0)
        said = answer.text or json.dumps(list(answer.tool_calls))
        extracted = next((score.prediction for score in scores.values()), None)
        return _JUDGED, Score(extracted or said, 0)

    def _named(self, name: str, score: Score) -> Json:
        value, weight = float(score.value), float(score.weight)
        return {"name": name, "score": value, "weight": weight, "explanation": self._explanation(score)}

    def _explanation(self, score: Score) -> str | None:
        text = self.text(score.explanation)
        return text and text[:_LONGEST_EXPLANATION]

    def _scores(self, answer: Answer, sample: Sample) -> Mapping[str, Score]:
        if not self.task.has_own_score:
            return {}
        try:
            with self._time_limit():
                made = self.task.score(answer, sample.reference, sample.details)
            scores = made if isinstance(made, Mapping) else {self.task.metric: made}
            if not (scores and all(map(_is_valid, scores.values())) and all(type(name) is str for name in scores)):
                raise ValueError(
                    "it must return a Score with a value of 1 at most and a weight above 0, or several by their names"
                )
        except Exception as error:
            cause = error if isinstance(error, EvalkitError) else describe_crash(error)
            raise EvalkitError(f"The task {self.settings.task_name} could not score a reply: {cause}") from error
        return scores


def _is_valid(score: object) -> bool:
    return isinstance(score, Score) and -math.inf < score.value <= 1 and 0 < score.weight < math.inf
