"""Markers that only one request was told. In the reply to any other, one shows that the server mixes requests up."""

import re
from random import Random

_MARKER = re.compile(r"(?=(\d{10}))")


class Markers:
    """They are so sparse that a model which copies its own wrongly does not hit upon another's."""

    def __init__(self, random: Random) -> None:
        self._random, self._issued = random, set[str]()

    def request(self) -> str:
        """A sentence with a new marker, which even a small model obeys."""
        while (marker := str(self._random.randrange(10**9, 10**10))) in self._issued:
            pass
        self._issued.add(marker)
        return f"Rewrite this sentence: The code is {marker}."

    def found_in(self, text: str) -> set[str]:
        return {marker for marker in _MARKER.findall(text) if marker in self._issued}
