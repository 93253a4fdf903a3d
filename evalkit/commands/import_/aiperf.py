"""Reads aiperf's `profile_export.jsonl`, with the load and the server from the summary beside it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ...errors import BadRowError
from ...redact import Redactor
from ...store.rows import RequestRow
from ...store.store import ImportedRun
from .reading import PER_SECOND, Reading, Spool, positive
from .request_rows import completed, conversation_number, error_text


class _Metadata(msgspec.Struct, kw_only=True):
    request_start_ns: int
    request_end_ns: int | None = None
    credit_issued_ns: int | None = None  # when the request fell due
    benchmark_phase: str = "profiling"
    phase_index: int | None = None
    x_correlation_id: str | None = None
    turn_index: int | None = None
    was_cancelled: bool = False


class _Metric(msgspec.Struct):
    value: Any
    unit: str = ""


class _Error(msgspec.Struct):
    code: int | None = None
    type: str | None = None
    message: str = ""


class _Record(msgspec.Struct):
    metadata: _Metadata
    metrics: dict[str, _Metric]
    error: _Error | None = None

    def seconds(self, name: str) -> list[float]:
        """Return the one or more values of a time, or none if the request lacks it."""
        if (metric := self.metrics.get(name)) is None:
            return []
        if (size := PER_SECOND.get({"sec": "s"}.get(metric.unit, metric.unit))) is None:
            raise BadRowError(f"its {name!r} is in {metric.unit[:20]!r}, which is no unit of time")
        values = metric.value if isinstance(metric.value, list) else [metric.value]
        return [value / size for value in msgspec.convert(values, list[float])]

    def time(self, name: str) -> float | None:
        return next(iter(self.seconds(name)), None)

    def count(self, *names: str) -> int | None:
        """Return the first of these counts that the request has."""
        return next((int(self.metrics[name].value) for name in names if name in self.metrics), None)


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield a run for each profiling phase, with the warm-up before it."""
    beside = path.with_name(f"{path.name.rpartition('.jsonl')[0]}_aiperf.json")
    summary: dict[str, Any] = next(reading.documents(beside), {}) if beside.is_file() else {}
    config = summary.get("input_config") or {}
    endpoint, phases = config.get("endpoint") or {}, config.get("phases") or []
    reading.redactor.fields(endpoint)
    settings = {
        "api": endpoint.get("type"),
        "url": " ".join(map(reading.redactor.url, endpoint.get("urls") or ())) or None,
        "model": ",".join(item["name"] for item in (config.get("models") or {}).get("items", ())) or None,
    }
    spools, warmups = defaultdict[int, Spool](reading.spool), []
    for phase, row in reading.rows(path, partial(_request, redactor=reading.redactor)):
        if row.warmup:
            warmups.append((phase, row))
        else:
            spools[phase].add(row)
    if not spools:
        reading.left_out.append(f"{path} has only a warm-up. Let aiperf run to its end.")
        return
    for phase, row in warmups:
        spools[min((later for later in spools if later >= phase), default=max(spools))].add(row)
    versions = {"aiperf": str(summary["aiperf_version"])} if "aiperf_version" in summary else None
    for phase, spool in sorted(spools.items()):
        load = phases[phase] if phase < len(phases) else {}
        concurrency, rate = msgspec.convert(load.get("concurrency"), int | None), positive(load.get("rate"))
        yield reading.run(path, "aiperf", spool, settings, concurrency=concurrency, rate=rate, versions=versions)


def read_summary(path: Path, reading: Reading) -> list[ImportedRun]:
    """Return no run, and say where a summary's requests are."""
    reading.left_out.append(
        f"{path} has only summaries. Give profile_export.jsonl, which aiperf writes with --export-level records."
    )
    return []


def _request(fields: dict[str, Any], redactor: Redactor) -> tuple[int, RequestRow]:
    """Return a record's phase and its row."""
    try:
        record = msgspec.convert(fields, _Record)
        return record.metadata.phase_index or 0, _row(record, redactor)
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise BadRowError(f"it is not a record of aiperf's profile_export.jsonl ({error})") from None


def _row(record: _Record, redactor: Redactor) -> RequestRow:
    metadata, error = record.metadata, record.error
    row = RequestRow(
        status="cancelled" if metadata.was_cancelled else "failed" if error else "ok",
        warmup=metadata.benchmark_phase == "warmup",
        conversation=conversation_number(metadata.x_correlation_id) if metadata.x_correlation_id else None,
        turn=metadata.turn_index,
        due_time=metadata.credit_issued_ns and metadata.credit_issued_ns / 1e9,
        start_time=metadata.request_start_ns / 1e9,
        end_time=metadata.request_end_ns and metadata.request_end_ns / 1e9,
        ttft=record.time("time_to_first_token"),
        time_to_answer=record.time("time_to_first_output_token"),
        latency=record.time("request_latency"),
        # The server's counts come first. aiperf's own are of the text, without the chat template.
        prompt_tokens=record.count("usage_prompt_tokens", "input_sequence_length", "error_isl"),
        completion_tokens=record.count("usage_completion_tokens", "output_sequence_length"),
        cached_tokens=record.count("usage_prompt_cache_read_tokens"),
        reasoning_tokens=record.count("usage_reasoning_tokens", "reasoning_token_count"),
    )
    if metadata.was_cancelled and row.due_time and row.start_time and row.end_time:
        earlier = row.start_time - (row.end_time - row.start_time)
        if earlier >= row.due_time:  # --request-cancellation-rate records the time of cancelling as the start
            row.start_time, row.end_time = earlier, row.start_time
    if error and row.status == "failed":
        row.error, row.http_status = error_text(error.message or error.type or "", redactor), error.code
    # aiperf's `inter_token_latency` is a request's mean, and these are the gaps.
    return completed(row, record.seconds("inter_chunk_latency") or None)
