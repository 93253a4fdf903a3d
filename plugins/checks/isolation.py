"""The check that requests do not get each other's replies."""

from dataclasses import replace

from evalkit.plugin import Check, Endpoint, Finding, Message, Turn

from .replies import quoted, trouble

_REQUESTS, _CONCURRENCY, _CAP = 24, 8, 24
_SHARED_WORDS = 64  # several blocks of a prefix cache


class Isolation(Check):
    """Under load, with shared prefixes and abandoned requests, no reply holds another request's marker."""

    order = 80

    def run(self, server: Endpoint) -> Finding:
        markers = server.markers()
        shared = Message("system", f"Ignore these words: {server.words(_SHARED_WORDS)}")
        first, *others = (Turn([shared, Message("user", markers.request())], _CAP) for _ in range(_REQUESTS + 1))
        if finding := trouble(alone := server.ask(first)):
            return finding
        # Every fourth leaves, at times spread over a reply's length.
        turns = [
            replace(turn, abandon_after=alone.seconds * (place + 1) / _REQUESTS) if place % 4 == 1 else turn
            for place, turn in enumerate(others)
        ]
        replies, repeated = server.ask_together(turns, _CONCURRENCY), 0
        for turn, reply in zip(turns, replies, strict=True):
            sent, said = markers.found_in(turn.messages[-1].text), markers.found_in(reply.said)
            if foreign := said - sent:
                return Finding(
                    "fail",
                    f"A request marked {min(sent)} got another's marker, {min(foreign)}: {quoted(reply.said, 80)}.",
                )
            repeated += bool(said)
        stayed = [reply for turn, reply in zip(turns, replies, strict=True) if turn.abandon_after is None]
        if len(failed := [reply.error for reply in stayed if reply.error]) > len(stayed) / 2:
            return Finding("skipped", f"{len(failed)} of {len(stayed)} requests failed under load: {failed[0][:200]}")
        if not repeated:
            return Finding("skipped", "No reply repeats any marker, so a mix-up would not show.")
        load = f"{sum(bool(reply.said) for reply in replies)} replies at concurrency {_CONCURRENCY}"
        return Finding("pass", f"Of {load}, {repeated} repeat their own marker, and none another's.")
