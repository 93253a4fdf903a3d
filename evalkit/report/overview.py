"""The labelled lines at the top of one run's summary, for the console and the HTML page."""

from collections.abc import Iterator

from ..analysis.capacity import is_steady
from ..analysis.load_names import load_name
from ..analysis.run import Conversations, Gpu, Isolation, Precision, PrefixCache, Run, Speculation, Throughput
from ..store.rows import SCORING
from . import explanation, scores, slo_verdict
from .cells import clip, count, number, plural
from .stages import recovery_lines

_SCORING = "a scoring pass of `fidelity`, which has the server score the reference's replies; it measures no speed"
# The server's metrics that some line of the overview puts into words.
_TOLD_METRICS = (
    *("requests_running", "requests_waiting", "cache_usage", "preemptions"),
    *("queue_seconds", "queue_requests", "prefill_seconds", "prefill_requests"),
    *("parser_tool_call", "parser_no_tool_call", "parser_error"),
    *("tokens_in", "tokens_out", "prefix_hits", "prefix_queries"),
)
_TOLD_PREFIXES = ("spec_", "gpu_")


def load_or_purpose(run: Run) -> str:
    """Return a run's load in words, or what it was for if it was no load."""
    return "scoring pass" if run.kind == SCORING else load_name(run)


def _load(run: Run) -> str:
    text = load_name(run)
    if run.stages:
        text += f"; on average {number(run.achieved_rate)} {run.rate_unit}/s sent" if run.achieved_rate else ""
    elif run.rate is not None:
        text += f" asked, {number(run.achieved_rate)} sent" if run.duration else " asked"
        if run.conversations:
            text += f", as {number(run.request_rate)} requests/s"
    if run.speed not in (None, 1):
        text += f"; {run.speed:g} times the trace's speed"
    if run.kind == "imported" and not run.duration:  # it has no start times
        return text
    return f"{text}; at most {run.peak_in_flight:,} in flight"


def workload(run: Run, *others: Run) -> str:
    """Return the name of the runs' dataset, tasks or classes."""
    if run.accuracy and len(tasks := dict.fromkeys(str(one.dataset) for one in (run, *others))) > 1:
        return f"tasks {', '.join(tasks)}"
    kind = "task" if run.accuracy else "classes" if run.by_class and "=" in (run.dataset or "") else "dataset"
    return f"{kind} {run.dataset or 'unknown'}"


def _rates(rates: Throughput) -> str:
    tokens = f"{number(rates.output_tokens)} tokens/s out, {number(rates.input_tokens)} in"
    if rates.inputs is not None:
        tokens = f"{number(rates.inputs)} inputs/s, {number(rates.input_tokens)} tokens/s in"
    return f"{number(rates.requests)} requests/s, {tokens}"


def _conversations(conversations: Conversations) -> str:
    ended = f"{conversations.ended:,} of {conversations.started:,} conversations ended"
    if not conversations.duration:
        return ended
    median, longest = number(conversations.duration.p50), number(conversations.duration.max)
    return f"{ended}, in {median} s at the median and {longest} s at most"


def _isolation(isolation: Isolation) -> str:
    if isolation.foreign:
        first = f"the first has the seq {isolation.first_foreign}"
        return f"FAIL: {isolation.foreign:,} of {isolation.replies:,} replies hold another request's marker; {first}"
    if not isolation.own:
        return "not judged, since no reply repeats any marker; raise the output cap"
    return f"pass: {isolation.own:,} of {isolation.replies:,} replies repeat their own marker, and none another's"


def _precision(precision: Precision) -> str:
    requested = f"{precision.requested * 100:g}%"
    if precision.widest is None:
        return f"{requested} is not reached: there are too few requests for an interval"
    reaches = ", ".join(
        f"{name} ±{interval.high / interval.value - 1:.1%}" for name, interval in precision.intervals.items()
    )
    return f"{requested} is {'reached' if precision.reached else 'not reached'}, with 95% confidence: {reaches}"


def _speculation(speculation: Speculation) -> str:
    parts = [] if speculation.acceptance is None else [f"{speculation.acceptance:.1%} of drafted tokens accepted"]
    return ", ".join(
        [*parts, f"{speculation.tokens_per_step:.2f} tokens a step"] if speculation.tokens_per_step else parts
    )


def _gpu(gpu: Gpu) -> str:
    parts = [f"{plural(gpu.count, 'GPU')} on the DCGM page"]
    if gpu.watts:
        parts.append(f"{number(gpu.watts)} W")
    if gpu.joules_per_token:
        parts.append(f"{number(gpu.joules_per_token)} J for each output token")
    if gpu.memory:
        parts.append(f"up to {number(gpu.memory / 2**30)} GiB")
    return f"{', '.join(parts)}. {gpu.note or ''}".strip()


def _requests(run: Run) -> str:
    counts = run.requests
    text = f"{counts.ok:,} ok, {counts.failed:,} failed ({counts.failed / max(1, counts.sent):.1%})"
    if counts.empty:
        text += f", {counts.empty:,} empty"
    if counts.filtered:
        text += f", {counts.filtered:,} filtered"
    if counts.replayed:
        text += f", {counts.replayed:,} replayed by a cache"
    if counts.cancelled:
        text += f", {counts.cancelled:,} cancelled"
    if counts.abandoned:
        text += f", {counts.abandoned:,} abandoned"
    if run.duration:
        text += f" in {number(run.duration)} s"
    if run.warmup_requests:
        text += f", after {run.warmup_requests:,} for warm-up"
    if run.cooldown_requests:
        text += f" and before {run.cooldown_requests:,} for cool-down"
    return text


