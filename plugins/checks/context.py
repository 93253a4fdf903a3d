"""The check of long prompts."""

import re

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn, option

from .replies import rate_limited, trouble

_SMALL, _LARGER = 20, 120  # words, which together give the server's tokens per word
_LEAST_READ = 0.95
_USUAL_LONG = 2048
_FIX = "Raise its context, as by num_ctx in Ollama, or have it refuse."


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
            return Finding("fail", f"A prompt of {words:,} words got no clean refusal: {longest.error[:200]}")
        # A refusal usually names the limit.
        named = [int(number) for number in re.findall(r"\d{3,}", longest.error) if 256 <= int(number) < words]
        limit = limit or max((number for number in named if number not in (400, 413, 422)), default=None)
        fitting = min(
            int((0.9 * limit - small.usage.get("prompt", 0)) / max(1, tokens_per_word)) if limit else _USUAL_LONG, words
        )
        while fitting > _LARGER and (long := _asked(server, fitting)).refused:
            fitting //= 2
        if server.context_length and fitting * max(1, tokens_per_word) < min(server.context_length, words) / 4:
            return Finding(
                "fail", f"It lists a context of {server.context_length:,} tokens, and refuses {2 * fitting:,} words."
            )
        if fitting <= _LARGER:
            return Finding("pass", f"It refuses {words:,} words, and any prompt much over {_LARGER}.")
        finding = trouble(long) or _judged(long, fitting, small, tokens_per_word, limit)
        if finding.result != "pass":
            return finding
        return Finding(
            "pass", f"It read all {long.usage['prompt']:,} tokens of a long prompt, and refused {words:,} words."
        )


def _asked(server: Endpoint, words: int) -> Observed:
    return server.ask(Turn(server.words(words), 1), stream=False)


def _judged(reply: Observed, words: int, small: Observed, tokens_per_word: float, limit: int | None) -> Finding:
    """Judge a long prompt's usage by the server's count of a short one, so that usage which is merely scaled passes."""
    counted = reply.usage.get("prompt", 0)
    if tokens_per_word >= 0.2 and counted - small.usage["prompt"] < _LEAST_READ * min(
        tokens_per_word, 0.9 * tokens_per_word + 0.1
    ) * (words - _SMALL):
        return Finding(
            "fail", f"Of a prompt of {words:,} words it read only {counted:,} tokens, and gave no error. {_FIX}"
        )
    if limit and words > limit:
        return Finding("fail", f"It lists a context of {limit:,} tokens, and took {words:,} words without an error.")
    if tokens_per_word < 0.2:
        return Finding("skipped", "Its usage does not follow the prompt's length, so it cannot show what was read.")
    return Finding(
        "pass",
        f"It read all {counted:,} tokens that were sent. To reach its limit, raise --context-tokens.",
    )
