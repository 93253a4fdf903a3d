"""A run's requests as the times of their chunks: as they were measured, or as the engine model replays them."""

from collections.abc import Sequence as Many
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evalkit_server.engine_model import Profile, Sequence

from ...analysis.rows import Rows
from ...analysis.values import Floats
from ...prediction.engine import Clock, SimulatedEngine, Stream
from ...prediction.server_profile import Checked

ONE_STEP = 0.4  # of a usual gap; tokens that arrive this close together are of one step


class Shape(NamedTuple):
    """The tokens of a prompt and of its reply."""

    prompt: int
    output: int


@dataclass(frozen=True, eq=False)
class ChunkTimes:
    """Requests in the order in which they were served, with times in seconds from the first one's sending."""

    sent: Floats
    prompt: Floats
    output: Floats
    times: Many[Floats]  # of each one's chunks; empty for requests that are only planned
    concurrency: int | None  # None in an open loop
    cached: Floats  # of each prompt, as far as the server said

    @classmethod
    def of(cls, rows: Rows, concurrency: int | None) -> "ChunkTimes":
        """Return the measured requests of a run that succeeded with some output."""
        ok = rows.ok.having("ttft")
        sent = ok["start_time"] - ok["start_time"].min(initial=np.inf)
        first = sent + ok["ttft"]
        order = np.argsort(first, kind="stable")
        times = [first[index] + np.append(0, ok.gaps_of(index).cumsum(dtype=float)) for index in order.tolist()]
        prompt = np.where(np.isnan(ok["prompt_tokens"]), ok["asked_prompt_tokens"], ok["prompt_tokens"])
        output = np.fmax(ok["completion_tokens"], ok["output_events"])
        # A server that counts whole prompts as cached counts something else.
        cached = np.where(ok["cached_tokens"] < prompt - 1, ok["cached_tokens"], 0)
        return cls(sent[order], prompt[order], output[order], times, concurrency, cached[order])

    @classmethod
    def planned(cls, shapes: Many[Shape], concurrency: int | None, due: Many[float] = ()) -> "ChunkTimes":
        """Return requests that are yet to be sent."""
        prompt, output = np.array(shapes, float).T
        return cls(np.array(due or [0.0] * len(shapes)), prompt, output, [], concurrency, np.zeros(len(shapes)))

    def __len__(self) -> int:
        return len(self.sent)

    @cached_property
    def new_tokens(self) -> Floats:
        """For each prompt, the tokens that had to be read."""
        return self.prompt - self.cached

    @cached_property
    def first(self) -> Floats:
        return np.array([times[0] for times in self.times])

    @cached_property
    def ended(self) -> Floats:
        return np.array([times[-1] for times in self.times])

    @cached_property
    def tokens_per_gap(self) -> Floats:
        """For each request, the tokens in one of its chunks after the first."""
        return (self.output - 1) / np.maximum([len(times) - 1 for times in self.times], 1)

    @cached_property
    def tokens_in_gaps(self) -> list[Floats]:
        """For each request, the tokens in each chunk after the first. Of chunks of one size, the last has the rest."""
        counts = []
        for times, output, mean in zip(self.times, self.output, self.tokens_per_gap, strict=True):
            whole = np.diff(np.minimum(np.ceil(mean) * np.arange(len(times)), output - 1))
            counts.append(whole if whole.all() else np.full(len(whole), mean))
        return counts

    @cached_property
    def spread(self) -> float:
        """How far apart the tokens of one step may arrive."""
        gaps = np.concatenate([np.diff(times) for times in self.times])
        return ONE_STEP * float(np.median(gaps) / np.median(self.tokens_per_gap)) if len(gaps) else 0.0

    @property
    def seconds(self) -> float:
        return float(self.ended.max())

    @property
    def tpots(self) -> Floats:
        tpots: Floats = ((self.ended - self.first) / np.maximum(self.output - 1, 1))[self.output > 1]
        return np.maximum(tpots, 1e-9)

    def metrics(self) -> dict[Checked, float]:
        """Return the throughput from first to last, the median TPOT, and the median and the p90 of TTFT."""
        (ttft, tail), tpot = np.percentile(self.first - self.sent, (50, 90)).tolist(), float(np.median(self.tpots))
        return {"throughput": float(self.output.sum()) / self.seconds, "tpot": tpot, "ttft": ttft, "ttft_p90": tail}

    def replayed(self, engine: Profile) -> "ChunkTimes":
        """Return the same requests as this engine would serve them. In a closed loop, each waits for a slot."""
        _, server, sent, streams = self._served(engine, np.inf)
        return replace(self, sent=np.array(sent), times=list(map(server.event_times, streams)))

    def seconds_on(self, engine: Profile, most: float = np.inf) -> float:
        """Return how long this engine would take for them, or any time beyond `most` if it would take longer."""
        return self._served(engine, most)[0]

    def _served(self, engine: Profile, until: float) -> tuple[float, SimulatedEngine, list[float], list[Stream]]:
        clock, due = Clock(), np.sort(self.sent).tolist()
        server, sent, streams = SimulatedEngine(engine, clock), list[float](), list[Stream]()
        most = engine.kv_tokens or 2**62  # an estimate may be a little below a request that was served
        outputs = np.minimum(self.output, most // 2)
        shapes = iter(np.array([np.minimum(self.prompt, most - outputs), outputs], int).T.tolist())

        def send() -> None:
            if shape := next(shapes, None):
                sent.append(clock.now)
                streams.append(server.send(Sequence(*shape), send if self.concurrency else lambda: None))

        for at in due[: self.concurrency]:
            clock.call_later(at, send)
        clock.run(lambda: clock.now > until)
        return clock.now, server, sent, streams
