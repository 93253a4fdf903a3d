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
    from ..engine.speech import Speech


class _Form(msgspec.Struct):
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: bool = False


class _Transcription:
    def __init__(self, service: Service, speech: "Speech", form: _Form, task: str) -> None:
        self._service, self._form, self.task, self._speech = service, form, task, speech
        self._sampling = Sampling.of({"temperature": form.temperature})
        self._arrived = time.monotonic()
        self.language = speech.language_token(form.language) if form.language else None
        self.text, self.seconds, self._given, self._made = "", 0.0, 0, 0

    async def read(self, data: bytes) -> None:
        self._windows = await self._service.off_loop(self._speech.windows, data)
        self.seconds = self._speech.seconds(self._windows)

    async def pieces(self) -> AsyncGenerator[str, None]:
        service, speech = self._service, self._speech
        for window in self._windows:
            features = await service.off_loop(speech.features, window)
            if self.language is None and speech.languages:
                with service.generate(*speech.detection(features), self._arrived) as outputs:
                    self.language = (await anext(outputs)).token_id
            prompt = speech.prompt(features, self.language, self.task, self._form.prompt)
            self._given += speech.audio_tokens(window)
            with service.generate([prompt], self._sampling, self._arrived) as outputs:
                async for output in outputs:
                    self._made += 1
                    if piece := output.text if self.text else output.text.lstrip():
                        self.text += piece
                        yield piece

    async def events(self, pieces: AsyncIterator[str]) -> AsyncIterator[dict[str, Any]]:
        async for piece in pieces:
            yield {"type": "transcript.text.delta", "delta": piece}
        yield {"type": "transcript.text.done", "text": self.text, "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        return {
            "type": "tokens",
            "input_tokens": self._given,
            "input_token_details": {"audio_tokens": self._given, "text_tokens": 0},
            "output_tokens": self._made,
            "total_tokens": self._given + self._made,
            "seconds": self.seconds,
        }

    def verbose(self) -> dict[str, Any]:
        usage = {"type": "duration", "seconds": math.ceil(self.seconds)}
        language = self._speech.language_name(self.language)
        return {"task": self.task, "language": language, "duration": self.seconds, "text": self.text, "usage": usage}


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
        await work.read(file.file.read())
    async with aclosing(work.pieces()) as pieces:
        if form.stream:
            return await stream(request, work.events(pieces))
        async for _ in pieces:
            pass
    if form.response_format == "text":
        return web.Response(text=work.text)
    if form.response_format == "verbose_json":
        return reply(work.verbose())
    return reply({"text": work.text, "usage": work.usage()})
