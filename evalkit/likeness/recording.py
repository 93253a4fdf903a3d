"""Stores what `fidelity` needs with each row, and reads it back."""

from collections.abc import Mapping, Sequence

from ..analysis.fidelity import Greedy
from ..errors import EvalkitError
from ..load.record import Record
from ..plugin import Logprob, Turn
from ..redact import Redactor
from ..run.sinks import StoreSink
from ..store import logprobs
from ..store.rows import FIDELITY, SCORING, RequestRow, RunRow
from ..store.store import Store
from ..store.writer import Writer
from . import prompts


class GreedySink(StoreSink):
    def __init__(self, turns: Sequence[Turn], redactor: Redactor, writer: Writer) -> None:
        super().__init__(writer)
        self._turns, self._redactor = turns, redactor

    def add(self, row: RequestRow, record: Record) -> None:
        row.extra = (row.extra or {}) | self._redactor.values(prompts.how_to_ask_again(self._turns[record.job]))
        ids = record.choices[0].token_ids if record.choices else []
        if row.logprobs and len(ids) == len(record.logprobs):
            row.logprobs = logprobs.pack([own._replace(id=at) for own, at in zip(record.logprobs, ids, strict=True)])
        super().add(row, record)


class ScoringSink(StoreSink):
    """Keeps the log probabilities of the reference's reply, which ends each prompt."""

    def __init__(self, starts: Mapping[str | None, int], writer: Writer) -> None:
        super().__init__(writer)
        self._starts = starts

    def add(self, row: RequestRow, record: Record) -> None:
        row.logprobs = logprobs.pack(record.prompt_logprobs[self._starts[row.prompt_id] :])
        super().add(row, record)


def answered(store: Store, run: RunRow) -> list[RequestRow]:
    """The rows that have log probabilities."""
    if run.kind != FIDELITY:
        raise EvalkitError(f"Run {run.id} is not a fidelity run. Record one with `evalkit fidelity URL --name NAME`.")
    return [row for row in store.requests([run.id]) if row.status == "ok" and row.logprobs]


def replies(rows: Sequence[RequestRow]) -> dict[str, Greedy]:
    return {
        row.prompt_id or "": Greedy(
            row.prompt or "",
            row.prompt_tokens if row.prompt_token_source == "usage" else None,
            (row.reasoning or "") + (row.output or ""),
            logprobs.unpack(row.logprobs),
            row.completion_tokens if row.token_source == "usage" else None,
        )
        for row in rows
    }


def scores(store: Store, runs: Sequence[RunRow]) -> dict[str, list[Logprob]]:
    rows = store.requests([run.id for run in runs if run.kind == SCORING])
    return {row.prompt_id or "": logprobs.unpack(row.logprobs) for row in rows if row.logprobs}
