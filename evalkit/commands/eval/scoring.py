"""Makes a sample's score from its reply, live or stored."""

import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ...config.build import Config
from ...config.settings import EvalSettings
from ...errors import EvalkitError, explain
from ...load.endings import ending_of, used_its_cap
from ...plugin import Answer, Sample, Score
from ...store.rows import NO_VERDICT, WAITING, Json, RequestRow, ScoreRow

JUDGED = "model-judged score"
_LONGEST_EXPLANATION = 4000
_OUT_OF_TIME = "scoring it took too long, as a pattern that backtracks can; see --score-timeout"


def was_cut_off(row: RequestRow) -> bool:
    """Return whether a cap or a filter ended a reply."""
    is_stopped = ending_of(row.finish_reason or "") in ("length", "filtered")
    return is_stopped or used_its_cap(row.completion_tokens, row.reasoning_tokens, row.max_tokens)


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


class RowScorer:
    """Makes the score of each reply. With a `judge`, it waits for a grade, and the task's scores are `other_scores`."""

    def __init__(self, config: Config[EvalSettings], judge: str | None) -> None:
        assert config.task
        self._task, self._settings, self._redactor = config.task, config.settings, config.redactor
        self.name, self.judge = f"{config.settings.task_name}/{config.task.version}", judge
        self.constrained = config.settings.constrain
        self._time_limit = TimeLimit(config.settings.score_timeout)

    def text(self, text: str | None) -> str | None:
        """Return a text as it is stored: redacted, or left out."""
        return None if text is None or self._settings.store_text == "none" else self._redactor.text(str(text))

    def row(self, sample_id: str, seq: int, sample: Sample, answer: Answer | None) -> ScoreRow:
        """Score one reply. `answer` is None if the request failed."""
        if answer:  # the one token that `--constrain` asks for is the whole answer
            cut_off = answer.cut_off and not self._settings.constrain
            answer = replace(answer, text=answer.text.strip(), cut_off=cut_off)
        try:
            scores, timed_out = self._scores(answer or Answer(""), sample), False
        except OutOfTime:
            scores, timed_out = self._zeros(sample), True
        if answer is None:
            scores = {name: Score(None, 0, score.weight) for name, score in scores.items()}
        metric, score = self._headline(scores, answer)
        waits = self.judge is not None and score.prediction is not None
        output = answer and json.dumps([answer.text, [[c["name"], c["arguments"]] for c in answer.tool_calls]])
        scored = [sample.reference, sample.details, answer and [answer.text, list(answer.tool_calls)]]
        return ScoreRow(
            sample_id=sample_id,
            seq=seq,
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
            details=None if self._settings.store_text == "none" else self._redactor.values(sample.details),
            redacted=json.dumps(self._redactor.values(scored)) != json.dumps(scored),
            explanation=self._explanation(score),
            other_scores=[self._named(name, other) for name, other in scores.items() if name != metric] or None,
            judge=self.judge,
            unscored=WAITING if waits else None,
            timed_out=(timed_out and self.judge is None) or None,
        )

    def _zeros(self, sample: Sample) -> Mapping[str, Score]:
        """Return a 0 for each of the task's scores, whose names and weights an empty reply shows."""
        try:
            scores = self._scores(Answer(""), sample)
        except OutOfTime:
            scores = {self._task.metric: Score(None, 0)}
        return {name: Score(None, 0, score.weight, explanation=_OUT_OF_TIME) for name, score in scores.items()}

    def _headline(self, scores: Mapping[str, Score], answer: Answer | None) -> tuple[str, Score]:
        if self.judge is None:
            return next(iter(scores.items()))
        if answer is None or not (answer.text or answer.tool_calls):
            return JUDGED, Score(None, 0)
        said = answer.text or json.dumps(list(answer.tool_calls))
        extracted = next((score.prediction for score in scores.values()), None)
        return JUDGED, Score(extracted or said, 0)

    def _named(self, name: str, score: Score) -> Json:
        value, weight = float(score.value), float(score.weight)
        return {"name": name, "score": value, "weight": weight, "explanation": self._explanation(score)}

    def _explanation(self, score: Score) -> str | None:
        text = self.text(score.explanation)
        return text and text[:_LONGEST_EXPLANATION]

    def _scores(self, answer: Answer, sample: Sample) -> Mapping[str, Score]:
        if not self._task.has_own_score:
            return {}
        try:
            with self._time_limit():
                made = self._task.score(answer, sample.reference, sample.details)
            scores = made if isinstance(made, Mapping) else {self._task.metric: made}
            if not (scores and all(map(_is_valid, scores.values())) and all(type(name) is str for name in scores)):
                raise ValueError(
                    "it must return a Score with a value of 1 at most and a weight above 0, or several by their names"
                )
        except Exception as error:
            cause = error if isinstance(error, EvalkitError) else explain(error)
            raise EvalkitError(f"The task {self._settings.task_name} could not score a reply: {cause}") from error
        return scores


def _is_valid(score: object) -> bool:
    return isinstance(score, Score) and -math.inf < score.value <= 1 and 0 < score.weight < math.inf


_CHECK_EVERY, _FOR_OTHER_THREADS = 0.05, 0.01
_LEAST_SECONDS, _TIMES_THE_SLOWEST = 0.25, 20


class OutOfTime(BaseException):
    """Raised inside a scorer. It is no `Exception`, so that the scorer's own handlers let it through."""


class TimeLimit:
    """The limit for one task's scores.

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
                raise OutOfTime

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
