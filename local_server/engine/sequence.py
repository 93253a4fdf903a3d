"""One choice being generated: its tokens, its text, and when it stops."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from random import Random
from typing import Any

from ..generation import Deliver, Logprob, Output, Prompt, Sampling
from ..reply_parser import unfinished

_CONTEXT_TOKENS = 6
_INCOMPLETE = "\ufffd"

Decode = Callable[[list[int]], str]


class Detokenizer:
    """Decodes each token after the one before it, since spacing depends on that, and never splits a character."""

    def __init__(self, decode: Decode, before: list[int]) -> None:
        self._decode = decode
        self._window = before[-_CONTEXT_TOKENS:]
        while self._window and _INCOMPLETE in decode(self._window):
            self._window = self._window[1:]
        self._settled = len(self._window)  # tokens up to the last whole character
        self._given = len(decode(self._window))

    def add(self, token: int | None, last: bool) -> str:
        self._window += [] if token is None else [token]
        text = self._decode(self._window)
        whole = text if last else text.rstrip(_INCOMPLETE)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if new and whole == text:
            self._window = self._window[self._settled :]
            self._settled, self._given = len(self._window), len(self._decode(self._window))
        return new


class Sequence:
    def __init__(
        self, prompt: Prompt, sampling: Sampling, index: int, deliver: Deliver, text: Detokenizer, eos: Collection[int]
    ) -> None:
        self.prompt, self.sampling, self.deliver = prompt, sampling, deliver
        self.ids = list(prompt.ids)
        self.made: Counter[int] = Counter()
        self.enders = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos)}
        self.allowed: Any = None  # the sampler's mask, kept on the device
        self.cached = 0  # tokens whose keys and values are in the cache
        self.slot = -1
        self.done = False  # finished, failed or cancelled
        self._index, self._detokenizer, self._held = index, text, ""
        # Its own generator, so that a seed gives the same text whatever else is in the batch.
        self._random = Random(None if sampling.seed is None else f"{sampling.seed} {index}")
        self.luck = self._random.random()

    @property
    def length(self) -> int:
        """Of the output so far."""
        return len(self.ids) - len(self.prompt.ids)

    def accept(self, token: int, logprob: Logprob | None) -> None:
        self.ids.append(token)
        self.made[token] += 1
        self.luck = self._random.random()
        reason = "stop" if token in self.enders else "length" if self.length == self.sampling.max_tokens else None
        text = self._detokenizer.add(None if token in self.enders else token, last=reason is not None)
        logprob = logprob and replace(logprob, characters=len(text))
        if self.sampling.stop:
            text, reason = self._apply_stops(text, reason)
        self.done = self.done or reason is not None
        self.deliver(Output(self._index, token, text, logprob, reason))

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
