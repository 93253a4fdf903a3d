"""A run's stored requests as arrays, where NaN stands for null."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bursts import TOGETHER, is_buffered

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

NUMBERS = (
    *("seq", "turn", "attempt", "sitting", "warmup", "resent", "reused", "mask_ignored"),
    *("due_time", "start_time", "end_time", "send_delay", "slot_wait", "connect_time"),
    *("ttft", "time_to_answer", "latency", "tpot", "max_itl", "output_events"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"),
    *("asked_prompt_tokens", "shared_tokens", "min_tokens", "max_tokens"),
    *("inputs", "audio_seconds", "tool_call_count", "valid_tool_calls"),
    *("buffered", "cumulative", "summarized", "usage_mismatch", "n_ignored"),
    *("text_tokens", "least_prompt_tokens", "turns", "think_time"),
)
OTHERS = (
    *("status", "error_kind", "error", "finish_reason", "model", "label"),
    *("token_source", "prompt_token_source", "inter_token_latencies"),
)
COLUMNS = NUMBERS + OTHERS
_REPLAY_GAP = 0.0025  # seconds; few models decode faster
_NETWORK_SECONDS = 0.25


class Rows:
    def __init__(self, columns: Mapping[str, NDArray[Any]]) -> None:
        self._columns = columns

    @classmethod
    def of(cls, columns: Sequence[Sequence[Any]]) -> "Rows":
        """From one sequence for each of `COLUMNS`."""
        named = zip(COLUMNS, columns, strict=True)
        rows = cls({name: np.array(values, float if name in NUMBERS else object) for name, values in named})
        rows._find_buffering()
        rows._find_replays()
        return rows

    def _find_buffering(self) -> None:
        """In rows that were stored without it, as those of format 1 and imported ones were."""
        for index in np.flatnonzero(np.isnan(self["buffered"]) & (self["latency"] > 0)):
            gaps = np.frombuffer(self["inter_token_latencies"][index] or b"", "<f4")
            if len(gaps) and gaps.min() < TOGETHER and is_buffered(gaps.tolist(), self["latency"][index]):
                self._mark_buffered(index)

    def _find_replays(self) -> None:
        """A gateway may hold a whole reply and then play it back quickly, so that no two events come together.

        A model reads a prompt token sooner than it writes one, so a fast stream cannot follow a very long silence.
        A queue could explain that for some requests, but not for the quickest of a run.
        """
        streaming = self["latency"] - self["ttft"]
        long_enough = (self["output_events"] >= 16) & (streaming > 0) & ~(self["reasoning_tokens"] > 0)
        if not long_enough.any():
            return
        gap = streaming / np.fmax(self["output_events"] - 1, 1)
        silence = self["ttft"] - np.nan_to_num(self["prompt_tokens"]) * gap - _NETWORK_SECONDS
        replayed = long_enough & (gap < _REPLAY_GAP) & (silence > 5 * streaming)
        quickest = np.where(long_enough, self["ttft"], np.inf).argmin()
        if replayed[quickest] and replayed.sum() >= long_enough.sum() / 2:
            self._mark_buffered(replayed)

    def _mark_buffered(self, which: Any) -> None:
        self["buffered"][which] = 1
        self["tpot"][which] = self["max_itl"][which] = np.nan

    def __len__(self) -> int:
        return len(self["seq"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name]

    def where(self, mask: Mask) -> "Rows":
        return self if mask.all() else Rows({name: values[mask] for name, values in self._columns.items()})

    def by_due_time(self) -> "Rows":
        order = np.argsort(self["due_time"], kind="stable")
        return Rows({name: values[order] for name, values in self._columns.items()})

    def split(self, starts: Sequence[int]) -> list["Rows"]:
        ends = [*starts[1:], len(self)]
        return [
            Rows({name: v[start:end] for name, v in self._columns.items()})
            for start, end in zip(starts, ends, strict=True)
        ]

    def known(self, name: str) -> Floats:
        values: Floats = self[name]
        return values[~np.isnan(values)]

    def values(self, metric: str) -> Floats:
        """What a metric's statistics are taken over."""
        return self.gaps if metric == "itl" else self.known(metric)

    @cached_property
    def arrivals(self) -> "Rows":
        """The requests that the schedule sent, and not a reply."""
        return self.where(~(self["turn"] > 0) & ~(self["attempt"] > 0))

    @property
    def resumed(self) -> bool:
        return len(set(self.known("sitting"))) > 1

    @cached_property
    def measured(self) -> "Rows":
        return self.where(self["warmup"] == 0)

    @cached_property
    def ok(self) -> "Rows":
        """The requests that statistics cover."""
        return self.measured.where(self.measured["status"] == "ok")

    @cached_property
    def gap_counts(self) -> NDArray[np.int_]:
        """How many of `gaps` each request has."""
        sizes = np.array([len(blob or b"") // 4 for blob in self["inter_token_latencies"]], int)
        return np.where(self["buffered"] == 1, 0, sizes)

    @cached_property
    def gaps(self) -> Floats:
        """Without those of buffered replies, which are not the server's."""
        return np.frombuffer(b"".join(self["inter_token_latencies"][self.gap_counts > 0]), "<f4").astype(float)

    @cached_property
    def span(self) -> float | None:
        """First written to last ended, without the time for which a resumed run lay still."""
        if self.resumed:
            return sum(self.where(self["sitting"] == n).span or 0 for n in set(self.known("sitting"))) or None
        starts = self.known("start_time")
        return float(np.nanmax(self["end_time"]) - starts.min()) or None if len(starts) else None
