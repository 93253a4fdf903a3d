"""From a profile's measured loads to its engine model: the limits, the way it schedules, and its costs."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import astuple, replace

from evalkit_server.engine_model import Profile
from evalkit_server.prefixes import BLOCK_SIZE

from ...analysis.values import Floats
from ...prediction.server_profile import Extent
from .chunk_times import ONE_STEP, ChunkTimes, Shape
from .costs import Observations, Term
from .limits import Limits, Wave, extent, limits_of
from .work import Way, lone_first_token, stretches

NO_LIMIT = 10**6  # sequences
_USUAL_CHUNK = 2048
_CHUNKS = tuple(2**power for power in range(5, 18))
_BLOCKS = tuple(2**power for power in range(4, 12))
_LEAST_TIMED_BLOCK = 128  # a smaller one moves a TTFT less than the model's own error does
_SLOW_HIT = 1.3  # times the model's TTFT, within which a hit is only a little slow
_CHUNK_DOUBT = 1.3  # the factor by which a count of a few steps may be off
_USUAL_WITHIN = 0.08  # a counted chunk that is this near a power of two is taken for that
_SURPLUS_STEPS = 2  # by which two counts of the same steps may differ
_ROUGH_TERMS = ("ms_per_prefill_pair", "delay_ms")
_CLEARLY_BETTER, _ALIKE = 0.9, 1.02  # factors on the error of a replay


def _waits(streams: ChunkTimes) -> Floats:
    """Return the waits that the way of scheduling decides, each kind in order of length, as logarithms."""
    longest_gaps = [np.diff(times).max(initial=0) for times in streams.times]
    waits = np.sort([streams.first - streams.sent, streams.ended - streams.sent, longest_gaps], axis=1)
    logarithms: Floats = np.log(waits + 1e-3)
    return logarithms


@dataclass
class FittedLoads:
    """The loads that an engine model is fitted to."""

    lone: list[ChunkTimes] = field(default_factory=list)  # one request at a time
    batched: list[ChunkTimes] = field(default_factory=list)  # the waves, and then mixed loads
    waves: list[Wave] = field(default_factory=list)
    pairs: list[ChunkTimes] = field(default_factory=list)  # prompts that are alike up to just below a power of two
    prefix_cache: bool = False
    max_model_len: int | None = None

    @property
    def mixed(self) -> list[ChunkTimes]:
        return self.batched[len(self.waves) :]

    @property
    def limits(self) -> Limits:
        return limits_of(self.waves)

    @property
    def covered(self) -> Extent:
        extents = [astuple(extent(streams)) for streams in (*self.lone, *self.batched)]
        sequences, tokens, longest = map(max, zip(*extents, strict=True))
        return Extent(max(1, sequences), tokens, longest)

    @property
    def _lone_step(self) -> float:
        return float(np.median(self.lone[0].tpots))

    @property
    def reads_first(self) -> bool:
        """Whether a wave's first tokens came from more steps than its oldest stream had, which so only read prompts."""
        for streams, wave in zip(self.batched, self.waves, strict=False):
            steps = (np.diff(streams.first[: wave.admitted]) > self._lone_step).sum()
            if steps > wave.reading_steps + _SURPLUS_STEPS + streams.tokens_per_gap[0]:
                return True
        return False

    @property
    def least_chunk(self) -> float:
        """The most prompt tokens that a step is known to have read."""
        return self._least_chunk(self.reads_first)

    def _least_chunk(self, prefill_first: bool) -> float:
        together = ONE_STEP * self._lone_step
        at_once = [] if prefill_first else [wave.read_tokens / (wave.reading_steps + 1) for wave in self.waves]
        for streams in self.batched:
            ends = np.searchsorted(streams.first, streams.first + together, "right")
            steps = (streams.new_tokens[start:end] for start, end in enumerate(ends.tolist()))
            at_once.append(max(read.sum() - read.max() for read in steps))  # one prompt may have begun earlier
        return float(max(at_once, default=0))

    @property
    def chunk(self) -> float | None:
        """The tokens in a step that reads prompts, where a wave had enough such steps to count."""
        counted = max((wave.chunk or 0 for wave in self.waves), default=0)
        return counted if counted > self.least_chunk / _CHUNK_DOUBT else None

    def rough(self) -> Profile:
        """Return a quick fit, which is good enough to size the next load by."""
        loads, limits = [*self.lone, *self.batched], self.limits
        engine = Profile(
            step_ms=1.0,
            prefill_chunk=round(self.chunk or max(_USUAL_CHUNK, self.least_chunk)),
            prefill_first=self.reads_first,
            max_sequences=limits.max_sequences or NO_LIMIT,
            kv_tokens=limits.kv_tokens,
            reserves_output=limits.reserves_output,
            max_model_len=self.max_model_len,
            prefix_cache=self.prefix_cache,
            cached_template_tokens=int(np.median(self.lone[0].cached)),
            tokens_per_chunk=max(1, round(float(np.median(np.concatenate([s.tokens_per_gap for s in loads]))))),
        )
        return self.observations(engine).fitted(engine, _ROUGH_TERMS)

    def observations(self, engine: Profile) -> Observations:
        """Return the work in each load, as this way of scheduling would have divided it into steps."""
        way = Way.of(engine)
        loads = [stretches(streams, way) for streams in (*self.lone, *self.batched)]
        for streams in self.lone:
            ttfts = zip(streams.first - streams.sent, streams.prompt, streams.cached, strict=True)
            loads.append([lone_first_token(ttft, prompt, way, cached) for ttft, prompt, cached in ttfts])
        return Observations(loads)

    def fitted(self) -> tuple[Profile, bool]:
        """Return the engine that fits best, and whether any load filled its prefill chunk."""
        engine = self.rough()
        engine, _ = self._scheduled(engine, self.observations(engine).useful_terms())
        engine, is_filled = self._scheduled(engine, self.observations(engine).useful_terms())
        return replace(engine, cache_block=self._cache_block(engine)), is_filled

    def _cache_block(self, engine: Profile) -> int:
        """Return the smallest block of the prefix cache that explains how much of a pair's second prompt was read."""
        usual: int = BLOCK_SIZE
        if not (self.prefix_cache and self.pairs):
            return usual
        prompt, reported = int(self.pairs[-1].prompt[1]), self.pairs[-1].cached[1]
        whole = 2 ** round(np.log2(prompt))
        blocks = [block for block in _BLOCKS if block < whole]
        if reported > engine.cached_template_tokens:
            return next((block for block in blocks if whole - block <= reported), usual)
        ttft, alone = min((pair.first - pair.sent)[1] for pair in self.pairs), ChunkTimes.planned([Shape(prompt, 1)], 1)
        for block in (usual, *(block for block in blocks if block >= _LEAST_TIMED_BLOCK)):
            if ttft <= _SLOW_HIT * alone.replayed(replace(engine, cached_template_tokens=whole - block)).seconds:
                return block
        return usual

    def _scheduled(self, engine: Profile, terms: list[Term]) -> tuple[Profile, bool]:
        """Return the engine with the chunk and the order of work whose replays come closest to what was measured."""
        if not self.batched:
            return self.observations(engine).fitted(engine, terms), False
        best = self._chunked(replace(engine, prefill_first=True, plans_ahead=False), terms)
        if not self.reads_first:
            mixed = self._chunked(replace(engine, prefill_first=False, plans_ahead=False), terms)
            best = best if _ALIKE * best[0] < mixed[0] else mixed
        _, engine, is_filled = best
        # Only a request that comes while others run can miss a step, and a wave meets an idle server.
        ahead, loads = replace(engine, plans_ahead=True), self.mixed or self.batched
        if self._error(ahead, terms, loads) < _CLEARLY_BETTER * self._error(engine, terms, loads):
            engine = ahead
        return self.observations(engine).fitted(engine, terms), is_filled

    def _chunked(self, engine: Profile, terms: list[Term]) -> tuple[float, Profile, bool]:
        """Return the error of the best chunk, the engine with that, and whether a larger one would do worse."""
        read = self._least_chunk(engine.prefill_first)
        least = max(self.covered.sequences, read / _CHUNK_DOUBT)  # a step has a token for each sequence
        sizes = [size for size in _CHUNKS if size >= least] or [round(read)]
        if counted := not engine.prefill_first and self.chunk:
            sizes = [size for size in _CHUNKS if 1 / _CHUNK_DOUBT < size / counted < _CHUNK_DOUBT]
            if not any(abs(size / counted - 1) < _USUAL_WITHIN for size in sizes):
                sizes.append(round(float(f"{counted:.2g}")))
        errors = {size: self._error(replace(engine, prefill_chunk=size), terms, self.batched) for size in sizes}
        chunk = next(size for size, error in errors.items() if error <= _ALIKE * min(errors.values()))
        is_filled = bool(counted) or _CLEARLY_BETTER * errors[sizes[-1]] > errors[chunk]
        return errors[chunk], replace(engine, prefill_chunk=chunk), is_filled

    def _error(self, engine: Profile, terms: list[Term], loads: list[ChunkTimes]) -> float:
        engine = self.observations(engine).fitted(engine, terms)
        return float(np.mean([np.abs(_waits(one.replayed(engine)) - _waits(one)).mean() for one in loads]))
