"""Applies the flags that reshape any dataset's prompts: --multi-turn, --cut-prompts, --batch-size and --tools."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.workload import DatasetSettings
from ..errors import EvalkitError
from ..files.text import read_text
from ..plugin import Batch, Conversation, Message, Tokenizer, Turn

Turns = tuple[Turn, ...]


def turns_of(item: object) -> Turns:
    """Return the turns of what a dataset has yielded, or raise TypeError if that is no prompt."""
    given = item.turns if isinstance(item, Conversation) else [item]
    turns = tuple(Turn(turn) if isinstance(turn, str) else turn for turn in given if isinstance(turn, str | Turn))
    if not turns or len(turns) < len(given):
        raise TypeError(f"it yielded a {type(item).__name__}, not a str, a Turn or a Conversation of them")
    if turns[0].sub_agent is not None or turns[0].kept_characters is not None:
        raise TypeError("its first turn sets sub_agent or kept_characters, which only a later turn can")
    return turns


def _split(turn: Turn) -> Turns:
    """Split a recorded conversation into turns, without its replies. Tool calls start the turn with their results."""
    groups: list[list[Message]] = [[]]
    for message in turn.messages:
        if message.role != "assistant" or _has_anthropic_calls(message):
            groups[-1].append(message)
        else:
            groups.append([message] if message.tool_calls else [])
    # A recording may end with calls that were never answered.
    asking = [group for group in groups if any(message.role != "assistant" for message in group)]
    return tuple(replace(turn, prompt=group, tokens=None) for group in asking) or (turn,)


def _has_anthropic_calls(message: Message) -> bool:
    """Return whether a message has tool calls in Anthropic's format, which can only be sent unchanged."""
    return any(isinstance(part, Mapping) and part.get("type") == "tool_use" for part in message.parts)


def _cut(turn: Turn, tokens: int, drop_short: bool, tokenizer: Tokenizer | None) -> Turn | None:
    if tokenizer is None:
        raise EvalkitError("--cut-prompts needs a tokenizer. Give --tokenizer-path.")
    if not turn.messages or turn.media:
        raise EvalkitError("--cut-prompts works only on text prompts. Leave it out.")
    *earlier, last = turn.messages
    ids, text = tokenizer.encode(last.text), last.text
    if len(ids) <= tokens:
        return None if drop_short and len(ids) < tokens else turn
    for kept in range(tokens, 0, -1):  # a cut inside a character decodes to more tokens than were kept
        if len(tokenizer.encode(text := tokenizer.decode(ids[:kept]).rstrip("\ufffd"))) <= tokens:
            break
    prompt = text if isinstance(turn.prompt, str) else [*earlier, replace(last, content=text)]
    return replace(turn, prompt=prompt, tokens=None)


def shaped(turns: Turns, settings: DatasetSettings, tokenizer: Tokenizer | None) -> Turns:
    """Apply --multi-turn, the limits on turns, and --cut-prompts. No turns are left of one that is filtered out."""
    if settings.multi_turn:
        if len(turns) == 1 and not isinstance(turns[0].prompt, str):
            turns = _split(turns[0])
        turns = turns[: settings.max_turns] if len(turns) >= (settings.min_turns or 1) else ()
    if settings.cut_prompts and turns:
        first = _cut(turns[0], settings.cut_prompts, settings.drop_short_prompts, tokenizer)
        turns = (first, *turns[1:]) if first else ()
    return turns


def batched(drawn: Sequence[Turns]) -> Turns:
    """Return plain prompts as one request for a batch."""
    texts = [text for turns in drawn if len(turns) == 1 and (text := turns[0].text) is not None]
    if len(texts) < len(drawn):
        raise EvalkitError("--batch-size groups prompts of plain text, and this dataset has others. Leave it out.")
    lengths = [turns[0].tokens or 0 for turns in drawn]
    shared = sum(turns[0].shared_tokens for turns in drawn)
    return (Turn(Batch(texts), tokens=sum(lengths) if all(lengths) else None, shared_tokens=shared),)


def read_tools(path: str, encoding: str | None) -> list[Mapping[str, Any]]:
    """Read `--tools`: a JSON list of tools, an object with one under `tools`, or a tool on each line."""
    text = read_text(Path(path).expanduser(), encoding).strip()
    try:
        tools, end = json.JSONDecoder().raw_decode(text)
        if end < len(text):  # not by splitlines(), which also splits at U+2028 inside a JSON string
            tools = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise EvalkitError(f"--tools {path} is not valid JSON ({error}). Fix the file.") from None
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and all(isinstance(tool, dict) and tool for tool in tools)):
        raise EvalkitError(
            f"--tools {path} must hold a JSON list of tool definitions, as a request's tools field does."
        )
    return tools


def feeds_replies_back(turns: Turns) -> bool:
    """Return whether any turn's prompt includes an earlier reply."""
    begun = set()
    for turn in turns:
        if turn.tool_loop or (turn.sub_agent in begun and turn.kept_characters is None):
            return True
        begun.add(turn.sub_agent)
    return False
