"""Reads the results of `vllm bench serve --save-detailed`."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import median

import msgspec

from ...store.rows import RequestRow
from ...store.store import ImportedRun
from . import bench_serving
from .reading import Reading, rate_of

KEYS = ("tokenizer_id", "burstiness", "input_lens", "ttfts", "mean_ttft_ms")
_EMPTY_OPENING = 3  # a first gap of this many times the TTFT, and the later gaps, is the real wait for a token


class _Result(bench_serving.Result, kw_only=True):
    date: str = ""  # local time, at the run's end
    label: str | None = None
    model_id: str | None = None
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    mean_e2el_ms: float | None = None


def read(path: Path, reading: Reading) -> Iterator[ImportedRun]:
    """Yield the runs of a file, which has several after `--append-result`."""
    for number, document in enumerate(reading.documents(path), 1):
        result = msgspec.convert(document, _Result)
        if not result.input_lens:
            reading.left_out.append(
                f"{path}, run {number}, has only summaries. Run `vllm bench serve` with --save-result --save-detailed."
            )
            continue
        reading.redactor.fields({name: value for name, value in document.items() if isinstance(value, str)})
        rows = list(_requests(result, reading))
        bench_serving.note_other_latency(path, rows, result.mean_e2el_ms, reading)
        _note_empty_openings(path, result, reading)
        spool, end = reading.spool(rows), _end(result, path)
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
            rate=None if result.ramp_up_strategy else rate_of(result.request_rate),
        )


def _requests(result: _Result, reading: Reading) -> Iterator[RequestRow]:
    has_schedule = rate_of(result.request_rate) or result.ramp_up_strategy
    for index, (row, gaps) in enumerate(bench_serving.requests(result, reading.redactor)):
        if result.queue_times and (wait := result.queue_times[index]) >= 0:  # in the client, not in the server
            row.slot_wait = wait if result.max_concurrency else 0.0
            # In a closed loop vLLM counts from the run's start, but a request is due only once it has a slot.
            row.send_delay = wait if has_schedule or not result.max_concurrency else None
        yield bench_serving.completed_at(index, row, gaps)


def _end(result: _Result, path: Path) -> float:
    with suppress(ValueError):
        return datetime.strptime(result.date, "%Y%m%d-%H%M%S").timestamp()
    return path.stat().st_mtime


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
