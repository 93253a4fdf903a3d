"""The application: its routes, its key, and errors in OpenAI's shape."""

import hmac
import logging
from importlib.metadata import version

from aiohttp import web
from aiohttp.typedefs import Handler

from ..generation import Load, RequestError, TokenId, checked
from .audio import audio
from .chat import ChatRequest, chat
from .completions import completions
from .embeddings import embeddings
from .service import SERVICE, Service, error_body, reply

MAX_BODY = 32 * 2**20
_OPEN_PATHS = ("/health", "/metrics")


async def _health(request: web.Request) -> web.Response:
    request.app[SERVICE].backend.load()
    return reply({"status": "ok"})


async def _metrics(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    page = service.metrics.page(service.loaded.load() if service.loaded else Load(0, 0, 0.0))
    return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _reset_prefix_cache(request: web.Request) -> web.Response:
    request.app[SERVICE].backend.reset_prefix_cache()
    return reply({"success": True})


async def _models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    card = {"id": service.model, "object": "model", "created": service.started, "owned_by": "evalkit"}
    card["max_model_len"] = service.backend.max_model_len
    if "name" not in request.match_info:
        return reply({"object": "list", "data": [card]})
    service.check_model(request.match_info["name"])
    return reply(card)


async def _tokenize(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    body, backend = await service.read(request), service.backend
    if "messages" in body:
        ids = (await service.off_loop(ChatRequest(body, backend).prompt)).ids
    elif isinstance(body.get("prompt"), str):
        ids = await service.off_loop(
            backend.encode, body["prompt"], checked(body.get("add_special_tokens", True), bool)
        )
    else:
        raise RequestError("Give a prompt as text, or messages.", param="prompt")
    return reply({"count": len(ids), "max_model_len": backend.max_model_len, "tokens": ids})


async def _version(_: web.Request) -> web.Response:
    return reply({"version": f"evalkit {version('evalkit-perf')}"})


async def _detokenize(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    ids = checked((await service.read(request)).get("tokens"), list[TokenId])
    if max(ids, default=0) >= (size := service.backend.vocabulary_size):
        raise RequestError(f"tokens has an id outside the vocabulary of {size}.", param="tokens")
    return reply({"prompt": await service.off_loop(service.backend.decode, ids)})


def create_app(service: Service, api_key: str | None = None) -> web.Application:
    """Return the web application. With a key, all but /health and /metrics need it."""

    def admit(request: web.Request) -> None:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        keyed = api_key and request.path not in _OPEN_PATHS
        if keyed and not hmac.compare_digest(offered, f"Bearer {api_key}".encode()):
            raise RequestError("The API key is missing or wrong.", 401, code="invalid_api_key")
        if (request.content_length or 0) > MAX_BODY:
            raise RequestError(f"The body is over the limit of {MAX_BODY >> 20} MiB.", 413)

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

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY)
    app[SERVICE] = service
    app.add_routes(
        [
            web.get("/health", _health),
            web.get("/version", _version),
            web.get("/metrics", _metrics),
            web.get("/v1/models", _models),
            web.get("/v1/models/{name:.+}", _models),
            web.post("/v1/chat/completions", chat),
            web.post("/v1/completions", completions),
            web.post("/v1/embeddings", embeddings),
            web.post("/v1/audio/transcriptions", audio),
            web.post("/v1/audio/translations", audio),
            web.post("/reset_prefix_cache", _reset_prefix_cache),
            web.post("/tokenize", _tokenize),
            web.post("/detokenize", _detokenize),
        ]
    )
    return app
