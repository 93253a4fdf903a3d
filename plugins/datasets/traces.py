"""Recorded traffic, replayed at its own times."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from evalkit.plugin import BadRowError, Context, Dataset, Row, Turn, option

from .line_by_line import request_turn

# These described the recorded connection, or would hand its credentials to the server under test.
_NOT_REPLAYED = re.compile(
    r"host|connection|keep-alive|upgrade|te|expect|(content|transfer|accept)-(length|encoding|type)"
    r"|.*(auth|cookie|secret|password|credential|signature).*|.*(key|token|jwt)",
    re.IGNORECASE,
)


def _moment(row: Row) -> float:
    stamp = row.value.get("timestamp") if isinstance(row.value, dict) else None
    if type(stamp) in (int, float, str):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(stamp)):  # type: ignore[arg-type]
                return number
        with suppress(ValueError):
            moment = datetime.fromisoformat(str(stamp).strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise BadRowError('it needs a "timestamp" that is a number or an ISO 8601 date')


def _nested(value: Any, kind: type, name: str) -> Any:
    """A table's cell holds it as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, kind):
        raise BadRowError(f"its {name!r} is not a JSON {'list' if kind is list else 'object'}")
    return value


def _count(row: Row, name: str, least: int = 1) -> int:
    if not re.fullmatch(r"\d{1,8}(\.0)?", text := str(row.value.get(name)).strip()) or float(text) < least:
        raise BadRowError(f"its {name!r} is not a whole number of at least {least}")
    return int(float(text))


class _Trace(Dataset):
    speed: float = option(1.0, "Replay it this many times as fast.", minimum=1e-6, maximum=1e9)

    def parse(self, row: Row) -> tuple[float, Any]:
        """Its time in seconds, and the rest."""
        raise NotImplementedError

    def _rows(self, context: Context) -> Iterator[tuple[float, Any]]:
        return context.read(context.dataset_path(), self.parse, column="timestamp")

    def times(self, context: Context) -> list[float]:
        times = sorted(at for at, _ in self._rows(context))
        return [(at - times[0]) / self.speed for at in times]

    def in_order(self, context: Context) -> Iterator[Any]:
        rows: Iterable[tuple[float, Any]] = self._rows(context)
        if any(later < earlier for (earlier, _), (later, _) in pairwise(self._rows(context))):
            context.note("The trace is not in order of time, so it is sorted in memory.")
            rows = sorted(rows, key=lambda row: row[0])
        return (item for _, item in rows)


class WorkloadTrace(_Trace):
    """Request bodies in --dataset-path, each with its timestamp in seconds, as evalscope reads them."""

    model_override: str | None = option(None, "Send this model's name, not the recorded one.", metavar="NAME")
    model_mapping: dict[str, Any] = option({}, "Recorded names and the ones to send for them.", metavar="JSON")
    match_output_length: bool = option(False, "Hold each reply to its recorded completion_tokens, by ignore_eos.")

    def parse(self, row: Row) -> tuple[float, Turn]:
        at, body = _moment(row), dict(_nested(row.value.get("body"), dict, "body"))
        if self.match_output_length and row.value.get("completion_tokens"):
            body.pop("max_completion_tokens", None)
            body["max_tokens"] = _count(row, "completion_tokens")
            shaped = str(body.get("response_format")).count("json") or body.get("tool_choice") not in (
                None,
                "auto",
                "none",
            )
            body |= {} if shaped else {"ignore_eos": True}  # a grammar has nothing to say after its end
        turn = request_turn(body, body.get("messages") or body.get("prompt"))
        headers = {str(k): str(v) for k, v in _nested(row.value.get("headers") or {}, dict, "headers").items()}
        headers = {name: value for name, value in headers.items() if not _NOT_REPLAYED.fullmatch(name)}
        if not all(re.fullmatch(r"[\w.-]+", k, re.ASCII) and v.isprintable() for k, v in headers.items()):
            raise BadRowError("one of its headers has a character that HTTP forbids")
        model = self.model_mapping.get(turn.model or "") or self.model_override or turn.model
        request_id = row.value.get("request_id")
        return at, replace(turn, headers=headers, model=model, id=str(request_id) if request_id else None)

    def load(self, context: Context) -> Iterator[Turn]:
        return self.in_order(context)


class Mooncake(_Trace):
    """Mooncake's rows in --dataset-path: lengths, and ids for the blocks that prompts share."""

    synthetic = True

    block_size: int = option(512, "Tokens for each of hash_ids.", minimum=1, maximum=10**6)

    def parse(self, row: Row) -> tuple[float, tuple[int, int, list[str]]]:
        at, ids = _moment(row) / 1000, _nested(row.value.get("hash_ids") or [], list, "hash_ids")
        length = _count(row, "input_length")
        if len(ids) > math.ceil(length / self.block_size):
            raise BadRowError(f"it has {len(ids)} hash_ids for {length} tokens; give the trace's own --block-size")
        return at, (length, max(1, _count(row, "output_length", 0)), [str(block) for block in ids])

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
