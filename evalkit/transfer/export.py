"""Runs or requests as CSV, JSON Lines or Parquet."""

import csv
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, get_args, get_type_hints

from ..analysis import figures
from ..analysis.figures import Run
from ..errors import EvalkitError, need
from ..store import queries, schema
from ..store.database import Database

FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_PACKED = {"inter_token_latencies": "f", "tokens_per_event": "I"}
_NESTED: tuple[Any, ...] = (figures.Statistics, figures.Counts, figures.Throughput, figures.SloResult)
_NESTED += (figures.PrefixCache, figures.ToolCalls, figures.Accuracy, figures.Conversations)
# What a spreadsheet would run: these signs, also in full width, after any white space or control codes.
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@＝＋－＠]|[\t\r]")

Row = dict[str, Any]


def run_row(run: Run) -> Row:
    """The JSON's figures as columns such as `ttft.p50`. Every run has the same columns."""
    row: Row = {}
    values = run.to_dict()
    for name, hint in get_type_hints(Run).items():
        if nested := next((kind for kind in (hint, *get_args(hint)) if kind in _NESTED), None):
            row |= {f"{name}.{part}": (values[name] or {}).get(part) for part in nested.__struct_fields__}
        else:
            row[name] = values[name]
    return row


def request_rows(database: Database, run_ids: Iterable[int]) -> Iterator[Row]:
    with database.reading() as connection:
        for row in queries.whole_requests(connection, list(run_ids)):
            for name, code in _PACKED.items():
                row[name] = (
                    None if row[name] is None else list(struct.unpack(f"<{len(row[name]) // 4}{code}", row[name]))
                )
            yield row


def format_of(path: str, named: str | None) -> str:
    if found := named or ("csv" if path == "-" else FORMATS.get(Path(path).suffix.lower())):
        if found == "parquet":
            need("pyarrow", "parquet")
            if path == "-":
                raise EvalkitError("Parquet needs a file. Name one with --output.")
        return found
    raise EvalkitError(f"{path} does not end in .csv, .jsonl or .parquet. Rename it, or give --format.")


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _cell(value: Any) -> Any:
    value = _flat(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_text(rows: Iterable[Row], columns: Sequence[str], kind: str, file: IO[str]) -> None:
    if kind == "jsonl":
        file.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        # All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(chain([columns], ([_cell(row[name]) for name in columns] for row in rows)))


def write_parquet(rows: Iterable[Row], path: Path, *, requests: bool) -> None:
    arrow, parquet = need("pyarrow", "parquet"), need("pyarrow.parquet", "parquet")

    def plain(row: Mapping[str, Any]) -> Row:
        return {name: value if name in _PACKED else _flat(value) for name, value in row.items()}

    flat = map(plain, rows)
    if not requests:
        return parquet.write_table(arrow.Table.from_pylist(list(flat)), path)  # type: ignore[no-any-return]
    kinds = {"INTEGER": arrow.int64(), "FLOAT": arrow.float64(), "BOOLEAN": arrow.bool_()}
    fields = {column.name: kinds.get(str(column.type), arrow.string()) for column in schema.requests.columns}
    fields |= {name: arrow.list_(arrow.float32() if code == "f" else arrow.uint32()) for name, code in _PACKED.items()}
    with parquet.ParquetWriter(path, arrow.schema(fields)) as writer:
        while batch := list(islice(flat, 5000)):
            writer.write_table(arrow.Table.from_pylist(batch, arrow.schema(fields)))
    return None
