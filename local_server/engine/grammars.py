"""Keeps replies in their format, through llguidance."""

import logging
import threading
from collections.abc import Collection
from typing import Any

import llguidance
import llguidance.hf

from ..generation import Function, ReplyFormat, RequestError
from ..reply_parser import TAGS
from .lark import json_rule, lark

log = logging.getLogger("evalkit_server")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def _reason(error: str) -> str:
    """Without the place in a grammar that the user never saw."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2].partition(". Enable ")[0][:300]


class Matcher:
    """A `Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytearray:
        allowed = self._matcher.compute_logit_bias()
        if self._matcher.is_error():  # it would now allow the end, as if the reply were valid
            raise ValueError(f"the reply's format cannot be kept: {_reason(self._matcher.get_error())}")
        return bytearray(allowed)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class _Vocabulary:
    """A tokenizer in which <tool_call> and the like are plain text, so that one grammar serves every model."""

    bos_token_id = None

    def __init__(self, read: llguidance.LLTokenizer, hidden_ids: Collection[int]) -> None:
        self._read, self.eos_token_id = read, read.eos_token
        self.tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
        tags = [tag.encode() for tag in TAGS]
        self.special_token_ids = [
            token
            for token, text in enumerate(self.tokens)
            if token in hidden_ids or (read.is_special_token(token) and text not in tags)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Other special tokens are spelt out, as where a schema's `const` holds one."""
        tokens = []
        for token in self._read.tokenize_bytes(text, parse_special=True):
            if token in self.special_token_ids:
                tokens += [part for byte in self.tokens[token] for part in self._read.tokenize_bytes(bytes([byte]))]
            else:
                tokens.append(token)
        return tokens


class Grammars:
    def __init__(self, tokenizer: Any, size: int, eos: Collection[int], hidden_ids: Collection[int]) -> None:
        self._tokenizer, self._size, self._eos, self._hidden_ids = tokenizer, size, sorted(eos), hidden_ids
        self._read: llguidance.LLTokenizer | None = None
        self._reading = threading.Lock()

    def compile(self, reply_format: ReplyFormat, tool_format: str, thinking: bool) -> Matcher:
        try:
            if reply_format.schema is not None and (problem := self._problem(json_rule(reply_format.schema))):
                raise RequestError(f"The schema cannot be enforced: {problem}.", param="response_format")
            arguments = [self._arguments(function) for function in reply_format.functions]
            text = lark(reply_format, arguments, tool_format, thinking)
        except RecursionError:
            raise RequestError("A schema is nested too deeply.") from None
        matcher = llguidance.LLMatcher(self._vocabulary(), text, log_level=0)
        if matcher.is_error():
            raise RequestError(f"The reply's format cannot be enforced: {_reason(matcher.get_error())}.")
        return Matcher(matcher)

    def _arguments(self, function: Function) -> str:
        """Tools are often described loosely, so only a strict one is refused for a schema that cannot be enforced."""
        schema = {"type": "object"} | (_NO_PARAMETERS if function.parameters is None else function.parameters)
        problem = self._problem(json_rule(schema))
        if not problem:
            return json_rule(schema)
        if function.strict:
            raise RequestError(f"The parameters of {function.name!r} cannot be enforced: {problem}.", param="tools")
        log.warning("The parameters of %r are enforced only in part: %s.", function.name, problem)
        lenient = json_rule(schema, lenient=True)
        return json_rule({"type": "object"}) if self._problem(lenient) else lenient

    @staticmethod
    def _problem(rule: str) -> str:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
        return _reason(messages[0]) if failed else ""

    def _vocabulary(self) -> llguidance.LLTokenizer:
        """Read at the first need, since it takes a second or two."""
        with self._reading:
            if self._read is None:
                try:
                    size = max(self._size, len(self._tokenizer))
                    read = llguidance.hf.from_tokenizer(self._tokenizer, size, self._eos)
                except ValueError as error:
                    raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from None
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(read, self._hidden_ids))
                self._read = llguidance.LLTokenizer(wrapper, eos_token=self._eos)
            return self._read
