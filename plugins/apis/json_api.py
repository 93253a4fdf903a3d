"""What the built-in APIs share: routes under /v1, a bearer key, JSON bodies, metrics, and the bundled server."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from evalkit.plugin import Api, Launch, Parser, Reply, Request, Server, ServerMetric, Target, Turn, option

from ..extras import require
from .json_events import error_message, loads, section

Body = dict[str, Any]
_VERSION_PAGES = ("/version", "/props", "/api/version", "/server_info")  # of vLLM, llama.cpp, Ollama and SGLang
_ENGINES_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", "evalkit": "evalkit"}

# Maps the Prometheus metrics of vLLM, SGLang and llama.cpp to one set of names.
_METRIC_NAMES = {
    ServerMetric("requests_running", "gauge"): (
        "vllm:num_requests_running sglang:num_running_reqs llamacpp:requests_processing"
    ),
    ServerMetric("requests_waiting", "gauge"): (
        "vllm:num_requests_waiting sglang:num_queue_reqs llamacpp:requests_deferred"
    ),
    ServerMetric("cache_usage", "share"): (
        "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage llamacpp:kv_cache_usage_ratio"
    ),
    ServerMetric("prefix_hits", "counter"): (
        "vllm:prefix_cache_hits_total vllm:gpu_prefix_cache_hits_total sglang:cached_tokens_total"
    ),
    ServerMetric("prefix_queries", "counter"): "vllm:prefix_cache_queries_total vllm:gpu_prefix_cache_queries_total",
    ServerMetric("preemptions", "counter"): "vllm:num_preemptions_total sglang:num_retracted_requests_total",
    # The sum and the count of a histogram, whose ratio is its mean.
    ServerMetric("queue_seconds", "counter"): "vllm:request_queue_time_seconds_sum sglang:queue_time_seconds_sum",
    ServerMetric("queue_requests", "counter"): (
        "vllm:request_queue_time_seconds_count sglang:queue_time_seconds_count"
    ),
    ServerMetric("prefill_seconds", "counter"): "vllm:request_prefill_time_seconds_sum",
    ServerMetric("prefill_requests", "counter"): "vllm:request_prefill_time_seconds_count",
    ServerMetric("tokens_in", "counter"): (
        "vllm:prompt_tokens_total sglang:prompt_tokens_total llamacpp:prompt_tokens_total"
    ),
    ServerMetric("tokens_out", "counter"): (
        "vllm:generation_tokens_total sglang:generation_tokens_total llamacpp:tokens_predicted_total"
    ),
    ServerMetric("spec_drafts", "counter"): "vllm:spec_decode_num_drafts_total llamacpp:spec_decode_num_drafts_total",
    ServerMetric("spec_drafted", "counter"): (
        "vllm:spec_decode_num_draft_tokens_total llamacpp:spec_decode_num_draft_tokens_total"
    ),
    ServerMetric("spec_accepted", "counter"): (
        "vllm:spec_decode_num_accepted_tokens_total llamacpp:spec_decode_num_accepted_tokens_total"
    ),
    # A step gives at least one token, so a length of 0 is that of a rank which has not reported yet.
    ServerMetric("spec_acceptance", "share", once_set="sglang:spec_accept_length"): "sglang:spec_accept_rate",
    ServerMetric("spec_length", "share", once_set="sglang:spec_accept_length"): "sglang:spec_accept_length",
    ServerMetric("parser", "counter", by="outcome"): "vllm:tool_call_parser_invocations_total",
}
SERVER_METRICS = {name: metric for metric, names in _METRIC_NAMES.items() for name in names.split()}
# The bundled server has vLLM's names, under a prefix of its own.
SERVER_METRICS |= {name.replace("vllm:", "evalkit:"): metric for name, metric in SERVER_METRICS.items()}


def whole_number(value: Any) -> int | None:
    """Return a value if it is a plausible count above zero, and else None."""
    return value if type(value) is int and 0 < value < 2**40 else None


class JsonApi(Api):
    """The base of the APIs that follow OpenAI's conventions for routes, keys and errors."""

    key_variable: ClassVar[str | None] = "OPENAI_API_KEY"
    known_metrics = SERVER_METRICS
    routes: ClassVar[tuple[str, ...]] = ()  # a URL that ends in none of these gets the first appended
    optional: ClassVar[Mapping[str, str | None]] = {}  # see `optional_fields`
    parser_class: ClassVar[type[Parser]]
    chat: ClassVar[bool] = False  # see `is_chat`
    demo_model: ClassVar[str | None] = None  # for the bundled server, if that has this API and no model is named

    extra_args: dict[str, Any] = option(
        {}, "Fields to add to or override in the request body; null removes one.", metavar="JSON", roles=("private",)
    )

    def parser(self, reply: Reply) -> Parser:
        return self.parser_class(reply)

    def is_chat(self, target: Target) -> bool:
        return self.chat

    def list_models(self, target: Target) -> Request:
        return Request(self.base(target) + "/models", headers=self.credentials(target), method="GET")

    def model_names(self, body: bytes) -> list[str]:
        return [str(model["id"]) for model in loads(body)["data"]]

    def context_length(self, body: bytes, model: str) -> int | None:
        cards = {card["id"]: card for card in loads(body)["data"]}
        card = cards.get(model, {})
        return whole_number(card.get("max_model_len") or cards.get(card.get("parent"), {}).get("max_model_len"))

    def version_pages(self, target: Target) -> list[Request]:
        root = self.base(target).removesuffix("/v1")
        return [Request(root + page, headers=self.credentials(target), method="GET") for page in _VERSION_PAGES]

    def server_version(self, body: bytes) -> str | None:
        page = loads(body)
        version = page.get("version") or page.get("build_info")
        return version if isinstance(version, str) else None

    def engine(self, request: Request, body: bytes) -> str | None:
        page = loads(body)
        if request.path.endswith("/models"):
            owners = {card.get("owned_by") for card in page["data"]}
            return _ENGINES_BY_OWNER.get(owners.pop()) if len(owners) == 1 else None
        if request.path.endswith("/api/version"):
            return "ollama" if page.keys() == {"version"} else None
        if request.path.endswith("/props"):
            return "llama.cpp" if "total_slots" in page else None
        if request.path.endswith("/server_info"):
            return "sglang" if "mem_fraction_static" in page else None
        # Other engines have vLLM's /version too, so that page does not prove it.
        return "evalkit" if str(page.get("version")).startswith("evalkit ") else None

    def optional_fields(self) -> Mapping[str, str | None]:
        return {name: other for name, other in self.optional.items() if name not in self.extra_args}

    def template_variables(self) -> Mapping[str, Any]:
        return section(self.extra_args, "chat_template_kwargs")

    def adapted(self, body: Body, target: Target) -> Body:
        """Rename or remove the default fields that the server rejected in the probe."""
        for name in target.refused:
            if name in body:
                value = body.pop(name)
                if other := self.optional[name]:
                    body[other] = value
        return body

    def error_message(self, body: bytes) -> str:
        return error_message(body)

    def server(self, launch: Launch) -> Server | None:
        if self.demo_model is None:
            return None
        for library in ("torch", "transformers"):
            require(library, "server", "Without --url, evalkit starts its own server, but ")
        model = launch.model or self.demo_model
        command = [sys.executable, "-P", "-m", "evalkit_server", f"--model={model}", f"--port={launch.port}"]
        if launch.data_source:
            command.append(f"--data-source={launch.data_source}")
        if launch.trust_remote_code:
            command.append("--trust-remote-code")
        return Server(command, model, memory_gauge="evalkit:gpu_memory_peak_bytes", engine="evalkit")

    def route(self, target: Target) -> str:
        return next((route for route in self.routes if target.path.endswith(route)), self.routes[0])

    def base(self, target: Target) -> str:
        return target.path.removesuffix(self.route(target)) if target.path else "/v1"

    def credentials(self, target: Target) -> dict[str, str]:
        if not target.key:
            return {}
        azure = "/openai/deployments/" in target.path
        return {"api-key": target.key} if azure else {"Authorization": f"Bearer {target.key}"}

    def overlaid(self, body: Mapping[str, Any], turn: Turn) -> Body:
        """Merge --extra-args and the turn's fields into the body, and drop nulls."""
        return {name: value for name, value in {**body, **self.extra_args, **turn.fields}.items() if value is not None}

    def post(self, body: Body, target: Target, path: str | None = None, **asked: Any) -> Request:
        return Request(
            path or self.base(target) + self.route(target),
            msgspec.json.encode(body),
            {"Content-Type": "application/json", **self.credentials(target)},
            framing="sse" if body.get("stream") else "whole",
            **asked,
        )


