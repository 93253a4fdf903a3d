"""Stores what `fidelity` needs with each row, and reads it back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from ...load.record import Record
from ...plugin import Logprob, Turn
from ...redact import Redactor
from ...run.request_rows import describe
from ...run.sinks import StoreSink
from ...store.rows import SCORING, RequestRow, RunRow, pack_logprobs, unpack_logprobs
from ...store.sqlite import Writer
from ...store.store import Store
from . import prompts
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
        row.extra = (row.extra or {}) | self._redactor.values(prompts.how_to_ask_again(turn))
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
