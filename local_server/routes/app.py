"""The application: its table of routes, the short ones among them, its key, and errors in OpenAI's shape."""

import base64
import hmac
import logging
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta

from ..generation import Load, RequestError, TokenId, checked
from .answering import refuse_unsupported
from .audio import audio
from .chat import ChatRequest, chat
from .completions import completions
from .service import Service, error_body, reply

_MAX_INPUTS = 2048
_MAX_BODY = 32 * 2**20
_OPEN_PATHS = ("/health", "/metrics")


async def _health(service: Service, request: web.Request) -> web.Response:
    service.backend.load()
    return reply({"status": "ok"})


async def _metrics(service: Service, request: web.Request) -> web.Response:
    page = service.metrics.page(service.loaded.load() if service.loaded else Load(0, 0, 0.0))
    return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _reset_prefix_cache(service: Service, request: web.Request) -> web.Response:
    service.backend.reset_prefix_cache()
    return reply({"success": True})


async def _models(service: Service, request: web.Request) -> web.Response:
    card = {"id": service.model, "object": "model", "created": service.started, "owned_by": "evalkit"}
    card["max_model_len"] = service.backend.max_model_len
    if "name" not in request.match_info:
        return reply({"object": "list", "data": [card]})
    service.check_model(request.match_info["name"])
    return reply(card)


async def _tokenize(service: Service, request: web.Request) -> web.Response:
    body, backend = await service.read(request), service.backend
    if "messages" in body:
        ids = (await service.off_loop(ChatRequest(body, backend).prompt)).ids
    elif isinstance(body.get("prompt"), str):
        special = checked(body.get("add_special_tokens", True), bool)
        ids = await service.off_loop(backend.encode, body["prompt"], special)
    else:
        raise RequestError("Give a prompt as text, or messages.", param="prompt")
    return reply({"count": len(ids), "max_model_len": backend.max_model_len, "tokens": ids})


async def _version(service: Service, request: web.Request) -> web.Response:
    return reply({"version": f"evalkit {version('evalkit-perf')}"})


async def _detokenize(service: Service, request: web.Request) -> web.Response:
    ids = checked((await service.read(request)).get("tokens"), list[TokenId])
    if max(ids, default=0) >= (size := service.backend.vocabulary_size):
        raise RequestError(f"tokens has an id outside the vocabulary of {size}.", param="tokens")
    return reply({"prompt": await service.off_loop(service.backend.decode, ids)})


class _EmbeddingsBody(msgspec.Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True


async def _embeddings(service: Service, request: web.Request) -> web.Response:
    """Answer a request for the embeddings of one or more inputs."""
    fields = await service.read(request)
    refuse_unsupported(fields, _EmbeddingsBody.__struct_fields__)
    body, backend = checked(fields, _EmbeddingsBody), service.backend
    if (embed := getattr(backend, "embed", None)) is None:
        raise RequestError("This model gives no embeddings. Serve one such as sentence-transformers/all-MiniLM-L6-v2.")
    given = [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input
    if len(given) > _MAX_INPUTS:
        raise RequestError(f"Give at most {_MAX_INPUTS} inputs.", param="input")

    def work() -> tuple[int, list[Any]]:
        special = body.add_special_tokens
        inputs = [
            backend.encode(item, special) if isinstance(item, str) else checked(item, list[TokenId]) for item in given
        ]
        vectors = embed(inputs)
        if body.encoding_format == "base64":
            return sum(map(len, inputs)), [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors]
        return sum(map(len, inputs)), vectors.tolist()

    tokens, vectors = await service.off_loop(work)
    service.metrics.prompt_tokens.inc(tokens)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"object": "list", "model": service.model, "data": data, "usage": usage})


_ROUTES = [
    ("GET", "/health", _health),
    ("GET", "/version", _version),
    ("GET", "/metrics", _metrics),
    ("GET", "/v1/models", _models),
    ("GET", "/v1/models/{name:.+}", _models),
    ("POST", "/v1/chat/completions", chat),
    ("POST", "/v1/completions", completions),
    ("POST", "/v1/embeddings", _embeddings),
    ("POST", "/v1/audio/transcriptions", audio),
    ("POST", "/v1/audio/translations", audio),
    ("POST", "/reset_prefix_cache", _reset_prefix_cache),
    ("POST", "/tokenize", _tokenize),
    ("POST", "/detokenize", _detokenize),
]


def create_app(service: Service, api_key: str | None = None) -> web.Application:
    """Return the web application. With a key, all but /health and /metrics need it."""

    def admit(request: web.Request) -> None:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        keyed = api_key and request.path not in _OPEN_PATHS
        if keyed and not hmac.compare_digest(offered, f"Bearer {api_key}".encode()):
            raise RequestError("The API key is missing or wrong.", 401, code="invalid_api_key")
        if (request.content_length or 0) > _MAX_BODY:
            raise RequestError(f"The body is over the limit of {_MAX_BODY >> 20} MiB.", 413)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            admit(request)
            return await handler(request)
        except RequestError as error:
            failure = error
        except web.HTTPException as error:
            failure = RequestError(f"{error.reason}: {request.method} {request.path}", error.status)
        except Exception as error:
            logging.getLogger("evalkit_server").exception("A request failed")
            failure = RequestError(f"The server failed with {type(error).__name__}; its log has more.", 500)
        return reply(error_body(failure), failure.status)

    app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY)
    app.add_routes(web.route(method, path, partial(handler, service)) for method, path, handler in _ROUTES)
    return app