class Generating(JsonApi):
    """The base of the APIs that generate text, with the sampling options that they all take."""

    chat = True
    neutral: ClassVar[Mapping[str, float]] = {}  # the penalties that it takes, each with the value that turns it off

    stream: bool = option(True, "Stream replies, which is needed to measure TTFT and ITL. On by default.")
    ignore_eos: bool | None = option(
        None,
        "Ask the server to ignore EOS, so that every reply reaches the output cap. "
        "Default: on for synthetic prompts, if the server takes it.",
    )
    temperature: float | None = option(
        0.0, "Sampling temperature. Default: 0, but with --api anthropic it is sent only if given.", minimum=0
    )
    top_p: float | None = option(None, "Top-p sampling. Sent only if given.", minimum=0, maximum=1)

    def sampling(self, target: Target) -> Body:
        forced = self.ignore_eos or target.force_length
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "ignore_eos": forced or None}
        if target.neutral_penalties:  # a server fills those that are not sent from the model's own defaults
            sampling |= {name: off for name, off in self.neutral.items() if getattr(self, name, None) is None}
        return sampling


def output_format(turn: Turn) -> tuple[Turn, Body | None]:
    """Take chat's `response_format` out of a turn, for an API that would ignore it. Its schema is then at the top."""
    if not isinstance(wanted := turn.fields.get("response_format"), dict):
        return turn, None
    others = {name: value for name, value in turn.fields.items() if name != "response_format"}
    return replace(turn, fields=others), {"type": wanted.get("type"), **section(wanted, "json_schema")}
