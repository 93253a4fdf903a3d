"""`other_engine.py` in simulated time, so that many of its settings can be tried in a few minutes."""

import random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from evalkit.prediction.engine import Stream
from evalkit_server.engine_model import Profile
from evalkit_server.prefixes import BLOCK_SIZE
from tests.support.batching import Bench

from . import other_engine


class _Engine:
    """It in the place of a `SimulatedEngine`."""

    most_sequences = most_tokens = 0

    def __init__(self, settings, clock):
        self._settings, self._clock, self._engine = settings, clock, other_engine.Engine(settings)
        self._streams, self._is_stepping = {}, False

    def send(self, sequence, on_end):
        s, tokens = self._settings, sequence.prompt_tokens
        own = other_engine.Sequence(range(tokens), sequence.output_tokens, SimpleNamespace(prefix_cache=False))
        if sequence.keys:
            each = s.block // BLOCK_SIZE
            own.hashes = sequence.keys.first(tokens // BLOCK_SIZE)[each - 1 :: each]
        self._streams[own] = Stream(sequence, on_end)
        self._clock.call_later(s.front_end_s + tokens * s.tokenize_token_s, self._queue, own)
        return self._streams[own]

    def event_times(self, stream):
        return np.array(stream.firsts, float)

    def _queue(self, own):
        self._engine.waiting.append(own)
        if not self._is_stepping:
            self._step([])

    def _step(self, done):
        engine = self._engine
        for own in engine.advance(done):
            self._streams[own].firsts.append(self._clock.now)
            if own.length == own.final_length:
                stream = self._streams.pop(own)
                stream.sequence.cached_tokens = own.cached_tokens
                stream.on_end()
        engine.retire()
        batch = engine.schedule()
        self._is_stepping = bool(batch or engine.waiting)
        if self._is_stepping:
            self._clock.call_later(engine.step_seconds(batch) if batch else 0, self._step, batch)


class OtherBench(Bench):
    """Runs every step on the other engine. `limits` has its true limits, and none of its costs."""

    def __init__(self, seed):
        super().__init__(seed)
        self.settings = s = other_engine.draw_settings(seed)
        names = ("max_model_len", "max_sequences", "kv_tokens", "prefix_cache")
        self.limits = Profile(step_ms=1, **{name: getattr(s, name) for name in names})
        self.tells_cached_tokens = s.reports_cached_tokens
        random.seed(seed)  # its noise

    def _execute(self, *arguments):
        with patch("evalkit.prediction.execution.SimulatedEngine", lambda _, clock, __: _Engine(self.settings, clock)):
            return super()._execute(*arguments)
