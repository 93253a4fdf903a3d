"""Finds other tools' results, tells whose each file is, and stores their runs."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import BadRowError, EvalkitError
from ...files.folders import names_under
from ...files.text import opening
from ...redact import Redactor
from ...results.summaries import store_summary
from ...store.store import ImportedRun, Store
from . import aiperf, bench_serving, evalscope, guidellm, table
from .reading import Reading

if TYPE_CHECKING:
    from . import ImportSettings


class _Format(NamedTuple):
    name: str
    read: Callable[[Path, Reading], Iterable[ImportedRun]]
    keys: Sequence[str] = ()  # any of these near the start of a JSON file shows the format
    fills_a_folder: bool = False  # with other files, which are no results


_EVALSCOPE = _Format("evalscope's results", evalscope.read, fills_a_folder=True)
_TABLE = _Format("a table of requests", table.read)
_SGLANG_KEYS = ("sharegpt_output_len", "total_output_tokens_retokenized", "mean_e2e_latency_ms")
_VLLM_KEYS = ("tokenizer_id", "burstiness", "input_lens", "ttfts", "mean_ttft_ms")
_JSON_FORMATS = (  # SGLang's has most of vLLM's keys too, so it comes first
    _Format("aiperf's records", aiperf.read, ["request_start_ns"], fills_a_folder=True),
    _Format("aiperf's summary", aiperf.read_summary, ["aiperf_version"]),
    _Format("a report of guidellm 0.8", guidellm.read, ["guidellm_version", "benchmarks"]),
    _Format("SGLang's results", bench_serving.read_sglang, _SGLANG_KEYS),
    _Format("vLLM's results", bench_serving.read_vllm, _VLLM_KEYS),
)
_DATA = re.compile(r"(?<!_raw)\.(jsonl?|ndjson|csv|tsv|parquet|pq|xls[xm])(\.gz)?$", re.IGNORECASE)
_MOST_LISTED = 5


def import_files(
    path: Path, db: str, settings: "ImportSettings", redactor: Redactor, note: Callable[[str], None]
) -> tuple[list[int], int]:
    """Import every run in a file or under a folder, or none. Return the new ids, and how many runs were known."""
    with tempfile.TemporaryFile() as file:
        reading = Reading(redactor, note, file, settings.encoding, settings.skip_bad_rows, settings.time_unit)
        imported = [run for source, its_format in _sources(path, reading) for run in _read(source, its_format, reading)]
        if not imported:
            raise EvalkitError(next(iter(reading.left_out), f"{path} has no runs. Run the test again."))
        for reason in reading.left_out:
            note(f"Left out: {reason}")
        imported.sort(key=lambda item: item.run.started_at)
        if settings.name:  # group the runs as one command, so that the name selects them all
            imported = [item._replace(command=path) for item in imported]
            for item in imported:
                item.run.name = settings.name
        with Store(db, create=True, note=note) as store:
            added, known = store.import_runs(imported), len(imported)
            imported.clear()  # a summary needs the memory
            for run_id in added:
                store_summary(store, run_id)
    return added, known - len(added)


def _read(path: Path, its_format: _Format, reading: Reading) -> list[ImportedRun]:
    try:
        return list(its_format.read(path, reading))
    except (BadRowError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise EvalkitError(f"{path} cannot be read as {its_format.name}: {error}. Move it away, or fix it.") from error


def _sources(path: Path, reading: Reading) -> list[tuple[Path, _Format]]:
    """Return the files to read, each with its format."""
    if path.is_file():
        return [(path, _tools_format(path, reading) or _TABLE)]
    if not path.is_dir():
        problem = "is neither a file nor a folder" if path.exists() else "does not exist"
        raise EvalkitError(f"{path} {problem}. Give a database, another tool's results, a table or a folder.")
    files = [path / name for name in sorted(names_under(path), key=_numerically)]
    formats = {
        file: _tools_format(file, reading) for file in files if file.name == evalscope.FILE or _DATA.search(file.name)
    }
    filled = {file.parent for file, its_format in formats.items() if its_format and its_format.fills_a_folder}
    sources, others = [], []
    for file, its_format in formats.items():
        is_beside = not filled.isdisjoint(file.parents)
        if its_format and not (is_beside and its_format.read is aiperf.read_summary):
            sources.append((file, its_format))
        elif table.is_table(file, reading):
            sources.append((file, _TABLE))
        elif not is_beside:
            others.append(file.relative_to(path).as_posix())
    if not sources:
        raise EvalkitError(
            f"{path} holds no results of vLLM, SGLang, aiperf, guidellm or evalscope, and no table of requests. "
            "Give one of its files, to see why that is not read."
        )
    if others:
        more = f" and {len(others) - _MOST_LISTED:,} more" if len(others) > _MOST_LISTED else ""
        reading.note(f"Left out of {path}, as holding no requests: {', '.join(others[:_MOST_LISTED])}{more}.")
    return sources


def _numerically(name: str) -> list[str | float]:
    """Return a sort key by which `parallel_2` comes before `parallel_10`."""
    return [float(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", name))]


def _tools_format(path: Path, reading: Reading) -> _Format | None:
    """Return the format of a file that one of the known tools wrote."""
    if path.suffix == ".db":
        return _EVALSCOPE
    with suppress(EvalkitError):  # it is not text, or the table's reader says what is wrong with it
        if (start := opening(path, reading.encoding)).startswith(("{", "[")):
            keys = set(re.findall(r'"(\w+)"\s*:', start))
            return next((known for known in _JSON_FORMATS if not keys.isdisjoint(known.keys)), None)
    return None
