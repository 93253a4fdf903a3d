"""Why a run's slow requests were slow, in words."""

from collections.abc import Iterator, Mapping

from ..analysis.causes import CAUSES, Explanation, Holder, Limit, SlowWaits
from ..analysis.metrics import METRICS
from ..analysis.run import Run
from .advice import advice
from .cells import clip, listed, number, plural
from .presentation import Facts, Grid, Prose, Section

LABELS = {
    "queue": "waiting to be admitted",
    "prefill": "the request's own prompt",
    "other_prefill": "other requests' prompts",
    "batch": "ordinary steps",
    "preemption": "preemption",
    "stall": "a stall of the server",
    "client": "evalkit itself",
    "unexplained": "nothing that the rows show",
}
_NOUNS = {"ttft": "request", "itl": "gap"}
_SOURCES = {
    "server_times": "The causes rest on the times that the server gave for each request; the rest is inferred.",
    "server_metrics": "The causes are inferred from when tokens arrived, and held against the server's histograms.",
    "inference": "The causes are inferred from when tokens arrived. The server gave no times of its own.",
}
_AFTER_THE_FIRST = "the time was lost after the first token, and the rows have no gaps to show why."
_UNSEEN = {
    "decoding": "Part of the time beyond the SLO came after the first token, and only gaps would show why.",
    "rounded_times": "The start times are whole seconds, so what ran beside what is only roughly known.",
    "choices": "Each request has several choices, whose gaps and sequences cannot be told apart.",
    "possible_limit": "A limit on sequences or on the KV cache may be the cause instead. It takes a gap for each "
    "token, and requests of different lengths, to tell.",
    "start_times": "The rows do not say when requests were sent, so nothing shows what ran beside what.",
    "first_tokens": "Some replies were not streamed as they were made, so their waits cannot be divided.",
    "gaps": "The rows have no gaps between tokens, so they do not show ITL, a preemption, or most stalls.",
    "other_traffic": "The server's metrics show other users' traffic. It looks like stalls, and hides any limit.",
    "possible_other_traffic": "Traffic that is not in these rows may be the cause: other users' prompts look like "
    "stalls, and they take slots unseen.",
    "kind_of_limit": "The requests are so alike that a KV cache which holds that many would look the same.",
    "fixed_delay": "The prompts are of one length, so their prefill cannot be told from a delay such as the network's.",
    "shared_prefixes": "A shared prefix is counted for each request that has it, so the KV cache may be smaller.",
    "sampled": "The run is long, so its causes are estimated from a sample of its stretches.",
}
_OF_THE_WHOLE = ("decoding", "kind_of_limit", "shared_prefixes", "sampled")  # say nothing of a single wait
_WORTH_NAMING = 0.1  # a cause's fraction of the time
_WORTH_REMOVING = 0.9  # p99 without a cause is given only if it is below this fraction of p99 with it
_MANY_FAILURES = 0.05  # beyond this fraction, the headline says that failed requests are not explained


def _time(seconds: float) -> str:
    return f"{number(seconds, 1e3)} ms" if seconds < 10 else f"{number(seconds)} s"


def causes_text(fractions: Mapping[str, float], prompt_tokens: int | None = None) -> str:
    """Return the main causes with their fractions. `prompt_tokens` are those behind the first."""
    main = sorted((cause for cause in fractions if fractions[cause] >= _WORTH_NAMING), key=lambda c: -fractions[c])
    typically = {main[0]: f", typically {prompt_tokens:,} tokens"} if prompt_tokens else {}
    return listed([f"{LABELS[cause]} ({fractions[cause]:.0%}{typically.get(cause, '')})" for cause in main])


def _limit(limit: Limit, explanation: Explanation) -> str:
    replica = explanation.limited_replica
    doubt = ", for lack of slots or of KV cache" * ("kind_of_limit" in explanation.unseen)
    server = "the server" if replica is None else f"replica {replica}"
    if limit.kind == "sequences":
        return f"{server} ran no more than {plural(limit.value, 'sequence')} at once{doubt}"
    return f"{server}'s KV cache was full, at about {float(f'{limit.value:.3g}'):,.0f} tokens"


