"""Makes random text of an exact length in tokens."""

from collections.abc import Iterator
from functools import cached_property
from itertools import cycle
from random import Random
from string import ascii_lowercase

from ..errors import EvalkitError
from ..plugin import Turn
from .token_counter import TokenCounter

_MAX_KEYS = 2**15  # shared prefixes that are remembered, each with its own first word
_DRAWN = 3  # words that make a text unlike any other, where no model reads it


class TextMaker:
    """Draws random words from those that cost one token each."""

    def __init__(self, counter: TokenCounter, random: Random) -> None:
        self._counter, self._random = counter, random
        self._keyed: dict[str, tuple[str, int]] = {}  # each key's first word and seed

    @cached_property
    def _remembered(self) -> list[tuple[str, int]]:
        return list(self._keyed.values())

    @cached_property
    def _first_words(self) -> Iterator[str]:
        """First words, in rotation, so that prompts sent close together do not share even a one-token prefix."""
        pool, tokenizer = self._counter.pool, self._counter.tokenizer
        shuffled = self._random.sample(pool, len(pool))
        single = (w for w in shuffled if tokenizer is None or (tokenizer.has(w) and len(tokenizer.encode(w)) == 1))
        yield from cycle(single)
        yield from cycle(shuffled)

    def words(self, count: int, key: str | None = None) -> str:
        """Return this many words. The same `key` always gives the same ones."""
        if count <= 0:
            return ""
        pool, random = self._counter.pool, self._random
        if key is None:
            first = next(self._first_words) if pool else ""
        elif key in self._keyed or len(self._keyed) < _MAX_KEYS:
            if key not in self._keyed:
                self._keyed[key] = next(self._first_words) if pool else "", random.getrandbits(64)
            first, random = self._keyed[key][0], Random(self._keyed[key][1])
        else:  # a long trace has too many keys to remember, so these follow from the key alone
            random = Random(f"{self._remembered[0][1]} {key}")
            first = random.choice(self._remembered)[0]
        if not pool:  # a vocabulary of letters or bytes
            return "".join(random.choices(ascii_lowercase, k=count))
        if not (self._counter.is_sent or self._counter.tokenizer):  # drawing each word would take most of the time
            return " ".join([first, *random.choices(pool, k=min(count - 1, _DRAWN))]) + " the" * (count - 1 - _DRAWN)
        return " ".join([first, *random.choices(pool, k=count - 1)])

    def prompt(self, tokens: int, prefix: str = "") -> str:
        """Return a text that begins with `prefix`, and that the server will count as exactly this many tokens."""
        counter = self._counter
        taken = len(counter.tokenizer.encode(prefix)) if counter.tokenizer and prefix else len(prefix.split())
        overhead = counter.overhead or 0
        if prefix and tokens - taken == overhead and counter.count(Turn(prefix)) in (None, tokens):
            return prefix
        if counter.tokenizer is None and tokens - taken <= overhead:
            overhead = 0  # it was only an estimate; the run will warn if the server counts otherwise
        elif tokens - taken <= overhead:
            tokens += counter.correction  # the server's template alone is longer, and the run will warn of that
        wanted = tokens - taken - overhead
        for _ in range(40):
            words = self.words(max(1, wanted))
            text = f"{prefix} {words}" if prefix and counter.pool else prefix + words
            got = counter.count(Turn(text))
            if got is None or got == tokens:
                return text
            wanted += tokens - got
        raise EvalkitError(
            f"Cannot generate exactly {tokens} tokens with this tokenizer. Try another length, or prompts from a file."
        )
