"""Repairs what servers get wrong in a reply: repeated text, garbled tool arguments, reasoning left in the answer."""

import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from .record import is_json_object

_LONG, _LONG_IN_WORDS, _LONG_WORD = 16, 6, 4  # characters; a shorter repeat may be the model's own output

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


class JoinedArguments(NamedTuple):
    """The arguments of each tool call that some fragments held, and whether the fragments repeated themselves."""

    calls: list[str]
    repeated: bool = False


def join_arguments(fragments: list[str]) -> JoinedArguments:
    """Concatenate the fragments. If that is not a JSON object, try them as cumulative, and then as several calls."""
    pieces, plain = list(filter(None, fragments)), "".join(fragments)
    if len(pieces) < 2 or is_json_object(plain):
        return JoinedArguments([plain])
    cumulative = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    if (cumulative or plain == 2 * pieces[-1]) and is_json_object(pieces[-1]):
        return JoinedArguments(pieces[-1:], repeated=True)
    if pieces[0] == "{}":  # a placeholder that some servers send before the real arguments
        del pieces[0]
    calls = pieces[:1]
    for piece in pieces[1:]:
        if piece.startswith("{") and calls[-1].endswith("}") and is_json_object(calls[-1]):
            calls.append(piece)
        else:
            calls[-1] += piece
    return JoinedArguments(calls if all(map(is_json_object, calls)) else [plain])


def without_repeats(pieces: list[str]) -> list[str] | None:
    """Return the new text of each event, or None if none repeats the earlier text, as some gateways' events do."""
    nonempty = list(filter(None, pieces))
    if len(nonempty) < 3:
        return None
    if nonempty[0] != nonempty[-1] and all(map(str.startswith, nonempty[1:], nonempty)) and len(set(nonempty)) >= 3:
        known = accumulate(map(len, pieces), max, initial=0)
        return [piece[size:] for piece, size in zip(pieces, known, strict=False)]
    last = nonempty[-1]
    is_a_word = len(last) >= _LONG_WORD and last.strip().isalpha() and len(set(nonempty)) == len(nonempty)
    if (len(last) >= _LONG or is_a_word) and last == "".join(nonempty[:-1]):
        return ["" if piece == last else piece for piece in pieces]
    if (longest := max(map(len, nonempty))) < _LONG_IN_WORDS:  # no piece can hold a repeat that is telling
        return None
    # In a stream that surely repeats itself somewhere, its short repeats are repeats too, if the rest then fits.
    return _stripped(pieces, longest, short_ones=True) or _stripped(pieces, longest, short_ones=False)


def _stripped(pieces: list[str], longest: int, *, short_ones: bool) -> list[str] | None:
    text, new, is_sure = "", [], False
    for piece in pieces:
        if len(text) > longest:  # no piece can hold it any more, which is soon so in a usual stream
            break
        is_repeat = bool(text) and piece.startswith(text)
        is_telling = is_repeat and _is_telling(text) and (piece != text or text not in new)
        is_sure |= is_telling
        new.append(piece.removeprefix(text) if is_telling or (is_repeat and short_ones) else piece)
        text += new[-1]
    return new + pieces[len(new) :] if is_sure else None


def _is_telling(text: str) -> bool:
    """Return whether a model would hardly write this text again in one step. One in a loop writes any period again."""
    is_long = len(text) >= _LONG or (len(text) >= _LONG_IN_WORDS and len(text.split()) > 1)
    return is_long and text[: len(text) // 2] not in text[1:]


class SplitText(NamedTuple):
    """A reply's text, parted into its answer and its reasoning."""

    answer: str
    reasoning: str
    answer_start: int  # where in the text the answer begins; the text's length if there is none


def split_reasoning(text: str) -> SplitText:
    """Split reasoning from the answer, where the server returns both in one text."""
    if "assistantfinal" in text or "<|channel|>final" in text or _CHANNEL.match(text):
        return _by_channel(text)
    if "<" in text or "[" in text or "◁" in text:  # far quicker than the search
        return _by_tags(text)
    return SplitText(text, "", 0)


def _by_channel(text: str) -> SplitText:
    if not (finals := list(_FINAL.finditer(text))):
        return SplitText("", _CHANNEL_MARKS.sub("", text), len(text))
    final = finals[-1]
    answer = re.split(r"<\|(?:end|return)\|>", text[final.end() :], maxsplit=1)[0]
    return SplitText(answer, _CHANNEL_MARKS.sub("", text[: final.start()]), final.end())


def _by_tags(text: str) -> SplitText:
    """Split at tags. A lone closing tag ends reasoning that the template opened; an unclosed one runs to the end."""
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
    return SplitText(kept, "".join(reasoning), answer[0][0] if answer else len(text))
