"""Counts a prompt's tokens as the server will, and fits an output cap to the room that they leave."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..plugin import Batch, Turn
from .tokenizer import ModelTokenizer

# Common enough to be one token each in nearly every vocabulary, also as a prompt's first word, without a space.
_COMMON_WORDS = """
the and for are but not you all any can had her was one our out day get has him his how man new now old
see two way who boy did its let put say she too use that with have this will your from they know want
been good much some time very when come here just like long make many more only over such take than them
well were work year back call wait each even find give hand high keep last left life live look made most
move must name need next open part play read right same feel show side small tell turn about after again
also around because before between both change city could different down end every first found great
group help home house into large learn light line little might never night number off often other own
page people place point school set should sound start state still story study system their then there
these thing think those three through under until water what where which while why word world would write
young air book car case child class close country door early face fact family far food form free full
game head hold plan land law level list love mind money music order paper power question real room run
second short stand stop table talk team today top town tree true try war week white
""".split()  # noqa: SIM905
_POOL_SIZE = 4096
_WORD_TOKEN = re.compile(r"[Ġ▁ ]([a-z]{3,})")

_UNKNOWN_TEMPLATE, _TOKENS_PER_MESSAGE = 64, 16  # the tokens to allow for a chat template that was not counted
_BYTES_PER_TOKEN = 2.5  # on the safe side, for when there is no tokenizer
_MIN_ESTIMATED_CAP = 16  # such an estimate may leave no room where there is some


class TokenCounter:
    """Counts a prompt's tokens.

    `overhead` is how many tokens the server adds to plain text. `correction` is how many more that is than the local
    chat template adds.
    """

    def __init__(
        self, tokenizer: ModelTokenizer | None, chat: bool, variables: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.chat, self._variables = tokenizer, chat, dict(variables or {})
        self.overhead: int | None = None
        self.correction = 0
        self.is_sent = True  # what it counts goes to a server, and is not only predicted
        if tokenizer:
            self.overhead = len(self.encode(Turn("the"))) - len(tokenizer.encode("the"))

    def calibrate(self, text: str, counted: int) -> None:
        """Set the overhead from the number of tokens that the server counted for this text."""
        self.set_overhead(max(0, counted - len(self.tokenizer.encode(text) if self.tokenizer else text.split())))

    def set_overhead(self, overhead: int) -> None:
        """Set the tokens that the server is known to add."""
        if self.overhead is not None and self.tokenizer:
            self.correction += overhead - self.overhead
        self.overhead = overhead

    def encode(self, turn: Turn) -> list[int]:
        """Return a prompt's token ids, with its template. It needs a tokenizer, unless the prompt is ids."""
        if ids := turn.token_ids:
            return ids
        assert self.tokenizer
        if isinstance(batch := turn.prompt, Batch):
            texts = batch.texts if batch.query is None else [f"{batch.query} {text}" for text in batch.texts]
            return [token for text in texts for token in self.tokenizer.encode(text, special_tokens=True)]
        if self.tokenizer.template and (self.chat or not isinstance(turn.prompt, str)):
            given = turn.fields.get("chat_template_kwargs")
            variables = dict(given if isinstance(given, dict) else self._variables)
            if tools := turn.fields.get("tools", turn.tools):
                variables["tools"] = tools
            text, (head, ids) = self.tokenizer.template.render(turn.messages, **variables), self._head
            if text.startswith(head):
                return ids + self.tokenizer.encode(text[len(head) :])
            return self.tokenizer.encode(text)
        return self.tokenizer.encode(text_of(turn), special_tokens=True)

    @cached_property
    def _head(self) -> tuple[str, list[int]]:
        """The template's fixed prefix and its ids. It ends before a special token, so no BPE merge crosses the cut."""
        tokenizer = self.tokenizer
        assert tokenizer
        assert tokenizer.template
        text = tokenizer.template.render(Turn("marker").messages, **self._variables)
        for tag in reversed(list(re.finditer(r"<[^<>\s]+>", text.partition("marker")[0]))):
            head, rest = text[: tag.start()], text[tag.start() :]
            is_special = len(tokenizer.encode(tag[0])) == 1
            if is_special and tokenizer.encode(head) + tokenizer.encode(rest) == tokenizer.encode(text):
                return head, tokenizer.encode(head)
        return "", []

    def count(self, turn: Turn) -> int | None:
        """Return a prompt's length as the server will count it, or None without a tokenizer."""
        if turn.token_ids:
            return len(turn.token_ids)
        if self.tokenizer is None:
            return None
        return len(self.encode(turn)) + (0 if isinstance(turn.prompt, Batch) else self.correction)

    @cached_property
    def pool(self) -> list[str]:
        """Words that cost one token after a space. Empty if the vocabulary has too few."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return _COMMON_WORDS
        words: list[str] = []
        for index in range(8 * _POOL_SIZE):
            if match := _WORD_TOKEN.fullmatch(tokenizer.token(index) or ""):
                words.append(match[1])
                if len(words) == _POOL_SIZE:
                    break
        words = list(dict.fromkeys(words + _COMMON_WORDS))
        lead = len(tokenizer.encode("a"))

        def single_tokens(group: list[str]) -> list[str]:
            if len(tokenizer.encode("a " + " ".join(group))) == lead + len(group):
                return group
            half = len(group) // 2
            return single_tokens(group[:half]) + single_tokens(group[half:]) if half else []

        words = [word for at in range(0, len(words), 256) for word in single_tokens(words[at : at + 256])]
        return words if len(words) >= 16 else []


def text_of(turn: Turn) -> str:
    """Return all the text of a prompt, without its template."""
    if isinstance(turn.prompt, Batch):
        return "\n".join([turn.prompt.query or "", *turn.prompt.texts]).lstrip("\n")
    return "\n".join(message.text for message in turn.messages)


def tools_of(turn: Turn) -> Sequence[Mapping[str, Any]]:
    """Return the tools that a prompt offers, whether among its body's fields or not."""
    return turn.fields.get("tools") or turn.tools


def _size(turn: Turn, counter: TokenCounter, context: int) -> int:
    sizes = [getattr(part, "tokens", None) or 0 for part in turn.media]
    media = sum(sizes) + min(sizes.count(0), 2) * (context // 4)  # a guess at many must leave room for the reply
    if (counted := turn.tokens or counter.count(turn)) is not None:
        margin = 0 if turn.tokens else _TOKENS_PER_MESSAGE  # the server's template may not be ours
        return counted + media + margin
    template = _UNKNOWN_TEMPLATE if counter.overhead is None else counter.overhead
    return round(_bytes(turn) / _BYTES_PER_TOKEN) + media + template + _TOKENS_PER_MESSAGE * len(turn.messages)


def _bytes(turn: Turn) -> int:
    beside = json.dumps([turn.fields.get("tools", turn.tools), [m.fields for m in turn.messages]], default=str)
    return len(text_of(turn).encode(errors="replace")) + len(beside) + len(turn.token_ids)


def fitted_cap(cap: int, turns: Sequence[Turn], counter: TokenCounter, context: int) -> int:
    """Return a cap for each turn with which the conversation and its replies fit. Servers reject what does not."""
    most = sum(_bytes(turn) + cap + (counter.overhead or 0) + _UNKNOWN_TEMPLATE * len(turn.messages) for turn in turns)
    if most <= context and not any(turn.media for turn in turns):
        return cap  # a token has at least a byte, so nothing needs tokenizing
    room = (context - sum(_size(turn, counter, context) for turn in turns)) // len(turns)
    return min(cap, max(room, 1 if counter.tokenizer else _MIN_ESTIMATED_CAP))
