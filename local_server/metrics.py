"""The Prometheus page. Each server has a registry of its own, so two in one process do not collide."""

from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from .generation import Load

_MODES = ("streaming", "non_streaming")
_OUTCOMES = ("tool_call", "no_tool_call", "error")
_REQUEST_TYPES = ("chat_completions", "responses", "other")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 160)


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        labels = ["model_name"]

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(f"evalkit:{name}", about, labels, registry=registry)

        def counter(name: str, about: str) -> Counter:
            return Counter(f"evalkit:{name}", about, labels, registry=registry).labels(model)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(f"evalkit:{name}", about, labels, registry=registry, buckets=_SECONDS).labels(model)

        self._running = gauge("num_requests_running", "Sequences that hold a slot.")
        self._waiting = gauge("num_requests_waiting", "Sequences in the queue.")
        self._cache = gauge("kv_cache_usage_perc", "The fraction of the KV cache that running sequences hold.")
        self._memory = gauge("gpu_memory_peak_bytes", "The most that torch has held. No value without a GPU.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been read.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("prefix_cache_queries", "Tokens that were looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits", "Tokens that were found in the prefix cache.")
        self._preemptions = counter("num_preemptions", "Sequences preempted to free KV cache blocks.")
        self._preemptions_counted = 0
        self.ttft = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.gaps = histogram("inter_token_latency_seconds", "Time between the tokens of one choice.")
        self._parsed = Counter(
            "evalkit:tool_call_parser_invocations",
            "Runs of the tool-call parser: one for each choice of a whole reply, or each delta of a stream.",
            [*labels, "mode", "outcome", "request_type"],
            registry=registry,
        )
        for values in product(_MODES, _OUTCOMES, _REQUEST_TYPES):
            self._parsed.labels(model, *values)

    def parsed(self, streaming: bool, outcome: str) -> None:
        self._parsed.labels(self._model, _MODES[not streaming], outcome, _REQUEST_TYPES[0]).inc()

    def page(self, load: Load) -> bytes:
        self._running.labels(self._model).set(load.running)
        self._waiting.labels(self._model).set(load.waiting)
        self._cache.labels(self._model).set(load.cache_usage)
        self._preemptions.inc(load.preemptions - self._preemptions_counted)
        self._preemptions_counted = load.preemptions
        if load.peak_gpu_memory is not None:
            self._memory.labels(self._model).set(load.peak_gpu_memory)
        return generate_latest(self._registry)
