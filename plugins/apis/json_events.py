"""Parses the JSON of replies: leniently, with its errors and the server's times, and in batches on the fast path."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec

from evalkit.plugin import Parser, Reply, lines_between

_LENIENT = json.JSONDecoder(strict=False)
Event = dict[str, Any]
IDLE_EVENTS = {"ping", "keepalive", "keep-alive", "heartbeat"}

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_decode_strings = msgspec.json.Decoder(list[str]).decode


def loads(data: bytes) -> Any:
    """Parse a reply's JSON, which may have NaN, unpaired surrogates, raw control characters or invalid UTF-8."""
    try:
        return _LENIENT.decode(data.decode("utf-8-sig", "replace"))
    except RecursionError:
        raise ValueError("the reply's JSON is nested too deeply") from None
    except ValueError:
        raise ValueError(f"the reply is not JSON: {excerpt(data)}") from None


def excerpt(data: bytes) -> str:
    """Return the start of a reply. It is long so as not to cut a secret; evalkit shortens it after redacting it."""
    return data[:16384].decode(errors="replace")


def message_of(error: Any) -> str:
    """Return the message inside an error's value, however deeply a server has wrapped it."""
    if isinstance(error, dict):
        for key in ("error", "message", "detail", "msg"):
            if error.get(key) and error[key] is not True:
                return message_of(error[key])
    return error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)


def error_message(body: bytes) -> str:
    """Return the message in an error's body, with the field that it blames."""
    try:
        error = loads(body)
    except ValueError:
        return excerpt(body)
    message = message_of(error)
    inner = error.get("error", error) if isinstance(error, dict) else None
    field = inner.get("param") if isinstance(inner, dict) else None
    return f"{message} ({field})" if isinstance(field, str) and field not in message else message


def section(parent: Any, name: str) -> Event:
    """Return the object under a key, or an empty one if the server sent anything else."""
    child = parent.get(name) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}


def _seconds(milliseconds: Any) -> float | None:
    return milliseconds / 1e3 if type(milliseconds) in (int, float) and abs(milliseconds) < 1e12 else None


def read_metrics(reply: Reply, metrics: Any) -> None:
    """Report the `metrics` of vLLM and the bundled server. Their time to first token starts after the queue."""
    if isinstance(metrics, dict):
        queue, prefill = metrics.get("queue_time_ms"), metrics.get("time_to_first_token_ms")
        # A server that tells no queue time may mean the whole wait by that name.
        reply.server_times(queue=_seconds(queue), prefill=None if queue is None else _seconds(prefill))


def read_timings(reply: Reply, timings: Any) -> None:
    """Report llama.cpp's `timings`, which have no queue time, with the counts of its speculative decoding."""
    if isinstance(timings, dict):
        reply.server_times(prefill=_seconds(timings.get("prompt_ms")))
        reply.usage(drafted=timings.get("draft_n"), accepted=timings.get("draft_n_accepted"))


class JsonParser(Parser):
    """The base parser for replies whose events are JSON objects. It handles their errors and `[DONE]`."""

    def streamed(self, event: Event, kind: str) -> None:
        raise ValueError("the reply is a stream, which this API does not read")

    def complete(self, reply: Any) -> bool:
        """Read a reply that was not streamed. False if it is not one of this API's."""
        raise NotImplementedError

    def done(self) -> None:
        """Handle `[DONE]`. A gateway may append that to a broken stream, so by default it does not end the reply."""

    def note_model(self, reply: Event) -> None:
        """Report the model that a reply names, if it names one."""
        if isinstance(model := reply.get("model"), str) and model:
            self.reply.answered_by(model)

    def identify(self, reply: Event) -> None:
        """Report a reply's id and its model, where it has them."""
        if reply.get("id"):
            self.reply.identify(str(reply["id"]))
        self.note_model(reply)

    def event(self, data: bytes, name: str) -> None:
        if name == "error":
            return self.reply.fail(error_message(data))
        if name in IDLE_EVENTS or data.strip() in (b"", b"null"):
            return None
        if data.strip() == b"[DONE]":
            return self.done()
        if not isinstance(event := loads(data), dict):
            raise ValueError(f"an event is not a JSON object: {excerpt(data)}")
        if _is_error(event):
            return self.reply.fail(error_message(data))
        return self.streamed(event, str(event.get("type") or name))

    def whole(self, body: bytes) -> None:
        if _is_error(reply := loads(body)):
            self.reply.fail(error_message(body))
        elif not self.complete(reply):
            raise ValueError(f"the reply is not one of this API's: {excerpt(body)}")


def _is_error(event: Any) -> bool:
    if not isinstance(event, dict):
        return False
    return bool(event.get("error") or event.get("detail")) or "error" in (event.get("type"), event.get("object"))


class NoError(msgspec.Struct, gc=False, kw_only=True):
    """The base of the fast path's event types. Decoding fails on an event that may be an error."""

    error: None = None
    detail: None = None
    object: None = None


def leading(decode: Callable[[bytes], T], events: Iterable[bytes]) -> list[T]:
    """Decode events up to the first that does not fit the decoder's type, which is left for `Parser.event`."""
    decoded: list[T] = []
    with suppress(ValueError, RecursionError):
        decoded.extend(map(decode, events))
    return decoded


def strings_between(before: bytes, after: bytes, events: list[bytes]) -> list[str]:
    """Decode, in one call, the leading events that are exactly `before`, a JSON string and `after`."""
    middles = lines_between(events, before, after)
    try:
        strings = _decode_strings(b"[%b]" % b",\n".join(middles))  # no string holds a line break, so none spans two
    except ValueError:
        return []
    return strings if len(strings) == len(middles) else []
