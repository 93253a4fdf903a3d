"""A server that `fidelity` asks: what it can give, and the steps that ask for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ...config.build import Config
from ...config.settings import PerfSettings
from ...errors import EvalkitError
from ...load.record import Record
from ...load.retries import USUAL_RETRIES
from ...load.schedule import Load
from ...plugin import Message, Turn
from ...run.measurement import Measurement
from ...run.request_rows import describe
from ...run.sinks import StoreSink
from ...run.step import Step
from ...store.rows import FIDELITY, SCORING, RequestRow, pack_logprobs
from ...store.sqlite import Writer
from ...workload.base import ListedWorkload
from .judgement import Greedy, shared_length
from .recording import ALTERNATIVES, Unstored, how_to_ask_again, replies

_TRIAL = Turn("Name an animal.", 2, top_logprobs=ALTERNATIVES)
_WITH_IDS = {"return_token_ids": True}
_TEXT_COLUMNS = ("prompt", "output", "reasoning", "logprobs", "prompt_token_ids", "extra")
_Amend = Callable[[RequestRow, Record], None]


class _Sink(StoreSink):
    """Amends each row, and stores it. With `unstored`, all that would reveal a prompt or a reply is kept only there."""

    def __init__(self, amend: _Amend, unstored: Unstored | None, writer: Writer) -> None:
        super().__init__(writer)
        self._amend, self._unstored = amend, unstored

    def add(self, row: RequestRow, record: Record) -> None:
        self._amend(row, record)
        if self._unstored is None:
            super().add(row, record)
            return
        bare = msgspec.structs.replace(row, **dict.fromkeys(_TEXT_COLUMNS))
        super().add(bare, record)
        self._unstored.setdefault(bare.run_id, []).append(row)


class GreedyServer:
    """A server that is asked for greedy replies and their log probabilities. One that gives none is refused."""

    def __init__(self, config: Config[PerfSettings], note: Callable[[str], None], unstored: Unstored) -> None:
        self._config, self._unstored = config, unstored if config.settings.store_text == "none" else None
        # Its steps get their sizes later. Without one here, it would advise on the size of a load test.
        measurement = Measurement(replace(config, settings=replace(config.settings, number=(1,))), note)
        measurement.target.neutral_penalties = True
        self.pattern = measurement.steps()[0]
        self._fields = _WITH_IDS
        if (trial := self.pattern.target.try_out(replace(_TRIAL, fields=_WITH_IDS))).failure:
            self._fields, trial = {}, self.pattern.target.try_out(_TRIAL)
        self._require_logprobs(trial)

    def _require_logprobs(self, trial: Record) -> None:
        redactor, url = self._config.redactor, self.pattern.target.shown_urls(self._config.redactor)
        fix = "Without them, compare accuracy with `evalkit eval`."
        if trial.failure:
            complaint = redactor.complaint(trial.failure.message)
            if trial.http_status in (401, 403):
                raise EvalkitError(f"{url} refuses the request: {complaint}\n{self.pattern.target.key_cure}")
            fewer = """If it gives fewer than 10 alternatives, try --extra-args '{"top_logprobs": 5}'."""
            raise EvalkitError(f"{url} refuses to give log probabilities: {complaint}\n{fewer} {fix}")
        if not trial.logprobs:
            chat = "" if self.pattern.workload.counter.chat else " Some servers give them only in chat, at /v1."
            raise EvalkitError(f"{url} gives no log probabilities, so fidelity cannot be measured.{chat} {fix}")
        if not any(len([value for _, value in position.top if value > -100]) > 1 for position in trial.logprobs):
            raise EvalkitError(
                f"{url} gives log probabilities only for the token that it chose, so fidelity cannot be measured. "
                f"They must be those from before sampling. {fix}"
            )

    def _step(self, turns: Sequence[Turn], concurrency: int, kind: str, amend: _Amend) -> Step:
        workload = ListedWorkload(self.pattern.workload.facts().name, turns, self.pattern.workload.counter)
        load = Load(concurrency, None, len(turns), None, retries=USUAL_RETRIES)
        options, sink = self._config.redacted, partial(_Sink, amend, self._unstored)
        return replace(self.pattern, workload=workload, load=load, kind=kind, options=options, make_sink=sink)

    def asking(self, turns: Sequence[Turn], concurrency: int) -> Step:
        """Return a step that stores each reply with its tokens' ids, and what it takes to ask its prompt again."""

        def amend(row: RequestRow, record: Record) -> None:
            turn, choice = turns[record.job], record.choices[0] if record.choices else None
            row.extra = (row.extra or {}) | self._config.redactor.values(how_to_ask_again(turn))
            if self._unstored is not None and choice:
                row.prompt, row.output, row.reasoning = describe(turn), choice.text, choice.reasoning
                row.prompt_token_ids = record.prompt_token_ids or None
                row.logprobs = pack_logprobs(record.logprobs) if record.logprobs else None
            if row.logprobs and choice and len(choice.token_ids) == len(record.logprobs):
                pairs = zip(record.logprobs, choice.token_ids, strict=True)
                row.logprobs = pack_logprobs([token._replace(id=token_id) for token, token_id in pairs])

        return self._step([replace(turn, fields=self._fields) for turn in turns], concurrency, FIDELITY, amend)

    def scoring(
        self, turns: Sequence[Turn], reference: Mapping[str, Greedy], answered: Sequence[RequestRow]
    ) -> Step | None:
        """Return a step that scores the reference's replies where those `answered` diverge, if the server can."""
        asked, starts, scored = {turn.id: turn for turn in turns}, {}, {}
        for row in answered:
            ((key, reply),) = replies([row]).items()
            if key in reference and shared_length(reference[key], reply) + 1 < len(reference[key].positions):
                starts[row.prompt_id] = row.prompt_tokens or 0
                scored[key] = self._with_reply(asked[key], reference[key], row.prompt_token_ids)
        if not scored or not self.pattern.target.try_out(next(iter(scored.values()))).prompt_logprobs:
            return None

        def keep_the_reply(row: RequestRow, record: Record) -> None:
            row.logprobs = pack_logprobs(record.prompt_logprobs[starts[row.prompt_id] :])

        return self._step(list(scored.values()), 1, SCORING, keep_the_reply)

    def _with_reply(self, turn: Turn, reply: Greedy, prompt_ids: Sequence[int] | None) -> Turn:
        """Return a turn that scores a reply: by ids if both sides gave them, as text may split into other tokens."""
        text = "".join(position.token for position in reply.positions)
        if prompt_ids and reply.token_ids:
            turn = replace(turn, prompt=[*prompt_ids, *reply.token_ids], tools=())
        elif self.pattern.workload.counter.chat:
            turn = replace(turn, prompt=[*turn.messages, Message("assistant", text)])
        else:
            turn = replace(turn, prompt=(turn.text or "") + text)
        return replace(turn, max_tokens=1, score_prompt=True)
