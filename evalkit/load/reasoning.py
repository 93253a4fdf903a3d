"""Splits reasoning from the answer, where the server returns both in one text."""

import re
from typing import NamedTuple

_NAMES = r"think|thinking|thought|reasoning|seed:think|mm:think"
_TAG = re.compile(
    rf"(?P<open><(?:{_NAMES})>|\[THINK(?:ING)?\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>|<\|channel>thought)"
    rf"|</(?:{_NAMES})>|\[/THINK(?:ING)?\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>|<channel\|>",
    re.IGNORECASE,
)
# gpt-oss writes to channels, and only `final` is the answer. Without special tokens, the words run together.
_CHANNEL = re.compile(r"\s*(?:<\|start\|>assistant\s*)?<\|channel\|>|\s*analysis(?=[A-Z]|<\|message\|>)")
_FINAL = re.compile(r"<\|channel\|>\s*final\b.{0,40}?<\|message\|>|assistantfinal(?:<\|message\|>)?")
_CHANNEL_MARKS = re.compile(
    r"<\|channel\|>.{0,200}?<\|message\|>|<\|start\|>assistant|<\|(?:end|return|call|message)\|>|\A\s*analysis"
)
_SPACE = re.compile(r"\s*")


class Parts(NamedTuple):
    answer: str
    reasoning: str
    answer_start: int  # where in the text the answer begins; the text's length if there is none


def split(text: str) -> Parts:
    if "assistantfinal" in text or "<|channel|>final" in text or _CHANNEL.match(text):
        return _by_channel(text)
    if "<" in text or "[" in text or "◁" in text:  # far quicker than the search
        return _by_tags(text)
    return Parts(text, "", 0)


def _by_channel(text: str) -> Parts:
    if not (finals := list(_FINAL.finditer(text))):
        return Parts("", _CHANNEL_MARKS.sub("", text), len(text))
    final = finals[-1]
    answer = re.split(r"<\|(?:end|return)\|>", text[final.end() :], maxsplit=1)[0]
    return Parts(answer, _CHANNEL_MARKS.sub("", text[: final.start()]), final.end())


def _by_tags(text: str) -> Parts:
    """A closing tag alone ends reasoning that the chat template opened. An unclosed block runs to the end."""
    answer: list[tuple[int, int]] = []
    reasoning: list[str] = []
    start, thinking = 0, False
    for tag in _TAG.finditer(text):
        if text[tag.start() - 1 : tag.start()] == "`" == text[tag.end() : tag.end() + 1]:
            continue  # the tag is quoted as code
        if thinking and not tag["open"]:
            reasoning.append(text[start : tag.start()])
        elif not tag["open"]:
            reasoning += [text[begin:end] for begin, end in [*answer, (start, tag.start())]]
            answer = []
        elif thinking or (tag.end() == len(text) and text[: tag.start()].strip()):
            continue  # the tag is only mentioned
        elif text[start : tag.start()].strip():
            answer.append((start, tag.start()))
        start, thinking = tag.end(), bool(tag["open"])
        if not (thinking or answer):
            start = _SPACE.match(text, start).end()  # type: ignore[union-attr]
    if thinking:
        reasoning.append(text[start:])
    else:
        answer.append((start, len(text)))
    kept = "".join(text[begin:end] for begin, end in answer)
    return Parts(kept, "".join(reasoning), answer[0][0] if answer else len(text))
