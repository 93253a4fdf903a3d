"""Plain prose of an exact length in tokens, with one given sentence at a given depth."""

from bisect import bisect_left
from functools import cache
from itertools import accumulate
from random import Random

from evalkit.plugin import EvalkitError, Tokenizer

# No digits, so that the only number in a text is the one that is sought.
_WHO = ("The farmer", "A teacher", "Our neighbour", "The captain", "A child", "The doctor", "A visitor", "The baker")
_DID = ("walked to", "looked at", "painted", "waited near", "wrote about", "came back from", "talked about", "passed")
_WHAT = ("the river", "the old bridge", "the market", "a small house", "the garden", "the school", "the hill", "a boat")
_WHEN = ("in the morning", "after the rain", "before dinner", "last summer", "at night", "on the way home", "in spring")
_PADDINGS = (" so", ".")  # one of them costs one token each time, whether a vocabulary has words or letters
_TRIES = 20


class Haystack:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._cost = cache(lambda sentence: self.count(f"It ends. {sentence}") - self.count("It ends."))
        self._padding = min(_PADDINGS, key=lambda unit: abs(self.count("It" + unit * 9) - self.count("It" + unit) - 8))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text) if self._tokenizer else text.split())

    def around(self, fact: str, depth: float, ending: str, tokens: int, random: Random) -> str:
        """A text that has `tokens` together with `ending`."""
        sentences, room = list[str](), tokens - self.count(fact + ending)
        while True:
            sentence = " ".join(random.choice(words) for words in (_WHO, _DID, _WHAT, _WHEN)) + "."
            if self._cost(sentence) > room:
                break
            sentences.append(sentence)
            room -= self._cost(sentence)
        for _ in range(_TRIES):
            while room < 0 and sentences:
                room += self._cost(sentences.pop())
            text = self._joined(sentences, fact, depth) + self._padding * room
            if not (lacking := tokens - self.count(text + ending)):
                return text
            room += lacking
        raise EvalkitError(f"This tokenizer gave no text of exactly {tokens} tokens. Try another --input-tokens.")

    def _joined(self, sentences: list[str], fact: str, depth: float) -> str:
        starts = [0, *accumulate(map(self._cost, sentences))]
        place = bisect_left(starts, depth * starts[-1])
        return " ".join([*sentences[:place], fact, *sentences[place:]])
