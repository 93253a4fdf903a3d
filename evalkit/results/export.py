"""Runs, requests, scores or windows as CSV, JSON Lines or Parquet."""

import csv
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, get_args, get_type_hints

import msgspec

from ..analysis.run import Run
from ..errors import EvalkitError
from ..store.rows import Json, RequestRow, ScoreRow, column_types, unpack_logprobs
from ..store.store import Store
from .summaries import data_of

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
REQUEST_TYPES = column_types(RequestRow)
_REPLY_COLUMNS = (
    "prompt",
    "output",
    "tool_calls",
    "finish_reason",
    "error",
    "latency",
    "completion_tokens",
    "reasoning",
)
SCORE_COLUMNS = [*ScoreRow.__struct_fields__, *_REPLY_COLUMNS]
_PACKED = {"inter_token_latencies": "f", "tokens_per_event": "I"}
_RUN_TYPES = get_type_hints(Run)
_KEPT_WHOLE = ("precision", "isolation")  # every other structure in a run has a column for each of its fields
# What a spreadsheet would run: these signs, also in full width, after any white space or control codes.
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@＝＋－＠]|[\t\r]")


def run_row(run: Run) -> Json:
    """Return the JSON's metrics as columns such as `ttft.p50`. Every run has the same columns."""
    row: Json = {}
    values = run.to_dict()
    for name, hint in _RUN_TYPES.items():
        kind = get_args(hint)[0] if type(None) in get_args(hint) else hint
        if name not in _KEPT_WHOLE and (parts := getattr(kind, "__struct_fields__", ())):
            row |= {f"{name}.{part}": (values[name] or {}).get(part) for part in parts}
        else:
            row[name] = values[name]
    return row


def request_rows(store: Store, run_ids: Iterable[int]) -> Iterator[Json]:
    """Yield each request of some runs, with its packed columns as lists."""
    for request in store.requests(run_ids):
        row = msgspec.structs.asdict(request)
        for name, code in _PACKED.items():
            if row[name] is not None:
                row[name] = list(struct.unpack(f"<{len(row[name]) // 4}{code}", row[name]))
        if row["logprobs"] is not None:
            row["logprobs"] = [position._asdict() for position in unpack_logprobs(row["logprobs"])]
        yield row


def score_rows(store: Store, run_ids: Iterable[int]) -> list[Json]:
    """Return the runs' scores, each with the reply that it scores."""
    return [
        {name: getattr(request if name in _REPLY_COLUMNS else score, name) for name in SCORE_COLUMNS}
        | {"score": score.score if score.weight else None}
        for run_id in run_ids
        for score, request in store.scored_requests(run_id)
    ]


def window_rows(runs: Iterable[tuple[Store, int]]) -> list[Json]:
    """Return the runs' windows, all with the same columns, whichever of the server's metrics each run has."""
    rows: list[Json] = []
    for store, run_id in runs:
        if windows := data_of(store, run_id).windows:
            rows += [{"run_id": run_id, "width": windows.width, **row} for row in windows.rows()]
    blank = dict.fromkeys(name for row in rows for name in row)
    return [blank | row for row in rows]


def format_of(path: str, named: str | None) -> str:
    """Return the format to write: the one that is `named`, or else that of the file's extension."""
    if kind := named or ("csv" if path == "-" else _FORMATS.get(Path(path).suffix.lower())):
        if kind == "parquet" and path == "-":
            raise EvalkitError("Parquet needs a file. Name one with --output.")
        return kind
    raise EvalkitError(
        f"{path} does not end in .csv, .jsonl, .parquet or .db. Rename it, or give --format. A profile goes in .json."
    )


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _cell(value: Any) -> Any:
    value = _flat(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_text(rows: Iterable[Json], columns: Sequence[str], kind: str, file: IO[str]) -> None:
    """Write rows as CSV or JSON Lines."""
    if kind == "jsonl":
        file.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        # All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(chain([columns], ([_cell(row[name]) for name in columns] for row in rows)))


def write_parquet(rows: Iterable[Json], path: Path, *, requests: bool) -> None:
    """Write rows as Parquet. Requests are written in batches, since they may not fit in memory."""
    import pyarrow as arrow
    from pyarrow import parquet

    def plain(row: Mapping[str, Any]) -> Json:
        return {name: value if name in _PACKED else _flat(value) for name, value in row.items()}

    flat = map(plain, rows)
    if not requests:
        parquet.write_table(arrow.Table.from_pylist(list(flat)), path)
        return
    kinds = {int: arrow.int64(), float: arrow.float64(), bool: arrow.bool_()}
    fields = {name: kinds.get(kind, arrow.string()) for name, kind in REQUEST_TYPES.items()}
    fields |= {name: arrow.list_(arrow.float32() if code == "f" else arrow.uint32()) for name, code in _PACKED.items()}
    with parquet.ParquetWriter(path, arrow.schema(fields)) as writer:
        while batch := list(islice(flat, 5000)):
            writer.write_table(arrow.Table.from_pylist(batch, writer.schema))
