"""`--isolation`: adds a unique marker to a synthetic conversation, without changing its length."""

from dataclasses import replace

from ..errors import EvalkitError
from ..plugin import Message, Turn
from ..plugin.markers import Markers
from .shaping import Turns
from .token_counter import TokenCounter


def marked(turns: Turns, markers: Markers, counter: TokenCounter) -> Turns:
    """The marker replaces the first prompt's last words, so shared prefixes stay as they are."""
    first = turns[0]
    if not (first.messages and isinstance(text := first.messages[-1].content, str)) or turns[-1].kept_characters:
        raise EvalkitError("--isolation needs prompts of plain random text. Use --dataset random or a --scenario.")
    sentence, words = markers.request(), text.split(" ")
    size = len(counter.tokenizer.encode(f" \n\n{sentence}")) if counter.tokenizer else len(sentence.split())
    text = " ".join([*words[: max(1, len(words) - size)], f"\n\n{sentence}"])
    prompt = text if isinstance(first.prompt, str) else [*first.messages[:-1], Message(first.messages[-1].role, text)]
    opening: Turn = replace(first, prompt=prompt)
    return (replace(opening, tokens=first.tokens and counter.count(opening)), *turns[1:])
