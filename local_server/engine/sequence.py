"""One choice being generated: its tokens, its text, and when it stops."""

import logging
from array import array
from collections.abc import Collection
from dataclasses import replace
from random import Random
from time import monotonic
from typing import Any

from ..generation import Deliver, Logprob, Output, Prefill, Prompt, RequestError, Sampling, Times, first_line
from ..prefixes import BlockKeys
from ..reply_parser import Detokenizer, unfinished

log = logging.getLogger("evalkit_server")


class Sequence:
    """One choice of a request, from its arrival to its last token."""

    def __init__(
        self, prompt: Prompt, sampling: Sampling, index: int, deliver: Deliver, text: Detokenizer, eos: Collection[int]
    ) -> None:
        self.prompt, self.sampling, self._deliver = prompt, sampling, deliver
        self.ids, self.prompt_length = array("q", prompt.ids), len(prompt.ids)
        self.most_computed = self.prompt_length + (sampling.max_tokens or 1) - 1  # no step reads the last token
        self.scores: list[Logprob] = []  # of the prompt's tokens after the first, if they are asked for
        self.grammar = prompt.grammar.copy() if prompt.grammar else None
        self._eos = eos
        self._stop_ids = set(sampling.stop_token_ids)
        if self.grammar or not sampling.ignore_eos:  # a grammar that is complete allows nothing but the end
            self._stop_ids.update(eos)
        self.allowed: Any = None  # the sampler's mask, kept on the device
        self.keys = BlockKeys(self.ids, prompt.images, sampling.cache_salt)
        self.blocks = array("i")  # none while it waits
        self.computed = 0  # tokens whose keys and values are in its blocks
        self.launched = 0  # those, and the tokens of the step that is running
        self.cached_tokens: int | None = None  # of the prompt, that the prefix cache had
        self.times = Times(monotonic())
        self.done = False  # finished, failed or cancelled
        self.failed = False
        self._index, self._detokenizer, self._held = index, text, ""
        # Its own generator, so that what else is in the batch takes none of a seed's draws.
        self._random = Random(None if sampling.seed is None else f"{sampling.seed} {index}")
        self.draw_key = self._random.getrandbits(63) | 1  # decides the next token's draw

    @property
    def length(self) -> int:
        """The number of output tokens so far."""
        return len(self.ids) - self.prompt_length

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which keeps no logits."""
        unscored = self.unscored(len(self.ids))
        return unscored.start if unscored else len(self.ids) - 1

    @property
    def suppressed(self) -> Collection[int]:
        """The tokens that are chosen now only if no other is allowed."""
        if self.sampling.min_tokens and self.length < self.sampling.min_tokens:
            return self._stop_ids
        return self._eos if self.grammar and self.sampling.ignore_eos else ()

    def unscored(self, end: int) -> range:
        """Return the positions before `end` whose logits are still needed to score the prompt."""
        if self.sampling.prompt_logprobs is None:
            return range(0)
        return range(len(self.scores), min(end, self.prompt_length - 1))

    def accept(self, token: int, logprob: Logprob | None) -> None:
        """Append a token, and deliver it with its text."""
        self.ids.append(token)
        self.draw_key = self._random.getrandbits(63) | 1
        if self.grammar:
            self.grammar.accept(token)
        length, is_stop = len(self.ids) - self.prompt_length, token in self._stop_ids
        reason = "stop" if is_stop else "length" if length == self.sampling.max_tokens else None
        text = self._detokenizer.add(None if is_stop else token, reason is not None)
        logprob = logprob and replace(logprob, characters=len(text))
        if self.sampling.stop:
            text, reason = self._apply_stops(text, reason)
        output = Output(self._index, token, text, logprob, reason)
        if length == 1:
            output.prefill, self.times.first_token = Prefill(self.cached_tokens or 0, self.scores), monotonic()
        if reason:
            self.done, output.times = True, self.times
            self.times.last_token = self.times.first_token if length == 1 else monotonic()
        self._deliver(output)

    def abort(self, error: Exception) -> None:
        """Fail because of an error in a step."""
        if not self.done:
            reason = f"{type(error).__name__}: {first_line(error)}"
            log.error("A request failed: %s", reason)
            self.fail(RequestError(f"Generation failed: {reason}", 500))

    def fail(self, error: RequestError) -> None:
        if not self.done:
            self.done = self.failed = True
            self._deliver(error)

    def _apply_stops(self, new: str, reason: str | None) -> tuple[str, str | None]:
        text, stops = self._held + new, self.sampling.stop
        if self.length > self.sampling.min_tokens:
            # Only a match that ends in the new text counts; an earlier one came before `min_tokens`.
            starts = [at for stop in stops if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0]
            if starts:
                return text[: min(starts)], "stop"
        cut = len(text) - (0 if reason else unfinished(text, stops))
        self._held = text[cut:]
        return text[:cut], reason
