"""A run over time: its metrics in equal windows, and the spikes in which waits or errors stood far above the usual.

A wait belongs to the window in which it began.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..store.rows import NOT_OVER_TIME, ServerSampleRow, series_name
from .rows import Rows
from .summary.server_metrics import series_of
from .values import Floats

WAITS = ("ttft", "itl", "latency")
_LOAD = ("in_flight", "throughput.output_tokens", "throughput.requests")
_STATS = ("p50", "p99", "max")
_MOST_WINDOWS, _LEAST_WINDOWS = 120, 10
_WIDTHS = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)

_TIMES_THE_USUAL = 3  # a spike is this many times the usual value, and above it by the least rise
_LEAST_RISE = 0.2  # of a wait in seconds, and of errors as a fraction of the requests that ended
_LEAST_ERRORS = 3
_LEAST_CALM_WINDOWS = 4  # that tell what is usual


@dataclass(frozen=True)
class Windows:
    """A run's metrics over time. Each array has a value for each window, or NaN where nothing was measured."""

    origin: float  # the Unix time of the first request
    width: float
    starts: Floats  # in seconds from the origin
    series: dict[str, Floats]
    server: dict[str, Floats]
    # For each kind of wait, one that was not a lone request's: p99, or what a quarter of those in flight saw if more.
    tails: dict[str, Floats]

    def rows(self) -> Iterator[dict[str, float | None]]:
        """Yield each window as a row of a table."""
        columns = {"seconds": self.starts, "time": self.origin + self.starts} | self.series | self.server
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            yield {name: None if math.isnan(value) else value for name, value in zip(columns, values, strict=True)}

    def without_load_after(self, seconds: float) -> "Windows":
        """Return it without the load and throughput of the windows that end after a moment."""
        is_late = self.starts + self.width > seconds
        blanked = {name: np.where(is_late, np.nan, self.series[name]) for name in _LOAD}
        return replace(self, series=self.series | blanked)

    def part(self, places: slice) -> "Windows":
        """Return some of its windows."""
        groups = ({name: v[places] for name, v in group.items()} for group in (self.series, self.server, self.tails))
        return Windows(self.origin, self.width, self.starts[places], *groups)


class Axis(NamedTuple):
    """A run's time, cut into windows. The last takes the rest, since a sliver's rates would be noise."""

    origin: float  # the Unix time of the first request
    span: float
    width: float

    @classmethod
    def of(cls, rows: Rows) -> "Axis | None":
        """Return the axis of a whole run, or None if nothing was sent."""
        if not (sent := rows.having("start_time")).span:
            return None
        span = float(np.nanmax(sent["end_time"])) - origin(sent)
        return cls(origin(sent), span, _width(span))

    def zoomed(self, seconds: float) -> "Axis":
        """Return it with the windows that suit a view of so many seconds."""
        return self._replace(width=_width(seconds))

    @property
    def windows(self) -> int:
        return max(1, round(self.span / self.width))

    def between(self, begin: float, end: float) -> range:
        """Return the windows that cover the time between two moments, in seconds from the origin."""
        first = min(max(0, math.floor(begin / self.width)), self.windows - 1)
        return range(first, min(max(first + 1, math.ceil(end / self.width)), self.windows))

    def edges(self, places: range) -> Floats:
        """Return where each of some windows begins, and where the last ends."""
        end = self.span if places.stop == self.windows else places.stop * self.width
        return np.append(np.array(places) * self.width, end)


def origin(rows: Rows) -> float:
    """Return the Unix time at which the first request was written."""
    return float(rows.known("start_time").min())


def _width(span: float) -> float:
    """Return a round width for the windows. It is under a second only if the run is very short."""
    least = max(span / _MOST_WINDOWS, min(1, span / _LEAST_WINDOWS))
    return next((width for width in _WIDTHS if width >= least), 3600 * math.ceil(least / 3600))


