"""One choice being generated: its tokens, its text, and when it stops."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from random import Random
from typing import Any

from ..detokenizer import Detokenizer
from ..generation import Deliver, Logprob, Output, Prefill, Prompt, RequestError, Sampling
from ..prefixes import BlockKeys
from ..reply_parser import unfinished


class Sequence:
    def __init__(
        self, prompt: Prompt, sampling: Sampling, index: int, deliver: Deliver, text: Detokenizer, eos: Collection[int]
    ) -> None:
        self.prompt, self.sampling, self._deliver = prompt, sampling, deliver
        self.ids = list(prompt.ids)
        self.output_counts: Counter[int] = Counter()
        self.scores: list[Logprob] = []  # of the prompt's tokens after the first, if they are asked for
        self.grammar = prompt.grammar.copy() if prompt.grammar else None
        self._eos = eos
        self._stop_ids = set(sampling.stop_token_ids)
        if self.grammar or not sampling.ignore_eos:  # a grammar that is complete allows nothing but the end
            self._stop_ids.update(eos)
        self.allowed: Any = None  # the sampler's mask, kept on the device
        self.keys = BlockKeys(self.ids, prompt.images, sampling.cache_salt)
        self.blocks: list[int] = []  # none while it waits
        self.computed = 0  # tokens whose keys and values are in its blocks
        self.cached_tokens: int | None = None  # of the prompt, that the prefix cache had
        self.done = False  # finished, failed or cancelled
        self.failed = False
        self._index, self._detokenizer, self._held = index, text, ""
        # Its own generator, so that a seed gives the same text whatever else is in the batch.
        self._random = Random(None if sampling.seed is None else f"{sampling.seed} {index}")
        self.uniform_draw = self._random.random()

    @property
    def length(self) -> int:
        """The number of output tokens so far."""
        return len(self.ids) - len(self.prompt.ids)

    @property
    def generating(self) -> bool:
        return self.length > 0 and self.computed == len(self.ids) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which keeps no logits."""
        unscored = self.unscored(len(self.ids))
        return unscored.start if unscored else len(self.ids) - 1

    @property
    def suppressed(self) -> Collection[int]:
        """The tokens that are chosen now only if no other is allowed."""
        if self.length < self.sampling.min_tokens:
            return self._stop_ids
        return self._eos if self.grammar and self.sampling.ignore_eos else ()

    def unscored(self, end: int) -> range:
        """The positions before `end` whose logits are still needed to score the prompt."""
        if self.sampling.prompt_logprobs is None:
            return range(0)
        return range(len(self.scores), min(end, len(self.prompt.ids) - 1))

    def accept(self, token: int, logprob: Logprob | None) -> None:
        self.ids.append(token)
        self.output_counts[token] += 1
        self.uniform_draw = self._random.random()
        if self.grammar:
            self.grammar.accept(token)
        reason = "stop" if token in self._stop_ids else "length" if self.length == self.sampling.max_tokens else None
        text = self._detokenizer.add(None if token in self._stop_ids else token, last=reason is not None)
        logprob = logprob and replace(logprob, characters=len(text))
        if self.sampling.stop:
            text, reason = self._apply_stops(text, reason)
        self.done = self.done or reason is not None
        prefill = Prefill(self.cached_tokens or 0, self.scores) if self.length == 1 else None
        self._deliver(Output(self._index, token, text, logprob, reason, prefill))

    def fail(self, error: RequestError) -> None:
        if not self.done:
            self.done = self.failed = True
            self._deliver(error)

    def _apply_stops(self, new: str, reason: str | None) -> tuple[str, str | None]:
        text, stops = self._held + new, self.sampling.stop
        if self.length > self.sampling.min_tokens:
            # Only a match that ends in the new text counts; an earlier one came before `min_tokens`.
            found = [at for stop in stops if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0]
            if found:
                return text[: min(found)], "stop"
        cut = len(text) - (0 if reason else unfinished(text, stops))
        self._held = text[cut:]
        return text[:cut], reason
