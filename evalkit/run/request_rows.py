"""Makes a request's row from what was sent and what came back, redacted and cut to size."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..analysis.measure import mask_ignored, measure
from ..analysis.reply_origin import Replays
from ..analysis.token_counts import at_least
from ..load.conversation import NextTurn
from ..load.feeder import Pending
from ..load.record import Record, is_json_object
from ..plugin import Audio, Batch, Image, Turn
from ..plugin.turn import Part
from ..redact import Redactor, without_quotations
from ..store.rows import RequestRow, pack_logprobs
from ..workload.marks import SHORT_PROMPT
from ..workload.token_counter import TokenCounter, text_of, tools_of

_WORTH_TOKENIZING = 200  # bytes
_RUNS = re.compile(r"[A-Za-z]+|[0-9]{1,4}")  # a token seldom spans two of these, even in code or tables

_SMALLEST_STEP, _GROWTH = 8, 1.05  # prefixes are compared at lengths this far apart, in bytes and as a factor
_MOST_REMEMBERED = 500_000
_BYTES_PER_TOKEN = 3  # at the least, for text beside media

HEAD = 2000  # the characters that `--store-text head` keeps
_LONGEST_SECRET = 8192  # redact this far past the cut, so that no part of one is left before it


class ConversationTokens:
    """The tokens so far of each agent of each open conversation, which its next prompt includes."""

    def __init__(self) -> None:
        self._tokens: dict[int, dict[int, int]] = {}

    def before(self, record: Record) -> int:
        return self._tokens.get(record.job, {}).get(record.agent, 0)

    def keep(self, record: Record, tokens: int) -> None:
        if record.last:
            self._tokens.pop(record.job, None)
        else:
            self._tokens.setdefault(record.job, {})[record.agent] = tokens


class PromptFloor:
    """A lower bound on a prompt's tokens. A server that reports fewer has truncated the prompt.

    Only the text is counted, since a server's template and its way of writing tools may not be ours.
    """

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._tokens = lru_cache(maxsize=4)(self._count)  # one prompt may be sent again and again
        self._conversations = ConversationTokens()

    def of(self, turn: NextTurn, record: Record) -> int | None:
        """Return the lower bound for one request."""
        before = self._conversations.before(record) if turn.follows_history else 0
        if record.failure or not (counted := record.usage.get("prompt")):
            self._conversations.keep(record, before)
            return None
        new = turn.new if turn.follows_history else turn.whole
        if new.token_ids:
            return len(new.token_ids)
        exact = new.tokens if isinstance(new.prompt, str) and self._counter.tokenizer else None
        least = before + (max(0, exact - (self._counter.overhead or 0)) if exact else self._tokens(text_of(new)))
        replied = self._tokens(record.choices[0].text) if record.choices and not record.last else 0
        replied = min(replied, record.usage.get("completion") or replied)  # the server's tokens may be longer
        self._conversations.keep(record, max(least, counted) + replied)
        return least

    def _count(self, text: str) -> int:
        tokenizer = self._counter.tokenizer
        if tokenizer and len(text.encode(errors="replace")) > _WORTH_TOKENIZING:
            return len(tokenizer.encode(text))
        return max(at_least(text), _RUNS.subn("", text)[1] * 9 // 10)


class SharedPrefixes:
    """Remembers a hash of each prefix that a command has sent, to tell what a prefix cache may rightly hold."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def tokens(self, turn: Turn, prompt_tokens: int) -> int:
        """Return about how many of a prompt's tokens had been sent before, and remember the prompt."""
        tools = tools_of(turn)
        text = (json.dumps(tools, default=str) if tools else "") + (" ".join(map(str, turn.token_ids)) or text_of(turn))
        data, key, end, shared = text.encode(errors="replace"), hash(turn.model), 0, 0
        while end < len(data):
            start, end = end, min(len(data), max(end + _SMALLEST_STEP, int(end * _GROWTH)))
            key = hash((key, data[start:end]))
            if key in self._recent or key in self._older:
                shared = end
            self._recent.add(key)
        if len(self._recent) > _MOST_REMEMBERED / 2:
            self._older, self._recent = self._recent, set()
        if shared <= SHORT_PROMPT:
            return 0
        if turn.media:
            return min(prompt_tokens, shared // _BYTES_PER_TOKEN)
        return prompt_tokens * shared // max(1, len(data))


def _digest(kind: str, data: bytes) -> dict[str, Any]:
    return {"type": kind, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _shown(part: Any) -> Any:
    if isinstance(part, Image | Audio):
        return _digest(type(part).__name__.lower(), part.data)
    return part if isinstance(part, str) else _digest(str(part.get("type")), json.dumps(part, default=str).encode())


def describe(turn: Turn) -> str:
    """Return a prompt as it is stored: plain text as it is, and anything else as JSON, with media as hashes."""
    if (text := turn.text) is not None:
        return text
    if isinstance(batch := turn.prompt, Batch):
        texts = list(batch.texts)
        return json.dumps(texts if batch.query is None else {"query": batch.query, "texts": texts}, ensure_ascii=False)
    shown = []
    for message in turn.messages:
        content = message.content if isinstance(message.content, str) else list(map(_shown, message.parts))
        shown.append({"role": message.role, "content": content, **message.fields})
    return json.dumps(turn.token_ids or shown, ensure_ascii=False, default=str)


def _audio_seconds(media: list[Part], record: Record) -> float | None:
    lengths = [part.seconds or 0.0 for part in media if isinstance(part, Audio)]
    return sum(lengths) if lengths and all(lengths) else record.audio_seconds


def add_place(row: RequestRow, sent: Pending, record: Record, origin: float = 0.0, first_seq: int = 0) -> None:
    """Add to a row where its request stands in the run, and in time."""
    assert sent.seq is not None
    row.seq, row.conversation = first_seq + sent.seq, first_seq + record.job
    row.warmup, row.turn, row.attempt = record.warmup, record.turn, record.attempt
    row.turns, row.think_time = max(len(sent.prompt.turns), record.turn + 1), record.think_time
    row.worker, row.replica, row.resent = sent.worker, sent.replica, record.resent
    row.due_time, row.end_time = origin + record.due, origin + record.ended
    if record.written is not None:
        row.start_time, row.send_delay = origin + record.written, max(0.0, record.written - record.due)
    row.slot_wait, row.connect_time, row.client_lag = record.slot_wait, record.connect_time, record.lag
    row.linger, row.ends_conversation = record.linger, record.completes


@dataclass
class RowMaker:
    """Makes the rows of one run, or of one of its traffic classes."""

    counter: TokenCounter
    run_redactor: Redactor
    store_text: str
    first_seq: int = 0  # from which a resumed run goes on, in a later segment
    segment: int = 0  # stored as `sitting`
    prefixes: SharedPrefixes | None = None  # of the command's prompts
    replays: Replays | None = None  # which remembers the command's replies

    def __post_init__(self) -> None:
        self._redactor = self.run_redactor  # it is set again for each request
        self._floor = PromptFloor(self.counter)
        self._decode = self.counter.tokenizer.decode if self.counter.tokenizer else None
        self._conversations = ConversationTokens()  # the tokens that the server has seen

    def row(self, sent: Pending, record: Record, origin: float) -> RequestRow:
        """Return one request's row. `origin` is the run's zero in Unix seconds."""
        self._redactor = self._redactor_for(sent.turn.whole, record)
        row = measure(record, sent.request, self._count)
        add_place(row, sent, record, origin, self.first_seq)
        row.sitting = self.segment
        self._add_request(row, sent, record)
        self._add_reply(row, sent, record)
        if self.replays and row.status == "ok":
            row.replayed = self.replays.is_replay(row) or record.from_cache
        return row

    def _add_request(self, row: RequestRow, sent: Pending, record: Record) -> None:
        new, turn, request = sent.turn.new, sent.turn.whole, sent.request
        media = turn.media
        choices = len(record.choices) if record.choices and not record.failure else request.choices
        row.prompt_id, row.model, row.label = self._label(turn.id), self._label(turn.model), self._label(turn.label)
        row.traffic_class, row.sub_agent = self._label(turn.traffic_class), self._label(turn.sub_agent)
        row.abandon_after = turn.abandon_after
        row.inputs, row.audio_seconds, row.reused = request.inputs, _audio_seconds(media, record), sent.prompt.reused
        row.prompt_tokens, row.prompt_token_source = self._prompt_tokens(turn, record, media)
        row.asked_prompt_tokens = None if media else turn.tokens
        row.least_prompt_tokens = self._floor.of(sent.turn, record)
        row.shared_tokens = self._shared_tokens(sent.turn, record, row)
        row.min_tokens = request.min_tokens and request.min_tokens * choices
        row.max_tokens = request.max_tokens and request.max_tokens * choices
        if self.store_text != "none":  # ids spell the text out too
            row.prompt, row.prompt_token_ids = self._text(describe(new)), record.prompt_token_ids or None

    def _add_reply(self, row: RequestRow, sent: Pending, record: Record) -> None:
        turn, calls = sent.turn.whole, [call for choice in record.choices for call in choice.tool_calls]
        row.http_status, row.response_id = record.http_status, self._label(record.response_id)
        row.error = self._error(record.failure.message, turn) if record.failure else None
        row.finish_reason, row.reply_model = self._label(row.finish_reason), self._label(record.model)
        row.mask_ignored = mask_ignored(record, sent.request.allowed_token_ids, self._decode)
        row.extra = self._redactor.values(record.extra) if record.extra else None
        if sent.request.inputs is not None:
            row.completion_tokens = row.token_source = row.output_words = row.output_characters = None
        if calls or tools_of(turn):
            row.tool_call_count = len(calls)
            row.valid_tool_calls = sum(is_json_object(call["arguments"]) for call in calls)
        if calls:
            row.tool_calls = [
                {"name": self._redactor.text(call["name"]), "arguments": self._text(call["arguments"])}
                for call in calls
            ]
        if record.choices:
            first = record.choices[0]
            row.output = self._text(first.text)
            row.token_ids = None if row.output is None else first.token_ids or None
            row.reasoning = self._text(first.reasoning) if first.reasoning else None
            # Log probabilities reveal the reply's text, so they are stored only if all of that text is.
            if record.logprobs and row.output == first.text and (row.reasoning or "") == first.reasoning:
                row.logprobs = pack_logprobs(record.logprobs)
        if markers := sent.prompt.markers:
            said = markers.found_in(" ".join(f"{choice.reasoning} {choice.text}" for choice in record.choices))
            asked = markers.found_in(" ".join(text_of(planned) for planned in sent.prompt.turns))
            row.own_marker, row.foreign_marker = bool(said & asked), bool(said - asked)

    def _error(self, message: str, turn: Turn) -> str:
        message = self._redactor.error(message)[:HEAD]
        return without_quotations(message, text_of(turn)) if self.store_text == "none" else message

    def _redactor_for(self, turn: Turn, record: Record) -> Redactor:
        """Return a redactor that also knows this request's headers and fields, which a server may echo."""
        if not (turn.headers or (turn.fields and record.failure)):
            return self.run_redactor
        redactor = self.run_redactor.knowing(turn.headers.values())
        if record.failure:
            redactor.fields({name: value for name, value in turn.fields.items() if name != "tools"})
        return redactor

    def _shared_tokens(self, turn: NextTurn, record: Record, row: RequestRow) -> int:
        shared = self._conversations.before(record) if turn.follows_history else turn.whole.shared_tokens
        is_known = shared or turn.whole.tokens or record.turn or row.inputs  # to the dataset
        if self.prefixes and not is_known:
            shared = self.prefixes.tokens(turn.whole, row.prompt_tokens or 0)
        # Reasoning is fed back only with tool calls. Otherwise a cache can hold no more than the prompt before it.
        only = record.choices[0] if len(record.choices) == 1 else None
        plain = only and (only.message_fields or not (only.reasoning or row.reasoning_tokens))
        fed_back = row.completion_tokens if plain else None
        self._conversations.keep(record, shared if record.failure else (row.prompt_tokens or 0) + (fed_back or 0))
        return shared

    def _label(self, text: str | None) -> str | None:
        return text and self._redactor.text(text)[:200]

    def _text(self, text: str) -> str | None:
        if self.store_text == "head":
            return self._redactor.text(text[: HEAD + _LONGEST_SECRET])[:HEAD]
        return self._redactor.text(text) if self.store_text == "full" else None

    def _count(self, text: str) -> int | None:
        return len(self.counter.tokenizer.encode(text)) if self.counter.tokenizer else None

    def _prompt_tokens(self, turn: Turn, record: Record, media: list[Any]) -> tuple[int | None, str | None]:
        if record.usage.get("prompt"):
            return record.usage["prompt"], "usage"
        if ids := record.prompt_token_ids or turn.token_ids:
            return len(ids), "token_ids"
        if record.failure:
            return None, None
        if not media:
            count = (turn.tokens or self.counter.count(turn)) if self.counter.tokenizer else None
            return count, None if count is None else "tokenizer"
        counts = [turn.tokens or self.counter.count(turn), *(getattr(part, "tokens", None) for part in media)]
        return (None, None) if None in counts else (sum(filter(None, counts)), "estimate")
