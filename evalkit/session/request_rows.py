"""Makes a request's row from what was sent and what came back, redacted and cut to size."""

import hashlib
import json
from typing import Any

from ..analysis.masks import mask_ignored
from ..analysis.measure import measure
from ..load.feeder import Pending
from ..plugin import Audio, Batch, Image, Turn
from ..record import Record, has_valid_arguments
from ..redact import Redactor, without_quotations
from ..turn import Part
from ..workload.lengths import Ruler, text_of
from ..workload.source import Prompt
from .prompt_floor import PromptFloor

_HEAD = 2000
_LONGEST_SECRET = 8192  # redact this far past the cut, so that no part of one is left before it


def _digest(kind: str, data: bytes) -> dict[str, Any]:
    return {"type": kind, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _shown(part: Part) -> Any:
    if isinstance(part, Image | Audio):
        return _digest(type(part).__name__.lower(), part.data)
    return part if isinstance(part, str) else _digest(str(part.get("type")), json.dumps(part, default=str).encode())


def describe(turn: Turn) -> str:
    """Plain text as it is, and anything else as JSON, with media as a size and a hash."""
    if (text := turn.text) is not None:
        return text
    if isinstance(batch := turn.prompt, Batch):
        texts = list(batch.texts)
        return json.dumps(texts if batch.query is None else {"query": batch.query, "texts": texts}, ensure_ascii=False)
    shown = [
        {
            "role": m.role,
            "content": m.content if isinstance(m.content, str) else [_shown(p) for p in m.parts],
            **m.fields,
        }
        for m in turn.messages
    ]
    return json.dumps(turn.token_ids or shown, ensure_ascii=False, default=str)


def _audio_seconds(media: list[Part], record: Record) -> float | None:
    lengths = [part.seconds or 0.0 for part in media if isinstance(part, Audio)]
    return sum(lengths) if lengths and all(lengths) else record.audio_seconds


class RowMaker:
    """`origin` is the run's zero in Unix seconds."""

    def __init__(self, ruler: Ruler, redactor: Redactor, store_text: str, origin: float) -> None:
        self._ruler, self._store_text, self._origin = ruler, store_text, origin
        self._run_redactor = self._redactor = redactor  # the second is that of the request in hand
        self._floor = PromptFloor(ruler)
        self._decode = ruler.tokenizer.decode if ruler.tokenizer else None
        self._history: dict[int, int] = {}  # by conversation: the tokens that the server has seen of it

    def row(self, sent: Pending[Prompt], record: Record) -> dict[str, Any]:
        turn, request, written, turns = sent.turn, sent.request, record.written, sent.prompt.turns
        redactor = self._redactor = self._redactor_for(turn, record)
        choices = len(record.choices) if record.choices and not record.failure else request.choices
        first = record.choices[0] if record.choices else None
        media, calls = turn.media, [call for choice in record.choices for call in choice.tool_calls]
        has_tools = bool(calls or turn.tools or turn.fields.get("tools"))
        row = measure(record, request, self._count)
        row["prompt_tokens"], row["prompt_token_source"] = self._prompt_tokens(turn, record, media)
        if request.inputs is not None:
            row.update(dict.fromkeys(["completion_tokens", "token_source", "output_words", "output_characters"]))
        row.update(
            seq=sent.seq,
            warmup=record.warmup,
            conversation=record.job,
            turn=record.turn,
            attempt=record.attempt,
            sitting=0,
            prompt_id=self._label(turn.id),
            model=self._label(turn.model),
            label=self._label(turn.label),
            inputs=request.inputs,
            audio_seconds=_audio_seconds(media, record),
            tool_call_count=len(calls) if has_tools else None,
            valid_tool_calls=sum(map(has_valid_arguments, calls)) if has_tools else None,
            worker=sent.worker,
            replica=sent.replica,
            error=self._error(record.failure.message, turn) if record.failure else None,
            http_status=record.http_status,
            due_time=self._origin + record.due,
            start_time=None if written is None else self._origin + written,
            end_time=self._origin + record.ended,
            send_delay=None if written is None else max(0.0, written - record.due),
            slot_wait=record.slot_wait,
            connect_time=record.connect_time,
            client_lag=record.lag,
            finish_reason=self._label(row["finish_reason"]),
            response_id=self._label(record.response_id),
            asked_prompt_tokens=None if media else turn.tokens,
            least_prompt_tokens=self._floor.of(turns[record.turn], record),
            turns=len(turns),
            think_time=turns[record.turn + 1].think_time if record.turn + 1 < len(turns) else None,
            shared_tokens=self._shared_tokens(turn, record, row),
            min_tokens=request.min_tokens and request.min_tokens * choices,
            max_tokens=request.max_tokens and request.max_tokens * choices,
            mask_ignored=mask_ignored(record, request.allowed_token_ids, self._decode),
            resent=record.resent,
            reused=sent.prompt.reused,
            prompt_token_ids=record.prompt_token_ids or None,
            token_ids=first.token_ids or None if first else None,
            tool_calls=[{"name": redactor.text(c["name"]), "arguments": self._text(c["arguments"])} for c in calls]
            or None,
            extra=redactor.values(record.extra) if record.extra else None,
            prompt=None if self._store_text == "none" else self._text(describe(turns[record.turn])),
            output=self._text(first.text) if first else None,
            reasoning=self._text(first.reasoning) if first and first.reasoning else None,
        )
        return row

    def _error(self, message: str, turn: Turn) -> str:
        message = self._redactor.error(message)[:_HEAD]
        return without_quotations(message, text_of(turn)) if self._store_text == "none" else message

    def _redactor_for(self, turn: Turn, record: Record) -> Redactor:
        """A trace's request has headers and fields of its own, which a server may echo."""
        if not (turn.headers or (turn.fields and record.failure)):
            return self._run_redactor
        redactor = self._run_redactor.knowing(turn.headers.values())
        if record.failure:
            redactor.fields({name: value for name, value in turn.fields.items() if name != "tools"})
        return redactor

    def _shared_tokens(self, turn: Turn, record: Record, row: dict[str, Any]) -> int:
        shared = self._history.pop(record.job, 0) if record.turn else turn.shared_tokens
        if not record.last and not record.failure:
            # Reasoning is not fed back, so a cache can hold no more than the prompt before it.
            plain = len(record.choices) == 1 and not (record.choices[0].reasoning or row["reasoning_tokens"])
            self._history[record.job] = (row["prompt_tokens"] or 0) + (row["completion_tokens"] or 0) * plain
        return shared

    def _label(self, text: str | None) -> str | None:
        return text and self._redactor.text(text)[:200]

    def _text(self, text: str) -> str | None:
        if self._store_text == "head":
            return self._redactor.text(text[: _HEAD + _LONGEST_SECRET])[:_HEAD]
        return self._redactor.text(text) if self._store_text == "full" else None

    def _count(self, text: str) -> int | None:
        return len(self._ruler.tokenizer.encode(text)) if self._ruler.tokenizer else None

    def _prompt_tokens(self, turn: Turn, record: Record, media: list[Any]) -> tuple[int | None, str | None]:
        if record.usage.get("prompt"):
            return record.usage["prompt"], "usage"
        if ids := record.prompt_token_ids or turn.token_ids:
            return len(ids), "token_ids"
        if record.failure:
            return None, None
        if not media:
            count = (turn.tokens or self._ruler.count(turn)) if self._ruler.tokenizer else None
            return count, None if count is None else "tokenizer"
        counts = [turn.tokens or self._ruler.count(turn), *(getattr(part, "tokens", None) for part in media)]
        return (None, None) if None in counts else (sum(filter(None, counts)), "estimate")
