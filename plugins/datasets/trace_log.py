"""Reads a production log: finds its columns by their names, and holds its times and counts of tokens."""

import marshal
import math
import os
import re
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from operator import le
from typing import Any, NamedTuple

from evalkit.plugin import BadRowError, EvalkitError

from ..user_rows import from_json, structured
from .timestamps import TimeColumn

# Azure's, BurstGPT's and Mooncake's come first, in that order, where they differ.
TIME_NAMES = (
    *("timestamp", "timestamp_ms", "timestamp_s", "arrival_time", "arrived_at", "arrival", "time", "time_ms", "time_s"),
    *("ts", "start_time", "created_at", "datetime"),
)
_INPUT_NAMES = (
    *("ContextTokens", "Request tokens", "input_length"),
    *("input_tokens", "prompt_tokens", "num_prefill_tokens", "input_len", "prompt_len", "prompt_length", "isl"),
)
_OUTPUT_NAMES = (
    *("GeneratedTokens", "Response tokens", "output_length"),
    *("output_tokens", "completion_tokens", "num_decode_tokens", "output_len", "osl"),
)
_FLAGS = ("--time-column", "--input-column", "--output-column")
MOST_TOKENS = 10**7
_MOST_LISTED = 20
_ABSENT, _REQUIRED = object(), object()


class Columns(NamedTuple):
    """The names of a log's columns of arrival times, prompt tokens and output tokens."""

    time: str
    input: str
    output: str


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _candidates(fields: Collection[str]) -> list[list[str]]:
    candidates = []
    for known in (TIME_NAMES, _INPUT_NAMES, _OUTPUT_NAMES):
        wanted = set(map(_letters, known))
        named = [field for field in fields if _letters(field) in wanted]
        candidates.append(["timestamp"] if "timestamp" in named else named)
    return candidates


def has_lengths(fields: Collection[str]) -> bool:
    """Return whether the fields include counts of both prompt and output tokens."""
    return all(_candidates(fields)[1:])


def listed(fields: Collection[str]) -> str:
    """Join the first of some fields' names, for a message."""
    return ", ".join(name[:40] for name in list(fields)[:_MOST_LISTED] if name) or "none"