def _what_happened(explanation: Explanation, wait: str, waits: SlowWaits) -> str:
    """Return the predicate of a sentence on slow waits."""
    was = "was" if waits.count == 1 else "were"
    length = f", of about {waits.prompt_tokens:,} tokens" if waits.prompt_tokens else ""
    match waits.cause:
        case "queue":
            limit = f", as {_limit(explanation.limit, explanation)}" if explanation.limit else ""
            return f"waited to be admitted{limit}"
        case "prefill":
            return f"waited for {'its own prompt' if waits.count == 1 else 'their own prompts'}{length}"
        case "other_prefill":
            return f"waited behind other requests' prompts{length}"
        case "batch":
            if wait == "ttft":
                return "waited only for the step under way, and for one more"
            crowd = f", with about {waits.streaming:,} requests streaming" if (waits.streaming or 0) > 1 else ""
            return f"{was} ordinary steps{crowd}"
        case "preemption":
            return f"{was} caused by pausing one stream while the others went on, as a preemption does"
        case "stall":
            longest = f", for up to {number(explanation.stalls[0])} s" if explanation.stalls else ""
            return f"{was} caught in a stall of all of a server's streams{longest}"
        case "client":
            return f"{was} held up by evalkit itself"
    return f"{was} slow for a reason that the rows do not show"


def _finding(run: Run, wait: str) -> str:
    """Return a sentence on one kind of slow wait, without its capital."""
    assert run.explanation
    waits, noun = run.explanation.slow[wait], _NOUNS[wait]
    who = f"{waits.with_it:,} of the {waits.count:,} slow {noun}s"
    if waits.count == 1:
        who = f"the one slow {noun}"
    elif waits.with_it == waits.count:
        who = f"{'both' if waits.count == 2 else f'all {waits.count:,}'} slow {noun}s"
    elif 2 * waits.with_it < waits.count:  # a few long waits can hold most of the time
        fraction = getattr(run.explanation, wait)[waits.cause]
        who += f", with {fraction:.0%} of their time,"
    return f"{who} {_what_happened(run.explanation, wait, waits)}."


def _hides_the_miss(explanation: Explanation) -> bool:
    return "decoding" in explanation.unseen and not any(waits.slos for waits in explanation.slow.values())


def why(run: Run) -> str:
    """Return the sentence on a run's most important slow waits, without its capital."""
    assert run.explanation
    return _AFTER_THE_FIRST if _hides_the_miss(run.explanation) else _finding(run, next(iter(run.explanation.slow)))


def why_and_where(run: Run) -> str:
    """Return the same, with the command that says more. A predicted run is not stored, so it has none."""
    return why(run) if run.is_predicted else f"{why(run)} See `evalkit explain {run.id}`."


def finding(run: Run, wait: str) -> str:
    """Return what made a run's TTFTs or gaps slow, what they would be without that, and what to try."""
    assert run.explanation
    waits, statistics, clause = run.explanation.slow[wait], getattr(run, wait), _finding(run, wait)
    sentences = [clause[0].upper() + clause[1:]]
    if statistics and (without := waits.p99_without_it) is not None and without < _WORTH_REMOVING * statistics.p99:
        p99 = f"{METRICS[wait].label} p99 is {_time(without)}"
        sentences.append(f"Without those waits {p99}, not {_time(statistics.p99)}.")
    # Advice against a wait that does no harm would only contradict that against one which does.
    is_harmless = wait != next(iter(run.explanation.slow)) and waits.cause in ("prefill", "batch", "unexplained")
    is_harmless |= bool(run.slo and not run.slo.queue_growing and not waits.slos and waits.cause != "stall")
    return " ".join(filter(None, [*sentences, "" if is_harmless else advice(run, wait, waits)]))


