"""The model that grades replies. It is a server of its own, with its own key."""

import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..config.judge import KEY_VARIABLE
from ..config.settings import EvalSettings
from ..config.target import key_from
from ..errors import EvalkitError
from ..load import oneshot
from ..load.conversation import request_for
from ..load.record import Record
from ..load.retries import Retries
from ..load.room import MOST_TOKENS, GrowingCap, Room
from ..plugin import Turn, registry
from ..redact import Redactor
from ..target.probe import Probe
from ..target.server import TargetServer, full_url
from ..workload.inputs import FILE_OUTPUT, prompt_text
from ..workload.token_counter import TokenCounter, fitted_cap
from .judge_prompt import USUAL_RUBRIC, Case

_CASE_REFUSED = (400, 413, 422)  # as when a case is too long for the judge, so a retry would not help
_SHARED = ("connect_timeout", "read_timeout", "total_timeout", "wait", "no_test_connection")


class Verdict(NamedTuple):
    grade: float | None  # None if there is none to read
    explanation: str


class JudgeError(EvalkitError):
    """The judge did not answer. A later attempt may succeed."""


class Judge:
    def __init__(self, settings: EvalSettings, redactor: Redactor) -> None:
        assert settings.judge_url
        key = key_from(settings.judge_api_key, KEY_VARIABLE, redactor)
        own = {"url": full_url(settings.judge_url, "--judge-url"), "model": settings.judge_model}
        judge_settings = EvalSettings.build(own | {name: getattr(settings, name) for name in _SHARED})
        cure = f"{'Check' if key else 'Give'} --judge-api-key or {KEY_VARIABLE}."
        self._target = TargetServer(judge_settings, registry.find("api", "openai")(), key, key_cure=cure)
        self._retries, self._redactor = settings.retries, redactor
        self._rubric = prompt_text(settings.judge_rubric or USUAL_RUBRIC, settings.encoding, "--judge-rubric")
        self.concurrency = max(settings.parallel, default=1)
        self._room, self._answered = Room(), 0

    @property
    def name(self) -> str:
        """Stored with each score. Only verdicts with the same name are comparable."""
        rubric = hashlib.sha256(self._rubric.encode(errors="replace")).hexdigest()[:8]
        return self._redactor.text(f"{self._target.model} with rubric {rubric}")

    def probe(self, note: Callable[[str], None]) -> None:
        """Called before the eval, so that an unusable judge fails before any run is made."""
        probe = Probe(self._target, (), self._redactor, lambda text: note(f"The judge: {_with_own_flags(text)}"))
        try:
            probe.find_model()
            probe.check(())
        except EvalkitError as error:
            raise EvalkitError(f"The judge cannot be used. {_with_own_flags(str(error))}") from error

    def verdict(self, question: str, reference: str, reply: str) -> Verdict:
        case = Case(self._rubric, question, reference, reply)
        record = self._ask(Turn(case.prompt))
        if record.failure:
            complaint = self._redactor.error(record.failure.message)[:300]
            if record.http_status in _CASE_REFUSED:
                return Verdict(None, f"The judge refused it: {complaint}")
            raise JudgeError(complaint)
        if not record.choices:
            return Verdict(None, "")
        said = record.choices[0].text.strip()
        return Verdict(case.grade(said, cut_off=record.choices[0].finish_reason == "length"), said)

    def _ask(self, turn: Turn) -> Record:
        target, usual, most = self._target, FILE_OUTPUT, MOST_TOKENS
        if context := target.context_length:
            most = fitted_cap(most, [turn], TokenCounter(None, chat=True), context)
        request = request_for(target.api, replace(turn, max_tokens=min(usual, most)), target.api_target())
        cap, retries = GrowingCap(self._room, request, most), Retries(self._retries)
        while True:
            request = request_for(target.api, replace(turn, max_tokens=cap.tokens), target.api_target())
            record = oneshot.send(target.api, target.network, target.network.urls[0], request)
            self._answered += record.failure is None
            if cap.changes(record):
                continue
            if not record.failure or (wait := retries.wait(record, self._answered)) is None:
                return record
            time.sleep(wait)


def _with_own_flags(message: str) -> str:
    return re.sub(r"--(url|model)\b", r"--judge-\1", message)
