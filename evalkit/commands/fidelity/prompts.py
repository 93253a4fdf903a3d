"""The prompts that both sides are asked. A reference's rows hold enough to ask them again on another machine."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from ...errors import EvalkitError
from ...plugin import Message, Turn
from ...run.request_rows import describe
from ...store.rows import RequestRow
from ...workload.base import Workload

ALTERNATIVES = 10


def _asked(turn: Turn, max_tokens: int | None) -> Turn:
    plain = Turn(turn.text if turn.text is not None else turn.prompt, max_tokens, tools=turn.tools)
    identity = hashlib.sha256(json.dumps([describe(plain), plain.tools]).encode()).hexdigest()[:16]
    return replace(plain, id=identity, top_logprobs=ALTERNATIVES)


def of_workload(workload: Workload, number: int, cap: int, note: Callable[[str], None]) -> list[Turn]:
    """Return the workload's first `number` distinct prompts."""
    turns: dict[str | None, Turn] = {}
    for prompt in islice(workload.prompts(0), 100 * number):
        turn = prompt.turns[0]
        if prompt.is_repeat or len(turns) == number:
            break
        if turn.media or not turn.messages:
            raise EvalkitError("fidelity takes only text prompts. Leave out rows with images, audio or token ids.")
        if turn.fields.keys() - {"tools"}:
            note("The rows' own settings are left out, since both sides must decode greedily.")
        asked = _asked(replace(turn, tools=turn.fields.get("tools") or turn.tools), cap)
        turns.setdefault(asked.id, asked)
    return list(turns.values())


def how_to_ask_again(turn: Turn) -> dict[str, object]:
    """Return what a row's `extra` needs, beside its `prompt`, for the turn to be asked again."""
    return {"is_text": turn.text is not None, "tools": list(turn.tools)}


def of_rows(rows: Iterable[RequestRow]) -> list[Turn]:
    """Return the prompts of stored rows, except those in which a secret was masked."""
    turns = []
    for row in rows:
        extra, text = row.extra or {}, row.prompt or ""
        messages = [] if extra.get("is_text", True) else json.loads(text)
        prompt = [Message(message.pop("role"), message.pop("content") or None, message) for message in messages] or text
        turn = _asked(Turn(prompt, tools=extra.get("tools", ())), row.max_tokens)
        if turn.id == row.prompt_id:
            turns.append(turn)
    return turns
