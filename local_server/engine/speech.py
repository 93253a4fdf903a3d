"""From an audio file to Whisper's prompts."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from ..generation import Prompt, RequestError, Sampling
from .loading import Loaded, not_installed

Samples = NDArray[np.float32]
_MAX_SECONDS = 2 * 3600
_MAX_SAMPLES = 2**28  # over all channels: a small compressed file can hold any number
_AUDIO_TOKENS_PER_SECOND = 50  # the encoder's positions
_SEEK_QUIET_SECONDS = 5  # a window ends at the quietest 0.1 s of so many last seconds, so that no word is cut


class Speech:
    """Cuts audio into windows, and makes Whisper's prompt for each."""

    def __init__(self, loaded: Loaded) -> None:
        self._model, self._tokenizer = loaded.model, loaded.tokenizer
        self._extractor = loaded.processor.feature_extractor
        self._rate: int = self._extractor.sampling_rate
        config = loaded.model.generation_config
        known = getattr(config, "lang_to_id", {}) if getattr(config, "is_multilingual", False) else {}
        self.languages: dict[str, int] = {token.strip("<|>"): index for token, index in known.items()}

    def windows(self, data: bytes) -> list[Samples]:
        """Return pieces that fit the model's 30 seconds, each cut at the quietest moment near its end."""
        try:
            import soundfile
            import soxr
        except ModuleNotFoundError as error:
            raise not_installed(error) from None

        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                if file.frames > _MAX_SECONDS * file.samplerate or file.frames * file.channels > _MAX_SAMPLES:
                    raise RequestError("The audio is too long. Send it in parts.", param="file")
                samples = soxr.resample(file.read(dtype="float32", always_2d=True).mean(1), file.samplerate, self._rate)
        except soundfile.SoundFileError:
            raise RequestError("The file cannot be read as WAV, FLAC, MP3 or Ogg audio.", param="file") from None
        if not len(samples) or not np.isfinite(samples).all():
            raise RequestError("The audio is empty or damaged.", param="file")
        pieces, size, frame = [], self._extractor.n_samples, self._rate // 10
        while len(samples) > size:
            start = size - _SEEK_QUIET_SECONDS * self._rate
            cut = start + int(np.square(samples[start:size]).reshape(-1, frame).sum(1).argmin()) * frame + frame // 2
            pieces.append(samples[:cut])
            samples = samples[cut:]
        return [*pieces, samples]

    def seconds(self, windows: list[Samples]) -> float:
        return sum(map(len, windows)) / self._rate

    def audio_tokens(self, window: Samples) -> int:
        return math.ceil(self.seconds([window]) * _AUDIO_TOKENS_PER_SECOND)

    def features(self, window: Samples) -> dict[str, Any]:
        features = self._extractor(window, sampling_rate=self._rate, return_tensors="pt").input_features
        return {"input_features": features.to(self._model.device, self._model.dtype)}

    def language_token(self, code: str) -> int | None:
        if code.lower() not in (self.languages or ["en"]):
            raise RequestError(f"This model has no language {code!r}. Give a code such as en.", param="language")
        return self.languages.get(code.lower())

    def language_name(self, token: int | None) -> str:
        return str(LANGUAGES[next((code for code, index in self.languages.items() if index == token), "en")])

    def detection(self, features: dict[str, Any]) -> tuple[list[Prompt], Sampling]:
        """Return a request whose one token is the language."""
        sampling = Sampling(max_tokens=1, temperature=0, allowed_token_ids=list(self.languages.values()))
        return [Prompt(self._ids("startoftranscript"), inputs=features)], sampling

    def prompt(self, features: dict[str, Any], language: int | None, task: str, earlier: str) -> Prompt:
        ids = self._ids("startoftranscript") + ([] if language is None else [language, *self._ids(task)])
        if earlier:
            room = self._model.config.max_target_positions // 2 - 1
            words = self._tokenizer.encode(" " + earlier.strip(), add_special_tokens=False)[-room:]
            ids = self._ids("startofprev") + words + ids
        return Prompt(ids + self._ids("notimestamps"), inputs=features)

    def _ids(self, name: str) -> list[int]:
        return [self._tokenizer.convert_tokens_to_ids(f"<|{name}|>")]
