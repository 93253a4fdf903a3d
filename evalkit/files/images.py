"""The images in a user's rows: paths, data URLs and bytes. Each is checked at once, and read when it is asked."""

import base64
import hashlib
import io
import os
import re
import shlex
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from ..errors import BadRowError, EvalkitError, shown_path
from ..plugin import Image
from .fields import Fields, nested

MARK = re.compile(r"<\|?image(?:[ _]?(\d{1,3}))?\|?>", re.IGNORECASE)  # an image's place in a question
WEB_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")  # which servers and browsers all take
SUFFIX = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?)\Z", re.IGNORECASE)
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_LARGEST = 32 * 2**20
# Not any name with "image" in it, since a solution_image would give the answer away.
NAME = re.compile(
    r"((question|input)[_ -])?(image|img|picture|photo|figure|diagram|chart|screenshot|file)s?"
    r"([_ -]?(\d+|url|uri|path|file|filename|name|bytes|data|base64|b64)s?)*"
)
_ENCODED = re.compile(r"data:image/[^,]*;base64,|(?=(?:iVBORw0K|/9j/|R0lGOD|UklGR)[\w+/]{20})", re.IGNORECASE)
_LISTED = "'([^']*)'|None|nan"  # an item of a list as pandas writes it
_URL = re.compile(r"\w\w+://")
_NONE = re.compile(r"none|null|nan|n/?a|-|", re.IGNORECASE)

Read = Callable[[], Image]


@dataclass(frozen=True)
class Numbered:
    """A function that reads an image, with the number by which its row's text refers to that."""

    number: int
    read: Read

    def __call__(self) -> Image:
        return self.read()


def _sources(value: Any) -> Iterator[Any]:
    """Yield the bytes or the text of each image in a field, and None for a gap. An object may wrap those."""
    value = nested(value)
    if isinstance(value, str) and re.fullmatch(rf"\[\s*(({_LISTED})[\s,]*)+\]", value):
        value = re.findall(_LISTED, value)
    if isinstance(value, list):
        yield from (source for item in value for source in _sources(item))
    elif isinstance(value, dict):
        yield from _sources([next(filter(None, map(value.get, ("bytes", "url", "image_url", "path"))), None)])
    elif value is not None and value == value and not (isinstance(value, str) and _NONE.fullmatch(value.strip())):
        yield value.strip() if isinstance(value, str) else value
    else:
        yield None


def image_fields(row: Fields) -> list[str]:
    """Return the names of the fields that hold a question's images, with image_2 before image_10."""

    def is_image(source: Any) -> bool:
        return isinstance(source, bytes) or bool(
            isinstance(source, str) and (_ENCODED.match(source) or SUFFIX.search(source.partition("?")[0]))
        )

    names = [name for name, value in row.items() if NAME.fullmatch(name) and any(map(is_image, _sources(value)))]
    # A `file_name` is the image only where nothing else is, and may otherwise say where that came from.
    names = [name for name in names if not name.startswith("file")] or names
    return sorted(names, key=lambda name: _number(name) or 0)


def _number(name: str) -> int | None:
    return int(digits) if (digits := re.sub(r"base64|b64|\D", "", name)) else None


def numbered(fields: Mapping[str, Sequence[Read | None]], taken: Collection[int]) -> list[Numbered]:
    """Return the images of some fields, each with its column's number, or else its place among them, gaps included.

    `taken` has the numbers of the row's other images. If two would share a number, these all get a negative one,
    which no mark has.
    """
    given = {name: _number(name) if len(reads) == 1 else None for name, reads in fields.items()}
    slots = enumerate(((given[name], read) for name, reads in fields.items() for read in reads), len(taken) + 1)
    images = [Numbered(place if number is None else number, read) for place, (number, read) in slots if read]
    if len({*taken, *(image.number for image in images)}) == len(taken) + len(images):
        return images
    return [Numbered(-place, image.read) for place, image in enumerate(images, len(taken) + 1)]


