"""A few prompts of very different lengths."""

from collections.abc import Iterator
from typing import ClassVar

from evalkit.plugin import Context, Dataset, Turn


class SpeedBenchmark(Dataset):
    """Two completions each of 1, 6144, 14336 and 30720 tokens, with metrics for each length."""

    synthetic = True
    lengths: ClassVar[tuple[int, ...]] = (1, 6144, 14336, 30720)
    defaults = {"apply_chat_template": False, "number": 2 * len(lengths), "output_tokens": 2048}

    def load(self, context: Context) -> Iterator[Turn]:
        while True:  # fresh words each time: one repeated character would measure the prefix cache
            for length in sorted(2 * self.lengths):
                tokens = max(length, context.template_tokens + 1)
                yield Turn(context.prompt_of_length(tokens), tokens=tokens, label=f"{length} in")


class SpeedBenchmarkLong(SpeedBenchmark):
    """The same, of 63488 and 129024 tokens."""

    lengths = (63488, 129024)
    defaults = {**SpeedBenchmark.defaults, "number": 2 * len(lengths)}
