"""The check of characters that take several tokens."""

import json
import re
from contextlib import suppress

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import in_all_ways, in_ascii, quoted, trouble
from .structure import following

_RARE = "🦩龘🧭ꙮ"  # few vocabularies have a token for any of them
_PHRASE = "a 🦩 b 龘 c 🧭 d ꙮ e"
_REPEAT = f"Repeat this exactly, and write nothing else: {_PHRASE}"
_CAP = 48


class Unicode(Check):
    """Characters survive being split over tokens."""

    order = 7

    def run(self, server: Endpoint) -> Finding:
        # A weak model cannot repeat them, but a schema can make it.
        finding = Finding("skipped", "The model wrote no character of several tokens.")
        for turn in (Turn(_REPEAT, _CAP), Turn(_REPEAT, _CAP, fields=following({"type": "string", "enum": [_PHRASE]}))):
            whole, streamed = server.ask(turn, stream=False), server.ask(turn)
            if problem := trouble(whole, streamed):
                return finding if turn.fields else problem
            if damage := _damage(whole, streamed) or (_not_as_forced(whole.text) if turn.fields else None):
                return Finding("fail", damage)
            intact = [letter for letter in _RARE if letter in whole.said and letter in streamed.said]
            if intact and "\ufffd" not in whole.said.rstrip("\ufffd"):
                finding = Finding("pass", f"{' '.join(intact)} came through whole, {in_all_ways(server)}.")
            if len(intact) == len(_RARE):
                break
        return finding


def _not_as_forced(text: str) -> str | None:
    """Describe how a reply differs from the forced phrase. Its quotes show that the model had no say in it."""
    with suppress(ValueError):
        if isinstance(said := json.loads(text), str) and said != _PHRASE and in_ascii(said) == in_ascii(_PHRASE):
            return f"A schema allows only {quoted(_PHRASE)}, and the reply is {quoted(said)}."
    return None


def _damage(whole: Observed, streamed: Observed) -> str | None:
    """Describe the characters that the server broke, and not the model by writing bad bytes, or the cap by a cut."""
    one, other = (reply.said.strip().rstrip("\ufffd") for reply in (whole, streamed))
    if one != other and in_ascii(one.replace("?", "")) == in_ascii(other.replace("?", "")):
        lost = [letter for letter in set(one + other) if not letter.isascii() and (letter in one) != (letter in other)]
        valid = [{letter for letter in text if not letter.isascii()} - {"\ufffd"} for text in (one, other)]
        if lost and (valid[0] <= valid[1] or valid[1] <= valid[0]):
            return f"The whole reply is {quoted(one)}, and the stream {quoted(other)}."
    for text in (one, other):
        if re.search(r"a \ufffd+ b \ufffd+ c \ufffd+ d", text):
            return f"Every such character is broken, as in {quoted(text)}."
        with suppress(UnicodeError):
            if any(letter in text.encode("latin-1").decode() for letter in _RARE):
                return f"UTF-8 has been read as Latin-1, as in {quoted(text)}."
    return None
