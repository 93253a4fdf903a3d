"""Real pictures: a folder of the user's, or a public set."""

import io
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath

from evalkit.plugin import BadRowError, Context, Dataset, EvalkitError, Image, Message, Row, Turn, option

from .folders import files_in, read

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")
_DESCRIBE = "Describe the image."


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
        paths = files_in(context.dataset_path(), _SUFFIXES)
        for path in paths:
            _media_type(path, path)
        return (_turn(self.image_prompt, read(path), path) for path in paths)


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
                        if data := next((parts[suffix] for suffix in _SUFFIXES if suffix in parts), None):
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
        return (_turn(text, read(path), path) for path, text in fetched)
