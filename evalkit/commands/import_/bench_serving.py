"""Reads the results of vLLM's and SGLang's benchmarks: a JSON object for each run, with a list for each fact."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import Any, TypeVar

import msgspec

from ...errors import BadRowError
from ...redact import Redactor
from ...store.rows import RequestRow
from ...store.store import ImportedRun
from .reading import Reading, Spool, positive
from .request_rows import completed, error_text

R = TypeVar("R", bound="_Result")
_Request = tuple[RequestRow, list[float] | None]  # its facts, and its gaps
_TOLERATED = 0.01  # the fraction by which the requests' mean may differ from the file's own
_EMPTY_OPENING = 3  # a first gap of this many times the TTFT, and the later gaps, is the real wait for a token
_SGLANG_NATIVE = ("sglang", "sglang-native")  # the backends that use /generate


class _Result(msgspec.Struct, kw_only=True):
    """One run. Each list has a value for each request, or is absent. A time of 0 was not measured."""

    backend: str | None = None
    request_rate: float | str | None = None
    max_concurrency: int | None = None
    duration: float | None = None
    input_lens: list[int] = []
    output_lens: list[int] = []
    ttfts: list[float] = []
    itls: list[list[float]] = []
    latencies: list[float] = []
    start_times: list[float] = []
    queue_times: list[float] = []
    cached_tokens: list[int] = []
    errors: list[str | None] = []

    def __post_init__(self) -> None:
        for name in _Result.__struct_fields__ if self.input_lens else ():
            if isinstance(values := getattr(self, name), list) and len(values) not in (0, len(self.input_lens)):
                raise ValueError(f"{name!r} has {len(values):,} values for {len(self.input_lens):,} requests")

    def settings(self, spans_time: bool) -> dict[str, object]:
        """Return the options that both tools tell. Without start times, only `wall_time` can give a throughput."""
        return {"api": self.backend, "wall_time": None if spans_time else self.duration}


class _VllmResult(_Result, kw_only=True):
    date: str = ""  # local time, at the run's end
    label: str | None = None
    model_id: str | None = None
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    mean_e2el_ms: float | None = None


class _SglangResult(_Result, kw_only=True):
    tag: str | None = None
    dataset_name: str | None = None
    server_info: dict[str, Any] | None = None
    mean_e2e_latency_ms: float | None = None


def _results(path: Path, reading: Reading, kind: type[R], cure: str) -> Iterator[tuple[R, dict[str, Any]]]:
    """Yield each run that has its requests, with its whole document. Both tools can append several to one file."""
    for number, document in enumerate(reading.documents(path), 1):
        if (result := msgspec.convert(document, kind)).input_lens:
            yield result, document
        else:
            reading.left_out.append(f"{path}, run {number}, has only summaries. {cure}")


def _requests(result: _Result, redactor: Redactor) -> Iterator[_Request]:
    """Yield each request's facts, with its gaps."""
    columns = (result.output_lens, result.ttfts, result.latencies, result.start_times, result.cached_tokens)
    for index, prompt_tokens in enumerate(result.input_lens):
        tokens, ttft, latency, start, cached = (values[index] if values else None for values in columns)
        row = RequestRow(status="ok", prompt_tokens=prompt_tokens, start_time=start or None, ttft=ttft or None)
        if error := result.errors[index] if result.errors else None:
            # Of a traceback, the last line is the error, and the others are paths on the client's machine.
            cause = error.strip().rpartition("\n")[2] if error.startswith("Traceback") else error
            row.status, row.error = "failed", error_text(cause, redactor)
        elif not (ttft or latency):
            row.status, row.error = "failed", "No output came."
        else:
            row.latency = latency or None
            row.completion_tokens, row.cached_tokens = (None if n is None else int(n) for n in (tokens, cached))
        yield row, result.itls[index] if result.itls else None


def _spooled(path: Path, reading: Reading, requests: Iterable[_Request], mean_ms: float | None) -> Spool:
    """Return a run's completed rows. Say so if their latencies do not have the mean that the file states."""
    rows: list[RequestRow] = []
    for row, gaps in requests:
        try:
            rows.append(completed(row, gaps))
        except BadRowError as error:
            raise BadRowError(f"request {len(rows) + 1:,}: {error}") from None
    latencies = [row.latency for row in rows if row.latency is not None]
    if mean_ms and latencies and abs((ours := fmean(latencies) * 1e3) - mean_ms) > _TOLERATED * mean_ms:
        reading.note(
            f"{path} times each reply only up to its last text. So the mean latency is {ours:,.1f} ms here, and "
            f"{mean_ms:,.1f} ms in its summary, and TPOT differs with it."
        )
    return reading.spool(rows)


