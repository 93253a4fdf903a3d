"""Makes a sample's score from its reply, live or stored."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace

from ..analysis.measure import used_its_cap
from ..config.build import Config
from ..config.settings import EvalSettings
from ..errors import EvalkitError, explain
from ..load.record import Record
from ..plugin import Answer, Sample, Score
from ..store.rows import NO_VERDICT, WAITING, Json, RequestRow, ScoreRow
from ..store.writer import Writer
from .workload import EvalWorkload

JUDGED = "model-judged score"
_LONGEST_EXPLANATION = 4000
_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use a server that applies it, or leave out --constrain"
)


def was_cut_off(row: RequestRow) -> bool:
    return row.finish_reason == "length" or used_its_cap(row.completion_tokens, row.reasoning_tokens, row.max_tokens)


def with_verdict(row: ScoreRow, grade: float | None, explanation: str | None) -> ScoreRow:
    """The row of a reply that waited for the judge."""
    # Not `replace`, since `row` may be a StoredScore, which has a field that the table lacks.
    made = ScoreRow(**{name: getattr(row, name) for name in ScoreRow.__struct_fields__})
    made.explanation = explanation and explanation[-_LONGEST_EXPLANATION:]
    if grade is None:
        made.score, made.weight, made.unscored = 0.0, 0.0, NO_VERDICT
    else:
        made.score, made.weight, made.unscored = grade, 1.0, None
    return made


class RowScorer:
    """`judge` is a judge's name. With one, each row waits for a verdict, and the task's scores are `other_scores`."""

    def __init__(self, config: Config[EvalSettings], judge: str | None) -> None:
        assert config.task
        self._task, self._settings, self._redactor = config.task, config.settings, config.redactor
        self.name, self.judge = f"{config.settings.task_name}/{config.task.version}", judge
        self.constrained = config.settings.constrain

    def text(self, text: str | None) -> str | None:
        """A text as it is stored: redacted, or left out."""
        return None if text is None or self._settings.store_text == "none" else self._redactor.text(str(text))

    def row(self, sample_id: str, seq: int, sample: Sample, answer: Answer | None) -> ScoreRow:
        """Scores one reply. `answer` is None if the request failed."""
        if answer:  # the one token that `--constrain` asks for is the whole answer
            cut_off = answer.cut_off and not self._settings.constrain
            answer = replace(answer, text=answer.text.strip(), cut_off=cut_off)
        own = self._scores(answer or Answer(""), sample)
        if answer is None:
            own = {name: Score(None, 0, score.weight) for name, score in own.items()}
        metric, score = self._headline(own, answer)
        waits = self.judge is not None and score.prediction is not None
        output = answer and json.dumps([answer.text, [[c["name"], c["arguments"]] for c in answer.tool_calls]])
        scored = [sample.reference, sample.details, answer and [answer.text, list(answer.tool_calls)]]
        return ScoreRow(
            sample_id=sample_id,
            seq=seq,
            score=float(score.value),
            weight=0.0 if waits else float(score.weight),
            answered=answer is not None,
            extracted=score.prediction is not None,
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
            other_scores=[self._named(name, other) for name, other in own.items() if name != metric] or None,
            judge=self.judge,
            unscored=WAITING if waits else None,
        )

    def _headline(self, own: Mapping[str, Score], answer: Answer | None) -> tuple[str, Score]:
        if self.judge is None:
            return next(iter(own.items()))
        if answer is None or not (answer.text or answer.tool_calls):
            return JUDGED, Score(None, 0)
        said = answer.text or json.dumps(list(answer.tool_calls))
        extracted = next((score.prediction for score in own.values()), None)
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


class ScoringSink:
    """Stores each request together with its score, so that a resumed run knows what is left."""

    def __init__(self, scorer: RowScorer, workload: EvalWorkload, writer: Writer) -> None:
        self._scorer, self._workload, self._writer = scorer, workload, writer
        self._problem: str | None = None

    def add(self, row: RequestRow, record: Record) -> None:
        row.prompt_id = sample_id = self._workload.asked[record.job]  # our own hash, which a short secret must not mask
        sample, answer, score = self._workload.sample_set.samples[sample_id], None, None
        if row.status == "ok":
            first = record.choices[0] if record.choices else None
            answer = Answer(first.text, first.tool_calls, was_cut_off(row)) if first else Answer("")
            if self._scorer.constrained and (row.mask_ignored or answer.text.strip() not in sample.labels):
                row.mask_ignored, answer = True, None
                self._problem = self._problem or _MASK_IGNORED
        if record.last and row.status != "cancelled":
            try:
                score = self._scorer.row(sample_id, row.seq, sample, answer)
            except EvalkitError as error:
                self._problem = self._problem or f"{error}. Fix it, and use --resume"
        self._writer.add_request(row, score)

    def tick(self) -> str | None:
        return self._problem or self._writer.problem

    def close(self) -> None:
        self._writer.close()
