"""Random words, of an exact length in tokens."""

from collections.abc import Iterator

from evalkit.plugin import Context, Dataset, Turn, option


class RandomText(Dataset):
    """Random words, exactly as many tokens as asked."""

    synthetic = True

    prefix_length: int = option(0, "Tokens that open every prompt, on top of its length.", minimum=0, maximum=10**7)

    def load(self, context: Context) -> Iterator[Turn]:
        shortest, longest = context.length_range()
        prefix = context.words(self.prefix_length)
        while True:
            tokens = self.prefix_length + context.shape_random.randint(shortest, longest)
            yield Turn(context.prompt_of_length(tokens, prefix), tokens=tokens, shared_tokens=self.prefix_length)
