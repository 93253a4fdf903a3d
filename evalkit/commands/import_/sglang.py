"""Reads the results of SGLang's serving benchmark, with `--output-details`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from ...store.rows import RequestRow
from ...store.store import ImportedRun
from . import bench_serving
from .reading import Reading, rate_of

KEYS = ("sharegpt_output_len", "total_output_tokens_retokenized", "mean_e2e_latency_ms")
_NATIVE = ("sglang", "sglang-native")  # the backends that use /generate


class _Result(bench_serving.Result, kw_only=True):
    tag: str | None = None
    dataset_name: str | None = None
    server_info: dict[str, Any] | None = None
    mean_e2e_latency_ms: float | None = None


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the runs of a file, to which the benchmark appends a line each time."""
    for number, document in enumerate(reading.documents(path), 1):
        result = msgspec.convert(document, _Result)
        if not result.input_lens:
            reading.left_out.append(
                f"{path}, run {number}, has only summaries. Run SGLang's benchmark with --output-details."
            )
            continue
        server = result.server_info or {}
        reading.redactor.fields({name: value for name, value in server.items() if name.endswith("api_key")})
        rows = list(_requests(result, reading))
        bench_serving.note_other_latency(path, rows, result.mean_e2e_latency_ms, reading)
        spool = reading.spool(rows)
        model = server.get("served_model_name") or server.get("model_path")
        yield reading.run(
            path,
            "sglang",
            spool,
            result.settings(spool.has_start_times) | {"model": model, "dataset": result.dataset_name},
            name=result.tag,
            concurrency=result.max_concurrency,
            rate=rate_of(result.request_rate),
            versions=_versions(server),
        )


def _requests(result: _Result, reading: Reading) -> Iterator[RequestRow]:
    is_streamed = any(result.itls) or max(result.output_lens, default=0) <= 1
    for index, (row, gaps) in enumerate(bench_serving.requests(result, reading.redactor)):
        if not is_streamed:  # its TTFT is then the whole reply's time
            row.ttft, row.latency, gaps = None, row.ttft, None
        elif gaps and result.backend in _NATIVE:
            gaps = _between_chunks(gaps)
        yield bench_serving.completed_at(index, row, gaps)


def _between_chunks(itls: Sequence[float]) -> list[float]:
    """Return the gaps between chunks, each of which SGLang divided equally among the chunk's tokens.

    Two measured gaps are never equal to the last digit, unless a script has rounded them.
    """
    gaps: list[float] = []
    for itl, equal in groupby(itls):
        tokens = len(list(equal))
        gaps += [itl] * tokens if itl == round(itl, 6) else [itl * tokens]
    return gaps


def _versions(server: dict[str, Any]) -> dict[str, str] | None:
    """Return the engine and its version, if the server described itself as SGLang does. `--backend` proves nothing."""
    if "mem_fraction_static" not in server:
        return None
    return {"engine": "sglang"} | ({"server": str(server["version"])} if server.get("version") else {})
