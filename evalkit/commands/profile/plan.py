"""The loads of a profile. Each is sized by a fit to those before it, so that it takes its part of the time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.rows import Rows
from ...analysis.run import BLOCKERS, Run
from ...load.retries import REFUSED_AS_SENT
from ...run.planners.base import Planner
from ...run.step import Step
from .chunk_times import ChunkTimes, Shape
from .fitting import FittedLoads
from .limits import Wave
from .trials import FITTED, HELD_OUT, Bounds, Mix, Trial, TrialWorkload

# What each part finds, and its fraction of the time and of the tokens. The time that is left over is for the fit.
PARTS = {
    "lone": ("One request at a time, with ever longer prompts", 0.13, 0.06),
    "prefix": ("Prompts that open alike", 0.03, 0.01),
    "short": ("Prompts with few new tokens", 0.05, 0.01),
    "sequences": ("Ever more short requests at once", 0.18, 0.08),
    "kv_cache": ("Ever more tokens at once", 0.18, 0.44),
    "mixed": ("Prompts and replies of mixed lengths", 0.14, 0.15),
    "held_out": ("Other mixed loads, to test the fit on", 0.24, 0.25),
}
_BETWEEN_RUNS = 0.8  # seconds
_GROWTH, _LEAST_GROWTH = 4, 1.5  # factors from one load of a part to the next
_SHRINK = 0.8  # the factor from a load that is too costly to the next one that is considered
_FIRST_WAVE = 5  # so that each wave is a quarter above a usual limit
_SHORTEST_TEXT = 16  # of the shortest prompt, beside its template
_FEW_TOKENS = (2, 8, 18, 42, 90)  # with a template's last few, each lies between two powers of two
_ALIKE_TOKENS = [2**power - 2 for power in range(12, 4, -1)]  # so that nearly a whole block, of any size, is left over
_LONGEST_PROMPT = 2**17
_LONE_OUTPUT = 24

_SPARE_CHUNKS, _SPREAD_CHUNKS = 16, 32  # of a wave's replies: once all prompts are read, and from shortest to longest
_CAUTIOUS_CHUNK = 512  # tokens; until the chunk is known, replies must outlast the reading of one as small
_KV_SEQUENCES = 32  # in a wave that fills the cache; few, so that no limit on sequences holds it up
_BRIM = 1.06  # the factor by which the cache is missed on either side
_BRIM_OUTPUT, _BRIM_TRIES = 128, 2
_USUAL = Shape(1024, 192)
_LEAST_REQUESTS, _ENOUGH_REQUESTS, _MOST_REQUESTS = 9, 24, 400  # of a mixed load


class Budget(NamedTuple):
    """What a profile may spend."""

    seconds: float
    tokens: int
    concurrency: int


class Obstacle(Exception):
    """Says why this server cannot be profiled, and what to do."""


def _shrinking(most: float, least: float) -> Iterator[int]:
    while most >= least:
        yield round(most)
        most *= _SHRINK


class Profiler:
    """Plans a profile's runs, and gathers what they show. `rows_of` gives the requests of a finished run."""

    def __init__(self, pattern: Step, budget: Budget, rows_of: Callable[[Run], Rows]) -> None:
        self.evidence = FittedLoads(max_model_len=pattern.target.context_length)
        self.held_out: list[tuple[ChunkTimes, float | None]] = []  # each with its rate
        self.refused_tokens: int | None = None
        self._pattern, self._budget, self._rows_of = pattern, budget, rows_of
        self._shortest = (pattern.workload.counter.overhead or 0) + _SHORTEST_TEXT
        self._random, self._steps, self._part = Random(0), 0, ""
        self._slots = 1  # the most sequences that were seen at once
        self._openings: list[int] = []  # lengths that the server is known to cache, and to say so
        self._seconds_left = self._tokens_left = 0.0  # for the part that is running
        self._engine = Profile(step_ms=1.0)
        self._failure = ""  # why the latest run is of no use
        self._was_refused = False  # for what its requests asked

    def plan(self) -> Planner[bool]:
        """Run every part, and return true. Raise `Obstacle` if the server's replies cannot be used."""
        parts = (self._lone, self._prefix, self._short, self._sequences, self._kv_cache, self._mixed, self._held_out)
        for run_part, (self._part, (_, of_time, of_tokens)) in zip(parts, PARTS.items(), strict=True):
            # Half of what a part has left goes to the next, so a server whose limits are low is done sooner.
            allotted = of_time * self._budget.seconds
            self._seconds_left = max(allotted / 2, allotted + min(self._seconds_left / 2, self._seconds_left))
            self._tokens_left += of_tokens * self._budget.tokens
            yield from run_part()
        return True

    def _run(self, trial: Trial, warmup: int = 0) -> Planner[ChunkTimes | None]:
        """Return a trial's requests, or None if the server refused or cut any."""
        workload = TrialWorkload(self._pattern.workload, trial)
        load = replace(trial.load, warmup=warmup, number=len(trial.shapes) - warmup)
        if load.rate and len(trial.shapes) > self._budget.concurrency:
            load = replace(load, concurrency=self._budget.concurrency)
        step = replace(self._pattern, workload=workload, load=load, index=self._steps, tags={"part": self._part})
        run = yield replace(step, kind="profile")
        self._steps += 1
        self._seconds_left -= (run.duration or 0) + _BETWEEN_RUNS
        self._tokens_left -= trial.tokens
        if run.failures or "prompt_truncated" in run.blockers:
            why = run.failures[0].example[:300] if run.failures else BLOCKERS["prompt_truncated"]
            self._failure = f"Requests of run {run.id} failed ({why}). Check the server's log, or lower --max-parallel."
            self._was_refused = all(group.http_status in REFUSED_AS_SENT for group in run.failures)
            return None
        streams = ChunkTimes.of(self._rows_of(run), trial.concurrency)
        if blockers := [code for code in run.flattered_by if code != "cache_hits"]:
            raise Obstacle(f"In run {run.id}, {BLOCKERS[blockers[0]]}. Profile the engine itself, with no gateway.")
        if len(streams) < run.requests.sent or run.warns("buffered_stream") or not run.tpot:
            raise Obstacle(
                f"The replies of run {run.id} did not come token by token, so they show no steps. The server must "
                "stream, through no proxy that buffers, and should take ignore_eos."
            )
        return streams

    def _require(self, trial: Trial, warmup: int = 0) -> Planner[ChunkTimes]:
        """Return the requests of a trial that the profile cannot do without."""
        if not (streams := (yield from self._run(trial, warmup))):
            raise Obstacle(self._failure)
        return streams

    def _largest(self, trials: Iterable[Trial], part: float = 1.0) -> Trial | None:
        """Return the first of these ever smaller trials that takes at most this part of what is left."""
        seconds, tokens = part * self._seconds_left, min(part, 1) * self._tokens_left
        affordable = (trial for trial in trials if trial.tokens <= tokens)
        return next((trial for trial in affordable if trial.seconds(self._engine, seconds) <= seconds), None)

    @property
    def _longest(self) -> int:
        """The most tokens of a request that the server is known to take."""
        return max(int((streams.prompt + streams.output).max()) for streams in self.evidence.lone)

    @property
    def _brief_output(self) -> int:
        """The tokens of a reply to a prompt whose first token is all that counts."""
        return int(1 + 3 * self._engine.tokens_per_chunk)

    def _lone(self) -> Planner[None]:
        """Send ever longer prompts, one at a time. After a refusal, bisect towards the longest that is taken."""
        context = min(self.evidence.max_model_len or math.inf, _LONGEST_PROMPT)
        # The first request wakes the server up, and puts the chat template in its cache.
        streams: ChunkTimes | None = yield from self._require(Trial([Shape(self._shortest, _LONE_OUTPUT)] * 5, 1), 2)
        while True:
            if streams:
                self.evidence.lone.append(streams)
                self._engine = self.evidence.rough()
            output = min(max(_LONE_OUTPUT, 8 * self._engine.tokens_per_chunk), int(context) // 4)
            size = min(_GROWTH * self._longest, context)
            if self.refused_tokens:
                size = math.sqrt(self._longest * self.refused_tokens)
            least = self._longest * (1.2 if self.refused_tokens or size == context else _LEAST_GROWTH)
            counts = (3, 2, 1) if size < _USUAL.prompt else (2, 1)
            trials = (
                Trial([Shape(tokens - output, output)] * count, 1)
                for tokens in _shrinking(size, max(least, self._shortest + output))
                for count in counts
            )
            # Attention may make it take far longer than the shorter ones suggest.
            if not (trial := self._largest(trials, 0.6)):
                return
            if not (streams := (yield from self._run(trial))):
                if not self._was_refused:  # a passing fault says nothing of the context
                    return
                self.refused_tokens = sum(trial.shapes[0])

    def _prefix(self) -> Planner[None]:
        """Send pairs of prompts that differ only at the end, so that no cache of whole replies can answer."""
        output = self._brief_output
        sizes = [alike + _SHORTEST_TEXT for alike in _ALIKE_TOKENS if alike >= self._shortest]
        shapes = [Shape(size, output) for size in sizes if size + output <= self._longest]
        pairs = [Trial([shape] * 2, 1, shared=shape.prompt - self._shortest) for shape in shapes]
        if not (pair := self._largest(pairs, 0.5) or next(reversed(pairs), None)):
            return
        for _ in range(2):
            if pair.tokens > self._tokens_left or not (streams := (yield from self._run(pair))):
                return
            self.evidence.pairs.append(streams)
            if streams.cached[1] >= pair.shared / 2 + self._engine.cached_template_tokens:
                self.evidence.prefix_cache, self._openings = True, [pair.shared // 2, pair.shared // 4]
                self.evidence.lone.append(streams)
                return
        new, again = np.transpose([streams.first - streams.sent for streams in self.evidence.pairs])
        shortest = self.evidence.lone[0]
        reading = new.min() - np.median(shortest.first - shortest.sent)  # the most that a cache can save
        self.evidence.prefix_cache = bool(new.min() - again.max() > max(reading / 2, 0.15 * new.min()))

    def _short(self) -> Planner[None]:
        """Send prompts with few new tokens: alone, and after a cached opening if the server says how much it read."""
        template = self._shortest - _SHORTEST_TEXT
        for shared in [0, *self._openings[:1], 0, *self._openings[1:]]:
            shapes = [Shape(template + shared + new, self._brief_output) for new in _FEW_TOKENS]
            shapes = [shape for shape in shapes if sum(shape) <= self._longest]
            trial = Trial(shapes[:1] * (shared > 0) + shapes, 1, shared=shared)
            if not (shapes and self._seconds_left > 0 and trial.tokens <= self._tokens_left):
                return
            if streams := (yield from self._run(trial)):
                self.evidence.lone.append(streams)

    def _outlasting(self, count: int, tokens: int) -> int:
        """Return how long replies must be to go on for a while after so many prompts, of these tokens, are read."""
        chunk = self.evidence.chunk or max(_CAUTIOUS_CHUNK, self.evidence.least_chunk)
        tokens *= not self.evidence.reads_first  # no reply then advances meanwhile
        steps = (1.2 + 3 / count) * tokens / max(_SHORTEST_TEXT, chunk - count / 2)
        return int(math.ceil(steps) + _SPARE_CHUNKS * self._engine.tokens_per_chunk)

    def _wave(self, count: int, prompt: int, spread: int = 0) -> Trial:
        """Return requests that are sent at once, and end over `spread` chunks."""
        least, each = self._outlasting(count, count * prompt), self._engine.tokens_per_chunk
        outputs = [min(least + spread * each * index // count, self._longest // 2) for index in range(count)]
        return Trial([Shape(min(prompt, self._longest - output), output) for output in outputs], count)

    def _send_wave(self, trial: Trial) -> Planner[Wave | None]:
        """Return what a wave shows, or None if the server refused some of it. An unclear one is made longer."""
        if not (streams := (yield from self._run(trial))):
            self._budget = self._budget._replace(concurrency=self._slots)  # the later loads must not be refused
            return None
        self.evidence.batched.append(streams)
        self.evidence.waves.append(wave := Wave.of(streams))
        self._slots = max(self._slots, wave.most_sequences)
        self._engine = self.evidence.rough()
        longer = trial._replace(shapes=[Shape(prompt, 3 * output) for prompt, output in trial.shapes])
        is_unclear = wave.admitted < wave.sent and not wave.is_held  # it may still have been reading prompts
        if is_unclear and max(map(sum, longer.shapes)) <= self._longest and self._largest([longer]):
            return (yield from self._send_wave(longer))
        return wave

    def _sequences(self) -> Planner[None]:
        """Send ever larger waves of short requests, until the server holds some back."""
        few = min(_FIRST_WAVE, self._budget.concurrency)
        # A light load runs at these batches, so if time allows they get a wave more, with many steps at each.
        if longer := self._largest([self._wave(few, self._shortest, few * _SPARE_CHUNKS)], 0.2):
            yield from self._send_wave(longer)
        trial: Trial | None = longer or self._wave(few, self._shortest, _SPREAD_CHUNKS)
        while trial and trial.tokens <= self._tokens_left:
            if not (wave := (yield from self._send_wave(trial))) or wave.is_held:
                return
            most = min(_GROWTH * len(trial.shapes), self._budget.concurrency)
            counts = _shrinking(most, _LEAST_GROWTH * len(trial.shapes))
            trial = self._largest((self._wave(count, self._shortest, _SPREAD_CHUNKS) for count in counts), 0.8)

    def _kv_cache(self) -> Planner[None]:
        """Send waves of ever more tokens until the cache is full, and then one that just overfills it."""
        evidence = self.evidence
        slots, tried = self._slots, 0

        def holding(tokens: int) -> Trial:
            """Return a wave of few long prompts. With no more than were seen to run, only the cache can hold one up."""
            few = max(2, min(_KV_SEQUENCES, slots, tokens // (8 * self._shortest)))
            count = min(slots, max(few, math.ceil(tokens / self._longest)))
            return self._wave(count, max(self._shortest, tokens // count))

        brims = 0
        while True:
            limits = evidence.limits
            if not limits.kv_tokens:
                most = min(max(_GROWTH * tried, 2 * evidence.covered.kv_tokens), slots * self._longest)
                trial = self._largest(map(holding, _shrinking(most, max(1.2 * tried, 2 * self._shortest))), 0.6)
                trial = trial if trial and trial.tokens >= 1.2 * tried else None
            elif not brims or (brims < _BRIM_TRIES and limits.kv_doubt and not limits.reserves_output):
                brims, trial = brims + 1, self._largest(filter(None, [self._to_the_brim(slots)]), 1.5)
            else:
                return
            if not (trial and (yield from self._send_wave(trial))):
                return
            tried = max(tried, trial.tokens)

    def _to_the_brim(self, slots: int) -> Trial | None:
        """Return long prompts that nearly fill the cache, and then short ones that overfill it.

        Those show its size closely, and whether a request is admitted before there is room for its whole reply.
        """
        limits, count = self.evidence.limits, min(slots, _KV_SEQUENCES)
        assert limits.kv_tokens
        below, above = (limits.kv_tokens - limits.kv_doubt) / _BRIM, (limits.kv_tokens + limits.kv_doubt) * _BRIM
        output = max(self._outlasting(count, round(above)), min(_BRIM_OUTPUT, round(above / count / 4)))
        long = max(1, count // 4, math.ceil(below / self._longest))
        if long >= count or (above - below) / (count - long) > self._longest:
            return None
        sizes = [below / long] * long + [(above - below) / (count - long)] * (count - long)
        head_start = 0.05 + 2 * self._engine.delay_seconds(round(sizes[0]))
        shapes = [Shape(max(self._shortest, round(size) - output), output) for size in sizes]
        is_too_long = max(map(sum, shapes)) > self._longest
        return None if is_too_long else Trial(shapes, None, [0.0] * long + [head_start] * (count - long))

    def _mixed(self) -> Planner[None]:
        for place, mix in enumerate(FITTED):
            if trial := self._sized(mix, 1 / (len(FITTED) - place)):
                self.evidence.batched.append((yield from self._require(trial)))
                self._engine = self.evidence.rough()

    def _held_out(self) -> Planner[None]:
        for place, mix in enumerate(HELD_OUT):
            if trial := self._sized(mix, 1 / (len(HELD_OUT) - place)):
                self.held_out.append(((yield from self._require(trial)), trial.load.rate))

    def _sized(self, mix: Mix, part: float) -> Trial | None:
        """Return a mix that takes this part of what is left. A slow server gets shorter requests, and then fewer."""
        draws = np.array([[self._random.random() for _ in range(3)] for _ in range(_MOST_REQUESTS)])
        usual = Shape(min(_USUAL.prompt, self._longest // 4), min(_USUAL.output, self._longest // 6))
        slots = min(math.ceil(1.25 * self._slots), self._budget.concurrency)  # above a limit, so that some queue
        bounds = Bounds(self._shortest, self._longest, slots)

        def of(percent: int, count: int) -> Trial:
            lengths = usual.prompt * percent / 100, usual.output * (percent / 100) ** 0.8
            return mix.trial(lengths, draws[:count], self._engine, bounds)

        for percent in _shrinking(100, 2):
            if enough := self._largest([of(percent, _ENOUGH_REQUESTS)], part):
                counts = _shrinking(_MOST_REQUESTS, _ENOUGH_REQUESTS)
                return self._largest(map(partial(of, percent), counts), part) or enough
        least = of(percent, _LEAST_REQUESTS)
        return least if least.tokens <= part * self._tokens_left else None
