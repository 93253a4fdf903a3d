"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from aiohttp import web

from ..generation import RequestError, Sampling
from .service import Service, reply, stream

if TYPE_CHECKING:
    from ..engine.speech import Samples, Speech


class _Form(msgspec.Struct):
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: bool = False


class _Transcription:
    """One request's audio, and the text that the model has made of it so far."""

    def __init__(self, service: Service, speech: "Speech", form: _Form, task: str) -> None:
        self._service, self._speech, self._form, self._task = service, speech, form, task
        self._sampling = Sampling.of({"temperature": form.temperature})
        self._arrived = time.monotonic()
        self._language = speech.language_token(form.language) if form.language else None
        self._text, self._seconds, self._given, self._made = "", 0.0, 0, 0

    async def pieces(self, windows: list["Samples"]) -> AsyncGenerator[str, None]:
        """Transcribe one window after another, and yield the text as it comes."""
        service, speech = self._service, self._speech
        self._seconds = speech.seconds(windows)
        for window in windows:
            features = await service.off_loop(speech.features, window)
            if self._language is None and speech.languages:
                with service.generate(*speech.detection(features), arrived=None) as outputs:
                    self._language = (await anext(outputs)).token_id
            prompt = speech.prompt(features, self._language, self._task, self._form.prompt)
            self._given += speech.audio_tokens(window)
            with service.generate([prompt], self._sampling, None if self._made else self._arrived) as outputs:
                async for output in outputs:
                    self._made += 1
                    if piece := output.text if self._text else output.text.lstrip():
                        self._text += piece
                        yield piece

    async def events(self, pieces: AsyncIterator[str]) -> AsyncIterator[dict[str, Any]]:
        async for piece in pieces:
            yield {"type": "transcript.text.delta", "delta": piece}
        yield {"type": "transcript.text.done", "text": self._text, "usage": self._usage()}

    async def whole(self, pieces: AsyncIterator[str]) -> web.Response:
        text = "".join([piece async for piece in pieces])
        if self._form.response_format == "text":
            return web.Response(text=text)
        if self._form.response_format == "json":
            return reply({"text": text, "usage": self._usage()})
        about = {"task": self._task, "language": self._speech.language_name(self._language), "duration": self._seconds}
        return reply(about | {"text": text, "usage": {"type": "duration", "seconds": math.ceil(self._seconds)}})

    def _usage(self) -> dict[str, Any]:
        return {
            "type": "tokens",
            "input_tokens": self._given,
            "input_token_details": {"audio_tokens": self._given, "text_tokens": 0},
            "output_tokens": self._made,
            "total_tokens": self._given + self._made,
            "seconds": self._seconds,
        }


async def audio(service: Service, request: web.Request) -> web.StreamResponse:
    """Answer a request for a transcription or a translation."""
    try:
        posted = await request.post()
        fields = {name: value for name, value in posted.items() if isinstance(value, str) and value}
        form = msgspec.convert(fields, _Form, strict=False)
    except ValueError as error:
        raise RequestError(f"The form cannot be read: {error}") from None
    service.check_model(form.model)
    if not (speech := service.backend.speech):
        raise RequestError("This model does not take audio. Serve one that does, such as openai/whisper-tiny.")
    if not isinstance(file := posted.get("file"), web.FileField):
        raise RequestError("Send the audio as multipart/form-data, in a field named file.", param="file")
    work = _Transcription(service, speech, form, "translate" if request.path.endswith("translations") else "transcribe")
    with file.file:
        windows = await service.off_loop(speech.windows, file.file.read())
    async with aclosing(work.pieces(windows)) as pieces:
        return await (stream(request, work.events(pieces)) if form.stream else work.whole(pieces))
