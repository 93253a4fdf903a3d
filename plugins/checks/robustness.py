"""The checks that strain a server: with long prompts, bad requests, and concurrent ones that are abandoned."""

import re
from dataclasses import replace

from evalkit.plugin import Check, Endpoint, Finding, Message, Observed, Turn, option

from .replies import failed, passed, quoted, rate_limited, skipped, trouble

_SMALL, _LARGER = 20, 120  # words, which together give the server's tokens per word
_LEAST_READ = 0.95  # the fraction of a long prompt's expected tokens that must be counted, as random words vary
_LEAST_PER_WORD = 0.2  # tokens; usage that rises by less does not follow the prompt
_USUAL_LONG = 2048  # words to try if the server neither lists its context nor names it in a refusal

_REQUESTS, _CONCURRENCY, _CAP = 24, 8, 24
_SHARED_WORDS = 64  # several blocks of a prefix cache


class Context(Check):
    """A long prompt is read whole, and one that is too long is refused, not cut."""

    order = 60

    context_tokens: int = option(12_000, "The longest prompt that the check `context` sends.", minimum=256)

    def run(self, server: Endpoint) -> Finding:
        small, larger = _asked(server, _SMALL), _asked(server, _LARGER)
        if finding := trouble(small, larger):
            return finding
        tokens_per_word = (larger.usage.get("prompt", 0) - small.usage.get("prompt", 0)) / (_LARGER - _SMALL)
        limit = server.context_length
        words = min(limit + 64, self.context_tokens) if limit else self.context_tokens
        longest = _asked(server, words)
        if longest.error is None:
            return _judged(longest, words, small, tokens_per_word, limit)
        if finding := rate_limited(longest):
            return finding
        if not longest.refused:
            return failed(f"A prompt of {words:,} words got no clean refusal: {longest.error[:200]}")
        # A refusal usually names the limit.
        named = [int(number) for number in re.findall(r"\d{3,}", longest.error) if 256 <= int(number) < words]
        limit = limit or max((number for number in named if number not in (400, 413, 422)), default=None)
        room = (0.9 * limit - small.usage.get("prompt", 0)) / max(1, tokens_per_word) if limit else _USUAL_LONG
        fitting = min(int(room), words)
        while fitting > _LARGER and (long := _asked(server, fitting)).refused:
            fitting //= 2
        if server.context_length and fitting * max(1, tokens_per_word) < min(server.context_length, words) / 4:
            return failed(f"It lists a context of {server.context_length:,} tokens, and refuses {2 * fitting:,} words.")
        if fitting <= _LARGER:
            return passed(f"It refuses {words:,} words, and any prompt much over {_LARGER}.")
        finding = trouble(long) or _judged(long, fitting, small, tokens_per_word, limit)
        if finding.result != "pass":
            return finding
        return passed(f"It read all {long.usage['prompt']:,} tokens of a long prompt, and refused {words:,} words.")


def _asked(server: Endpoint, words: int) -> Observed:
    return server.ask(Turn(server.words(words), 1), stream=False)


def _judged(reply: Observed, words: int, small: Observed, tokens_per_word: float, limit: int | None) -> Finding:
    """Judge a long prompt's usage by the server's count of a short one, so that usage which is merely scaled passes."""
    counted = reply.usage.get("prompt", 0)
    least = _LEAST_READ * min(tokens_per_word, 0.9 * tokens_per_word + 0.1) * (words - _SMALL)
    if tokens_per_word >= _LEAST_PER_WORD and counted - small.usage["prompt"] < least:
        return failed(
            f"Of a prompt of {words:,} words it read only {counted:,} tokens, and gave no error. "
            "Raise its context, as by num_ctx in Ollama, or have it refuse."
        )
    if limit and words > limit:  # only this catches a server that cuts a prompt, but still counts all of it
        return failed(f"It lists a context of {limit:,} tokens, and took {words:,} words without an error.")
    if tokens_per_word < _LEAST_PER_WORD:
        return skipped("Its usage does not follow the prompt's length, so it cannot show what was read.")
    return passed(f"It read all {counted:,} tokens that were sent. To reach its limit, raise --context-tokens.")


class Errors(Check):
    """A bad request gets a 4xx, and the server stays up."""

    order = 70

    def run(self, server: Endpoint) -> Finding:
        replies = {
            "without messages": server.ask(Turn("Hello", 1, fields={"messages": None}), stream=False),
            "whose messages are a number": server.ask(Turn("Hello", 1, fields={"messages": 7}), stream=False),
            "whose message is a number": server.ask(Turn("Hello", 1, fields={"messages": [7]}), stream=False),
        }
        # No client library sends this, so it need only be turned away. llama.cpp does so with a 500.
        garbled = server.send_bytes(b'{"messages": [')
        after = server.ask(Turn("Hello", 1), stream=False)
        if after.error is not None and not rate_limited(after):
            return failed(f"After some bad requests, a good one failed: {after.error[:200]}")
        for what, reply in replies.items():
            if not (reply.refused or rate_limited(reply)):
                return failed(f"A request {what} got {_status(reply)}, not a 4xx.")
        if (garbled.http_status or 0) < 400:
            return failed(f"A request that is not JSON got {_status(garbled)}.")
        if finding := rate_limited(*replies.values(), garbled, after):
            return finding
        statuses = ", ".join(str(reply.http_status) for reply in replies.values())
        return passed(f"Bad requests got {statuses}, broken JSON {garbled.http_status}, and a good one its reply.")


def _status(reply: Observed) -> str:
    return f"the status {reply.http_status}" if reply.http_status else "no reply"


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
                return failed(
                    f"A request marked {min(sent)} got another's marker, {min(foreign)}: {quoted(reply.said, 80)}."
                )
            repeated += bool(said)
        stayed = [reply for turn, reply in zip(turns, replies, strict=True) if turn.abandon_after is None]
        if len(errors := [reply.error for reply in stayed if reply.error]) > len(stayed) / 2:
            return skipped(f"{len(errors)} of {len(stayed)} requests failed under load: {errors[0][:200]}")
        if not repeated:
            return skipped("No reply repeats any marker, so a mix-up would not show.")
        load = f"{sum(bool(reply.said) for reply in replies)} replies at concurrency {_CONCURRENCY}"
        return passed(f"Of {load}, {repeated} repeat their own marker, and none another's.")
