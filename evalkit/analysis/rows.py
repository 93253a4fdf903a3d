"""A run's stored requests as arrays, held by column in as little memory as is exact. NaN stands for null."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import EvalkitError
from ..load.endings import LOOP
from ..load.record import TOGETHER
from ..store.rows import RequestRow, column_types
from .measure import is_buffered
from .metrics import METRICS
from .reply_origin import id_key
from .values import Floats, Values

_TYPES = column_types(RequestRow)
_NUMBERS = tuple(name for name, kind in _TYPES.items() if kind in (int, float, bool))
_TEXTS = (
    *("status", "error_kind", "error", "finish_reason", "model", "label", "token_source", "prompt_token_source"),
    *("traffic_class", "reply_model"),
)
COLUMNS = (*_NUMBERS, *_TEXTS, "response_id", "inter_token_latencies")
# Enough to draw, list and explain some requests, but not to summarize a run. They are read in half the time.
TIMING_COLUMNS = (
    *("seq", "warmup", "status", "error_kind", "worker", "replica", "sitting", "traffic_class", "start_time"),
    *("end_time", "send_delay", "connect_time", "ttft", "time_to_answer", "latency", "tpot", "max_itl", "queue_time"),
    *("prefill_time", "prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens", "output_events"),
    *("inputs", "audio_seconds", "buffered", "summarized", "usage_mismatch", "replayed", "filtered", "abandon_after"),
    *("http_status", *COLUMNS[-2:]),
)
_GAPS_IN_MEMORY = 2**23  # bytes; beyond them, the gaps go to a temporary file
_GAPS_AT_ONCE = 2**20
# A reply looks played back if it has so many events, with gaps shorter than nearly any model's step, after a silence
# so many times as long as its stream. The silence does not include the seconds that a network may take.
_REPLAY_EVENTS, _REPLAY_GAP, _REPLAY_SILENCE, _NETWORK_SECONDS = 16, 0.0025, 5, 0.25

Mask = NDArray[np.bool_]


class _Column:
    """A column that takes no memory while its values are all the same, and half while float32 holds them exactly."""

    def __init__(self, count: int, numeric: bool) -> None:
        self._count, self._numeric = count, numeric
        self._first: Any = None
        self._array: NDArray[Any] | None = None
        self._texts: dict[str, str] = {}

    def put(self, start: int, values: tuple[Any, ...]) -> None:
        if start == 0:
            self._first = values[0]
        if self._array is None and values.count(self._first) == len(values):
            return
        if self._array is None:
            self._array = np.full(self._count, self._compact([self._first]))
        batch = self._compact(values)
        self._array = self._array.astype(np.result_type(self._array, batch), copy=False)
        self._array[start : start + len(values)] = batch

    def array(self) -> NDArray[Any]:
        if self._array is not None:
            return self._array
        return np.broadcast_to(np.array(self._first, float if self._numeric else object), self._count)

    def _compact(self, values: Sequence[Any]) -> NDArray[Any]:
        if not self._numeric:  # equal texts become one object
            return np.array(list(map(self._texts.setdefault, values, values)), object)
        wide = np.array(values, float)
        with np.errstate(over="ignore"):
            narrow = wide.astype(np.float32)
        return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide


class _Columns:
    """Every column of a run's requests, and the gaps between their events. A batch has `names` for each request."""

    def __init__(self, count: int, batches: Iterable[Sequence[Sequence[Any]]], names: Sequence[str]) -> None:
        self.gap_starts = np.zeros(count + 1, int)  # where each request's gaps begin, and the last's end
        self.is_played_back = False
        self._gaps = tempfile.SpooledTemporaryFile(_GAPS_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._gaps.close)
        columns, start = {name: _Column(count, name not in _TEXTS) for name in names[:-1]}, 0
        for batch in batches:
            *values, ids, gaps = zip(*batch, strict=True)
            values.append(tuple(map(id_key, ids)))  # as text, they would outweigh all the other columns
            for column, column_values in zip(columns.values(), values, strict=True):
                column.put(start, column_values)
            self._add_gaps(start, gaps)
            start += len(batch)
        self.arrays = {name: column.array() for name, column in columns.items()}

    def _add_gaps(self, start: int, packed: Sequence[bytes | None]) -> None:
        sizes = np.array([len(blob or b"") // 4 for blob in packed])
        self.gap_starts[start + 1 : start + 1 + len(packed)] = self.gap_starts[start] + sizes.cumsum()
        try:
            self._gaps.write(b"".join(filter(None, packed)))
        except OSError as error:
            raise EvalkitError(
                f"The run's gaps do not fit in a temporary file ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error

    def gaps(self, first: int, last: int) -> NDArray[np.float32]:
        """Return the gaps of the requests from `first` to `last`, end to end."""
        begin, end = int(self.gap_starts[first]), int(self.gap_starts[last + 1])
        self._gaps.seek(4 * begin)
        return np.frombuffer(self._gaps.read(4 * (end - begin)), "<f4")


class Rows:
    """Some of a run's requests. Selecting copies nothing: a column is gathered when it is asked for."""

    def __init__(self, columns: _Columns, places: NDArray[np.int32]) -> None:
        self._columns, self._places = columns, places

    @classmethod
    def of(cls, count: int, batches: Iterable[Sequence[Sequence[Any]]]) -> "Rows":
        """Read all of a run's requests, from batches that have a tuple of `COLUMNS` for each."""
        return cls._read(_Columns(count, batches, COLUMNS), count, None)

    @classmethod
    def of_some(cls, count: int, batches: Iterable[Sequence[Sequence[Any]]], is_played_back: bool) -> "Rows":
        """Read the `TIMING_COLUMNS` of some requests. They alone cannot show whether their run `is_played_back`."""
        return cls._read(_Columns(count, batches, TIMING_COLUMNS), count, is_played_back)

    @classmethod
    def _read(cls, columns: _Columns, count: int, played_back: bool | None) -> "Rows":
        rows = cls(columns, np.arange(count, dtype=np.int32))
        if (replayed := rows["replayed"] == 1).any():  # a cache's reply is no sample of the model
            columns.arrays["status"] = np.where(replayed, "replayed", rows["status"])
        held = rows._played_back(played_back)
        columns.is_played_back = bool(held.any())
        if (buffered := rows._unmarked_buffering() | held).any():
            for name, value in (("buffered", 1), ("tpot", np.nan), ("max_itl", np.nan)):
                columns.arrays[name] = np.where(buffered, value, rows[name])
        return rows

    def _unmarked_buffering(self) -> Mask:
        """Find the buffered replies among rows that were stored without that column, as imported ones are."""
        buffered, latency = np.zeros(len(self), bool), self["latency"]
        for index in np.flatnonzero(np.isnan(self["buffered"]) & (latency > 0)).tolist():
            gaps = self.gaps_of(index)
            buffered[index] = len(gaps) and gaps.min() < TOGETHER and is_buffered(gaps.tolist(), latency[index])
        return buffered

    def _played_back(self, is_so: bool | None) -> Mask:
        """Find the replies that a gateway held whole and then played back, so that no two events came together.

        A model reads a prompt token sooner than it writes one, so a fast stream cannot follow a very long silence.
        A queue could explain that for some requests, but not for half of a run's, with the quickest among them.
        """
        streaming = self["latency"] - self["ttft"]
        long_enough = (self["output_events"] >= _REPLAY_EVENTS) & (streaming > 0) & ~(self["reasoning_tokens"] > 0)
        gap = streaming / np.fmax(self["output_events"] - 1, 1)
        silence = self["ttft"] - np.nan_to_num(self["prompt_tokens"]) * gap - _NETWORK_SECONDS
        played_back: Mask = long_enough & (gap < _REPLAY_GAP) & (silence > _REPLAY_SILENCE * streaming)
        if is_so is None and played_back.any():
            quickest = np.where(long_enough, self["ttft"], np.inf).argmin()
            is_so = played_back[quickest] and played_back.sum() >= long_enough.sum() / 2
        return played_back & bool(is_so)

    @property
    def is_played_back(self) -> bool:
        """Whether a gateway held the run's replies whole, and then played them back."""
        return self._columns.is_played_back

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name in METRICS and (derive := METRICS[name].derive):
            with np.errstate(divide="ignore", invalid="ignore"):
                derived = derive(self)
            return np.where(np.isfinite(derived), derived, np.nan)
        values = self._columns.arrays[name][self._places]
        return values if values.dtype == object else values.astype(float, copy=False)

    def where(self, mask: Mask) -> "Rows":
        return self if mask.all() else Rows(self._columns, self._places[mask])

    def having(self, name: str) -> "Rows":
        """Select the requests in which a numeric column is not null."""
        return self.where(~np.isnan(self[name]))

    def with_status(self, status: str) -> "Rows":
        return self.where(self["status"] == status)

    def by_due_time(self) -> "Rows":
        return Rows(self._columns, self._places[np.argsort(self["due_time"], kind="stable")])

    def split(self, starts: Sequence[int]) -> list["Rows"]:
        return [Rows(self._columns, places) for places in np.split(self._places, starts[1:])]

    def known(self, name: str) -> Floats:
        """Return a numeric column without its nulls."""
        values: Floats = self[name]
        return values[~np.isnan(values)]

    def send_delays(self) -> Floats:
        """Return how late each request was sent. It is 0 where that is unknown, as in most imported runs."""
        delays: Floats = np.fmax(self["send_delay"], 0)
        return delays

    def values(self, metric: str) -> Values:
        """Return the values that a metric's statistics are taken over."""
        if metric == "itl":
            return Values(int(self.gap_counts().sum()), lambda: (gaps for _, gaps in self.gap_chunks()))
        return Values.of(self.known(metric))

    @cached_property
    def arrivals(self) -> "Rows":
        """The requests that the schedule sent, and not a reply."""
        return self.where(~(self["turn"] > 0) & ~(self["attempt"] > 0))

    @cached_property
    def resumed(self) -> bool:
        """Whether the requests come from several segments."""
        return len(np.unique(self.known("sitting"))) > 1

    @cached_property
    def segments(self) -> list["Rows"]:
        """The requests of each stretch in which the run ran. A resumed run, or a side of `ab`, has several."""
        numbers = np.nan_to_num(self["sitting"])
        return [self.where(numbers == number) for number in np.unique(numbers)]

    @cached_property
    def measured(self) -> "Rows":
        """The requests that are neither warm-up nor cool-down."""
        return self.where(self["warmup"] == 0)

    @cached_property
    def cooldown(self) -> "Rows":
        """The unmeasured requests that arrived after the measured ones, to keep the load on."""
        last = self.measured.arrivals.known("due_time").max(initial=-np.inf) if len(self.measured) else np.inf
        return self.arrivals.where((self.arrivals["warmup"] == 1) & (self.arrivals["due_time"] > last))

    @cached_property
    def ok(self) -> "Rows":
        """The measured requests that succeeded, which are those that statistics cover."""
        return self.measured.with_status("ok")

    def gaps_of(self, index: int) -> NDArray[np.float32]:
        """Return the gaps of one request, those of a buffered reply too."""
        return self._columns.gaps(self._places[index], self._places[index])

    def gap_counts(self) -> NDArray[np.int_]:
        """Return how many gaps each request adds to the statistics. A buffered reply's are not the server's."""
        starts = self._columns.gap_starts
        return np.where(self["buffered"] == 1, 0, starts[self._places + 1] - starts[self._places])

    def gap_chunks(self) -> Iterator[tuple[NDArray[np.int_], NDArray[np.float32]]]:
        """Yield the gaps that count, a chunk at a time, with the indices of the requests that they belong to.

        The requests must be in the order of sending.
        """
        starts, having = self._columns.gap_starts, np.flatnonzero(self.gap_counts())
        parts = starts[self._places[having]] // _GAPS_AT_ONCE
        for indices in np.split(having, np.flatnonzero(np.diff(parts)) + 1) if len(having) else ():
            places = self._places[indices]
            first, last = places[0], places[-1]
            chosen = np.zeros(last - first + 1, bool)
            chosen[places - first] = True
            yield indices, self._columns.gaps(first, last)[np.repeat(chosen, np.diff(starts[first : last + 2]))]

    @cached_property
    def span(self) -> float | None:
        """The seconds from the first write to the last end, without the time between segments."""
        if self.resumed:
            return sum(segment.span or 0 for segment in self.segments) or None
        starts = self.known("start_time")
        return float(np.nanmax(self["end_time"]) - starts.min()) or None if len(starts) else None


def is_looping(rows: Rows) -> Mask:
    """Return which replies end in one token or phrase, repeated."""
    return rows["repetition"] >= LOOP
