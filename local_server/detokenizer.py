"""From tokens to text, as they arrive."""

from collections.abc import Callable, Collection

_CONTEXT_TOKENS = 6
_LONGEST_WINDOW = 5  # cutting it costs a second decoding, so that is not done for every token
_INCOMPLETE = "\ufffd"
Decode = Callable[[list[int]], str]


class Detokenizer:
    """Decodes each token after the one before it, since spacing depends on that, and never splits a character."""

    def __init__(self, decode: Decode, before: list[int], hidden: Collection[int] = ()) -> None:
        """`before` is the prompt, and `hidden` has the tokens that give no text."""
        self._decode, self._hidden = decode, hidden
        self._window = [token for token in before[-_CONTEXT_TOKENS:] if token not in hidden]
        while self._window and _INCOMPLETE in decode(self._window):
            self._window = self._window[1:]
        self._settled = len(self._window)  # tokens up to the last whole character
        self._given = len(decode(self._window))

    def add(self, token: int | None, last: bool) -> str:
        """Return the text that a token completes. The last also gives what was held back."""
        if token is not None and token not in self._hidden:
            self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) and not last:
            whole = text.rstrip(_INCOMPLETE)
            new, self._given = whole[self._given :], max(self._given, len(whole))
        elif new := text[self._given :]:
            if len(self._window) >= _LONGEST_WINDOW:
                self._window = self._window[self._settled :]
                text = self._decode(self._window)
            self._settled, self._given = len(self._window), len(text)
        return new
