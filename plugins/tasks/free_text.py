"""The tasks whose replies are free text: answers to questions, worked maths, and transcripts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from evalkit.plugin import (
    Answer,
    BadRowError,
    Context,
    EvalkitError,
    Row,
    Sample,
    Score,
    Scorer,
    Scores,
    find_scorer,
    option,
    shown_path,
)

from ..datasets.media import AUDIO_SUFFIXES, files_in, sound_of
from ..scorers.decimal_commas import DECIMAL_COMMA, notations, with_decimal_points
from ..scorers.numbers import as_details, from_details, lone_number, score_number, written
from ..scorers.words import words
from ..user_rows import text_of
from . import columns

_GSM8K = ("openai/gsm8k", "AI-ModelScope/gsm8k")
_CLIP_COLUMNS = ("audio", "file_name", "file", "path", "audio_path", "audio_filepath")
_TRANSCRIPTS = ("text", "transcript", "transcription", "sentence", *columns.ANSWERS)


class QuestionsAndAnswers(columns.FromRows):
    """Your own questions, each with one right answer or a list of them."""

    template = "{context}\n\n{question}"
    version = 4

    match: Literal["exact", "contains", "number", "regex", "f1"] = option(
        "exact", "How a reply is held against the answer. With regex, the answer is the pattern."
    )

    @property
    def metric(self) -> str:
        return self._scorer.metric

    @cached_property
    def _scorer(self) -> Scorer:
        return find_scorer(self.match)

    def load(self, context: Context) -> Iterator[Sample]:
        samples = list(columns.read(context, self._sample))
        if self.match != "number":
            return iter(samples)
        pairs = zip(samples, notations(samples, [sample.details for sample in samples], context.note), strict=True)
        return (replace(sample, details=as_details(sample.details, notation)) for sample, notation in pairs)

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        accepted, notation = from_details(details)
        # A rescore may bring another --match, for which the stored answers have not been checked.
        accepted = self._scorer.prepare(accepted, {})
        return self._scorer.score(answer, reference, as_details(accepted, notation if self.match == "number" else ()))

    def _sample(self, row: Row) -> Sample:
        asked, accepted = self.asked(row), self.accepted_answers(row)
        subset, details = self.subset(row), self._scorer.prepare(accepted, {})
        return asked.sample_in_context(" | ".join(accepted), subset, {}, details=details, solution=accepted[0])


class Gsm8k(columns.FromRows):
    """GSM8K's word problems, or your own: the final number."""

    template = "{question}\n\nSolve this step by step. End with a line that has #### and then the final number."
    version = 4
    has_data = True

    def load(self, context: Context) -> Iterator[Sample]:
        files, patterns = context.files(*_GSM8K), ("main/test*", "test*", "*/test", "*/test-*")
        return _gsm8k_samples(list(columns.split(context, files, self._problem, *patterns)), context)

    def examples(self, context: Context) -> Iterator[Sample]:
        files, patterns = context.files(*_GSM8K), ("main/train*", "train", "*/train", "*/train-*")
        return _gsm8k_samples(list(columns.other_split(context, files, self._problem, *patterns)), context)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        notation = list(details or ())
        return score_number(answer, [reference.replace(".", ",") if DECIMAL_COMMA in notation else reference], notation)

    def _problem(self, row: Row) -> Sample:
        """Return a sample whose reference is still as the file has it."""
        asked = self.asked(row)
        working, marker, last = text_of(self.answer(row)).rpartition("####")
        if lone_number(last) is None:
            raise BadRowError("its answer is not a number, and does not end in #### and a number")
        if self.answer_key(row) == "answer_number" and (working := columns.cell(row, "answer") or ""):
            marker = "\n####"
        return asked.sample(last, self.subset(row), solution=re.sub(r"<<[^<>]*>>", "", working) + marker)


def _gsm8k_samples(problems: list[Sample], context: Context) -> Iterator[Sample]:
    # GSM8K's own answers, which follow ####, group thousands with commas, and need no note of that.
    note = context.note if not all(problem.solution for problem in problems) else lambda _: None
    answers = [[problem.reference.strip()] for problem in problems]
    for problem, notation in zip(problems, notations(problems, answers, note), strict=True):
        number = lone_number(with_decimal_points(problem.reference) if DECIMAL_COMMA in notation else problem.reference)
        assert number is not None
        solution = f"{problem.solution or '####'} {written(number)}"
        details = dict.fromkeys(notation, True) or None
        yield replace(problem, reference=written(number), solution=solution, details=details)


class Transcribe(columns.FromRows):
    """Your own clips, in a list of files or each beside a .txt of its name: the word error rate."""

    defaults = {"api": "openai_transcription"}
    metric = "1 - WER"

    def load(self, context: Context) -> Iterator[Sample]:
        path = context.dataset_path()
        listing = min(path.glob("metadata.*"), default=None) if path.is_dir() else path
        if listing:
            rows = context.read(listing, partial(self._row, listing.parent), _CLIP_COLUMNS)
        else:
            rows = (self._beside(clip, context) for clip in files_in(path, AUDIO_SUFFIXES))
        return (Sample("", text, subset, media=[partial(sound_of, clip)]) for clip, text, subset in rows)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        import jiwer

        right, heard = words(reference), words(answer.text)
        rate = jiwer.wer(" ".join(right), " ".join(heard)) if heard else 1.0
        # Weighted by its words, the mean is the whole set's errors over the whole set's words.
        return Score(answer.text or None, 1 - rate, len(right))

    def _row(self, folder: Path, row: Row) -> tuple[Path, str, str | None]:
        clip = folder / Path(text_of(row.prompt())).expanduser()
        text = text_of(self.answer(row, _TRANSCRIPTS))
        if clip.suffix.lower() not in AUDIO_SUFFIXES or not clip.is_file():
            raise BadRowError(f"there is no sound file {shown_path(clip)[:200]}")
        if not words(text):
            raise BadRowError("its transcript has no words")
        return clip, text, self.subset(row)

    def _beside(self, clip: Path, context: Context) -> tuple[Path, str, None]:
        if not (file := clip.with_suffix(".txt")).is_file():
            raise EvalkitError(f"{clip} has no transcript. Write it in {file.name}, or list the clips in metadata.csv.")
        text = " ".join(context.read(file, lambda row: str(row.value)))
        if not words(text):
            raise EvalkitError(f"{file} has no words. Fix it, or remove its clip.")
        return clip, text, None
