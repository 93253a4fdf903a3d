"""Recorded traffic, replayed at its own times."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, ClassVar

from evalkit.plugin import BadRowError, Context, Dataset, Row, Turn, option

from ..row_prompts import prompt_key
from .line_by_line import request_turn

# These described the recorded connection, or would hand its credentials to the server under test.
_NOT_REPLAYED = re.compile(
    r"host|connection|keep-alive|upgrade|te|expect|(content|transfer|accept)-(length|encoding|type)"
    r"|.*(auth|cookie|secret|password|credential|signature).*|.*(key|token|jwt)",
    re.IGNORECASE,
)
_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_LONG_REPLAY = 3600  # seconds
_SHEET_DAYS = (43831, 54789)  # the years 2020 to 2049


def _stamp(row: Row) -> float | datetime:
    stamp = row.value.get("timestamp") if isinstance(row.value, dict) and "timestamp" in row.value else row.prompt()
    if isinstance(stamp, datetime):
        return stamp
    if type(stamp) in (int, float, str):
        text = str(stamp).strip()
        with suppress(ValueError):
            if re.fullmatch(r"20\d{12}", text):
                return datetime.strptime(text, "%Y%m%d%H%M%S")
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(text)):
                return number
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    raise BadRowError('it needs a "timestamp" that is a number or an ISO 8601 date')


def _moment(row: Row, usual_unit: str) -> tuple[float, str]:
    """Its time in seconds, and the unit that it was in. A Unix time of this century shows its unit by its size."""
    stamp = _stamp(row)
    if isinstance(stamp, datetime):
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp(), "dates"
    unit = next((unit for unit, size in _UNITS.items() if 1e9 <= stamp / size < 4e9), usual_unit)
    return stamp / _UNITS[unit], unit


def _nested(value: Any, kind: type, name: str) -> Any:
    """A table's cell holds it as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, kind):
        raise BadRowError(f"its {name!r} is not a JSON {'list' if kind is list else 'object'}")
    return value


def _field(row: Row, name: str) -> Any:
    if not (isinstance(row.value, dict) and name in row.value):
        raise row.missing(name)
    return row.value[name]


def _count(row: Row, name: str, least: int = 1) -> int:
    if not re.fullmatch(r"\d{1,8}(\.0)?", text := str(_field(row, name)).strip()) or float(text) < least:
        raise BadRowError(f"its {name!r} is not a whole number of at least {least}")
    return int(float(text))


class _Trace(Dataset):
    speed: float = option(1.0, "Replay it this many times as fast.", minimum=1e-6, maximum=1e9)

    unit: ClassVar[str] = "seconds"  # of timestamps that count from the trace's start

    def parse(self, row: Row) -> Any:
        """All but its time."""
        raise NotImplementedError

    def _timed(self, row: Row) -> tuple[float, Any, str]:
        at, unit = _moment(row, self.unit)
        return at, self.parse(row), unit

    def _rows(self, context: Context) -> Iterator[tuple[float, Any, str]]:
        return context.read(context.dataset_path(), self._timed, column="timestamp")

    def times(self, context: Context) -> list[float]:
        stamps = sorted((at, unit) for at, _, unit in self._rows(context))
        times = [(at - stamps[0][0]) / self.speed for at, _ in stamps]
        if units := sorted({unit for _, unit in stamps} - {self.unit, "dates"}):
            context.note(f"The timestamps are read as Unix time in {' and '.join(units)}, going by their size.")
        first, last = (at * _UNITS[self.unit] for at, _ in (stamps[0], stamps[-1]))
        if _SHEET_DAYS[0] <= first and last < min(first + 31, _SHEET_DAYS[1]):
            context.note(
                f"The timestamps are read as {self.unit}, but look like a spreadsheet's dates, which count days. "
                "If they are, format them as yyyy-mm-dd hh:mm:ss.000 and save the file again."
            )
        if times[-1] >= _LONG_REPLAY:
            context.note(
                f"The trace takes {times[-1] / 3600:,.1f} hours to replay, with its timestamps as {stamps[0][1]}. "
                "--speed shortens it, and --speed 1000 reads milliseconds in place of seconds."
            )
        return times

    def in_order(self, context: Context) -> Iterator[Any]:
        rows: Iterable[tuple[float, Any, str]] = self._rows(context)
        if any(later[0] < earlier[0] for earlier, later in pairwise(self._rows(context))):
            context.note("The trace is not in order of time, so it is sorted in memory.")
            rows = sorted(rows, key=lambda row: row[0])
        return (item for _, item, _ in rows)


