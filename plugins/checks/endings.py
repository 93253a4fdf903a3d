"""The checks of how a reply ends: by its cap, by a stop string, and with what reason."""

import re

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import BRIEF, failed, in_ascii, passed, quoted, size_of, skipped, story, trouble, ways, words_in

# Output caps: one that cuts the story, one that shows how it goes on, and one that a one-word answer stays far below.
_SHORT, _LONG, _AMPLE = 5, 32, 96


def _both_ways(server: Endpoint, turn: Turn) -> dict[str, Observed]:
    """Return a reply for each way in which the server answers."""
    return {way: server.ask(turn, stream=stream) for way, stream in reversed(ways(server).items())}


class FinishReason(Check):
    """It is `length` where the cap cut a reply off, and not otherwise."""

    order = 3

    def run(self, server: Endpoint) -> Finding:
        longer = server.ask(story(_LONG), stream=False)
        capped, brief = _both_ways(server, story(_SHORT)), _both_ways(server, Turn(BRIEF, _AMPLE))
        if finding := trouble(longer, *capped.values(), *brief.values()):
            return finding
        shown = {}
        for way, reply in (*capped.items(), *brief.items()):
            if not reply.finish_reason:
                return failed(f"A reply that was {way} has no finish reason.")
        for way, reply in capped.items():
            if len(reply.said) < len(longer.said) / 2:
                shown["length at max_tokens"] = True
                if reply.finish_reason != "length":
                    return failed(f"A reply that max_tokens cut off ({way}) has {quoted(reply.finish_reason or '')}.")
        for way, reply in brief.items():
            if reply.text and max(size_of(reply), reply.usage.get("completion", 0)) < _AMPLE / 2:
                shown[f"{reply.finish_reason} at a reply's own end"] = True
                if reply.finish_reason == "length":
                    return failed(f'{quoted(reply.text)} ended far below max_tokens ({way}), and has "length".')
        if not shown:
            return skipped("There is always a finish reason, but no reply showed what ended it.")
        return passed(f"It is {' and '.join(shown)}.")


class MaxTokens(Check):
    """A reply ends at its cap."""

    order = 4

    def run(self, server: Endpoint) -> Finding:
        longer, capped = server.ask(story(_LONG), stream=False), _both_ways(server, story(_SHORT))
        if finding := trouble(longer, *capped.values()):
            return finding
        for way, reply in capped.items():
            # Usage alone may be wrong, and a gateway may split a token over events, so those two must agree.
            least = max(words_in(reply), min(len(reply.pieces), reply.usage.get("completion", 0)))
            if least > _SHORT or len(reply.said) > 20 * _SHORT:
                return failed(f"With max_tokens of {_SHORT}, a reply ({way}) is {quoted(reply.said, 80)}.")
        if not all(len(reply.said) < len(longer.said) for reply in capped.values()):
            return skipped("The model's reply was no longer with more max_tokens, so nothing had to be cut.")
        return passed(f"max_tokens of {_SHORT} cut the reply to {quoted(reply.said)}.")


class Stop(Check):
    """A reply ends before a stop string, also one of several tokens."""

    order = 5

    def run(self, server: Endpoint) -> Finding:
        plain = server.ask(story(_LONG), stream=False)
        if finding := trouble(plain):
            return finding
        # The second is for a server whose replies vary: nearly any text has it.
        for stop in filter(None, [_later_words(plain.text), "e" if "e" in plain.text[1:] else None]):
            replies = _both_ways(server, story(_LONG, {"stop": [stop]}))
            if finding := trouble(*replies.values()):
                return finding
            before = in_ascii(plain.text.partition(stop)[0])
            with_stop = in_ascii(f"{before} {stop}").replace(" ", "")
            for way, reply in replies.items():
                text = in_ascii(reply.text)
                leaked = len(text) > len(before) and with_stop.startswith(text.replace(" ", ""))
                if stop in reply.text or (leaked and reply.finish_reason != "length"):
                    return failed(f"With the stop {quoted(stop)}, a reply ({way}) is {quoted(reply.text, 120)}.")
            if stop == "e":
                return passed("A stop of one letter ended the reply. Replies vary too much to try a longer one.")
            if short := _ends_too_soon(server, plain, before, replies):
                return failed(f"With the stop {quoted(stop)}, the reply ends already after {quoted(short.text)}.")
            if all(in_ascii(reply.text) == before for reply in replies.values()):
                return passed(f"The stop {quoted(stop)} ended the reply after {quoted(reply.text[-30:])}.")
        return skipped(f"The reply, {quoted(plain.text)}, has nothing to stop at.")


def _ends_too_soon(server: Endpoint, plain: Observed, before: str, replies: dict[str, Observed]) -> Observed | None:
    """Return a reply that lost over half of what comes before the stop, on a server whose replies do not vary."""
    for reply in replies.values():
        if before.startswith(text := in_ascii(reply.text)) and len(text) < len(before) / 2:
            return reply if server.ask(story(_LONG), stream=False).text == plain.text else None
    return None


def _later_words(text: str) -> str | None:
    """Return two words that first occur together some way into the text."""
    pairs = re.finditer(r"(?= ([A-Za-z0-9]+ [A-Za-z0-9]+))", text[: 3 * len(text) // 4])
    return next((pair[1] for pair in pairs if text.find(pair[1]) == pair.start(1) >= 10), None)
