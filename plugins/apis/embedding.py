"""Embeddings and reranking: texts in, and nothing generated."""

import base64
import math
from array import array
from typing import Any

import msgspec

from evalkit.plugin import Batch, EvalkitError, Request, Target, Turn

from .json_api import JsonApi, whole_number
from .json_events import JsonParser, section

_OF_LISTS = b"[], \t\r\n"
_OF_NUMBERS = _OF_LISTS + b"0123456789+-.eE"


class _Vector(msgspec.Struct, gc=False):
    embedding: msgspec.Raw


class _Vectors(msgspec.Struct, gc=False):
    data: list[_Vector]
    model: Any = None
    usage: Any = None
    error: None = None


def _report(parser: JsonParser, reply: Any, results: int) -> None:
    """Report a reply's model and usage, and how many of its results are sound."""
    usage = section(reply, "usage")
    parser.note_model(reply if isinstance(reply, dict) else {})
    parser.reply.usage(prompt=usage.get("prompt_tokens") or usage.get("total_tokens"), results=results)


def _holds_numbers(vector: bytes) -> bool:
    """Return whether a vector's JSON is a list of finite numbers, or base64 of such. A broken server sends nulls."""
    if not vector.startswith(b'"'):
        return vector.startswith(b"[") and bool(vector.strip(_OF_LISTS)) and not vector.translate(None, _OF_NUMBERS)
    try:
        floats = array("f", base64.b64decode(msgspec.json.decode(vector), validate=True))
    except ValueError:
        return False
    return bool(floats) and math.isfinite(sum(floats))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


class _EmbeddingParser(JsonParser):
    def whole(self, body: bytes) -> None:
        try:  # the vectors stay unparsed, or a batch would keep the worker busy
            vectors = msgspec.json.decode(body, type=_Vectors)
        except (ValueError, RecursionError):
            return super().whole(body)
        sound = sum(_holds_numbers(bytes(row.embedding)) for row in vectors.data)
        return _report(self, msgspec.structs.asdict(vectors), sound)

    def complete(self, reply: Any) -> bool:
        if known := isinstance(reply, dict) and isinstance(reply.get("data"), list):
            vectors = (msgspec.json.encode(item.get("embedding")) for item in reply["data"])  # NaN becomes null
            _report(self, reply, sum(map(_holds_numbers, vectors)))
        return known


class _RerankParser(JsonParser):
    def complete(self, reply: Any) -> bool:
        # SGLang and TEI give a bare list, and Voyage calls it data.
        results = reply.get("results", reply.get("data")) if isinstance(reply, dict) else reply
        if not (isinstance(results, list) and all(isinstance(item, dict) for item in results)):
            return False
        _report(self, reply, sum(_is_number(item.get("relevance_score", item.get("score"))) for item in results))
        return True


class Embedding(JsonApi):
    """OpenAI's embeddings, of one text or a --batch-size."""

    parser_class = _EmbeddingParser
    routes = ("/embeddings",)
    demo_model = "sentence-transformers/all-MiniLM-L6-v2"

    def request(self, turn: Turn, target: Target) -> Request:
        batch = turn.prompt if isinstance(turn.prompt, Batch) and turn.prompt.query is None else None
        given = list(batch.texts) if batch else turn.token_ids or turn.text
        if not given or turn.tools:
            raise EvalkitError("--api openai_embedding takes plain texts, and no messages, queries or tools.")
        body = self.overlaid({"model": target.model, "input": given}, turn)
        count = len(given) if batch else 1
        return self.post(body, target, inputs=count, results=count)


class Rerank(JsonApi):
    """Ranks documents against a query, as vLLM, SGLang, llama.cpp, TEI, Jina and Cohere do."""

    parser_class = _RerankParser
    routes = ("/rerank", "/reranks", "/reranking")
    optional = {"documents": "texts"}  # as TEI calls them
    defaults = {"dataset": "random_rerank", "file_dataset": "rerank"}

    def request(self, turn: Turn, target: Target) -> Request:
        if not isinstance(batch := turn.prompt, Batch) or batch.query is None or turn.tools:
            raise EvalkitError(
                "--api openai_rerank takes a query with documents. Use --dataset rerank or random_rerank."
            )
        defaults = {"model": target.model, "query": batch.query, "documents": list(batch.texts)}
        body = self.overlaid(self.adapted(defaults, target), turn)
        count = len(batch.texts)
        return self.post(body, target, inputs=count, results=min(count, whole_number(body.get("top_n")) or count))

    def probe(self, turn: Turn, target: Target) -> Request:
        return self.request(Turn(Batch(["Hello"], "Hello")), target)