def _paths(row: dict[str, Any], depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield each value with its name, or with its dotted path if it is inside an object."""
    for name, value in row.items():
        if depth and isinstance(inner := structured(value), dict) and inner:
            yield from ((f"{name.lower()}.{path}", item) for path, item in _paths(inner, depth - 1))
        else:
            yield name.lower(), value


def _offered(row: dict[str, Any]) -> str:
    """Return the columns that a flag can name. In a row with too many to list, those with numbers come first."""
    paths = dict(_paths(row))
    if len(paths) <= _MOST_LISTED:
        return listed(paths)
    return listed(sorted(paths, key=lambda path: not re.match(r"\d[\d.]*$|\d{4}-\d\d-", str(paths[path]))))


def find_columns(row: dict[str, Any], named: tuple[str | None, ...], where: str) -> Columns:
    """Return a log's columns: those that flags have `named`, and the others by their usual names."""
    chosen = []
    for flag, name, candidates in zip(_FLAGS, named, _candidates(row), strict=True):
        if name is not None:
            candidates = [name.strip().lower()]
            if cell(row, candidates[0], _ABSENT) is _ABSENT:
                raise EvalkitError(f"{where} has no column {name!r}. Give {flag} one of its own: {_offered(row)}.")
        if len(candidates) != 1:
            problem = f"could have it in {' or '.join(candidates)}" if candidates else f"has these: {_offered(row)}"
            raise EvalkitError(f"Name the column for {flag}. {where} {problem}.")
        chosen.append(candidates[0])
    return Columns(*chosen)


def cell(row: dict[str, Any], name: str, default: Any = _REQUIRED) -> Any:
    """Return a row's cell. `name` may be a dotted path, such as `usage.prompt_tokens`."""
    if name in row:
        return row[name]
    value: Any = row
    for step in name.split("."):
        inner = value if isinstance(value := structured(value), dict) else {}
        value = next((item for key, item in inner.items() if key.lower() == step), _ABSENT)
    if value is _ABSENT and default is _REQUIRED:
        raise BadRowError(f"{name!r} is missing (its fields: {_offered(row)})")
    return default if value is _ABSENT else value


def count_cell(row: dict[str, Any], name: str) -> Any:
    """Return a count's cell. It is empty if the object that would hold it is, as for a call that failed."""
    holder = name.rpartition(".")[0]
    is_empty = holder and name not in row and not structured(cell(row, holder))
    return None if is_empty else cell(row, name)


def token_count(value: Any, name: str) -> int:
    """Parse a count of tokens. An empty cell is 0, as logs have it for a request that failed."""
    text = str(value).strip()
    if value is None or text.lower() in ("", "nan", "na", "null", "\\n"):
        return 0
    if re.fullmatch(r"[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    if not (match := re.fullmatch(r"(\d{1,8})([.,]0{1,2})?", text)) or int(match[1]) > MOST_TOKENS:
        raise BadRowError(f"its {name!r} is not a whole number from 0 to {MOST_TOKENS:,}")
    return int(match[1])


def nested(value: Any, kind: type, name: str) -> Any:
    """Return a list or an object, which a table's cell holds as JSON."""
    if not isinstance(value := from_json(value), kind):
        raise BadRowError(f"its {name!r} is not a JSON {'list' if kind is list else 'object'}")
    return value


class TraceLog:
    """A production log, read once and held in arrays, with its block ids in a temporary file."""

    def __init__(self, columns: Columns, unit: str | None, block_size: int | None, keep_empty_output: bool) -> None:
        self.columns, self.time_column = columns, TimeColumn(columns.time, unit)
        self.times = array("d")  # as the file has them, and in rising order once it is `finish`ed
        self.inputs, self.outputs = array("I"), array("I")
        self.without_tokens = 0
        self.widest_block = math.inf  # a wider one would leave some row with more ids than blocks
        self.block_size, self._keep_empty_output = block_size, keep_empty_output
        self._order: Sequence[int] | None = None  # of the rows, if the file's own is not that of time
        self._id_ends = array("Q")  # where each row's ids end in the file; empty until a row has any
        self._ids = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._ids.close)

    def add(self, row: dict[str, Any]) -> None:
        """Add a row. This may run a million times before the first request, so the usual row takes few calls."""
        time_name, input_name, output_name = self.columns
        try:
            stamp, given, made = row[time_name], row[input_name], row[output_name]
        except KeyError:
            stamp, given, made = cell(row, time_name), count_cell(row, input_name), count_cell(row, output_name)
        if type(given) is type(made) is str and given.isdecimal() and made.isdecimal() and len(given + made) < 17:
            given, made = int(given), int(made)
        if not (type(given) is int and type(made) is int and 0 < given <= MOST_TOKENS and 0 < made <= MOST_TOKENS):
            given, made = token_count(given, input_name), token_count(made, output_name)
            if not (given and (made or self._keep_empty_output)):
                self.without_tokens += 1
                return
        at = self.time_column.read(stamp)
        if (ids := row.get("hash_ids")) or self._id_ends:
            self._add_ids(ids if type(ids) is list else nested(ids or [], list, "hash_ids"), given)
        self.times.append(at)
        self.inputs.append(given)
        self.outputs.append(made)

    def _add_ids(self, ids: list[Any], tokens: int) -> None:
        if len(ids) > 1:
            widest = (tokens - 1) // (len(ids) - 1)
            if widest < (self.block_size or 1):
                raise BadRowError(f"it has {len(ids)} hash_ids for {tokens} tokens; give the trace's own --block-size")
            self.widest_block = min(self.widest_block, widest)
        if not self._id_ends:
            self._id_ends = array("Q", bytes(8 * (len(self.times) + 1)))
        try:
            self._id_ends.append(self._id_ends[-1] + self._ids.write(marshal.dumps(ids)))
        except ValueError:
            raise BadRowError("its 'hash_ids' are neither numbers nor text") from None

    def finish(self) -> None:
        self._ids.flush()
        if not all(map(le, self.times, islice(self.times, 1, None))):
            import numpy as np

            order = np.argsort(self.times, kind="stable")
            self._order = array("I", order.astype("uint32").tobytes())
            self.times = array("d", np.asarray(self.times)[order].tobytes())

    def rows_from(self, first: int) -> Iterable[int]:
        return range(first, len(self.times)) if self._order is None else islice(self._order, first, None)

    def requests(self, first: int) -> Iterator[tuple[int, int, Sequence[Any]]]:
        """Yield each request's tokens in, tokens out and block ids, from the `first` on, in order of time."""
        for row in self.rows_from(first):
            start, end = self._id_ends[row : row + 2] or (0, 0)
            ids = marshal.loads(os.pread(self._ids.fileno(), end - start, start)) if end > start else ()
            yield self.inputs[row], self.outputs[row], ids
