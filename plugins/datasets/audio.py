"""Sound: a folder of the user's, or tones."""

import io
import wave
from collections.abc import Iterator
from pathlib import Path

from evalkit.plugin import Audio, Context, Dataset, EvalkitError, Message, Turn, option

from .folders import files_in, read

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".webm", ".mpga")
_RATE = 16_000


def length_of(path: Path) -> float | None:
    """Return a clip's duration in seconds, from its header. None for a format whose header is not read."""
    from tinytag import TinyTag, TinyTagException

    if path.suffix.lower() in (".webm", ".mpga") and path.is_file():
        return None
    try:
        if seconds := TinyTag.get(path, tags=False).duration:
            return seconds
    except (TinyTagException, OSError):
        pass
    raise EvalkitError(f"{path} is missing, empty or not the audio that its name says. Fix or remove it.")


def sound_of(path: Path) -> Audio:
    """Read a sound file."""
    return Audio(read(path), path.suffix[1:].lower(), length_of(path))


class _Spoken(Dataset):
    audio_prompt: str = option(
        "", "Text to send with each clip.", metavar="TEXT", roles=("prompt", "private", "verbatim")
    )

    def turn(self, audio: Audio) -> Turn:
        return Turn([Message("user", [self.audio_prompt, audio] if self.audio_prompt else [audio])])


class AudioFolder(_Spoken):
    """Each sound file in the folder --dataset-path."""

    def load(self, context: Context) -> Iterator[Turn]:
        paths = files_in(context.dataset_path(), SUFFIXES)
        for path in paths:
            length_of(path)
        return (self.turn(sound_of(path)) for path in paths)


class RandomAudio(_Spoken):
    """Random tones in noise, as 16 kHz WAV. They load a model's encoder, but hold no words."""

    synthetic = True

    audio_seconds: float = option(5.0, "The length of each clip.", minimum=0.1, maximum=7200)

    def load(self, context: Context) -> Iterator[Turn]:
        import numpy as np

        random, size = np.random.default_rng(context.text_random.getrandbits(64)), round(self.audio_seconds * _RATE)
        while True:
            pitch = np.repeat(random.uniform(100, 900, size // 4000 + 1), 4000)[:size]
            samples = 8000 * np.sin(np.cumsum(pitch) * 2 * np.pi / _RATE) + random.normal(0, 300, size)
            file = io.BytesIO()
            with wave.open(file, "wb") as sound:
                sound.setparams((1, 2, _RATE, 0, "NONE", ""))
                sound.writeframes(samples.astype(np.int16).tobytes())
            yield self.turn(Audio(file.getvalue(), "wav", size / _RATE))
