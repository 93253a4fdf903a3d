"""Reads log probabilities in the formats of chat, of completions, and of vLLM's `prompt_logprobs`."""

from typing import Any

from evalkit.plugin import Logprob

_IMPOSSIBLE = -9999.0  # for null, which is how some servers write minus infinity


def _number(value: Any) -> float:
    return max(_IMPOSSIBLE, float(value)) if isinstance(value, int | float) and value == value else _IMPOSSIBLE


def _name(entry: dict[str, Any]) -> str:
    """A token's text, from its bytes if given, since every partial character has the same replacement text."""
    if isinstance(raw := entry.get("bytes"), list) and raw:
        return bytes(byte & 0xFF for byte in raw).decode(errors="backslashreplace")
    return str(entry.get("token") or "")


def of_choice(logprobs: Any) -> list[Logprob]:
    """Read either format, since llama.cpp uses chat's for completions too."""
    if not isinstance(logprobs, dict):
        return []
    if isinstance(content := logprobs.get("content"), list):
        return [
            Logprob(
                _name(entry),
                _number(entry.get("logprob")),
                [(_name(other), _number(other.get("logprob"))) for other in entry.get("top_logprobs") or ()],
                entry.get("id"),
            )
            for entry in content
        ]
    tokens, values = logprobs.get("tokens") or [], logprobs.get("token_logprobs") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        Logprob(
            token, _number(value), [(other, _number(own)) for other, own in top.items()] if type(top) is dict else []
        )
        for token, value, top in zip(tokens, values, tops, strict=False)
    ]


def of_prompt(positions: list[Any]) -> list[Logprob]:
    """Each position maps token ids to their entries, with the prompt's own token first."""
    found = []
    for position in positions:
        entries = list((position or {}).items())
        top = [(str(entry.get("decoded_token") or ""), _number(entry.get("logprob"))) for _, entry in entries]
        found.append(Logprob(*top[0], top, int(entries[0][0])) if top else Logprob("", 0.0))
    return found