def _cached(run: Run, cache: PrefixCache) -> str:
    text = "not reported by the server" if cache.cached is None else f"{cache.cached:.1%} of prompt tokens"
    if cache.cached is not None and run.cached_tokens is None:
        text += ", by the server's metrics"
    if not run.accuracy:
        text += f"; the workload allows {cache.allowed:.1%}, apart from the chat template"
    return text


def server_line(run: Run) -> str:
    """Return what a server's metrics page and its replies' own times say of a run. It is empty if they say nothing."""
    return "; ".join(_server_clauses(run))


def _server_clauses(run: Run) -> Iterator[str]:
    def peak(name: str) -> float | None:
        return run.server_metrics.get(name, {}).get("max")

    def increase(name: str) -> float:
        return run.server_metrics.get(name, {}).get("increase") or 0

    running, waiting = peak("requests_running"), peak("requests_waiting")
    if running:
        # A short wait can fall between two samples.
        rest = "" if waiting is None else f" and {count(waiting)} waited" if waiting else " and none was seen waiting"
        yield f"up to {plural(round(running), 'request')} ran{rest}"
    elif waiting:
        yield f"up to {plural(round(waiting), 'request')} waited"
    if usage := peak("cache_usage"):
        yield f"the KV cache was up to {usage:.0%} full" if usage >= 0.01 else "the KV cache was under 1% full"
    if preemptions := increase("preemptions"):
        yield plural(round(preemptions), "preemption")
    means = {"queued for": run.mean_server_time("queue"), "was prefilled in": run.mean_server_time("prefill")}
    if stages := [f"{words} {number(mean, 1e3)} ms" for words, mean in means.items() if mean is not None]:
        yield f"a request {' and '.join(stages)} on average"
    calls, texts, errors = (round(increase(f"parser_{end}")) for end in ("tool_call", "no_tool_call", "error"))
    if total := calls + texts + errors:
        failed = f" and failed in {errors:,}" if errors else ""
        yield f"the tool parser found a call in {calls:,} of {plural(total, 'run')}{failed}"
    for name, stats in run.server_metrics.items():  # those that plugins define go by their own names
        if name not in _TOLD_METRICS and not name.startswith(_TOLD_PREFIXES) and any(stats.values()):
            rise = increase(name)
            yield f"{name} rose by {count(rise)}" if rise else f"{name} was up to {count(peak(name))}"


def overview(run: Run) -> list[tuple[str, str]]:
    """Return the label and the text of each line of a run's overview."""
    counts, version = run.requests, run.versions.get("server")
    target = f"{clip(run.model or 'an unknown model', 200)}{f' at {run.url}' if run.url else ''}"
    lines = [("Target", f"{target}{f', version {version}' if version else ''}")]
    if run.reply_models.keys() - {run.model, *(group.name for group in run.by_model)}:
        lines.append(("Answered by", clip(", ".join(run.reply_models), 200)))
    if run.adapted:
        changes = (f"{other} for {name}" if other else f"no {name}" for name, other in run.adapted.items())
        lines.append(("Sent with", f"{', '.join(changes)}, as the server asks"))
    if run.kind == SCORING:
        return [*lines, ("Purpose", _SCORING), ("Requests", _requests(run))]
    lines.append(("Load", f"{_load(run)}; {workload(run)}"))
    lines += scores.overview(run)
    lines.append(("Requests", _requests(run)))
    if counts.ok:
        doubt = "" if is_steady(run) else "; this is too low, as the run had no steady stretch"
        if run.stages and is_steady(run):
            doubt = f"; the mean over {'all' if run.stages[-1].complete else 'the complete'} stages"
        lines.append(("Throughput", _rates(run.throughput) + doubt))
    if run.tpot and run.tpot.p50:
        chunks = f"; {number(run.tokens_per_chunk)} tokens per chunk" if run.tokens_per_chunk else ""
        lines.append(("Per user", f"{number(1 / run.tpot.p50)} tokens/s at the median{chunks}"))
    if run.clock == "loop":
        lines.append(("Clock", "replies were timed as evalkit read them, without the kernel's timestamps"))
    if run.real_time_factor:
        heard = f"{number(run.throughput.audio_seconds)} s of audio per second"
        lines.append(("Audio", f"real-time factor {number(run.real_time_factor.p50)} at the median; {heard}"))
    if (cache := run.prefix_cache) and (cache.allowed or cache.cached):
        lines.append(("Cached", _cached(run, cache)))
    by_class = {f"in {name}, ": part.conversations for name, part in run.by_class.items()} or {"": run.conversations}
    for where, conversations in by_class.items():
        if conversations and conversations.ended is not None:
            lines.append(("Multi-turn", where + _conversations(conversations)))
    if calls := run.tool_calls:
        valid = f"{calls.valid:,} of {calls.calls:,} calls had valid JSON arguments"
        lines.append(("Tools", f"{calls.replies:,} of {counts.ok:,} replies called a tool; {valid}"))
    if server := server_line(run):
        lines.append(("Server", server))
    if run.speculation:
        lines.append(("Speculation", _speculation(run.speculation)))
    if run.gpu:
        lines.append(("GPUs", _gpu(run.gpu)))
    if run.peak_gpu_memory:
        lines.append(("GPU memory", f"{number(run.peak_gpu_memory / 2**30)} GiB at its peak, cache included"))
    if run.isolation:
        lines.append(("Isolation", _isolation(run.isolation)))
    if run.precision:
        lines.append(("Precision", _precision(run.precision)))
    if run.slo:
        lines.append(("SLO", slo_verdict.verdict(run)))
        if run.cause_of_miss:
            lines.append(("Why", explanation.why_and_where(run)))
        lines.append(("Goodput", "unknown" if run.goodput is None else f"{number(run.goodput)} requests/s"))
    return lines + [("Recovery", line) for line in recovery_lines(run)]
