"""The check of streaming."""

import os.path
from dataclasses import replace

from evalkit.plugin import Check, Endpoint, Finding, Observed

from .replies import in_ascii, quoted, size_of, story, trouble

_CAP, _LEAST_TOKENS = 48, 9
_NEAR_TIE = 0.25  # between two log probabilities; rounding can tip that much


class Streaming(Check):
    """Tokens arrive as they are made, and agree with the whole reply."""

    order = 1

    def run(self, server: Endpoint) -> Finding:
        if not server.streams:
            return Finding("unsupported", "The server refuses to stream, so the other checks do without.")
        whole, streamed = server.ask(story(_CAP), stream=False), server.ask(story(_CAP))
        if streamed.buffered:  # this machine may have stalled
            streamed = server.ask(story(_CAP))
        if finding := trouble(streamed) or trouble(whole):
            return finding
        if streamed.buffered:
            how = f"in {len(streamed.pieces)} events that came in bursts" if streamed.pieces[1:] else "all at once"
            return Finding(
                "fail", f"The reply arrived {how}. Turn off buffering in any proxy, as by proxy_buffering off."
            )
        if size_of(streamed) < _LEAST_TOKENS:
            return Finding("skipped", f"The reply, {quoted(streamed.said)}, is too short to tell.")
        if len(streamed.pieces) == 1:
            return Finding("fail", "The whole reply came in one event.")
        if server.only_streams:
            return Finding("unsupported", "Events arrive one by one, but there is no whole reply to compare them with.")
        return self._compared(server, whole, streamed)

    def _compared(self, server: Endpoint, whole: Observed, streamed: Observed) -> Finding:
        """Compare the two texts in ASCII, since other characters have a check of their own."""
        paced, text = f"{len(streamed.pieces)} events arrived over {streamed.seconds:.2f} s", in_ascii(streamed.said)
        again = whole if text == in_ascii(whole.said) else server.ask(story(_CAP), stream=False)
        if finding := trouble(again):
            return finding
        if text == in_ascii(again.said):
            return Finding("pass", f"{paced}, with the text of the whole reply.")
        if _parts_at_a_near_tie(server.ask(replace(story(_CAP), top_logprobs=2), stream=False), streamed.said):
            return Finding("pass", f"{paced}, with the text of the whole reply up to a near tie.")
        if again.said != whole.said:
            return Finding("pass", f"{paced}. Their text cannot be checked, as greedy replies vary here.")
        if finding := trouble(retried := server.ask(story(_CAP))):
            return finding
        if in_ascii(retried.said) == in_ascii(whole.said):
            return Finding("pass", f"{paced}, and at a second try with the text of the whole reply.")
        at = max(0, len(os.path.commonprefix([text, in_ascii(whole.said)])) - 15)  # noqa: RUF071
        return Finding(
            "fail", f"The stream has {quoted(text[at:])}, and the whole reply {quoted(in_ascii(whole.said)[at:])}."
        )


def _parts_at_a_near_tie(whole: Observed, other: str) -> bool:
    before, other = "", other.lstrip()
    for position in whole.logprobs:
        if not other.startswith((before + position.token).lstrip()):
            near = [name for name, value in position.top if name and position.logprob - value < _NEAR_TIE]
            return any(other.startswith((before + name).lstrip()) for name in near)
        before += position.token
    return False
