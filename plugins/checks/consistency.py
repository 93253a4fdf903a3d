"""The checks that replies agree: a stream with the whole reply, usage with the text, and one seed with itself."""

import os.path
from dataclasses import replace

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import BRIEF, STORY, failed, in_ascii, passed, quoted, size_of, skipped, story, trouble, words_in

_STREAM_CAP = 48
_LEAST_TOKENS = 9  # a shorter reply may come in one event from a server that does stream
_NEAR_TIE = 0.25  # between two log probabilities; rounding can tip that much

_USAGE_CAP = 24
_ADDED = 100  # words put after a prompt, by which its count must rise, to within 5%
_WORD = " the"  # one token in any vocabulary of words, and four in one of letters

_OPEN_ENDED = "Invent a strange animal, give it a name, and describe it."
_SEED_TRIES = 4  # a seed fails if no two of these in a row agree


class Streaming(Check):
    """Tokens arrive as they are made, and agree with the whole reply."""

    order = 1

    def run(self, server: Endpoint) -> Finding:
        if not server.streams:
            return Finding("unsupported", "The server refuses to stream, so the other checks do without.")
        whole, streamed = server.ask(story(_STREAM_CAP), stream=False), server.ask(story(_STREAM_CAP))
        if streamed.buffered:  # this machine may have stalled
            streamed = server.ask(story(_STREAM_CAP))
        if finding := trouble(streamed) or trouble(whole):
            return finding
        if streamed.buffered:
            how = f"in {len(streamed.pieces)} events that came in bursts" if streamed.pieces[1:] else "all at once"
            return failed(f"The reply arrived {how}. Turn off buffering in any proxy, as by proxy_buffering off.")
        if size_of(streamed) < _LEAST_TOKENS:
            return skipped(f"The reply, {quoted(streamed.said)}, is too short to tell.")
        if len(streamed.pieces) == 1:
            return failed("The whole reply came in one event.")
        if server.only_streams:
            return Finding("unsupported", "Events arrive one by one, but there is no whole reply to compare them with.")
        return self._compared(server, whole, streamed)

    def _compared(self, server: Endpoint, whole: Observed, streamed: Observed) -> Finding:
        """Compare the two texts in ASCII, since other characters have a check of their own."""
        paced, text = f"{len(streamed.pieces)} events arrived over {streamed.seconds:.2f} s", in_ascii(streamed.said)
        again = whole if text == in_ascii(whole.said) else server.ask(story(_STREAM_CAP), stream=False)
        if finding := trouble(again):
            return finding
        if text == in_ascii(again.said):
            return passed(f"{paced}, with the text of the whole reply.")
        if _parts_at_a_near_tie(server.ask(replace(story(_STREAM_CAP), top_logprobs=2), stream=False), streamed.said):
            return passed(f"{paced}, with the text of the whole reply up to a near tie.")
        if again.said != whole.said:
            return passed(f"{paced}. Their text cannot be checked, as greedy replies vary here.")
        if finding := trouble(retried := server.ask(story(_STREAM_CAP))):
            return finding
        if in_ascii(retried.said) == in_ascii(whole.said):
            return passed(f"{paced}, and at a second try with the text of the whole reply.")
        at = max(0, len(os.path.commonprefix([text, in_ascii(whole.said)])) - 15)  # noqa: RUF071
        return failed(f"The stream has {quoted(text[at:])}, and the whole reply {quoted(in_ascii(whole.said)[at:])}.")


def _parts_at_a_near_tie(whole: Observed, other: str) -> bool:
    before, other = "", other.lstrip()
    for position in whole.logprobs:
        if not other.startswith((before + position.token).lstrip()):
            near = [name for name, value in position.top if name and position.logprob - value < _NEAR_TIE]
            return any(other.startswith((before + name).lstrip()) for name in near)
        before += position.token
    return False


