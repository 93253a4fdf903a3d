"""Which of a row's fields went into its prompt, and which were left out although they may belong there."""

import re
from collections.abc import Iterator
from typing import Any

from .fields import Fields

_BEFORE_THE_PROMPT = ("system", "system_prompt", "history", "instruction", "context", "passage", "input")
# These tell about a row, or hold what a model should answer.
_BOOKKEEPING = re.compile(
    r"(.*[_ -])?(id|idx|index|uid|uuid|no|number|answers?|answerkey|outputs?|responses?|reply|completion|targets?"
    r"|references?|ideal|expected|correct|solution|explanation|rationale|cot_content|subset|subject|category|source|src"
    r"|split|type|level|difficulty|language|lang|date|time|timestamp|url|method|file|meta|metadata|tags|notes?|comments?)"
    r"|unnamed: \d+|<prompt>|"
)
_NUMBERS_THAT_MATTER = ("label", "max_tokens", "max_completion_tokens", "temperature", "top_p")


def _holds_something(name: str, value: Any) -> bool:
    if isinstance(value, str):
        is_number = re.fullmatch(r"[-+\d.,]*|true|false", value.strip(), re.IGNORECASE)
        return bool(value.strip()) and (not is_number or name in _NUMBERS_THAT_MATTER)
    if isinstance(value, dict | list | bytes):
        return bool(value)
    return value is not None and name in _NUMBERS_THAT_MATTER


def left_out(row: Fields) -> Iterator[str]:
    for name, value in row.items():
        if name not in row.used and _holds_something(name, value) and not _BOOKKEEPING.fullmatch(name):
            yield name


def added_to(prompt: Any, row: Fields) -> Iterator[str]:
    for name in row.used.intersection(_BEFORE_THE_PROMPT):
        if row[name] is not prompt and _holds_something(name, row[name]):
            yield name
