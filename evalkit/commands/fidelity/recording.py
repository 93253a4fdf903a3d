"""One side's prompts and replies. Its rows hold enough to ask the same again on another machine."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import msgspec

from ...errors import EvalkitError
from ...load.record import Record
from ...plugin import Logprob, Message, Turn
from ...redact import Redactor
from ...run.request_rows import describe
from ...run.sinks import StoreSink
from ...store.rows import SCORING, RequestRow, RunRow, pack_logprobs, unpack_logprobs
from ...store.sqlite import Writer
from ...store.store import Store
from ...workload.base import Workload
from .judgement import Greedy

_TEXT_COLUMNS = ("prompt", "output", "reasoning", "logprobs", "prompt_token_ids", "extra")
Unstored = dict[int, list[RequestRow]]  # by run: its rows with their texts, where the database may not have those


class _Sink(StoreSink):
    """Stores rows. With `unstored`, all that would reveal a prompt or a reply is kept only there, in memory."""

    def __init__(self, unstored: Unstored | None, writer: Writer) -> None:
        super().__init__(writer)
        self._unstored = unstored

    def add(self, row: RequestRow, record: Record) -> None:
        if self._unstored is None:
            super().add(row, record)
            return
        bare = msgspec.structs.replace(row, **dict.fromkeys(_TEXT_COLUMNS))
        super().add(bare, record)
        self._unstored.setdefault(bare.run_id, []).append(row)


class GreedySink(_Sink):
    """Stores each reply with its tokens' ids, and with what it takes to ask its prompt again."""

    def __init__(self, turns: Sequence[Turn], redactor: Redactor, unstored: Unstored | None, writer: Writer) -> None:
        super().__init__(unstored, writer)
        self._turns, self._redactor = turns, redactor

    def add(self, row: RequestRow, record: Record) -> None:
        turn = self._turns[record.job]
        row.extra = (row.extra or {}) | self._redactor.values(_how_to_ask_again(turn))
        if self._unstored is not None and record.choices:
            row.prompt, row.output, row.reasoning = describe(turn), record.choices[0].text, record.choices[0].reasoning
            row.prompt_token_ids = record.prompt_token_ids or None
            row.logprobs = pack_logprobs(record.logprobs) if record.logprobs else None
        ids = record.choices[0].token_ids if record.choices else []
        if row.logprobs and len(ids) == len(record.logprobs):
            row.logprobs = pack_logprobs(
                [token._replace(id=at) for token, at in zip(record.logprobs, ids, strict=True)]
            )
        super().add(row, record)


class PromptScoreSink(_Sink):
    """Keeps the log probabilities of the reference's reply, which ends each prompt."""

    def __init__(self, starts: Mapping[str | None, int], unstored: Unstored | None, writer: Writer) -> None:
        super().__init__(unstored, writer)
        self._starts = starts

    def add(self, row: RequestRow, record: Record) -> None:
        row.logprobs = pack_logprobs(record.prompt_logprobs[self._starts[row.prompt_id] :])
        super().add(row, record)


@dataclass
class Recording:
    """One side's runs: one at each load, and any in which it scored the reference's replies."""

    store: Store
    runs: list[RunRow]
    unstored: Unstored | None = None

    @property
    def load_runs(self) -> list[RunRow]:
        return [run for run in self.runs if run.kind != SCORING]

    def rows(self, run: RunRow) -> Iterable[RequestRow]:
        return (self.unstored or {}).get(run.id) or self.store.requests([run.id])

    def answered(self, run: RunRow) -> list[RequestRow]:
        """Return the rows that have a reply, though some may lack its log probabilities."""
        return [row for row in self.rows(run) if row.status == "ok" and (row.logprobs or row.output or row.reasoning)]

    def replies(self, run: RunRow) -> dict[str, Greedy]:
        return replies(self.answered(run))

    def scores(self) -> dict[str, list[Logprob]]:
        rows = (row for run in self.runs if run.kind == SCORING for row in self.rows(run))
        return {row.prompt_id or "": unpack_logprobs(row.logprobs) for row in rows if row.logprobs}


def replies(rows: Sequence[RequestRow]) -> dict[str, Greedy]:
    """Return the replies in some rows, by the id of their prompt."""
    return {
        row.prompt_id or "": Greedy(
            row.prompt or "",
            row.prompt_tokens if row.prompt_token_source == "usage" else None,
            (row.reasoning or "") + (row.output or ""),
            unpack_logprobs(row.logprobs),
            row.completion_tokens if row.token_source == "usage" else None,
        )
        for row in rows
    }


ALTERNATIVES = 10


def _asked(turn: Turn, max_tokens: int | None) -> Turn:
    plain = Turn(turn.text if turn.text is not None else turn.prompt, max_tokens, tools=turn.tools)
    identity = hashlib.sha256(json.dumps([describe(plain), plain.tools]).encode()).hexdigest()[:16]
    return replace(plain, id=identity, top_logprobs=ALTERNATIVES)


def prompts_of_workload(workload: Workload, number: int, cap: int, note: Callable[[str], None]) -> list[Turn]:
    """Return the workload's first `number` distinct prompts."""
    turns: dict[str | None, Turn] = {}
    for prompt in islice(workload.prompts(0), 100 * number):
        turn = prompt.turns[0]
        if prompt.is_repeat or len(turns) == number:
            break
        if turn.media or not turn.messages:
            raise EvalkitError("fidelity takes only text prompts. Leave out rows with images, audio or token ids.")
        if turn.fields.keys() - {"tools"}:
            note("The rows' own settings are left out, since both sides must decode greedily.")
        asked = _asked(replace(turn, tools=turn.fields.get("tools") or turn.tools), cap)
        turns.setdefault(asked.id, asked)
    return list(turns.values())


def _how_to_ask_again(turn: Turn) -> dict[str, object]:
    """Return what a row's `extra` needs, beside its `prompt`, for the turn to be asked again."""
    return {"is_text": turn.text is not None, "tools": list(turn.tools)}


def prompts_of_rows(rows: Iterable[RequestRow]) -> list[Turn]:
    """Return the prompts of stored rows, except those in which a secret was masked."""
    turns = []
    for row in rows:
        extra, text = row.extra or {}, row.prompt or ""
        messages = [] if extra.get("is_text", True) else json.loads(text)
        prompt = [Message(message.pop("role"), message.pop("content") or None, message) for message in messages] or text
        turn = _asked(Turn(prompt, tools=extra.get("tools", ())), row.max_tokens)
        if turn.id == row.prompt_id:
            turns.append(turn)
    return turns
