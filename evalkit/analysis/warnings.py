"""Reasons to doubt a run's figures. Each is a sentence with the evidence and the cure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .accuracy import Scores
from .figures import RunWarning
from .rows import Rows

_FEW = 20
_SHORT_PROMPT = 64  # characters: a cache does not speed up a greeting
_USUAL_TEMPLATE = 32


@dataclass(frozen=True)
class _Evidence:
    run: Mapping[str, Any]
    rows: Rows
    stalls: Sequence[tuple[int, float, float]]
    scores: Scores

    @property
    def is_eval(self) -> bool:
        return bool(self.run["kind"] == "eval")

    @property
    def config(self) -> Mapping[str, Any]:
        return self.run["config"] or {}


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def _stalled(e: _Evidence) -> str | None:
    """A kernel stamp stays true until the next token arrives. A stamp taken on reading is off at once."""
    ok, measured = e.rows.ok, e.rows.measured
    if not (e.stalls and measured.span and len(ok)):
        return None
    scale = ok.gaps.mean() if len(ok.gaps) else np.median(ok["latency"]) / 5
    harmless = np.clip(scale if e.run["clock"] == "kernel" else scale / 2, 0.005, 0.1)
    worker, at, seconds = np.array(e.stalls).T
    counted = (seconds > harmless) & (at + seconds > measured.known("start_time").min())
    worst = max(float(seconds[counted & (worker == index)].sum()) for index in set(worker))
    if worst < max(0.15, 0.01 * measured.span):
        return None
    return (
        f"the client stalled {counted.sum()} times, for up to {_ms(seconds[counted].max())} and "
        f"{min(1, worst / measured.span):.0%} of the run"
    )


def _late(e: _Evidence) -> str | None:
    ok = e.rows.ok
    own = ok["send_delay"] - ok["slot_wait"] - ok["connect_time"]
    if np.isnan(own).all():
        return None
    # On a schedule, lateness bends the arrivals and counts against TTFT. In a closed loop it idles a stream.
    beside = ok.known("ttft") if e.run["rate"] and len(ok.known("ttft")) else ok["latency"]
    late = own > max(0.02, 0.1 * np.median(beside))
    if late.sum() >= max(3, 0.05 * len(ok)) and own[late].sum() > 0.15:
        return f"the client sent {late.mean():.0%} of requests late, by up to {_ms(np.nanmax(own))}"
    idle = np.nansum(own) / (np.nansum(own) + ok["latency"].sum())
    if not e.run["rate"] and idle > 0.2 and (ok.span or 0) > 1:
        return f"streams spent {idle:.0%} of the run waiting for the client to send"
    return None


def _busy(e: _Evidence) -> str | None:
    busy = max((worker.get("busy") or 0 for worker in e.run["workers"] or []), default=0)
    return f"a worker kept its processor {min(busy, 1):.0%} busy" if busy > 0.9 else None


def client_bound(e: _Evidence) -> str | None:
    if signs := [sign for check in (_stalled, _late, _busy) if (sign := check(e))]:
        return (
            f"These figures partly describe the client: {'; '.join(signs)}. Give it an idle machine, "
            "more --workers or less load."
        )
    return None


def failures(e: _Evidence) -> str | None:
    measured = e.rows.measured
    kinds = Counter(measured["error_kind"][measured["status"] == "failed"])
    if not kinds:
        return None
    listed = ", ".join(f"{count:,} {kind or 'unknown'}" for kind, count in kinds.most_common())
    if e.is_eval:
        lost = sum(not row["answered"] for row in e.scores)
        left = f"Unanswered samples ({lost:,}) score 0; --resume {e.run['id']} asks them again."
        return f"{kinds.total():,} of {len(measured):,} attempts failed ({listed}). " + (
            left if lost else "The timings cover only the others."
        )
    rest = ", and the statistics cover only the others" * bool(len(e.rows.ok))
    refused = all(str(error).startswith("HTTP 400") for error in measured["error"][measured["status"] == "failed"])
    cure = (
        "The server refuses them: see its message, and --dry-run."
        if refused
        else "Check the server's log, or lower the load."
    )
    return f"{kinds.total():,} of {len(measured):,} requests failed ({listed}){rest}. {cure}"


def resent(e: _Evidence) -> str | None:
    measured = e.rows.measured
    if (count := int(np.nansum(measured["resent"]))) <= max(1, len(measured) / 100):
        return None
    return (
        f"{count:,} of {len(measured):,} requests were sent again, as the server closed a kept connection without a "
        "reply. They do not count as failures. Check the server's log and its keep-alive timeout."
    )


def level_not_reached(e: _Evidence) -> str | None:
    run, sent = e.run, len(e.rows.measured.arrivals)
    if (run["scheduled"] or 0) > sent:
        return (
            f"{run['scheduled'] - sent:,} of the {run['scheduled']:,} requests that fell due were never sent, "
            "and their wait is in no statistic. Lower --rate, or raise --parallel."
        )
    if run["status"] == "complete" and not run["rate"] and 0 < len(e.rows.arrivals) < (run["concurrency"] or 0):
        return f"{len(e.rows.arrivals):,} requests cannot fill {run['concurrency']:,} streams. Send more."
    return None


def few_samples(e: _Evidence) -> str | None:
    if 0 < (count := len(e.rows.ok)) < _FEW:
        return (
            f"The statistics rest on {count} request{'s' * (count > 1)}, too few for percentiles. "
            f"{'Ask' if e.is_eval else 'Raise --number to'} at least {_FEW}, and some hundreds for p99."
        )
    return None


def prompt_length_mismatch(e: _Evidence) -> str | None:
    ok = e.rows.ok
    asked, got = ok["asked_prompt_tokens"], ok["prompt_tokens"]
    wrong = np.abs(got - asked) > asked / 200
    if wrong.sum() <= len(ok) / 100:
        return None
    cure = (
        "Check that --tokenizer-path is the server's own" if e.run["tokenizer"] else "Give the model's --tokenizer-path"
    )
    return (
        f"For {wrong.sum():,} of {len(ok):,} prompts the server counted {got[wrong].mean():,.0f} tokens on average, "
        f"not the {asked[wrong].mean():,.0f} asked. {cure}."
    )


def short_output(e: _Evidence) -> str | None:
    ok = e.rows.ok
    got, fixed = ok["completion_tokens"], e.run["output_tokens"] and not e.is_eval
    exact = np.isin(ok["token_source"], ["usage", "token_ids"])
    # A count that we made ourselves may be a little low, and one of events very low.
    slack = np.where(exact, 1.0, np.where(ok["token_source"] == "tokenizer", 0.8, 0.0))
    if (short := got < ok["min_tokens"] * slack).sum() > len(ok) / 100:
        asked = ok["min_tokens"]
        cure = "The server may ignore ignore_eos and min_tokens, or its context may be too short."
    elif (short := got < 0.9 * ok["max_tokens"] * slack).sum() > len(ok) / 10 and fixed:
        asked, cure = ok["max_tokens"], "To hold the length, add --ignore-eos if the server supports it."
    elif (short := got == 0).sum() > len(ok) / 100:
        return f"{short.sum():,} of {len(ok):,} replies had no output. Check the model, its template and --stop."
    else:
        return None
    return (
        f"{short.sum():,} of {len(ok):,} replies stopped at {got[short].mean():,.0f} tokens on average, short of "
        f"the {asked[short].mean():,.0f} asked. {cure}"
    )


def long_output(e: _Evidence) -> str | None:
    ok = e.rows.ok
    got, cap = ok["completion_tokens"], ok["max_tokens"]
    over = got > np.where(ok["token_source"] == "tokenizer", cap * 1.25 + 2, cap + 1)
    if not over.any():
        return None
    return (
        f"{over.sum():,} of {len(ok):,} replies ran to {got[over].mean():,.0f} tokens on average, past the cap of "
        f"{cap[over].mean():,.0f}. The server ignores the cap; set the field that it reads with --extra-args."
    )


def prompts_reused(e: _Evidence) -> str | None:
    measured = e.rows.measured
    reused = int(np.nansum(measured["reused"]))
    prompt = e.config.get("prompt", "@")
    if not reused or (not prompt.startswith("@") and len(prompt) <= _SHORT_PROMPT):
        return None
    if e.is_eval:
        return "An earlier run asked the same samples, so a prefix cache may flatter TTFT."
    return (
        f"{reused:,} of {len(measured):,} prompts had been sent before, so a prefix cache may flatter TTFT. "
        "Give more prompts, or send fewer requests."
    )


def cache_hits(e: _Evidence) -> str | None:
    ok = e.rows.ok
    if e.is_eval or (e.config.get("tools") and not e.run["tokenizer"]):
        return None  # instructions, examples or tools open every prompt, and their length is unknown
    template = _USUAL_TEMPLATE if e.run["template_tokens"] is None else e.run["template_tokens"]
    # Two random prompts may share a first word by chance. A sum, since any user of a prefix may be served first.
    unplanned = np.nansum(ok["cached_tokens"] - np.nan_to_num(ok["shared_tokens"]) - template - 2)
    if unplanned <= 0.1 * (total := np.nansum(ok["prompt_tokens"])) or not total:
        return None
    return (
        f"The server took {np.nansum(ok['cached_tokens']) / total:.0%} of prompt tokens from its cache, more than the "
        "template and shared prefix explain, which flatters TTFT. Use fresh prompts, or restart the server."
    )


def tokens_estimated(e: _Evidence) -> str | None:
    ok = e.rows.ok
    how = {
        "tokenizer": "counted by the tokenizer",
        "events": "taken as one to a chunk",
        "estimate": "estimated",
        None: "unknown",
    }
    found = [
        f"{side} tokens of {count:,} of {len(ok):,} requests are {how[source]}"
        for side, sources in (
            ("input", ok["prompt_token_source"]),
            ("output", ok["token_source"][np.isnan(ok["inputs"])]),
        )
        for source, count in Counter(sources).items()
        if source in how
    ]
    if not found:
        return None
    cure = "" if e.run["tokenizer"] else ", or give --tokenizer-path"
    return f"The server reported no usage, so {' and '.join(found)}. Have it report usage{cure}."


def mask_ignored(e: _Evidence) -> str | None:
    if ignored := int(np.nansum(e.rows.ok["mask_ignored"])):
        return (
            f"{ignored:,} of {len(e.rows.ok):,} replies hold tokens outside allowed_token_ids, so the server ignores "
            "it. Use one that applies it, such as vLLM or evalkit's own."
        )
    return None


def cut_off(e: _Evidence) -> str | None:
    if count := sum(row["cut_off"] for row in e.scores):
        return (
            f"{count:,} of {len(e.scores):,} replies hit the output cap, which may lower the score. Raise --max-tokens."
        )
    return None


_CHECKS = (
    *(client_bound, failures, resent, level_not_reached, few_samples, prompt_length_mismatch, short_output),
    *(long_output, prompts_reused, cache_hits, tokens_estimated, mask_ignored, cut_off),
)


def find(
    run: Mapping[str, Any], rows: Rows, stalls: Sequence[tuple[int, float, float]], scores: Scores
) -> list[RunWarning]:
    evidence = _Evidence(run, rows, stalls, scores)
    return [RunWarning(check.__name__, message) for check in _CHECKS if (message := check(evidence))]
