"""From tokens to text, as they arrive."""

from collections.abc import Callable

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
