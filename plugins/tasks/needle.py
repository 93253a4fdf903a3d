"""A fact hidden in a long text."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, product
from random import Random
from typing import Any

from evalkit.plugin import Answer, Context, EvalkitError, Sample, Score, Task, Tokenizer, option

# No digits, so that the only number in a text is the one that is sought.
_WHO = ("The farmer", "A teacher", "Our neighbour", "The captain", "A child", "The doctor", "A visitor", "The baker")
_DID = ("walked to", "looked at", "painted", "waited near", "wrote about", "came back from", "talked about", "passed")
_WHAT = ("the river", "the old bridge", "the market", "a small house", "the garden", "the school", "the hill", "a boat")
_WHEN = ("in the morning", "after the rain", "before dinner", "last summer", "at night", "on the way home", "in spring")
_PADDINGS = (" so", ".")  # one of them costs one token each time, whether a vocabulary has words or letters
_TRIES = 20

_COLOURS = ("amber", "crimson", "golden", "grey", "ivory", "olive", "silver", "violet")
_THINGS = ("anchor", "cabinet", "gate", "lantern", "locker", "safe", "telescope", "vault")
_MOST_TOKENS = 100_000_000  # in all prompts together, which are held in memory
_NUMBER = re.compile(r"\d{3},\d{3}(?!\d)|\d+")


class Haystack:
    """Writes plain prose of an exact length in tokens, with one given sentence at a given depth."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._cost = cache(lambda sentence: self.count(f"It ends. {sentence}") - self.count("It ends."))
        self._padding = min(_PADDINGS, key=lambda unit: abs(self.count("It" + unit * 9) - self.count("It" + unit) - 8))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text) if self._tokenizer else text.split())

    def around(self, fact: str, depth: float, ending: str, tokens: int, random: Random) -> str:
        """Return a text that has `tokens` together with `ending`."""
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


class Needle(Task):
    """A fact in generated text of exact lengths: whether it is found, by length and depth."""

    template = "{context}\n\n{question}"
    has_data = True

    input_tokens: tuple[int, ...] = option(
        (1024, 2048, 4096, 8192), "The prompts' lengths, as the server counts them.", metavar="N", minimum=1
    )
    depths: tuple[int, ...] = option(
        (0, 25, 50, 75, 100), "Where the fact stands, from the start.", metavar="PERCENT", minimum=0, maximum=100
    )
    trials: int = option(3, "Different facts at each length and depth.", metavar="N", minimum=1, maximum=10_000)

    def __post_init__(self) -> None:
        if sum(self.input_tokens) * len(self.depths) * self.trials > _MOST_TOKENS:
            raise EvalkitError(
                f"The prompts would have over {_MOST_TOKENS:,} tokens. Lower --input-tokens, --depths or --trials."
            )

    def load(self, context: Context) -> Iterator[Sample]:
        if context.tokenizer is None:
            context.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        seed, haystack = context.shape_random.getrandbits(64), Haystack(context.tokenizer)
        lengths, depths = sorted(set(self.input_tokens)), sorted(set(self.depths))
        for tokens, depth, trial in product(lengths, depths, range(self.trials)):
            key = f"{seed} {tokens} {depth} {trial}"
            random = Random(key)
            thing, code = f"{random.choice(_COLOURS)} {random.choice(_THINGS)}", str(random.randrange(100_000, 10**6))
            fact = f"The secret code of the {thing} is {code}."
            question = f"What is the secret code of the {thing}? Answer with the number."
            ending, room = f"\n\n{question}", tokens - context.template_tokens
            if room < (least := haystack.count(fact + ending)):
                raise EvalkitError(
                    f"--input-tokens {tokens} is too short: the fact, the question and the chat template take "
                    f"{least + context.template_tokens}."
                )
            text = haystack.around(fact, depth / 100, ending, room, random)
            subset = f"{tokens} tokens @ depth {depth}%"
            yield Sample(question, code, subset, {"context": text}, tokens=tokens, key=key)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        numbers = {number.replace(",", "") for number in _NUMBER.findall(answer.text)}
        if reference in numbers:
            return Score(reference, 1)
        return Score(answer.text or None, 0, explanation="the code is not in it")