class _Grid:
    """Some windows of an axis. What happens before or after them counts in the first or the last."""

    def __init__(self, axis: Axis, places: range) -> None:
        self.origin, self.width, self.count, self._first = axis.origin, axis.width, len(places), places.start
        self.edges = axis.edges(places)
        self.lengths = np.diff(self.edges)

    def places(self, times: Floats) -> NDArray[np.int16]:
        return ((times - self.origin) / self.width - self._first).clip(0, self.count - 1).astype(np.int16)

    def sums(self, times: Floats, amounts: Floats | None = None) -> Floats:
        return np.bincount(self.places(times), amounts, self.count).astype(float)

    def means(self, times: Floats, values: Floats) -> Floats:
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return self.sums(times[known], values[known]) / self.sums(times[known])

    def spread(self, starts: Floats, ends: Floats, amounts: Floats) -> Floats:
        """Return how much falls in each window, if each amount is spread evenly from its start to its end."""
        if not len(starts):
            return np.zeros(self.count)
        starts = starts - self.origin
        ends = np.maximum(ends - self.origin, starts + 1e-6)
        times, slopes = np.concatenate([starts, ends]), amounts / (ends - starts)
        order = np.argsort(times)
        rate = np.cumsum(np.concatenate([slopes, -slopes])[order])
        total: Floats = np.append(0, np.cumsum(rate[:-1] * np.diff(times[order])))
        return np.diff(np.interp(self.edges, times[order], total)).clip(0)


class _Percentiles:
    """Exact percentiles for each window. A run's gaps may not fit in memory, so a window is closed once it is whole."""

    def __init__(self, grid: _Grid, in_flight: Floats) -> None:
        self._grid, self._in_flight = grid, in_flight
        self._open: dict[int, list[NDArray[Any]]] = {}
        self.stats = np.full((len(_STATS), grid.count), np.nan)
        self.tails = np.full(grid.count, np.nan)

    def add(self, began: Floats, seconds: NDArray[Any]) -> None:
        places = self._grid.places(began)
        order = np.argsort(places, kind="stable")
        distinct, firsts = np.unique(places[order], return_index=True)
        for place, part in zip(distinct.tolist(), np.split(seconds[order], firsts[1:]), strict=False):
            self._open.setdefault(place, []).append(part.copy())

    def close(self, before: int) -> None:
        for place in [place for place in self._open if place < before]:
            values = np.sort(np.concatenate(self._open.pop(place)))
            self.stats[:, place] = np.percentile(values, [50, 99, 100])
            self.tails[place] = values[-max(1, math.ceil(min(len(values) / 100, self._in_flight[place] / 4)))]


def timed_gaps(rows: Rows) -> Iterator[tuple[NDArray[np.int_], NDArray[np.float32], Floats, Floats]]:
    """Yield what `Rows.gap_chunks` does, with the Unix times at which each gap began and ended."""
    counts, first = rows.gap_counts(), rows["start_time"] + np.nan_to_num(rows["ttft"])
    streamed = (rows["end_time"] - first).clip(0)
    for indices, gaps in rows.gap_chunks():
        began, ended = _gap_times(gaps, counts[indices], first[indices], streamed[indices])
        yield indices, gaps, began, ended


def _gap_times(gaps: NDArray[np.float32], sizes: NDArray[np.int_], first: Floats, streamed: Floats) -> list[Floats]:
    """Return when each of some requests' gaps began and ended. It works in place, since a chunk has a million."""
    starts = sizes.cumsum() - sizes
    # The gaps of several choices are stored end to end, so they are drawn together to fit their request.
    lasted = np.add.reduceat(gaps, starts, dtype=float)
    fitted = np.repeat(np.where(lasted > streamed, streamed / np.maximum(lasted, 1e-12), 1), sizes)
    fitted *= gaps
    ended = fitted.cumsum()
    ended -= np.repeat(ended[starts] - fitted[starts], sizes)
    began = np.subtract(ended, fitted, out=fitted).clip(0, out=fitted)
    return [np.add(times, np.repeat(first, sizes), out=times) for times in (began, ended)]


