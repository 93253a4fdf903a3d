"""Embeddings and reranking: texts in, and nothing generated."""

from typing import Any

import msgspec

from evalkit.plugin import Batch, EvalkitError, Launch, Parser, Reply, Request, Server, Target, Turn

from .bundled import bundled_server
from .json_api import JsonApi, whole_number
from .json_events import JsonParser, section

_DEMO_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class _Vector(msgspec.Struct, gc=False):
    embedding: msgspec.Raw


class _Vectors(msgspec.Struct, gc=False):
    data: list[_Vector]
    usage: Any = None
    error: None = None


def _report(reply: Reply, results: int, usage: Any) -> None:
    usage = usage if isinstance(usage, dict) else {}
    reply.usage(prompt=usage.get("prompt_tokens") or usage.get("total_tokens"), results=results)


class _EmbeddingParser(JsonParser):
    def whole(self, body: bytes) -> None:
        try:  # the vectors stay unparsed, or a batch would keep the worker busy
            vectors = msgspec.json.decode(body, type=_Vectors)
        except (ValueError, RecursionError):
            return super().whole(body)
        filled = sum(len(vector.embedding) > 4 for vector in vectors.data)  # more than null or []
        return _report(self.reply, filled, vectors.usage)

    def complete(self, reply: Any) -> bool:
        if known := isinstance(reply, dict) and isinstance(reply.get("data"), list):
            _report(self.reply, sum(bool(item.get("embedding")) for item in reply["data"]), reply.get("usage"))
        return known


class _RerankParser(JsonParser):
    def complete(self, reply: Any) -> bool:
        # SGLang and TEI give a bare list, and Voyage calls it data.
        results = reply.get("results", reply.get("data")) if isinstance(reply, dict) else reply
        if not (isinstance(results, list) and all(isinstance(item, dict) for item in results)):
            return False
        scored = sum(item.get("relevance_score", item.get("score")) is not None for item in results)
        _report(self.reply, scored, section(reply, "usage"))
        return True


class Embedding(JsonApi):
    """OpenAI's embeddings, of one text or a --batch-size."""

    routes = ("/embeddings",)

    def is_chat(self, target: Target) -> bool:
        return False

    def request(self, turn: Turn, target: Target) -> Request:
        batch = turn.prompt if isinstance(turn.prompt, Batch) and turn.prompt.query is None else None
        given = list(batch.texts) if batch else turn.token_ids or turn.text
        if not given or turn.tools:
            raise EvalkitError("--api openai_embedding takes plain texts, and no messages, queries or tools.")
        body = self.overlaid({"model": target.model, "input": given}, turn)
        count = len(given) if batch else 1
        return self.post(body, target, inputs=count, results=count)

    def parser(self, reply: Reply) -> Parser:
        return _EmbeddingParser(reply)

    def server(self, launch: Launch) -> Server:
        return bundled_server(launch, demo=_DEMO_MODEL)


class Rerank(JsonApi):
    """Ranks documents against a query, as vLLM, SGLang, llama.cpp, TEI, Jina and Cohere do."""

    routes = ("/rerank", "/reranks", "/reranking")
    optional = {"documents": "texts"}  # as TEI calls them
    defaults = {"dataset": "random_rerank", "file_dataset": "rerank"}

    def is_chat(self, target: Target) -> bool:
        return False

    def request(self, turn: Turn, target: Target) -> Request:
        if not isinstance(batch := turn.prompt, Batch) or batch.query is None or turn.tools:
            raise EvalkitError(
                "--api openai_rerank takes a query with documents. Use --dataset rerank or random_rerank."
            )
        own = {"model": target.model, "query": batch.query, "documents": list(batch.texts)}
        body = self.overlaid(self.adapted(own, target), turn)
        count = len(batch.texts)
        return self.post(body, target, inputs=count, results=min(count, whole_number(body.get("top_n")) or count))

    def probe(self, turn: Turn, target: Target) -> Request:
        return self.request(Turn(Batch(["Hello"], "Hello")), target)

    def parser(self, reply: Reply) -> Parser:
        return _RerankParser(reply)