class WorkloadTrace(_Trace):
    """Request bodies in --dataset-path, each with its timestamp in seconds, as evalscope reads them."""

    model_override: str | None = option(None, "Send this model's name, not the recorded one.", metavar="NAME")
    model_mapping: dict[str, Any] = option({}, "Recorded names and the ones to send for them.", metavar="JSON")
    match_output_length: bool = option(False, "Hold each reply to its recorded completion_tokens, by ignore_eos.")

    def parse(self, row: Row) -> Turn:
        body = dict(_nested(_field(row, "body"), dict, "body"))
        if self.match_output_length and row.value.get("completion_tokens"):
            body.pop("max_completion_tokens", None)
            body["max_tokens"] = _count(row, "completion_tokens")
            shaped = str(body.get("response_format")).count("json") or body.get("tool_choice") not in (
                None,
                "auto",
                "none",
            )
            body |= {} if shaped else {"ignore_eos": True}  # a grammar has nothing to say after its end
        turn = request_turn(body, prompt_key(body) or "prompt")
        headers = {str(k): str(v) for k, v in _nested(row.value.get("headers") or {}, dict, "headers").items()}
        headers = {name: value for name, value in headers.items() if not _NOT_REPLAYED.fullmatch(name)}
        if not all(re.fullmatch(r"[\w.-]+", k, re.ASCII) and v.isprintable() for k, v in headers.items()):
            raise BadRowError("one of its headers has a character that HTTP forbids")
        model = self.model_mapping.get(turn.model or "") or self.model_override or turn.model
        request_id = row.value.get("request_id")
        return replace(turn, headers=headers, model=model, id=str(request_id) if request_id else None)

    def load(self, context: Context) -> Iterator[Turn]:
        return self.in_order(context)


class Mooncake(_Trace):
    """Mooncake's rows in --dataset-path: lengths, and ids for the blocks that prompts share."""

    synthetic = True
    unit = "milliseconds"

    block_size: int = option(512, "Tokens for each of hash_ids.", minimum=1, maximum=10**6)

    def parse(self, row: Row) -> tuple[int, int, list[str]]:
        length = _count(row, "input_length")
        ids = _nested(row.value.get("hash_ids") or [], list, "hash_ids")
        if len(ids) > math.ceil(length / self.block_size):
            raise BadRowError(f"it has {len(ids)} hash_ids for {length} tokens; give the trace's own --block-size")
        return length, max(1, _count(row, "output_length", 0)), [str(block) for block in ids]

    def load(self, context: Context) -> Iterator[Turn]:
        size, template = self.block_size, context.template_tokens
        seen: dict[int, int] = {}  # for each chain of ids, by its hash: the most of its last block that was sent
        for length, cap, ids in self.in_order(context):
            tokens = max(length, template + 1)
            # The template takes its tokens from the first block, so that the others keep their places.
            blocks, shared, chain = [], 0, 0
            for place, block in enumerate(ids):
                start, end = max(place * size, template), min((place + 1) * size, tokens)
                chain, wanted = hash((chain, block)), max(0, end - start)
                shared += min(wanted, seen.get(chain, 0))
                seen[chain] = max(wanted, seen.get(chain, 0))
                blocks.append(context.words(wanted, key=block))
            yield Turn(context.prompt_of_length(tokens, " ".join(filter(None, blocks))), cap, tokens, shared)
