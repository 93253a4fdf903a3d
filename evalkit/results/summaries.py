"""A run's summary: the stored one if this version of the analysis made it, and otherwise one from its rows.

Only a command that writes anyway stores summaries. A reader computes a stale one in memory.
"""

import inspect
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from .. import analysis, redact
from ..analysis import summary
from ..analysis.outline import is_large, outline_of
from ..analysis.rows import COLUMNS, Rows
from ..analysis.run import Run
from ..analysis.run_data import RunData
from ..errors import EvalkitError
from ..load import endings, record, stages
from ..plugin import options
from ..store import rows
from ..store.rows import RunRow
from ..store.store import Recorded, Store
from ..version import VERSION

_REFRESH_SECONDS = 2.0  # that a command spends at its end on other runs' stale summaries
_ALSO_SUMMARIZING = (endings, options, record, redact, rows, stages)  # what a summary takes from outside the analysis


@cache
def analysis_version() -> str:
    """Return a checksum of the source that makes a summary, so that nobody has to remember to raise a version."""
    sources = sorted(Path(analysis.__file__).parent.rglob("*.py"))
    sources += [Path(inspect.getfile(module)) for module in _ALSO_SUMMARIZING]
    return f"{VERSION}-{zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x}"


def _recorded(store: Store, run_id: int) -> Recorded[Rows]:
    return store.recorded(run_id, COLUMNS, Rows.of)


def _stored(store: Store, runs: Sequence[RunRow]) -> dict[int, Run]:
    summaries = {}
    for run_id, text in store.summaries([run.id for run in runs], analysis_version()).items():
        with suppress(msgspec.DecodeError):  # it is then computed
            summaries[run_id] = msgspec.json.decode(text, type=Run)
    return summaries


def summaries_of(store: Store, runs: Sequence[RunRow]) -> list[Run]:
    """Return the summaries of stored runs."""
    stored = _stored(store, runs)
    return [stored.get(run.id) or summary.summarize(*_recorded(store, run.id)) for run in runs]


def _data(recorded: Recorded[Rows], summarized: Run) -> RunData:
    config = recorded.run.config or {}
    return RunData(summarized, recorded.requests, config, recorded.scores, recorded.stalls, recorded.samples)


def data_of(store: Store, run_id: int) -> RunData:
    """Return a stored run with all of its rows."""
    recorded = _recorded(store, run_id)
    stored = {} if recorded.run.status == "running" else _stored(store, [recorded.run])
    return _data(recorded, stored.get(run_id) or summary.summarize(*recorded))


def under_slo(store: Store, run_id: int, slos: Sequence[str]) -> Run:
    """Return a stored run's summary as it would be under other SLOs, which then hold for every class of traffic."""
    recorded = _recorded(store, run_id)
    run = recorded.run
    classes = run.classes and {name: settings | {"slo": list(slos)} for name, settings in run.classes.items()}
    run = msgspec.structs.replace(run, config=(run.config or {}) | {"slo": list(slos)}, classes=classes)
    return summary.summarize(*recorded._replace(run=run))


def _keep(store: Store, recorded: Recorded[Rows], summarized: Run) -> None:
    outline = outline_of(_data(recorded, summarized)) if is_large(recorded.requests) else None
    text, metrics = msgspec.json.encode(summarized).decode(), summary.flatten(summarized)
    store.set_summary(recorded.run, analysis_version(), text, metrics, outline and outline.packed())


def store_summary(store: Store, run_id: int) -> None:
    """Compute a run's summary, and store it."""
    recorded = _recorded(store, run_id)
    _keep(store, recorded, summary.summarize(*recorded))


def finish_run(store: Store, run: RunRow, note: Callable[[str], None]) -> Run:
    """Store how a run ended, and its summary. If the disk is full, the summary is still returned."""
    summarized = None
    try:
        store.end_run(run)
        recorded = _recorded(store, run.id)
        _keep(store, recorded, summarized := summary.summarize(*recorded))
    except EvalkitError as error:
        note(f"The rows written so far are kept, but the summary could not be stored. {error}")
    return summarized or summary.summarize(*_recorded(store, run.id)._replace(run=run))


def refresh_summaries(store: Store) -> None:
    """For a moment, store the summaries that an upgrade or a killed run left stale, the newest first."""
    deadline = time.monotonic() + _REFRESH_SECONDS
    with suppress(EvalkitError):  # readers can do without them
        for run in reversed(store.runs_without_summary(analysis_version())):
            if time.monotonic() > deadline:
                return
            store_summary(store, run.id)
