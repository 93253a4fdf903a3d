"""The layout that vLLM's and SGLang's benchmarks share: a JSON object for each run, with a list for each fact."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import msgspec

from ...errors import BadRowError
from ...redact import Redactor
from ...store.rows import RequestRow
from .reading import Reading
from .request_rows import completed, error_text

_TOLERATED = 0.01  # the fraction by which the requests' mean may differ from the file's own


class Result(msgspec.Struct, kw_only=True):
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
        for name in Result.__struct_fields__ if self.input_lens else ():
            if isinstance(values := getattr(self, name), list) and len(values) not in (0, len(self.input_lens)):
                raise ValueError(f"{name!r} has {len(values):,} values for {len(self.input_lens):,} requests")

    def settings(self, spans_time: bool) -> dict[str, object]:
        """Return the options that both tools tell. Without start times, only `wall_time` can give a throughput."""
        return {"api": self.backend, "wall_time": None if spans_time else self.duration}


def requests(result: Result, redactor: Redactor) -> Iterator[tuple[RequestRow, list[float] | None]]:
    """Yield each request's facts, with its gaps."""
    count = len(result.input_lens)
    columns = (result.output_lens, result.ttfts, result.latencies, result.start_times, result.cached_tokens)
    for index in range(count):
        tokens, ttft, latency, start, cached = (values[index] if values else None for values in columns)
        row = RequestRow(status="ok", prompt_tokens=result.input_lens[index], ttft=ttft or None)
        row.start_time = start or None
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


def completed_at(index: int, row: RequestRow, gaps: Sequence[float] | None) -> RequestRow:
    """Complete a row. An error says which request it is."""
    try:
        return completed(row, gaps)
    except BadRowError as error:
        raise BadRowError(f"request {index + 1:,}: {error}") from None


def note_other_latency(path: Path, rows: Sequence[RequestRow], mean_ms: float | None, reading: Reading) -> None:
    """Say so if the latencies that follow from a file's gaps do not have the mean that the file states."""
    latencies = [row.latency for row in rows if row.latency is not None]
    if mean_ms and latencies and abs((ours := fmean(latencies) * 1e3) - mean_ms) > _TOLERATED * mean_ms:
        reading.note(
            f"{path} times each reply only up to its last text. So the mean latency is {ours:,.1f} ms here, and "
            f"{mean_ms:,.1f} ms in its summary, and TPOT differs with it."
        )
