"""A stored prompt, which is plain text or a JSON list of messages, as text for a reader."""

import json
from contextlib import suppress


def _messages(prompt: str) -> list[tuple[str, str]]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        found = [(str(message["role"]), message["content"]) for message in json.loads(prompt)]
        if found and found[-1][0] == "user":
            return [(role, said if isinstance(said, str) else json.dumps(said)) for role, said in found]
    return [("user", prompt)]


def question_in(prompt: str) -> str:
    """The last message, without the examples before it."""
    return _messages(prompt)[-1][1]


def as_dialogue(prompt: str) -> str:
    messages = _messages(prompt)
    return "\n\n".join(f"{role}: {said}" for role, said in messages) if len(messages) > 1 else messages[0][1]