def read_vllm(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the runs of `vllm bench serve --save-detailed`."""
    cure = "Run `vllm bench serve` with --save-result --save-detailed."
    for result, document in _results(path, reading, _VllmResult, cure):
        reading.redactor.fields({name: value for name, value in document.items() if isinstance(value, str)})
        spool = _spooled(path, reading, _vllm_requests(result, reading.redactor), result.mean_e2el_ms)
        _note_empty_openings(path, result, reading)
        end = path.stat().st_mtime
        with suppress(ValueError):
            end = datetime.strptime(result.date, "%Y%m%d-%H%M%S").timestamp()
        if spool.has_start_times:  # they are on a clock that began when the client's machine did
            spool.shift = end - spool.last_end
        settings = result.settings(spool.has_start_times) | {"model": result.model_id, "burstiness": result.burstiness}
        yield reading.run(
            path,
            "vllm",
            spool,
            settings,
            name=result.label,
            started_at=0.0 if spool.has_start_times else end - (result.duration or 0),
            concurrency=result.max_concurrency,
            rate=None if result.ramp_up_strategy else positive(result.request_rate),
        )


def _vllm_requests(result: _VllmResult, redactor: Redactor) -> Iterator[_Request]:
    has_schedule = positive(result.request_rate) or result.ramp_up_strategy
    for index, (row, gaps) in enumerate(_requests(result, redactor)):
        if result.queue_times and (wait := result.queue_times[index]) >= 0:  # in the client, not in the server
            row.slot_wait = wait if result.max_concurrency else 0.0
            # In a closed loop vLLM counts from the run's start, but a request is due only once it has a slot.
            row.send_delay = wait if has_schedule or not result.max_concurrency else None
        yield row, gaps


def _note_empty_openings(path: Path, result: _Result, reading: Reading) -> None:
    """Say so if vLLM took a chunk without text, such as one with only the role, for the first token."""
    replies = zip(result.ttfts, result.itls, result.output_lens, strict=False)
    ratios = [
        gaps[0] / max(ttft, median(gaps[1:])) if len(gaps) >= tokens else 0
        for ttft, gaps, tokens in replies
        if ttft and len(gaps) > 1
    ]
    if ratios and median(ratios) > _EMPTY_OPENING:
        reading.note(
            f"{path} has more chunks than tokens, and long first gaps. So vLLM's TTFT is probably that of a chunk "
            "without text, and the wait for the first token is in its ITL and TPOT. They are imported as they are."
        )


def read_sglang(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the runs of SGLang's serving benchmark, with `--output-details`."""
    for result, _ in _results(path, reading, _SglangResult, "Run SGLang's benchmark with --output-details."):
        server = result.server_info or {}
        reading.redactor.fields({name: value for name, value in server.items() if name.endswith("api_key")})
        spool = _spooled(path, reading, _sglang_requests(result, reading.redactor), result.mean_e2e_latency_ms)
        model = server.get("served_model_name") or server.get("model_path")
        yield reading.run(
            path,
            "sglang",
            spool,
            result.settings(spool.has_start_times) | {"model": model, "dataset": result.dataset_name},
            name=result.tag,
            concurrency=result.max_concurrency,
            rate=positive(result.request_rate),
            versions=_sglang_versions(server),
        )


def _sglang_requests(result: _Result, redactor: Redactor) -> Iterator[_Request]:
    is_streamed = any(result.itls) or max(result.output_lens, default=0) <= 1
    for row, gaps in _requests(result, redactor):
        if not is_streamed:  # its TTFT is then the whole reply's time
            row.ttft, row.latency, gaps = None, row.ttft, None
        elif gaps and result.backend in _SGLANG_NATIVE:
            gaps = _between_chunks(gaps)
        yield row, gaps


def _between_chunks(itls: Sequence[float]) -> list[float]:
    """Return the gaps between chunks, each of which SGLang divided equally among the chunk's tokens.

    Two measured gaps are never equal to the last digit, unless a script has rounded them.
    """
    gaps: list[float] = []
    for itl, equal in groupby(itls):
        tokens = len(list(equal))
        gaps += [itl] * tokens if itl == round(itl, 6) else [itl * tokens]
    return gaps


def _sglang_versions(server: dict[str, Any]) -> dict[str, str] | None:
    """Return the engine and its version, if the server described itself as SGLang does. `--backend` proves nothing."""
    if "mem_fraction_static" not in server:
        return None
    return {"engine": "sglang"} | ({"server": str(server["version"])} if server.get("version") else {})
