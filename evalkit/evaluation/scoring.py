"""Makes a sample's score from its reply, live or stored."""

import hashlib
import json
import math
from dataclasses import replace

from ..analysis.measure import used_its_cap
from ..config.settings import EvalSettings
from ..errors import EvalkitError, explain
from ..load.record import Record
from ..plugin import Answer, Sample, Score, Task
from ..redact import Redactor
from ..store.rows import RequestRow, ScoreRow
from ..store.writer import Writer
from .workload import EvalWorkload

_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use one that applies it, or leave out --constrain"
)


def was_cut_off(row: RequestRow) -> bool:
    return row.finish_reason == "length" or used_its_cap(row.completion_tokens, row.reasoning_tokens, row.max_tokens)


class Scorer:
    def __init__(self, task: Task, settings: EvalSettings, redactor: Redactor) -> None:
        self._task, self._settings, self._redactor = task, settings, redactor
        self.name = f"{settings.task}/{task.version}"
        self.constrained = settings.constrain

    def text(self, text: str | None) -> str | None:
        """A text as it is stored: redacted, or left out."""
        return None if text is None or self._settings.store_text == "none" else self._redactor.text(text)

    def row(self, sample_id: str, seq: int, sample: Sample, answer: Answer | None) -> ScoreRow:
        """Scores one reply. `answer` is None if the request failed."""
        if answer:  # the one token that `--constrain` asks for is the whole answer
            cut_off = answer.cut_off and not self._settings.constrain
            answer = replace(answer, text=answer.text.strip(), cut_off=cut_off)
        score = self._score(answer or Answer(""), sample)
        output = answer and json.dumps([answer.text, [[c["name"], c["arguments"]] for c in answer.tool_calls]])
        prediction = score.prediction if answer else None
        scored = [sample.reference, sample.details, answer and [answer.text, list(answer.tool_calls)]]
        return ScoreRow(
            sample_id=sample_id,
            seq=seq,
            score=float(score.value) if answer else 0.0,
            weight=float(score.weight),
            answered=answer is not None,
            extracted=prediction is not None,
            cut_off=bool(answer and answer.cut_off),
            metric=self._task.metric,
            scorer=self.name,
            subset=sample.subset and self._redactor.text(sample.subset),
            reference=self.text(sample.reference),
            prediction=self.text(None if prediction is None else str(prediction)),
            output_hash=hashlib.sha256(output.encode()).hexdigest()[:16] if output else None,
            details=None if self._settings.store_text == "none" else self._redactor.values(sample.details),
            redacted=json.dumps(self._redactor.values(scored)) != json.dumps(scored),
        )

    def _score(self, answer: Answer, sample: Sample) -> Score:
        try:
            score = self._task.score(answer, sample.reference, sample.details)
            if not (isinstance(score, Score) and -math.inf < score.value <= 1 and 0 < score.weight < math.inf):
                raise ValueError("it must return a Score with a value of 1 at most and a weight above 0")
        except Exception as error:
            cause = error if isinstance(error, EvalkitError) else explain(error)
            raise EvalkitError(f"The task {self._settings.task} could not score a reply: {cause}") from error
        return score


class ScoringSink:
    """Stores each request together with its score, so that a resumed run knows what is left."""

    def __init__(self, scorer: Scorer, workload: EvalWorkload, writer: Writer) -> None:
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
