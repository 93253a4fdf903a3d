"""The fast path for OpenAI's chunks. It takes only those with nothing but text, reasoning, token ids and usage."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from evalkit.plugin import Deltas

from .json_events import Count, leading, strings_between


class _Delta(msgspec.Struct, gc=False, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: tuple[()] | None = None
    extra_content: None = None
    refusal: None = None
    tool_calls: None = None
    function_call: None = None


class _Choice(msgspec.Struct, gc=False):
    index: Literal[0] = 0
    delta: _Delta = _Delta()
    text: str | None = None
    token_ids: list[Count] | None = None
    finish_reason: None = None
    native_finish_reason: None = None
    response_token_ids: None = None
    logprobs: None = None
    prompt_token_ids: None = None
    usage: None = None
    error: None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count


class _Chunk(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    object: Literal["chat.completion.chunk", "text_completion", "transcription.chunk", "translation.chunk", ""] = ""
    type: None = None  # either of these two may say "error"
    usage: _Usage | None = None
    prompt_token_ids: None = None
    error: None = None


_MIN_EVENTS_FOR_PATTERN = 8
_TEXT = re.compile(rb'"(?:content|reasoning_content|reasoning|text)": ?("(?>(?:[^"\\]+|\\.)+)")')
_decode = msgspec.json.Decoder(_Chunk).decode


def _alike_but_for_their_text(events: list[bytes]) -> Deltas | None:
    """Decode only the texts of chunks that are otherwise the same, as those of most servers are."""
    if len(events) < _MIN_EVENTS_FOR_PATTERN or not (text := _TEXT.search(first := events[0])):
        return None
    before, after = first[: text.start(1)], first[text.end(1) :]
    # Decoding it once with a mark shows that the pattern holds nothing else, and which field the text is.
    pattern = leading(_decode, [before + b'"mark"' + after])
    if not pattern or pattern[0].usage or (choice := pattern[0].choices[0]).token_ids:
        return None
    fields = choice.text or choice.delta.content or "", choice.delta.reasoning_content or choice.delta.reasoning or ""
    if len(texts := strings_between(before, after, events)) < _MIN_EVENTS_FOR_PATTERN:
        return None
    if fields == ("mark", ""):
        return Deltas(texts)
    return Deltas([""] * len(texts), texts) if fields == ("", "mark") else None


def plain_deltas(events: Iterable[bytes]) -> Deltas | None:
    """Decode the leading plain chunks. None if they have a running usage that only `OpenAIParser.event` reads."""
    if alike := _alike_but_for_their_text(events := list(events)):
        return alike
    chunks, totals = leading(_decode, events), []
    if any(usages := [chunk.usage for chunk in chunks]):
        totals = [u.completion_tokens for u in usages if u and u.total_tokens == u.prompt_tokens + u.completion_tokens]
        if len(totals) < len(chunks):
            return None
        del chunks[-1], totals[-1]  # `OpenAIParser.event` reads the last, for its other usage fields
    choices = [chunk.choices[0] for chunk in chunks]
    texts = [choice.text or choice.delta.content or "" for choice in choices]
    thoughts = [choice.delta.reasoning_content or choice.delta.reasoning or "" for choice in choices]
    ids = [choice.token_ids or () for choice in choices]
    return Deltas(texts, thoughts if any(thoughts) else (), ids if any(ids) else (), totals)
