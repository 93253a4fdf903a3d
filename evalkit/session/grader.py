"""Makes a sample's row of `scores` from its reply, live or stored."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..analysis.measure import used_its_cap
from ..config import Config
from ..errors import EvalkitError, explain
from ..eval_settings import EvalSettings
from ..plugin import Answer, Sample, Score


def was_cut_off(request: Mapping[str, Any]) -> bool:
    """From a row of `requests`."""
    counts = request["completion_tokens"], request["reasoning_tokens"], request["max_tokens"]
    return request["finish_reason"] == "length" or used_its_cap(*counts)


class Grader:
    def __init__(self, config: Config) -> None:
        assert config.task and isinstance(config.settings, EvalSettings)
        self._task, self._settings, self._redactor = config.task, config.settings, config.redactor
        self.scorer = f"{config.settings.task}/{config.task.version}"

    def text(self, text: str | None) -> str | None:
        """As it is stored."""
        return None if text is None or self._settings.store_text == "none" else self._redactor.text(text)

    def row(self, sample_id: str, seq: int, sample: Sample, answer: Answer | None) -> dict[str, Any]:
        """`answer` is None if the request failed."""
        if answer:  # the one token that `--constrain` asks for is the whole answer
            cut_off = answer.cut_off and not self._settings.constrain
            answer = replace(answer, text=answer.text.strip(), cut_off=cut_off)
        score = self._score(answer or Answer(""), sample)
        output = answer and json.dumps([answer.text, [[c["name"], c["arguments"]] for c in answer.tool_calls]])
        prediction = score.prediction if answer else None
        scored = [sample.reference, sample.details, answer and [answer.text, list(answer.tool_calls)]]
        return {
            "sample_id": sample_id,
            "seq": seq,
            "score": float(score.value) if answer else 0.0,
            "weight": float(score.weight),
            "answered": answer is not None,
            "extracted": prediction is not None,
            "cut_off": bool(answer and answer.cut_off),
            "metric": self._task.metric,
            "scorer": self.scorer,
            "subset": sample.subset and self._redactor.text(sample.subset),
            "reference": self.text(sample.reference),
            "prediction": self.text(None if prediction is None else str(prediction)),
            "output_hash": output and hashlib.sha256(output.encode()).hexdigest()[:16],
            "details": None if self._settings.store_text == "none" else self._redactor.values(sample.details),
            "redacted": json.dumps(self._redactor.values(scored)) != json.dumps(scored),
        }

    def _score(self, answer: Answer, sample: Sample) -> Score:
        try:
            score = self._task.score(answer, sample.reference, sample.details)
            if not (isinstance(score, Score) and -math.inf < score.value <= 1 and 0 < score.weight < math.inf):
                raise ValueError("it must return a Score with a value of 1 at most and a weight above 0")
        except Exception as error:
            cause = error if isinstance(error, EvalkitError) else explain(error)
            raise EvalkitError(f"The task {self._settings.task} could not score a reply: {cause}") from error
        return score
