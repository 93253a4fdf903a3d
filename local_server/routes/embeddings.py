"""/v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from ..generation import RequestError, TokenId, checked
from .service import SERVICE, reply
from .unsupported import refuse_unsupported

_MAX_INPUTS = 2048


class _Body(msgspec.Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True


async def embeddings(request: web.Request) -> web.Response:
    """Answer a request for the embeddings of one or more inputs."""
    service = request.app[SERVICE]
    fields = await service.read(request)
    refuse_unsupported(fields, _Body.__struct_fields__)
    body, backend = checked(fields, _Body), service.backend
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
