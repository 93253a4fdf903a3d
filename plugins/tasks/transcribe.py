"""Speech with its transcript."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Row, Sample, Score

from ..datasets.audio import SUFFIXES, sound_of
from ..datasets.folders import files_in
from ..scorers.cells import text_of
from ..scorers.words import words
from . import columns

_FILES = ("audio", "file_name", "file", "path", "audio_path", "audio_filepath")
_TRANSCRIPTS = ("text", "transcript", "transcription", "sentence", *columns.ANSWERS)


class Transcribe(columns.FromRows):
    """Your own clips, in a list of files or each beside a .txt of its name: the word error rate."""

    defaults = {"api": "openai_transcription"}

    @property
    def metric(self) -> str:
        return "1 - WER"

    def load(self, context: Context) -> Iterator[Sample]:
        path = context.dataset_path()
        listing = next((file for file in sorted(path.glob("metadata.*"))), None) if path.is_dir() else path
        if listing:
            rows = context.read(listing, partial(self._row, listing.parent), _FILES)
        else:
            rows = (self._beside(clip, context) for clip in files_in(path, SUFFIXES))
        return (Sample("", text, subset, media=[partial(sound_of, clip)]) for clip, text, subset in rows)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        import jiwer

        right, heard = words(reference), words(answer.text)
        rate = jiwer.wer(" ".join(right), " ".join(heard)) if heard else 1.0
        # Weighted by its words, the mean is the whole set's errors over the whole set's words.
        return Score(answer.text or None, 1 - rate, len(right))

    def _row(self, folder: Path, row: Row) -> tuple[Path, str, str | None]:
        clip, text = (
            folder / Path(text_of(row.prompt())).expanduser(),
            text_of(self.answer(row, _TRANSCRIPTS)),
        )
        if clip.suffix.lower() not in SUFFIXES or not clip.is_file():
            raise BadRowError(f"there is no sound file {str(clip)[:200]}")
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
