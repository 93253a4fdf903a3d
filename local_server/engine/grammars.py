"""Keeps replies in their format: writes it as a grammar, which llguidance then follows token by token."""

import json
import logging
import threading
from collections.abc import Collection
from typing import Any

import llguidance
import llguidance.hf

from ..generation import Function, ReplyFormat, RequestError
from ..reply_parser import CLOSE_CALL, OPEN_CALL, TAGS, call_opening

# Enough to indent with. Given any amount of white space, a weak model writes nothing else.
_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": ("maximum", 1), "exclusiveMaximum": ("minimum", -1)}
_JUST_INSIDE = 1e-9
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

log = logging.getLogger("evalkit_server")


def _with_closed_bounds(schema: Any) -> Any:
    """Move exclusive bounds inwards. llguidance allows a whole one if the other is near: 0 is in its (0, 0.5]."""
    if isinstance(schema, list):
        return [_with_closed_bounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: value if key in ("const", "enum") else _with_closed_bounds(value) for key, value in schema.items()}
    for name, (opposite, inwards) in _EXCLUSIVE_BOUNDS.items():
        bound, others = schema.get(name), [schema.get(opposite), schema.get(f"exclusive{opposite.title()}")]
        if not isinstance(bound, int | float) or bound % 1:
            continue
        if any(isinstance(other, int | float) and abs(other - bound) <= 1 for other in others):
            schema[name] = bound + inwards * _JUST_INSIDE
    return schema


def _json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """Return the rule for a JSON Schema. `lenient` passes over the keywords that llguidance cannot enforce."""
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(_with_closed_bounds(schema) | {"x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lark(reply_format: ReplyFormat, tool_format: str, thinking: bool) -> str:
    """Return a reply's format as a grammar in llguidance's Lark.

    A forced call goes on from `call_opening`, which ends the prompt.
    """
    rules = {"start": "thought SPACE? reply" if thinking else "reply"}
    rules["thought[lazy]"] = 'TEXT "</think>"'
    rules["answer"] = "TEXT" if reply_format.schema is None else _json_rule(reply_format.schema)
    rules["reply"] = "answer"
    rules["TEXT"] = r"/(.|\n)*/"
    rules["SPACE"] = r"/[ \n]{1,4}/"
    if reply_format.functions:
        rules |= _call_rules(reply_format, tool_format)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(reply_format: ReplyFormat, tool_format: str) -> dict[str, str]:
    tagged = tool_format == "hermes"
    opening = call_opening(tool_format, None)
    rules = {"opening": _literal(opening), "closing": _literal(f"}}\n{CLOSE_CALL}" if tagged else "}")}
    names = []
    for index, function in enumerate(reply_format.functions):
        rules[f"arguments_{index}"] = _arguments_rule(function)
        name = call_opening(tool_format, function.name).removeprefix(opening)
        names.append(f"{_literal(name + ' ')} arguments_{index}")
    rules["call"] = f"({' | '.join(names)}) closing"
    rules["calls"] = "call"
    if reply_format.parallel_calls:
        rules["calls"] = f"call ({_literal(chr(10) if tagged else '; ')} opening call)*"

    if reply_format.tool_choice == "named":
        rules["reply"] = '" " arguments_0 closing'
    elif reply_format.tool_choice == "required":
        rules["reply"] = "calls"
    elif reply_format.schema is not None:
        rules["reply"] = "answer | opening calls"
    elif tagged:
        rules["up_to_tag[lazy]"] = f"TEXT {_literal(OPEN_CALL)}"
        rules["reply"] = f"(up_to_tag {_literal(opening.removeprefix(OPEN_CALL))} call)* TEXT"
    else:
        rules["reply"] = r"/\s*([^{\s](.|\n)*)?/ | opening calls"  # here any reply that begins with { is a call
    return rules


def _reason(error: str) -> str:
    """Return llguidance's error, without its place in a grammar that the user never saw."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2].partition(". Enable ")[0][:300]


def _problem(rule: str) -> str:
    """Return why llguidance cannot enforce a rule, or nothing if it can."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return _reason(messages[0]) if failed else ""


def _arguments_rule(function: Function) -> str:
    """Return the rule for a function's arguments. Tools are often loose, so only a strict one is refused."""
    schema = {"type": "object"} | (_NO_PARAMETERS if function.parameters is None else function.parameters)
    if not (problem := _problem(exact := _json_rule(schema))):
        return exact
    if function.strict:
        raise RequestError(f"The parameters of {function.name!r} cannot be enforced: {problem}.", param="tools")
    log.warning("The parameters of %r are enforced only in part: %s.", function.name, problem)
    lenient = _json_rule(schema, lenient=True)
    return _json_rule({"type": "object"}) if _problem(lenient) else lenient


class Grammar:
    """Follows one reply, and says which tokens keep it in its format."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> bytearray:
        """Return a byte for each token of the vocabulary, which is 0 if it may not come next."""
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
        """Tokenize a text. Other special tokens are spelt out, as where a schema's `const` holds one."""
        tokens = []
        for token in self._read.tokenize_bytes(text, parse_special=True):
            if token in self.special_token_ids:
                tokens += [part for byte in self.tokens[token] for part in self._read.tokenize_bytes(bytes([byte]))]
            else:
                tokens.append(token)
        return tokens


class Grammars:
    """Compiles reply formats for one tokenizer."""

    def __init__(self, tokenizer: Any, size: int, eos: Collection[int], hidden_ids: Collection[int]) -> None:
        self._tokenizer, self._size, self._eos, self._hidden_ids = tokenizer, size, sorted(eos), hidden_ids
        self._read: llguidance.LLTokenizer | None = None
        self._reading = threading.Lock()

    def compile(self, reply_format: ReplyFormat, tool_format: str, thinking: bool) -> Grammar:
        try:
            if reply_format.schema is not None and (problem := _problem(_json_rule(reply_format.schema))):
                raise RequestError(f"The schema cannot be enforced: {problem}.", param="response_format")
            text = _lark(reply_format, tool_format, thinking)
        except RecursionError:
            raise RequestError("A schema is nested too deeply.") from None
        matcher = llguidance.LLMatcher(self._vocabulary(), text, log_level=0)
        if matcher.is_error():
            raise RequestError(f"The reply's format cannot be enforced: {_reason(matcher.get_error())}.")
        return Grammar(matcher)

    def _vocabulary(self) -> llguidance.LLTokenizer:
        """Return the tokenizer as llguidance needs it. It is read at the first need, which takes a second or two."""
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