def headline(run: Run) -> str:
    """Return the answer to why a run was slow."""
    if not run.explanation:
        return f"Run {run.id} has no successful request of a load test or an eval, so there is nothing to explain."
    if not run.explanation.slow:
        return f"Run {run.id} has neither first tokens nor gaps, so its rows do not show where the time went."
    failed, sent = run.requests.failed, run.requests.sent
    failures = f"{failed:,} of {sent:,} requests failed, and only the others are explained. "
    opening = failures if failed > _MANY_FAILURES * sent else ""
    if _hides_the_miss(run.explanation) and run.cause_of_miss:
        return f"{opening}Requests missed the SLO, but {_AFTER_THE_FIRST}"
    opening += "The run met its SLO. " if run.slo and run.slo.passed else ""
    return opening + finding(run, next(iter(run.explanation.slow)))


def _holder(holder: Holder) -> str:
    who = {
        "replica": f"Replica {holder.value} has",
        "traffic_class": f"The class {clip(str(holder.value), 60)} has",
    }.get(holder.column) or f"Requests with {holder.value:,} prompt tokens or more have"
    noun = _NOUNS[holder.wait]
    return f"{who} {holder.of_slow:.0%} of the slow {noun}s' time, and {holder.of_all:.0%} of all {noun}s."


def _which(wait: str, waits: SlowWaits) -> str:
    chosen = f"beyond {listed(waits.slos)}" if waits.slos else "the slowest 5%"
    if not waits.slos and waits.count > 0.06 * waits.total + 1:
        chosen += ", and those that tie with them"
    return f"{waits.count:,} of {plural(waits.total, _NOUNS[wait])} ({chosen}), with a mean of {_time(waits.mean)}"


def _facts(run: Run, explanation: Explanation, without: str | None) -> Iterator[tuple[str, str]]:
    for wait in explanation.slow:
        if wait != without:
            yield METRICS[wait].label, finding(run, wait)
    if explanation.limit:
        yield "Limit", f"While requests queued, {_limit(explanation.limit, explanation)}."
    if explanation.queue_time and run.ttft and explanation.queue_time > run.ttft.mean / 4:
        wait = f"A request waited {_time(explanation.queue_time)} to be admitted on average"
        yield "Queue", f"{wait}. That counts the step under way, and the prompts ahead of it."
    if explanation.stalls:
        longest = listed([f"{number(seconds)} s" for seconds in explanation.stalls[:3]])
        yield "Stalls", f"A server's streams all paused for {longest}{', and more' * (len(explanation.stalls) > 3)}."
    if explanation.holders:
        yield "Tail", " ".join(map(_holder, explanation.holders))
    if explanation.slow:
        yield "Slow", "; ".join(_which(wait, waits) for wait, waits in explanation.slow.items()) + "."


def explanation_sections(run: Run, title: str, *, without_headline: bool = False) -> list[Section]:
    """Return a run's explanation: its findings, the table of causes, and what the rows cannot show."""
    if not (explanation := run.explanation):
        return []
    is_told = without_headline and not (_hides_the_miss(explanation) and run.cause_of_miss)
    lead = next(iter(explanation.slow), None) if is_told else None  # the headline has its finding
    sections = [Section(title, [Facts(list(_facts(run, explanation, lead)))])]
    if waits := [wait for wait in _NOUNS if getattr(explanation, wait)]:
        rows = [["Cause", *(f"{METRICS[wait].label} %" for wait in waits), "Is"]]
        for cause in CAUSES:
            cells = [f"{100 * getattr(explanation, wait)[cause]:.0f}" for wait in waits]
            rows += [[cause, *cells, LABELS[cause]]] if set(cells) != {"0"} else []
        sections.append(Section("", [Grid(rows, 1, (0, len(waits) + 1))]))
    return [*sections, Section("", [Prose(note, "note") for note in caveats(explanation)])]


def caveats(explanation: Explanation, *, of_single_waits: bool = False) -> list[str]:
    """Return what a run's causes rest on, and what its rows cannot show."""
    source = [_SOURCES[explanation.source]] if explanation.ttft or explanation.itl else []
    return [*source, *(_UNSEEN[code] for code in explanation.unseen if not (of_single_waits and code in _OF_THE_WHOLE))]