def _add_streams(sent: Rows, grid: _Grid, waits: _Percentiles) -> Floats:
    """Add every gap to `waits`, and return the output in each window."""
    counts, first, ends = sent.gap_counts(), sent["start_time"] + np.nan_to_num(sent["ttft"]), sent["end_time"]
    work = np.where(sent["status"] == "ok", np.nan_to_num(np.fmax(sent["completion_tokens"], sent["inputs"])), 0)
    whole, each, measured = counts == 0, work / (counts + 1), sent["warmup"] == 0
    output = grid.spread(first[whole], ends[whole], work[whole]) + grid.sums(first[~whole], each[~whole])
    earliest_to_come = np.minimum.accumulate(grid.places(first)[::-1])[::-1]
    del first, ends, work  # a large run's are many megabytes each, and the gaps need the room
    for indices, gaps, began, arrived in timed_gaps(sent):
        waits.close(earliest_to_come[indices[0]])
        output += grid.sums(arrived, np.repeat(each[indices], counts[indices]))
        kept = np.repeat(measured[indices], counts[indices])
        waits.add(began[kept], gaps[kept])
    return output


def _server(samples: Sequence[ServerSampleRow], grid: _Grid) -> dict[str, Floats]:
    series, edges = {}, grid.origin + grid.edges
    for (metric, kind), (times, values) in series_of(samples).items():
        if metric in NOT_OVER_TIME:
            continue
        if kind == "counter":
            at_edges = np.interp(edges, times, values, left=np.nan, right=np.nan)
            series[series_name(metric, kind)] = np.diff(at_edges) / grid.lengths
        else:
            during = (edges[0] <= times) & (times <= edges[-1])
            series[series_name(metric, kind)] = grid.means(times[during], values[during])
    return series


def windows(rows: Rows, samples: Sequence[ServerSampleRow] = ()) -> Windows | None:
    """Return a run in windows, or None if nothing was sent. The load covers the warm-up, and the waits do not."""
    axis = Axis.of(rows)
    return axis and windows_at(rows, samples, axis, range(axis.windows))


def windows_at(rows: Rows, samples: Sequence[ServerSampleRow], axis: Axis, places: range) -> Windows:
    """Return some windows of a run, from rows that have at least the requests that were under way in them."""
    padded, sent = range(max(0, places.start - 1), min(axis.windows, places.stop + 1)), rows.having("start_time")
    grid, starts, ends = _Grid(axis, padded), sent["start_time"], sent["end_time"]
    in_flight = grid.spread(starts, ends, ends - starts) / grid.lengths
    waits = {metric: _Percentiles(grid, in_flight) for metric in WAITS}
    series = {
        "in_flight": in_flight,
        "throughput.output_tokens": _add_streams(sent, grid, waits["itl"]) / grid.lengths,
        "throughput.requests": grid.sums(ends[sent["status"] == "ok"]) / grid.lengths,
        "errors": grid.sums(rows["end_time"][rows["status"] == "failed"]),
        "prompt_tokens.mean": grid.means(starts, sent["prompt_tokens"]),
    }
    for metric in ("ttft", "latency"):
        timed = sent.measured.having(metric)
        waits[metric].add(timed["start_time"], timed[metric])
    for metric, of_metric in waits.items():
        of_metric.close(grid.count)
        series |= {f"{metric}.{stat}": values for stat, values in zip(_STATS, of_metric.stats, strict=True)}
    tails = {metric: of_metric.tails for metric, of_metric in waits.items()}
    with_padding = Windows(grid.origin, grid.width, grid.edges[:-1], series, _server(samples, grid), tails)
    return with_padding.part(slice(places.start - padded.start, places.stop - padded.start))


class Move(NamedTuple):
    """A wait's p99 in a typical window, and the longest that it reached in a spike."""

    name: str
    usual: float
    reached: float


class Spike(NamedTuple):
    """A stretch in which waits or errors stood far above the usual."""

    start: float  # in seconds from the first request
    end: float
    waits: list[Move]  # the longest last
    errors: int
    lasted: bool  # to the run's end