class Usage(Check):
    """The counts of tokens are there, and true."""

    order = 2

    def run(self, server: Endpoint) -> Finding:
        streamed, whole = server.ask(story(_USAGE_CAP)), server.ask(story(_USAGE_CAP), stream=False)
        longer = server.ask(Turn(STORY + _WORD * _ADDED, 1), stream=False)
        if finding := trouble(whole, longer, *[streamed] * server.only_streams):
            return finding
        replies = {} if server.only_streams else {"the whole reply": whole}
        if streamed.error is None:
            replies["the stream"] = streamed
        for name, reply in replies.items():
            if not reply.usage.get("prompt") or (reply.said and not reply.usage.get("completion")):
                return failed(f"There is no usage, or one of zero, in {name}.")
            if problem := _about_the_output(reply, streamed):
                return failed(f"The usage of {name} has {reply.usage['completion']} tokens out, {problem}.")
        counts = [reply.usage["prompt"] for reply in replies.values()]
        if len(set(counts)) > 1:
            return failed(f"One prompt has {counts[0]} tokens without streaming, and {counts[1]} with it.")
        brief = server.ask(Turn(BRIEF, _USAGE_CAP), stream=False)
        hides_nothing = brief.finish_reason != "length" and not brief.usage.get("reasoning")
        is_short = brief.text and hides_nothing and size_of(brief) < _USAGE_CAP / 4
        if is_short and brief.usage.get("completion") == _USAGE_CAP:
            return failed(f"The usage has its cap of {_USAGE_CAP} tokens out, for the reply {quoted(brief.text)}.")
        made = whole.usage.get("completion", 0)
        by_letters = made > 0.6 * len(whole.said)  # nearly a token for each character
        rise = longer.usage.get("prompt", 0) - counts[0]
        if not any(abs(rise - _ADDED * each) <= 0.05 * _ADDED * each for each in (1, len(_WORD) if by_letters else 1)):
            return failed(f"{_ADDED} more tokens in the prompt raised its count by {rise}.")
        return passed(f"{made} tokens out fit the text, and {_ADDED} more words in raised the count by {rise}.")


def _about_the_output(reply: Observed, streamed: Observed) -> str | None:
    count, events = reply.usage.get("completion", 0), len(streamed.pieces)
    shown = count - (0 if reply.reasoning else reply.usage.get("reasoning", 0))
    if shown < words_in(reply) - 1:
        return f"for {words_in(reply)} words"
    size = max(size_of(reply), size_of(streamed))
    if reply.said and not reply.usage.get("reasoning") and shown > 1.5 * size + 2 and count != _USAGE_CAP:
        return f"for a text of about {size}"
    # A stream that ran to its cap in as many events has one token in each.
    ran_to_cap = events == _USAGE_CAP and streamed.finish_reason == "length"
    if ran_to_cap and reply.said == streamed.said and abs(count - _USAGE_CAP) > 1:
        return f"for {events} events at a cap of {_USAGE_CAP}"
    return None


class Seed(Check):
    """One seed gives one reply, and another seed another."""

    order = 6

    def run(self, server: Endpoint) -> Finding:
        def sampled(seed: int) -> Observed:
            return server.ask(Turn(_OPEN_ENDED, 20, fields={"temperature": 1, "seed": seed}), stream=False)

        # The first fills the prefix cache, which can change the rounding. So can a near tie, hence several tries.
        replies = [sampled(7), sampled(7)]
        while not trouble(*replies) and replies[-1].said != replies[-2].said and len(replies) < _SEED_TRIES:
            replies.append(sampled(7))
        if finding := trouble(*replies):
            return finding
        if replies[-1].said != replies[-2].said:
            return failed(f"One seed gave {quoted(replies[-2].said)}, and then {quoted(replies[-1].said)}.")
        if not replies[-1].said:
            return skipped("The replies are empty. If the model reasons first, turn that off with --extra-args.")
        expected = replies[-1].said
        if (other := sampled(8)).said == expected:
            other = sampled(9)
        if finding := trouble(other):
            return finding
        if other.said == expected:
            return skipped("Every seed gives the same reply at temperature 1, so nothing shows that it counts.")
        if (again := sampled(7)).said != expected:
            again = sampled(7)
        if finding := trouble(again):
            return finding
        if again.said != expected:
            return failed(f"One seed gave {quoted(expected)}, and later {quoted(again.said)}.")
        return passed("One seed gave the same reply each time, and another seed a different one.")