def _media_type(file: Path | IO[bytes], name: str) -> str:
    """Check an image, and return its type by its content, since a suffix may lie."""
    import PIL.Image

    try:
        with PIL.Image.open(file, formats=_FORMATS) as picture:
            media_type = f"image/{str(picture.format).lower().replace('mpo', 'jpeg')}"
            is_converted = media_type not in WEB_TYPES
            if is_converted and (picture.mode.startswith(("I", "F")) or getattr(picture, "n_frames", 1) > 1):
                raise BadRowError(f"{name} has several pages, or over 8 bits a channel; save what is meant as PNG")
            if picture.format == "PNG":  # only this one has checksums, which are quicker
                picture.verify()
            else:
                picture.draft(None, (1, 1))
                picture.load()
            return media_type
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError):
        raise BadRowError(f"{name} cannot be read as a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None


def data_url(data: bytes, name: str) -> str:
    """Return an image's bytes as text. Other bytes are a BadRowError."""
    return f"data:{_media_type(io.BytesIO(data), name)};base64,{base64.b64encode(data).decode()}"


def _sendable(read: Callable[[], bytes], media_type: str, name: str) -> Image:
    import PIL.Image

    try:
        if media_type in WEB_TYPES:
            return Image(read(), media_type)
        with PIL.Image.open(io.BytesIO(read())) as picture:
            picture.convert("RGBA" if picture.has_transparency_data else "RGB").save(converted := io.BytesIO(), "png")
        return Image(converted.getvalue())
    except OSError as error:
        raise EvalkitError(f"{name} cannot be read: {error.strerror or error}") from None


class Images:
    """Finds the images of one command's rows. Those that a row holds itself wait in a temporary file."""

    def __init__(self) -> None:
        self._checked: dict[Path | bytes, Read] = {}  # by path or by hash, since each row is parsed twice

    @cached_property
    def _spool(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def of(self, value: Any, field: str, folders: Sequence[Path]) -> list[Read | None]:
        """Return a function that reads each image in a field, or None for a gap. A path must lead into `folders`."""
        return [None if source is None else self._one(source, f"its {field!r}", folders) for source in _sources(value)]

    def _one(self, source: Any, name: str, folders: Sequence[Path]) -> Read:
        if isinstance(source, str) and (opening := _ENCODED.match(source)):
            try:
                source = base64.b64decode(source[opening.end() :] + "==")
            except ValueError:
                raise BadRowError(f"{name} is not valid base64") from None
        if isinstance(source, bytes):
            return self._held(source, name)
        if not isinstance(source, str) or "\0" in source or len(source) > 4096 or source.startswith("data:"):
            raise BadRowError(f"{name} is neither an image's path, its bytes nor a data URL in base64")
        if _URL.match(source):
            raise BadRowError(f"{name} is a URL, and none is fetched; download the image, and give its path")
        path = _located(source, name, folders)
        if path not in self._checked:
            name = f"{name}, {path},"
            _require_small(path.stat().st_size, name)
            self._checked[path] = partial(_sendable, path.read_bytes, _media_type(path, name), str(path))
        return self._checked[path]

    def _held(self, data: bytes, name: str) -> Read:
        _require_small(len(data), name)
        if (digest := hashlib.sha256(data).digest()) not in self._checked:
            media_type, start = _media_type(io.BytesIO(data), name), self._spool.tell()
            try:
                self._spool.write(data)
                self._spool.flush()
            except OSError as error:
                raise EvalkitError(
                    f"The images find no room: {error.strerror}. Set TMPDIR to another folder."
                ) from None
            self._checked[digest] = partial(_sendable, partial(self._unspooled, start, len(data)), media_type, name)
        return self._checked[digest]

    def _unspooled(self, start: int, size: int) -> bytes:
        return os.pread(self._spool.fileno(), size, start)


def _require_small(size: int, name: str) -> None:
    if size > _LARGEST:
        raise BadRowError(f"{name} is over the limit of {_LARGEST >> 20} MiB for an image; scale it down")


def _located(written: str, name: str, folders: Sequence[Path]) -> Path:
    """Return the file that a row names. Otherwise, a file from a stranger could have any picture sent to a server."""
    roots = [Path(os.path.realpath(folder)) for folder in folders]
    relative = os.path.expanduser(written.replace("\\", "/"))
    paths = [Path(os.path.realpath(root / relative)) for root in roots]
    inside = [path for path in paths if any(map(path.is_relative_to, roots))]
    if path := next(filter(os.path.isfile, inside), None):
        return path
    if paths[0] not in inside:
        raise BadRowError(
            f"{name}, {written[:200]}, leads out of the data's folder; to allow that, give --image-folder "
            f"{shlex.quote(str(paths[0].parent))}"
        )
    folder = shown_path(roots[0])
    raise BadRowError(f"{name} names {written[:200]}, which is not in {folder}; --image-folder says where to look")
