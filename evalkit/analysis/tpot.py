"""The time per output token: from the first output to the end, over the tokens that came after the first output."""

from bisect import bisect_left
from collections.abc import Sequence

from ..load.record import Choice
from .bursts import burst_end
from .token_counts import Count, Tokens, estimate

Span = tuple[float, int]  # seconds, and the tokens that were made in them


def end_of(choice: Choice, times: Sequence[float]) -> float | None:
    return max((at for at in (times[-1] if times else None, choice.finished_at) if at is not None), default=None)


def tpot(choices: Sequence[Choice], times: Sequence[Sequence[float]], tokens: Tokens, count: Count) -> float | None:
    if tokens.mismatch:
        return None
    if len(choices) == 1:
        spans = [_span(choices[0], times[0], tokens, count)]
    elif all(choice.token_ids for choice in choices):  # usage tells only the sum of all choices
        each = zip(choices, times, strict=True)
        spans = [_span(choice, own, Tokens(len(choice.token_ids), "token_ids"), count) for choice, own in each]
    else:
        return None
    known = [span for span in spans if span and span[1] > 0]
    return sum(seconds for seconds, _ in known) / sum(made for _, made in known) if known else None


def _span(choice: Choice, times: Sequence[float], tokens: Tokens, count: Count) -> Span | None:
    start = 0
    if tokens.summarized:  # the summary's pace is not the model's, so only the answer is timed
        start = len(times) if choice.answer_at is None else bisect_left(times, choice.answer_at)
    if tokens.total is None or (later := burst_end(times, start)) >= len(times):
        return None
    seconds = (end_of(choice, times) or 0.0) - times[start]
    first_events, later_events = later - start, len(times) - later
    if later - 1 in choice.counts:
        return seconds, tokens.total - max(choice.counts[later - 1], (tokens.unseen or 0) + first_events)
    if tokens.unseen is not None and tokens.total - tokens.unseen <= first_events + later_events + 1:
        return seconds, tokens.total - tokens.unseen - first_events
    first, rest = "".join(choice.pieces[start:later]), "".join(choice.pieces[later:])
    if tokens.unseen is None:
        made = count(rest)
        if made is None and estimate(rest) <= 1.1 * later_events:
            made = later_events
        return None if made is None else (times[-1] - times[start], made)
    shown = tokens.total - tokens.unseen
    if choice.calls_at is not None and choice.calls_at <= times[later - 1]:
        # A tool parser held back an opening that no event shows, so only the later events can be counted.
        made = max(later_events, count(rest) or sum(map(estimate, choice.pieces[later:])))
        return times[-1] - times[start], min(made, shown - first_events)
    # Tokens without text, such as the end tokens of a forced length, make a surplus that is not in the first event.
    text_seconds = times[-1] - times[start]
    silent_end = seconds - text_seconds > 2 * text_seconds / later_events
    one_word = len(first.split()) <= first_events and (count(first) or estimate(first)) <= 3
    if one_word and shown < 1.5 * (first_events + later_events):
        held = first_events
    elif silent_end and tokens.in_text and shown > 2 * tokens.in_text:
        held = count(first) or estimate(first.strip())
    else:
        held = count(first) or round(shown * len(first) / max(1, len(first) + len(rest)))
    return seconds, shown - min(max(held, first_events), shown - later_events)
