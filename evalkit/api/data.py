"""The `data` of a call in Python: rows in memory, which are read as any file's are."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from ..errors import DATA_FILE, DATA_FOLDER, EvalkitError
from ..files import images
from ..files.fields import key_of


def _image_text(value: Any, field: str) -> Any:
    """Return a field's images as a file has them: each path as text, and each other as a data URL."""
    if isinstance(value, dict):
        return {name: _image_text(item, field) for name, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":  # as pandas reads Parquet's lists
        return [_image_text(item, field) for item in value]
    if hasattr(value, "getpixel"):  # Pillow's
        kept = value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else value.convert("RGB")
        kept.save(file := io.BytesIO(), "png", exif=value.getexif())
        value = file.getvalue()
    if isinstance(value, bytes):
        return images.data_url(value, f"A value of {field!r} in data") if value else None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_shown(column: Any) -> Any:
    """Return a column whose values JSON would not write as pandas shows them, in a type for which it does."""
    if str(column.dtype).lower() == "float32":
        return column.astype("float32").astype(str).astype(float)
    if column.dtype == "O" and all(type(value) is date for value in column.dropna()):
        return column.astype("string")
    if column.dtype.kind == "O":  # pandas cannot convert Arrow's lists
        column = column.astype(object)
    return column.convert_dtypes()  # or whole numbers with a gap would read 3.0 for 3


def _records(frame: Any, is_image: Callable[[Any], bool]) -> Any:
    """Return a DataFrame's rows, or the values of a Series."""
    names = list(filter(is_image, getattr(frame, "columns", ())))
    plain = frame.drop(columns=names).apply(_as_shown) if frame.ndim == 2 else _as_shown(frame)
    rows = json.loads(plain.to_json(orient="records", date_format="iso", double_precision=15))
    for name in names:
        for row, value, is_missing in zip(rows, frame[name].tolist(), frame[name].isna(), strict=False):
            row[name] = None if is_missing else value
    return rows


@contextmanager
def as_file(data: Any, image_column: str | Collection[str] | None = None) -> Iterator[Path | None]:
    """Yield a JSON Lines file of a list's or a DataFrame's rows."""
    if data is None:
        yield None
        return
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not isinstance(data, Iterable):
        raise EvalkitError("data takes a list or a DataFrame. Give a file as dataset_path, and one text as prompt.")
    named = set(map(key_of, [image_column] if isinstance(image_column, str) else image_column or ()))

    def is_image(name: Any) -> bool:
        return key_of(name) in named or bool(images.NAME.fullmatch(key_of(name)))

    def line(row: Any) -> str:
        if isinstance(row, dict):
            row = {name: _image_text(value, name) if is_image(name) else value for name, value in row.items()}
        return json.dumps(row) + "\n"

    rows = _records(data, is_image) if hasattr(data, "convert_dtypes") else data
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, DATA_FOLDER, DATA_FILE)
        path.parent.mkdir()
        try:
            with path.open("w") as file:
                file.writelines(map(line, rows))
        except TypeError as error:
            raise EvalkitError(f"data must hold only what JSON can: {error}. Convert those values.") from None
        yield path
