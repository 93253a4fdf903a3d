"""Sounds and pictures: a folder of the user's, a public set, or tones."""

import io
import tarfile
import wave
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePosixPath

from evalkit.plugin import (
    Audio,
    BadRowError,
    Context,
    Dataset,
    EvalkitError,
    Image,
    Message,
    Row,
    Turn,
    option,
    shown_path,
)

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".webm", ".mpga")
_RATE = 16_000

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")
_DESCRIBE = "Describe the image."


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the matching files at any depth, sorted, without hidden ones. `folder` may also be one file."""
    if not folder.is_dir():
        if not folder.is_file():
            raise EvalkitError(f"{folder} does not exist. Give --dataset-path a folder.")
        return [folder]
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise EvalkitError(f"{folder} has no file ending in {', '.join(suffixes)}. Give --dataset-path another folder.")
    return paths


def _read(path: Path) -> bytes:
    """Return a file's bytes, or raise an error that names it."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}. Fix or remove it.") from None


def _length_of(path: Path) -> float | None:
    """Return a clip's duration in seconds, from its header. None for a format whose header is not read."""
    from tinytag import TinyTag, TinyTagException

    if path.suffix.lower() in (".webm", ".mpga") and path.is_file():
        return None
    with suppress(TinyTagException, OSError):
        if seconds := TinyTag.get(path, tags=False).duration:
            return seconds
    raise EvalkitError(f"{shown_path(path)} is missing, empty or not the audio that its name says. Fix or remove it.")


def sound_of(path: Path) -> Audio:
    """Read a sound file."""
    return Audio(_read(path), path.suffix[1:].lower(), _length_of(path))


class _Spoken(Dataset):
    audio_prompt: str = option(
        "", "Text to send with each clip.", metavar="TEXT", roles=("prompt", "private", "verbatim")
    )

    def turn(self, audio: Audio) -> Turn:
        return Turn([Message("user", [self.audio_prompt, audio] if self.audio_prompt else [audio])])


class AudioFolder(_Spoken):
    """Each sound file in the folder --dataset-path."""

    def load(self, context: Context) -> Iterator[Turn]:
        paths = files_in(context.dataset_path(), AUDIO_SUFFIXES)
        for path in paths:
            _length_of(path)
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


def _media_type(source: Path | bytes, name: object) -> str:
    """Return the media type, found from the content since an extension may lie. Only the header is read."""
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as picture:
            kind = str(picture.format).lower()
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        raise EvalkitError(f"{name} cannot be read as an image. Fix or remove it.") from None
    return f"image/{'jpeg' if kind == 'mpo' else kind}"


def _turn(text: str, data: bytes, name: object) -> Turn:
    return Turn([Message("user", [text, Image(data, _media_type(data, name))])])


class Images(Dataset):
    """Each image in the folder --dataset-path."""

    image_prompt: str = option(
        _DESCRIBE, "The text that goes with each.", metavar="TEXT", roles=("prompt", "private", "verbatim")
    )

    def load(self, context: Context) -> Iterator[Turn]:
        paths = files_in(context.dataset_path(), _IMAGE_SUFFIXES)
        for path in paths:
            _media_type(path, path)
        return (_turn(self.image_prompt, _read(path), path) for path in paths)


class Flickr8k(Dataset):
    """Flickr8k's test photographs, each with its captions as the prompt."""

    def load(self, context: Context) -> Iterator[Turn]:
        files = context.files("clip-benchmark/wds_flickr8k")
        for shard in [files.get(name) for name in files.find("*test/*.tar", "*.tar")]:
            try:
                with tarfile.open(shard) as archive:  # a sample is the files in a row that share a stem
                    members = (member for member in archive if member.isfile())
                    for stem, group in groupby(members, lambda member: PurePosixPath(member.name).stem):
                        parts = {Path(m.name).suffix: f.read() for m in group if (f := archive.extractfile(m))}
                        if data := next((parts[suffix] for suffix in _IMAGE_SUFFIXES if suffix in parts), None):
                            text = parts.get(".txt", b"").decode(errors="replace").strip()
                            yield _turn(text or _DESCRIBE, data, f"{stem} in {shard}")
            except (tarfile.TarError, OSError) as error:
                raise EvalkitError(f"{shard} is not a readable tar file: {error}. Fetch it again.") from None


def _edit(row: Row) -> tuple[str, str]:
    name = row.value.get("file_name") if isinstance(row.value, dict) else None
    if not isinstance(name, str) or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise BadRowError('it needs a "file_name" within its own folder')
    return name, str(row.value.get("instruction") or _DESCRIBE)


class KontextBench(Dataset):
    """Kontext-Bench's images, each with an instruction."""

    def load(self, context: Context) -> Iterator[Turn]:
        files = context.files("black-forest-labs/kontext-bench")
        index = files.find("*test/metadata.jsonl", "*metadata.jsonl")[0]
        rows = context.read(files.get(index), _edit, column="file_name")
        fetched = [(files.get(str(PurePosixPath(index).parent / name)), text) for name, text in rows]
        return (_turn(text, _read(path), path) for path, text in fetched)