class _Episode(NamedTuple):
    first: int
    last: int
    wait: Move | None  # None for errors


def _limit(usual: float) -> float:
    return max(_TIMES_THE_USUAL * usual, usual + _LEAST_RISE)


def _long_stretch(values: Floats) -> tuple[int, int] | None:
    """Find a spike over half the run or more. It would raise the median, so it is compared with what came before."""
    for first in range(_LEAST_CALM_WINDOWS, len(values) // 2 + 1):
        is_high = values[first:] > _limit(float(np.percentile(values[:first], 75)))
        last = first + int(np.flatnonzero(is_high).max(initial=0))
        is_sudden = is_high[0] and values[first + 1] > _limit(float(values[first - 2]))
        if is_sudden and is_high.sum() >= max(len(values) / 2, 0.9 * (last - first)):
            return first, last
    return None


def _stretches(values: Floats) -> Iterator[tuple[int, int]]:
    """Yield the high stretches. Each must top three quarters of the others, so that a heavy tail is no spike."""
    if not len(known := np.flatnonzero(~np.isnan(values))):
        return
    if long := _long_stretch(values[known]):
        yield int(known[long[0]]), int(known[long[1]])
        return
    high = np.flatnonzero(values[known] > _limit(float(np.median(values[known]))))
    for part in np.split(high, np.flatnonzero(np.diff(high) > 1) + 1) if len(high) else ():
        others = np.delete(values[known], part)
        if len(others) >= _LEAST_CALM_WINDOWS and values[known[part]].max() > _limit(float(np.percentile(others, 75))):
            yield int(known[part[0]]), int(known[part[-1]])


def _episodes(windows: Windows) -> Iterator[_Episode]:
    series = windows.series
    # A long reply is no spike, so latency counts only where nothing finer is known.
    for metric in [name for name in ("ttft", "itl") if not np.isnan(windows.tails[name]).all()] or ["latency"]:
        for first, last in _stretches(windows.tails[metric]):
            longest = series[f"{metric}.max"][first : last + 1]
            reach = first + int(np.nanmax(np.arange(len(longest)) + longest / windows.width))
            usual = np.nanmedian(np.delete(series[f"{metric}.p99"], slice(first, last + 1)))
            wait = Move(metric, float(usual), float(np.nanmax(longest)))
            yield _Episode(first, min(reach, len(windows.starts) - 1), wait)
    with np.errstate(invalid="ignore"):
        failing = series["errors"] / (series["errors"] + series["throughput.requests"] * windows.width)
    for first, last in _stretches(failing):
        if series["errors"][first : last + 1].sum() >= _LEAST_ERRORS:
            yield _Episode(first, last, None)


def _spike(windows: Windows, episodes: Sequence[_Episode]) -> Spike:
    first, last = episodes[0].first, max(episode.last for episode in episodes)
    start, end = float(windows.starts[first]), float(windows.starts[last] + windows.width)
    waits = sorted((episode.wait for episode in episodes if episode.wait), key=lambda wait: wait.reached)
    errors = int(windows.series["errors"][first : last + 2].sum())
    longest = list({wait.name: wait for wait in waits}.values())
    later = np.concatenate([windows.tails[wait.name][last + 1 :] for wait in longest] or [windows.starts[last + 1 :]])
    lasted = bool(np.isnan(later).all()) and last - first >= _LEAST_CALM_WINDOWS
    return Spike(start, end, longest, errors, lasted)


def spikes(windows: Windows) -> list[Spike]:
    """Return a run's spikes in the order of time. Episodes that touch one another are one spike."""
    groups: list[list[_Episode]] = []
    reach = -math.inf
    for episode in sorted(_episodes(windows), key=lambda episode: episode.first):
        if episode.first > reach + 1:
            groups.append([])
        groups[-1].append(episode)
        reach = max(reach, episode.last)
    return [_spike(windows, group) for group in groups]
