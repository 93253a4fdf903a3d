"""Reads guidellm's JSON report, which has each request's first and last token, but not the gaps between."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...redact import Redactor
from ...store.rows import RequestRow
from ...store.store import ImportedRun
from .reading import Reading, positive
from .request_rows import completed, conversation_number, error_text

_CLOSED_LOOPS = ("synchronous", "concurrent", "throughput")
_HTTP_STATUS = re.compile(r"HTTPStatusError\(.\w+ error '(\d{3}) ")


class _Timings(msgspec.Struct):
    targeted_start: float | None = None
    resolve_start: float | None = None
    request_start: float | None = None
    first_token_iteration: float | None = None
    first_output_token_iteration: float | None = None
    last_token_iteration: float | None = None
    token_iterations: int = 0
    request_end: float | None = None
    resolve_end: float | None = None


class _Info(msgspec.Struct):
    timings: _Timings
    conversation_id: str | None = None
    turn_index: int | None = None
    error: str | None = None


class _ServerTimes(msgspec.Struct):
    queue_time_ms: float | None = None
    time_to_first_token_ms: float | None = None  # from being scheduled


class _Request(msgspec.Struct):
    info: _Info
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    response_metrics: _ServerTimes | None = None


class _Requests(msgspec.Struct):
    successful: list[_Request] | None = None
    errored: list[_Request] | None = None
    incomplete: list[_Request] | None = None


class _Schedule(msgspec.Struct):
    measure_start_time: float
    measure_end_time: float
    requests_made: dict[str, int]


class _Strategy(msgspec.Struct):
    type_: str
    max_concurrency: int | None = None
    rate: float | None = None


class _Config(msgspec.Struct):
    strategy: _Strategy
    backend: dict[str, Any] = {}


class _Benchmark(msgspec.Struct):
    config: _Config
    scheduler_metrics: _Schedule
    requests: _Requests = msgspec.field(default_factory=_Requests)


class _Report(msgspec.Struct):
    benchmarks: list[_Benchmark]
    metadata: dict[str, Any] = {}


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield a run for each of a report's benchmarks."""
    report = msgspec.convert(next(reading.documents(path)), _Report)
    version = report.metadata.get("guidellm_version")
    for number, benchmark in enumerate(report.benchmarks, 1):
        strategy, backend, requests = benchmark.config.strategy, benchmark.config.backend, benchmark.requests
        listed = {"ok": requests.successful, "failed": requests.errored, "cancelled": requests.incomplete}
        kept = len(requests.successful or ()) + len(requests.errored or ())
        made = sum(benchmark.scheduler_metrics.requests_made.get(name, 0) for name in ("successful", "errored"))
        if kept < made:  # a sample would show a lower load than the server had
            reading.left_out.append(
                f"{path}, benchmark {number}, has only {kept:,} of its {made:,} requests. Run guidellm without the "
                "sample_size of --metrics."
            )
            continue
        reading.redactor.fields(backend)
        spool = reading.spool(
            _row(request, status, benchmark, reading.redactor)
            for status, with_status in listed.items()
            for request in with_status or ()
            if request.info.timings.request_start or status == "failed"  # the others were cancelled before sending
        )
        yield reading.run(
            path,
            "guidellm",
            spool,
            {"url": backend.get("target"), "model": backend.get("model") or None},
            concurrency=strategy.max_concurrency if strategy.type_ in _CLOSED_LOOPS else None,
            rate=positive(strategy.rate),
            versions={"guidellm": str(version)} if version else None,
        )


def _row(request: _Request, status: str, benchmark: _Benchmark, redactor: Redactor) -> RequestRow:
    info, timings, schedule = request.info, request.info.timings, benchmark.scheduler_metrics
    start, end = timings.request_start or timings.resolve_start, timings.request_end or timings.resolve_end
    row = RequestRow(
        status=status,
        conversation=conversation_number(info.conversation_id) if info.conversation_id else None,
        turn=info.turn_index,
        start_time=start,
        end_time=end,
        prompt_tokens=request.prompt_tokens,
        completion_tokens=request.output_tokens,
        cached_tokens=request.cached_tokens,
    )
    if start and end:  # guidellm measures every request that overlaps its window
        row.warmup = end < schedule.measure_start_time or start > schedule.measure_end_time
    if benchmark.config.strategy.rate and not info.turn_index:  # a closed loop's targets are not a schedule
        row.due_time = timings.targeted_start
    if start and (first := timings.first_token_iteration) and (last := timings.last_token_iteration):
        row.ttft, row.output_events = first - start, timings.token_iterations or None
        row.time_to_answer = timings.first_output_token_iteration and timings.first_output_token_iteration - start
        if timings.token_iterations > 1:
            row.mean_itl = (last - first) / (timings.token_iterations - 1)
        if last > first and (tokens := request.output_tokens or 0) > 1:
            row.tpot = (last - first) / (tokens - 1)  # guidellm calls this the ITL
    if (server := request.response_metrics) and server.queue_time_ms is not None:
        row.queue_time = server.queue_time_ms / 1e3
        row.prefill_time = server.time_to_first_token_ms and server.time_to_first_token_ms / 1e3
    if status == "failed":
        row.error = error_text((info.error or "").partition("\\n")[0], redactor)
        row.http_status = int(named[1]) if (named := _HTTP_STATUS.match(row.error)) else None
    return completed(row)
