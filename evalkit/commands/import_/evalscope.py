"""Reads the result folders of `evalscope perf`. Its pickled columns are never decoded."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...files.text import read_text
from ...redact import Redactor
from ...store.rows import RequestRow
from ...store.store import ImportedRun
from .reading import Reading, positive
from .request_rows import completed

FILE = "benchmark_data.db"
_NEEDED = ("start_time", "completed_time", "success", "latency", "first_chunk_latency")
_OPTIONAL = (
    *("request", "inter_token_latencies", "chunk_times", "prompt_tokens", "completion_tokens"),
    *("max_gpu_memory_cost", "is_stream"),
)
_WORKLOAD = (
    *("dataset", "dataset_path", "prompt", "min_prompt_length", "max_prompt_length", "prefix_length", "max_tokens"),
    *("min_tokens", "stream", "temperature", "top_p", "top_k", "seed", "extra_args"),
)
_SETTINGS = ("api", "url", "model", "number", "tokenizer_path", *_WORKLOAD)
_MAX_PROMPT_CHARACTERS = 2000


def _read_rows(path: Path) -> list[dict[str, Any]]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        kinds = connection.execute("SELECT type FROM sqlite_master WHERE name = 'result'").fetchall()
        present = {row[1] for row in connection.execute("PRAGMA table_info(result)")}
        if kinds != [("table",)] or not present.issuperset(_NEEDED):
            raise ValueError("it has no table of results")
        names = [name for name in (*_NEEDED, *_OPTIONAL) if name in present]
        query = f"SELECT {', '.join(names)} FROM result ORDER BY start_time, rowid"
        return [dict(zip(names, row, strict=True)) for row in connection.execute(query)]


def _arguments(folder: Path) -> dict[str, Any]:
    """Return the command's arguments, which some releases keep one folder up."""
    for file in (folder / "benchmark_args.json", folder.parent / "benchmark_args.json"):
        if file.is_file():
            return dict(json.loads(read_text(file)))
    return {}


def _prompt(request: Any) -> str | None:
    """Return the request's prompt, if it is JSON. In older releases it is a pickle, which is never loaded."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        body = json.loads(request)
        content = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
    return None


def _request(row: dict[str, Any], streamed: bool, redactor: Redactor) -> RequestRow:
    ok, streamed = bool(row["success"]), bool(streamed if row.get("is_stream") is None else row["is_stream"])
    if "chunk_times" in row:
        gaps = [later - earlier for earlier, later in pairwise(json.loads(row["chunk_times"] or "[]"))]
    else:
        gaps = [float(gap) for gap in json.loads(row.get("inter_token_latencies") or "[]")]
    counts = {name: int(row[name]) for name in ("prompt_tokens", "completion_tokens") if row.get(name) is not None}
    prompt = _prompt(row.get("request"))
    facts = RequestRow(
        status="ok" if ok else "failed",
        error=None if ok else "evalscope does not keep the cause",
        start_time=row["start_time"] or None,  # a request that failed early has zeros
        end_time=row["completed_time"] or None,
        ttft=float(row["first_chunk_latency"]) if ok and streamed else None,
        latency=float(row["latency"]) if ok else None,
        prompt=prompt and redactor.text(prompt)[:_MAX_PROMPT_CHARACTERS],
        prompt_tokens=counts.get("prompt_tokens"),
        completion_tokens=counts.get("completion_tokens"),
    )
    return completed(facts, gaps if streamed else [])


def _load(folder: Path, arguments: dict[str, Any]) -> tuple[int | None, float | None]:
    """Return the concurrency and the request rate: by the folder's name first, as the arguments may list a sweep."""
    parallel, rate = positive(arguments.get("parallel")), positive(arguments.get("rate"))
    if named := re.match(r"rate_(\d+(?:\.\d+)?)_number_", folder.name):
        return None, float(named[1])
    if named := re.match(r"parallel_(\d+)_number_", folder.name):
        parallel = int(named[1])
    return None if arguments.get("open_loop") or not parallel else int(parallel), rate


def _date(path: Path) -> float:
    """Return a run's date, by its folder's name or else its file's. Its rows have no wall-clock time."""
    for part in reversed(path.resolve().parts):
        with suppress(ValueError):
            return datetime.strptime(part, "%Y%m%d_%H%M%S").timestamp()
    return path.stat().st_mtime


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the one run of a `benchmark_data.db`."""
    try:
        rows, arguments = _read_rows(path), _arguments(path.parent)
    except sqlite3.Error as error:
        raise ValueError(error) from error
    reading.redactor.fields(arguments)  # learns its keys and headers, none of which is kept
    config = reading.redactor.fields({name: arguments.get(name) for name in _SETTINGS})
    streamed, date = arguments.get("stream", True), _date(path)
    spool = reading.spool(_request(row, streamed, reading.redactor) for row in rows)
    if spool.has_start_times:
        spool.shift = date - spool.first_start
    concurrency, rate = _load(path.parent, arguments)
    peak = max((float(row.get("max_gpu_memory_cost") or 0) for row in rows), default=0)
    imported = reading.run(
        path,
        "evalscope",
        spool,
        config,
        name=name if isinstance(name := arguments.get("name"), str) else None,
        started_at=date,
        concurrency=concurrency,
        rate=rate,
        workload_hash=_digest([config[option] for option in _WORKLOAD]),
        source_hash=_digest([[row[column] for column in _NEEDED] for row in rows]),
        peak_gpu_memory=round(peak * 2**30) or None,
    )
    is_step = re.match(r"(parallel|rate)_", path.parent.name)
    yield imported._replace(command=path.parent.parent if is_step else path.parent)
