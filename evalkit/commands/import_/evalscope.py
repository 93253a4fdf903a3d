"""Reads the result folders of `evalscope perf`. Its pickled columns are never decoded."""

import hashlib
import json
import re
import sqlite3
import struct
from contextlib import closing, suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from ...errors import EvalkitError
from ...files.text import read_text
from ...redact import Redactor
from ...results.summaries import store_summary
from ...store.rows import RequestRow, RunRow
from ...store.store import ImportedRun, Store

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


def _find(folder: Path) -> list[Path]:
    imported = [folder] if folder.is_file() else sorted(folder.rglob(FILE))
    if not imported:
        raise EvalkitError(f"There is no {FILE} in or under {folder}. Give a folder that `evalscope perf` wrote.")
    return imported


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


def _request(row: dict[str, Any], seq: int, shift: float, streamed: bool, redactor: Redactor) -> RequestRow:
    ok, streamed = bool(row["success"]), bool(streamed if row.get("is_stream") is None else row["is_stream"])
    if "chunk_times" in row:
        gaps = [later - earlier for earlier, later in pairwise(json.loads(row["chunk_times"] or "[]"))]
    else:
        gaps = [float(gap) for gap in json.loads(row.get("inter_token_latencies") or "[]")]
    gaps = gaps if streamed else []
    latency = float(row["latency"]) if ok else None
    ttft = float(row["first_chunk_latency"]) if ok and streamed else None
    input_tokens, output_tokens = (
        None if row.get(name) is None else int(row[name]) for name in ("prompt_tokens", "completion_tokens")
    )
    tpot = None
    if latency and ttft and gaps and output_tokens and output_tokens > 1:
        tpot = (latency - ttft) / (output_tokens - 1)
    start, prompt = row["start_time"] or None, _prompt(row.get("request"))
    end = max(row["completed_time"] or 0, start or 0)  # a request that failed early has zeros
    return RequestRow(
        seq=seq,
        warmup=False,
        status="ok" if ok else "failed",
        error=None if ok else "evalscope does not keep the cause",
        start_time=start and start + shift,
        end_time=end + shift if end else None,
        ttft=ttft,
        latency=latency,
        tpot=tpot,
        inter_token_latencies=struct.pack(f"<{len(gaps)}f", *gaps),
        mean_itl=sum(gaps) / len(gaps) if gaps else None,
        max_itl=max(gaps, default=None),
        prompt_tokens=input_tokens,
        completion_tokens=output_tokens,
        token_source=None if output_tokens is None else "imported",
        prompt_token_source=None if input_tokens is None else "imported",
        prompt=prompt and redactor.text(prompt)[:_MAX_PROMPT_CHARACTERS],
    )


def _load(folder: Path, arguments: dict[str, Any]) -> tuple[int | None, float | None]:
    """Return the concurrency and the request rate: by the folder's name first, as the arguments may list a sweep."""
    parallel, rate = (
        v if isinstance(v, int | float) and v > 0 else None for v in map(arguments.get, ("parallel", "rate"))
    )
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


def _read(path: Path, redactor: Redactor) -> ImportedRun:
    try:
        rows, arguments = _read_rows(path), _arguments(path.parent)
        redactor.fields(arguments)  # learns its keys and headers, none of which is kept
        config = redactor.fields({name: arguments[name] for name in _SETTINGS if arguments.get(name) is not None})
        date = _date(path)
        shift = date - min((row["start_time"] for row in rows if row["start_time"]), default=0)
        requests = [_request(row, seq, shift, arguments.get("stream", True), redactor) for seq, row in enumerate(rows)]
        peak = max((float(row.get("max_gpu_memory_cost") or 0) for row in rows), default=0)
    except (sqlite3.Error, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise EvalkitError(
            f"{path} cannot be read as evalscope's results: {error}. Move it away, or fix it."
        ) from error
    concurrency, rate = _load(path.parent, arguments)
    name = arguments.get("name")
    texts: dict[str, Any] = {key: str(config[key]) for key in ("api", "url", "model", "dataset") if key in config}
    run = RunRow(
        kind="imported",
        status="complete",
        name=redactor.text(name) if isinstance(name, str) else None,
        started_at=date,
        **texts,
        concurrency=concurrency,
        rate=rate,
        config=config,
        workload_hash=_digest([config.get(name) for name in _WORKLOAD]),
        source_hash=_digest([[row[name] for name in _NEEDED] for row in rows]),
        peak_gpu_memory=round(peak * 2**30) or None,
    )
    is_step = re.match(r"(parallel|rate)_", path.parent.name)
    return ImportedRun(run, requests, path.parent.parent if is_step else path.parent)


def import_folder(folder: Path, db: str, name: str | None, redactor: Redactor) -> tuple[list[int], int]:
    """Import every run under a folder, or none. Return the new runs' ids, and how many runs were there already."""
    imported = [_read(path, redactor) for path in _find(folder)]
    imported.sort(key=lambda item: (item.run.started_at, item.command, item.run.rate or 0, item.run.concurrency or 0))
    if name:  # group the runs as one command, so that the name selects them all
        imported = [
            item._replace(run=msgspec.structs.replace(item.run, name=name), command=folder) for item in imported
        ]
    with Store(db, create=True) as store:
        added = store.import_runs(imported)
        for run_id in added:
            store_summary(store, run_id)
    return added, len(imported) - len(added)
