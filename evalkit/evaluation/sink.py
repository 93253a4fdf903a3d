"""An eval's sink, which stores each reply and only then scores it."""

import time
from collections import deque

from ..errors import EvalkitError
from ..load.record import Record
from ..plugin import Answer
from ..run.sinks import StoreSink
from ..store.rows import RequestRow
from ..store.sqlite import Writer
from .scoring import RowScorer, was_cut_off
from .workload import EvalWorkload

_SECONDS_A_TICK = 0.1
_SECONDS_AFTER_A_SIGNAL = 1.0
_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use a server that applies it, or leave out --constrain"
)


class ScoringSink(StoreSink):
    """Stores replies as they come, and scores them in between. `--resume` scores those that are left."""

    def __init__(self, scorer: RowScorer, workload: EvalWorkload, writer: Writer) -> None:
        super().__init__(writer)
        self._scorer, self._workload = scorer, workload
        self._unscored: deque[tuple[str, int, Answer | None]] = deque()
        self._problem: str | None = None

    def add(self, row: RequestRow, record: Record) -> None:
        row.prompt_id = sample_id = self._workload.asked[record.job]  # our own hash, which a short secret must not mask
        sample, answer = self._workload.sample_set.samples[sample_id], None
        if row.status == "ok":
            first = record.choices[0] if record.choices else None
            answer = Answer(first.text, first.tool_calls, was_cut_off(row)) if first else Answer("")
            if self._scorer.constrained and (row.mask_ignored or answer.text.strip() not in sample.labels):
                row.mask_ignored, answer = True, None
                self._problem = self._problem or _MASK_IGNORED
        self._writer.add_request(row)
        if record.last and row.status != "cancelled":
            self._unscored.append((sample_id, row.seq, answer))

    def tick(self) -> str | None:
        self._score_for(_SECONDS_A_TICK)
        return self._problem or self._writer.problem

    @property
    def is_busy(self) -> bool:
        return bool(self._unscored)

    def close(self) -> None:
        self._score_for(_SECONDS_AFTER_A_SIGNAL)
        self._unscored.clear()
        self._writer.close()

    def _score_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._unscored and time.monotonic() < until:
            sample_id, seq, answer = self._unscored.popleft()
            sample = self._workload.sample_set.samples[sample_id]
            try:
                self._writer.add_score(self._scorer.row(sample_id, seq, sample, answer))
            except EvalkitError as error:
                self._problem = self._problem or f"{error}. Fix it, and use --resume"
