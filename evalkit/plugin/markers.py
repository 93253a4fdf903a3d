"""Unique codes for prompts. One that appears in another request's reply shows that the server leaks between them."""

import re
from random import Random

_MARKER = re.compile(r"(?=(\d{10}))")


class Markers:
    """Issues random ten-digit codes, so that a model that miscopies its own is very unlikely to produce another."""

    def __init__(self, random: Random) -> None:
        self._random, self._issued = random, set[str]()

    def request(self) -> str:
        """Return a prompt that asks the model to repeat a new code. Even a small model follows it."""
        while (marker := str(self._random.randrange(10**9, 10**10))) in self._issued:
            pass
        self._issued.add(marker)
        return f"Rewrite this sentence: The code is {marker}."

    def found_in(self, text: str) -> set[str]:
        """Return the issued codes that appear in the text."""
        return {marker for marker in _MARKER.findall(text) if marker in self._issued}
