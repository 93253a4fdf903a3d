"""The check of usage."""

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import BRIEF, STORY, quoted, size_of, story, trouble, words_in

_CAP, _ADDED = 24, 100
_WORD = " the"  # one token in any vocabulary of words, and four in one of letters


class Usage(Check):
    """The counts of tokens are there, and true."""

    order = 2

    def run(self, server: Endpoint) -> Finding:
        streamed, whole = server.ask(story(_CAP)), server.ask(story(_CAP), stream=False)
        longer = server.ask(Turn(STORY + _WORD * _ADDED, 1), stream=False)
        if finding := trouble(whole, longer, *[streamed] * server.only_streams):
            return finding
        replies = ({} if server.only_streams else {"the whole reply": whole}) | (
            {"the stream": streamed} if streamed.error is None else {}
        )
        for name, reply in replies.items():
            if not reply.usage.get("prompt") or (reply.said and not reply.usage.get("completion")):
                return Finding("fail", f"There is no usage, or one of zero, in {name}.")
            if problem := _about_the_output(reply, streamed):
                return Finding("fail", f"The usage of {name} has {reply.usage['completion']} tokens out, {problem}.")
        counts = [reply.usage["prompt"] for reply in replies.values()]
        if len(set(counts)) > 1:
            return Finding("fail", f"One prompt has {counts[0]} tokens without streaming, and {counts[1]} with it.")
        brief = server.ask(Turn(BRIEF, _CAP), stream=False)
        if brief.text and brief.usage.get("completion") == _CAP and _hides_nothing(brief) and size_of(brief) < _CAP / 4:
            return Finding("fail", f"The usage has its cap of {_CAP} tokens out, for the reply {quoted(brief.text)}.")
        by_letters = whole.usage.get("completion", 0) > 0.6 * len(whole.said)
        rise = longer.usage.get("prompt", 0) - counts[0]
        if not any(abs(rise - _ADDED * each) <= 0.05 * _ADDED * each for each in (1, len(_WORD) if by_letters else 1)):
            return Finding("fail", f"{_ADDED} more tokens in the prompt raised its count by {rise}.")
        made = whole.usage.get("completion", 0)
        return Finding(
            "pass", f"{made} tokens out fit the text, and {_ADDED} more words in raised the count by {rise}."
        )


def _hides_nothing(reply: Observed) -> bool:
    return reply.finish_reason != "length" and not reply.usage.get("reasoning")


def _about_the_output(reply: Observed, streamed: Observed) -> str | None:
    count, events = reply.usage.get("completion", 0), len(streamed.pieces)
    shown = count - (0 if reply.reasoning else reply.usage.get("reasoning", 0))
    if shown < words_in(reply) - 1:
        return f"for {words_in(reply)} words"
    size = max(size_of(reply), size_of(streamed))
    if reply.said and not reply.usage.get("reasoning") and shown > 1.5 * size + 2 and count != _CAP:
        return f"for a text of about {size}"
    # A stream that ran to its cap in as many events has one token in each.
    if reply.said == streamed.said and events == _CAP and streamed.finish_reason == "length" and abs(count - _CAP) > 1:
        return f"for {events} events at a cap of {_CAP}"
    return None
