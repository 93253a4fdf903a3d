"""OpenAI's transcriptions and translations."""

import hashlib
import io
import json
import re
import wave
from typing import Any

from evalkit.plugin import Audio, EvalkitError, Message, Parser, Reply, Request, Target, Turn, option

from .json_api import Body, JsonApi
from .json_events import Event, JsonParser, section
from .openai_reply import OpenAIParser


def _silence() -> Audio:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    return Audio(file.getvalue())


def _multipart(fields: dict[str, Any], audio: Audio) -> tuple[str, bytes]:
    """Return a form's boundary and body. The boundary is a hash of the content, so the content cannot hold it."""
    suffix, pieces = re.sub(r"\W", "", audio.format), []
    for name, value in fields.items():
        name = re.sub(r'["\r\n]', "", name)
        if isinstance(value, list) and not name.endswith("[]"):
            name += "[]"
        for item in value if isinstance(value, list) else [value]:
            pieces.append(f'name="{name}"\r\n\r\n{item if isinstance(item, str) else json.dumps(item)}'.encode())
    kind = {"mp3": "mpeg", "m4a": "mp4"}.get(suffix, suffix)
    pieces.append(f'name="file"; filename="audio.{suffix}"\r\nContent-Type: audio/{kind}\r\n\r\n'.encode() + audio.data)
    boundary = hashlib.sha256(b"".join(pieces)).hexdigest()[:40].encode()
    parts = (b"--%b\r\nContent-Disposition: form-data; %b\r\n" % (boundary, piece) for piece in pieces)
    return boundary.decode(), b"".join([*parts, b"--%b--\r\n" % boundary])


class _Windows(OpenAIParser):
    """Long audio comes in windows, each with a finish reason of its own. Only `[DONE]` ends the transcript."""

    _reason = ""

    def _finish(self, reason: str, index: int) -> None:
        if reason != "stop" and reason != "length":  # it may tell of a failure
            self.reply.finish(reason)
        if self._reason != "length":
            self._reason = reason

    def _done(self) -> None:
        if self._reason:
            self.reply.finish(self._reason)
        self.reply.end()


class _Parser(JsonParser):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._chunks: Parser | None = None  # vLLM streams a transcript as chat does
        self._has_output = False

    def event(self, data: bytes, name: str) -> None:
        if not self._chunks:
            super().event(data, name)
        if self._chunks:  # which this very event may have shown
            self._chunks.event(data, name)

    def streamed(self, event: Event, kind: str) -> None:
        if "choices" in event:
            self._chunks = _Windows(self.reply)
        elif kind == "transcript.text.delta":
            self._has_output = True
            self.reply.text(event["delta"])
        elif kind == "transcript.text.done":
            self.complete(event | {"text": ""} if self._has_output else event)
            self.reply.end()

    def complete(self, reply: Any) -> bool:
        if not (isinstance(reply, dict) and isinstance(reply.get("text"), str)):
            return False
        usage = section(reply, "usage")
        self.reply.text(reply["text"])
        audio_tokens = section(usage, "input_token_details").get("audio_tokens")
        self.reply.usage(prompt=usage.get("input_tokens"), completion=usage.get("output_tokens"), audio=audio_tokens)
        self.reply.audio_seconds(reply.get("duration") or usage.get("seconds") or 0)
        self.reply.finish("stop")
        return True


class Transcription(JsonApi):
    """Speech to text in its own language."""

    parser_class = _Parser
    routes = ("/audio/transcriptions",)
    demo_model = "openai/whisper-tiny"
    optional = {"stream_include_usage": None, "temperature": None}
    defaults = {"dataset": "random_audio", "file_dataset": "audio"}

    stream: bool = option(True, "Stream replies, which is needed to measure TTFT and ITL. On by default.")
    temperature: float = option(0.0, "Sampling temperature. Default: 0.", minimum=0)
    language: str | None = option(
        None, "The audio's language, such as en. Default: the server detects it.", metavar="CODE"
    )

    def request(self, turn: Turn, target: Target) -> Request:
        if len(turn.media) != 1 or not isinstance(audio := turn.media[0], Audio):
            raise EvalkitError("This API takes one audio clip per request. Use --dataset audio or random_audio.")
        defaults: Body = {"model": target.model, "language": self.language, "temperature": self.temperature}
        defaults["prompt"] = turn.messages[-1].text or None
        if self.stream:
            defaults |= {"stream": True, "stream_include_usage": True}  # or vLLM sends no usage
        fields = self.overlaid(self.adapted(defaults, target), turn)
        if fields.get("response_format", "json") in ("text", "srt", "vtt"):
            raise EvalkitError(
                "response_format must be JSON, or a truncated reply cannot be detected. Take it out of --extra-args."
            )
        boundary, body = _multipart(fields, audio)
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", **self.credentials(target)}
        framing: Any = "sse" if fields.get("stream") else "whole"
        return Request(self.base(target) + self.route(target), body, headers, framing=framing)

    def probe(self, turn: Turn, target: Target) -> Request:
        return self.request(Turn([Message("user", [_silence()])]), target)


class Translation(Transcription):
    """Speech to English text."""

    routes = ("/audio/translations",)
