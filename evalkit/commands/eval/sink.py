"""The sinks of an eval, which store each reply as it comes and score it in between."""

import hashlib
import io
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ...errors import EvalkitError
from ...files.images import WEB_TYPES
from ...load.record import Record
from ...plugin import Answer, Image, Likelihood
from ...run.request_rows import HEAD
from ...run.sinks import StoreSink
from ...store.rows import ImageRow, RequestRow, pack_logprobs, unpack_logprobs
from ...store.sqlite import Writer
from .scoring import PLACE, Case, RowScorer, was_cut_off
from .workload import EvalWorkload, fault_in

_SECONDS_A_TICK = 0.1
_SECONDS_AFTER_A_SIGNAL = 1.0
_SMALL_FILE, _LONGEST_SIDE = 100_000, 1024  # bytes and pixels, of an image that is stored for the viewer
# A server that scores a prompt may send it back as its reply, and these would then describe that.
_OF_AN_ECHO = (
    *("output", "reasoning", "logprobs", "output_words", "output_characters", "text_tokens", "reasoning_tokens"),
    *("usage_mismatch", "summarized", "repetition"),
)
_MASK_IGNORED = (
    "a reply is not one of the labels, so the server ignores allowed_token_ids, or took the token as reasoning. "
    "Use a server that applies it, or leave out --constrain"
)


def _preview_of(image: Image) -> ImageRow | None:
    """Return an image as it is stored: as it was sent if that is small, and else scaled down. None if it is broken."""
    import PIL.Image
    import PIL.ImageOps

    digest = hashlib.sha256(image.data).hexdigest()
    if len(image.data) <= _SMALL_FILE and image.media_type in WEB_TYPES:
        return ImageRow(sha256=digest, media_type=image.media_type, data=image.data)
    try:
        with PIL.Image.open(io.BytesIO(image.data)) as picture:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            PIL.ImageOps.exif_transpose(picture).convert("RGBA").save(file := io.BytesIO(), "webp", method=0)
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        return None
    return ImageRow(sha256=digest, media_type="image/webp", data=file.getvalue())


class ScoringSink(StoreSink):
    """Stores replies as they come, and scores them in between. `--resume` scores those that are left."""

    def __init__(self, scorer: RowScorer, workload: EvalWorkload, writer: Writer) -> None:
        super().__init__(writer)
        self._scorer, self._workload, self._sample_set = scorer, workload, workload.sample_set
        self._put_off: deque[Callable[[], None]] = deque()
        self._problem: str | None = None

    def add(self, row: RequestRow, record: Record) -> None:
        row.prompt_id = sample_id = self._workload.asked[record.job]  # our own hash, which a short secret must not mask
        sample, answer = self._sample_set.samples[sample_id], None
        if row.status == "ok":
            first = record.choices[0] if record.choices else None
            answer = Answer(first.text, first.tool_calls, was_cut_off(row), record.logprobs) if first else Answer("")
            if self._scorer.settings.constrain and (row.mask_ignored or answer.text.strip() not in sample.labels):
                row.mask_ignored, answer = True, None
                self._problem = self._problem or _MASK_IGNORED
            elif self._sample_set.task.top_logprobs and answer.text and not answer.logprobs:
                answer, self._problem = None, self._problem or "a reply has none of the log probabilities of its task"
        self._writer.add(row)
        if record.last and row.status != "cancelled":
            self._put_off.append(partial(self._score, Case(row.run_id, row.seq, sample_id, sample, answer)))
            if (sample.images or sample.media) and self._scorer.settings.store_text == "full" and "#" not in sample_id:
                self._put_off.append(partial(self._store_images, sample_id))

    def tick(self) -> str | None:
        self._work_for(_SECONDS_A_TICK)
        return self._problem or self._writer.problem

    @property
    def is_busy(self) -> bool:
        return bool(self._put_off)

    def close(self) -> None:
        self._work_for(_SECONDS_AFTER_A_SIGNAL)
        self._put_off.clear()
        self._writer.close()

    def _work_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._put_off and time.monotonic() < until:
            try:
                self._put_off.popleft()()
            except EvalkitError as error:
                self._problem = self._problem or f"{error}. Fix it, and use --resume"

    def _score(self, case: Case) -> None:
        self._writer.add(self._scorer.first_row(case))

    def _store_images(self, sample_id: str) -> None:
        for part in self._sample_set.with_media(sample_id).media:
            if isinstance(part, Image) and (preview := _preview_of(part)):
                self._writer.add(preview)


class LikelihoodSink(ScoringSink):
    """Scores a sample once the server has scored all its continuations, each in a request of its own.

    A request is stored as if its continuation were the reply, since the one token that was generated means nothing.
    """

    def __init__(self, scorer: RowScorer, workload: EvalWorkload, writer: Writer) -> None:
        super().__init__(scorer, workload, writer)
        self._ended: dict[str, dict[int, tuple[int, Likelihood | None]]] = {}  # by sample and place, with the `seq`

    def add(self, row: RequestRow, record: Record) -> None:
        row.prompt_id = sample_id = self._workload.asked[record.job]
        sent, likelihood = self._workload.continuations[record.job], None
        for name in _OF_AN_ECHO:
            setattr(row, name, None)
        row.prompt = self._stored(sent.context)
        row.extra = (row.extra or {}) | {PLACE: sent.place}
        if row.status == "ok" and (fault := fault_in(record, sent.turn)):
            self._problem = self._problem or fault
        elif row.status == "ok":
            packed = pack_logprobs([token._replace(top=()) for token in record.prompt_logprobs[-sent.tokens :]])
            likelihood = Likelihood(sent.text, unpack_logprobs(packed))  # rounded as stored, so a rescore agrees
            row.output = self._stored(sent.text)
            row.logprobs = packed if row.output == sent.text else None  # they spell the text out
        self._writer.add(row)
        if record.last and row.status != "cancelled":
            del self._workload.continuations[record.job]
            ended = self._ended.setdefault(sample_id, {})
            ended[sent.place] = row.seq, likelihood
            if len(ended) == len(self._sample_set.samples[sample_id].continuations):
                self._put_off.append(partial(self._score_sample, row.run_id, sample_id))

    def _stored(self, text: str) -> str | None:
        stored = self._scorer.text(text)
        return stored[:HEAD] if stored and self._scorer.settings.store_text == "head" else stored

    def _score_sample(self, run_id: int, sample_id: str) -> None:
        """Score a sample under the request of the label that was chosen, or else of one that failed."""
        sample = self._sample_set.samples[sample_id]
        ended = [end for _, end in sorted(self._ended.pop(sample_id).items())]
        failed = [seq for seq, likelihood in ended if not likelihood]
        answer = None if failed else Answer("", likelihoods=[likelihood for _, likelihood in ended if likelihood])
        labels = sample.labels or [text.strip() for text in sample.continuations if isinstance(text, str)]
        seqs = {label: seq for label, (seq, _) in zip(labels, ended, strict=False)}
        self._writer.add(self._scorer.first_row(Case(run_id, (failed or ended[0])[0], sample_id, sample, answer, seqs)))
