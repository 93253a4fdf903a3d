"""Signs that the replies were not the model's, were not what was asked, or did not arrive as the server made them."""

from collections import Counter
from itertools import combinations

import numpy as np

from ...load.endings import ending_of
from ...store.rows import NO_VERDICT, prompt_of
from ..grouping import grouped
from ..measure import MOST_IN_A_STEP
from ..reply_origin import is_nickname, is_same_model
from ..rows import is_looping
from .evidence import Evidence
from .prompts import truncated

_FEWEST_LOOPS, _MANY_LOOPS = 8, 0.2  # in number, and of the replies; a sound model loops now and then
_STRAY = 0.02  # of the replies, which a hiccup may explain
_COUNTED_BY = {
    "tokenizer": "counted by the tokenizer",
    "events": "taken as one to a chunk",
    "estimate": "estimated",
    None: "unknown",
}


def _is_alias(e: Evidence, asked: str, named: str) -> bool:
    """Return whether a server may call the model that was asked for by this name."""
    if e.run.model_aliases is None:  # there was no probe
        return is_nickname(asked)
    return is_same_model(e.run.model_aliases.get(asked, ""), named)


def other_model(e: Evidence) -> str | None:
    """Warn that the replies name another model than was asked for, or several."""
    rows, by_asked = e.rows.measured, dict[str, Counter[str]]()
    for (asked, named), count in Counter(zip(rows["model"], rows["reply_model"], strict=True)).items():
        if named:
            by_asked.setdefault(asked or e.run.model or "", Counter())[named] += count
    for asked, names in by_asked.items():
        if not all(is_same_model(*pair) for pair in combinations(list(names)[:100], 2)):
            listed = ", ".join(f"{name} ({count:,})" for name, count in names.most_common(5))
            return (
                f"The replies to requests for {asked} name several models: {listed}. The results mix them, so the run "
                "passes no SLO or gate. Turn off the gateway's fallback, or measure the server directly."
            )
        if other := next((n for n in names if not (is_same_model(asked, n) or _is_alias(e, asked, n))), None):
            unprobed = ", or leave out --no-test-connection" if e.run.model_aliases is None else ""
            return (
                f"{asked} was asked for, but the replies name {other}, so the run passes no SLO or gate. Check which "
                f"model the server has. If that is the one you mean, give its name as --model{unprobed}."
            )
    return None


def replayed(e: Evidence) -> str | None:
    """Warn that a cache of whole replies answered in the model's place."""
    if not (count := len(e.rows.measured.with_status("replayed"))):
        return None
    return (
        f"{count:,} of {len(e.rows.measured):,} replies came from a cache of whole replies, as their response ids or "
        "headers show. They are in no timing, and the run passes no SLO or gate. Turn off the gateway's cache, or "
        "measure the server directly."
    )


def looping(e: Evidence) -> str | None:
    """Warn that replies end in loops. Sound models loop too after random words, or where they may not stop."""
    free = np.isnan(e.ok["min_tokens"]) & (bool(e.run.prompt_sources) | np.isnan(e.ok["asked_prompt_tokens"]))
    if (loops := is_looping(e.ok) & free).sum() < max(_FEWEST_LOOPS, _MANY_LOOPS * len(e.ok)) or e.is_fidelity:
        return None
    return (
        f"{e.count(loops)} replies end in one token or phrase, repeated. A small model does that, and so does "
        "a broken server, which speculative decoding then makes look fast. Read some with `evalkit export`."
    )


def _several(e: Evidence, affected: np.ndarray) -> bool:
    """Return whether more requests are affected than the stray one that a hiccup may explain."""
    return bool(affected.any() and (affected.all() or affected.sum() > max(1, _STRAY * len(e.ok))))


def buffered_stream(e: Evidence) -> str | None:
    """Warn that replies were held back on their way, which hid their pace."""
    ok = e.ok
    if not _several(e, held := ok["buffered"] == 1):
        return None
    if np.isnan(ok["ttft"][held]).mean() > 0.5:
        return (
            f"{e.count(held)} replies came whole, though a stream was asked, so they have no TTFT, TPOT or ITL. "
            "Turn on streaming in the server or its gateway, or add --no-stream."
        )
    cure = (
        "Turn off buffering on the way (in nginx, `proxy_buffering off`, and no gzip for streams), or measure the "
        "server directly."
    )
    if (ok["tool_call_count"][held] > 0).all():
        parser = "A tool parser may hold a call until it is whole; --return-token-ids shows its tokens."
        cure = f"{parser} Otherwise: {cure}"
    return (
        f"{e.count(held)} replies arrived all at once or in large bursts, so their TPOT and ITL could not be "
        f"measured, and their TTFT is too high. {cure}"
    )


def hidden_output(e: Evidence) -> str | None:
    """Warn that the server counted output which it never streamed."""
    if not (silent := (e.ok["output_events"] == 0) & (e.ok["completion_tokens"] > 0)).any():
        return _held_by_a_tool_parser(e)
    return (
        f"{e.count(silent)} replies streamed no output, though the server counted "
        f"{e.ok['completion_tokens'][silent].mean():,.0f} tokens on average, so they have no TTFT. Those were end "
        "tokens, hidden reasoning, or what a tool parser held back; on vLLM, --return-token-ids times them."
    )


def _held_by_a_tool_parser(e: Evidence) -> str | None:
    ok = e.ok
    streamed = np.maximum(ok["text_tokens"], ok["output_events"])
    held = ok["completion_tokens"] - np.nan_to_num(ok["reasoning_tokens"]) - streamed
    is_held = (ok["tool_call_count"] > 0) & (held > MOST_IN_A_STEP) & (ok["buffered"] != 1) & ~np.isnan(ok["ttft"])
    if not _several(e, is_held):
        return None
    return (
        f"In {e.count(is_held)} replies, about {held[is_held].mean():,.0f} tokens of the tool call were "
        "never streamed, as when a tool parser holds them back. Their TTFT, ITL and TPOT are then higher than the "
        "model's own. On vLLM, --return-token-ids times every token."
    )


def usage_mismatch(e: Evidence) -> str | None:
    """Warn that the server's count of output tokens does not fit the text."""
    if not _several(e, wrong := e.ok["usage_mismatch"] == 1):
        return None
    other = ", and that --tokenizer-path is its own" if e.run.tokenizer else ""
    return (
        f"For {e.count(wrong)} replies the server counted {e.ok['completion_tokens'][wrong].mean():,.0f} "
        f"output tokens on average, and their text holds about {e.ok['text_tokens'][wrong].mean():,.0f}. Tokens/s "
        f"rest on its count, and those replies have no TPOT. Check whether it hides reasoning or miscounts{other}."
    )


def summarized_reasoning(e: Evidence) -> str | None:
    """Warn that the server streamed only a summary of the reasoning."""
    if not _several(e, short := (e.ok["summarized"] == 1) & ~(e.ok["reasoning_tokens"] > 0)):
        return None
    cure = "" if e.run.tokenizer else " To count the answer's tokens, give --tokenizer-path."
    return (
        f"For {e.count(short)} replies the server counted far more tokens than it streamed, as it does "
        f"when it shows only a summary of the reasoning. Their TPOT covers the answer alone, or is unknown.{cure}"
    )


def cumulative_stream(e: Evidence) -> str | None:
    """Warn that each chunk repeated the text so far."""
    if not _several(e, repeating := e.ok["cumulative"] == 1):
        return None
    return (
        f"In {e.count(repeating)} replies, chunks repeated all the earlier text. evalkit kept only what "
        "was new, but other clients will show it all. Set the server to stream increments."
    )


def no_finish_reason(e: Evidence) -> str | None:
    """Warn that streams ended without a finish reason."""
    unfinished = (e.ok["output_events"] >= 0) & np.array([not reason for reason in e.ok["finish_reason"]], bool)
    if e.run.kind == "imported" or not unfinished.any():
        return None
    return (
        f"{e.count(unfinished)} streams had their end marker but no finish reason. They count as ok, yet "
        "a gateway may have ended a stream that broke. Check its log and the server's."
    )


def unusual_endings(e: Evidence) -> str | None:
    """Warn of finish reasons that mean a filter or a failure, or that are unknown."""
    ok, sentences = e.ok, []
    reasons = Counter(filter(None, ok["finish_reason"]))
    outcome = "They count as cut off." if e.is_eval else "They are short, and meet no SLO."
    meanings = {
        "filtered": ("were ended by a content filter", f"{outcome} Check the filter's settings, or the prompts."),
        "failed": ("ended in a failure", "The version that stored them took them as ok. Run it again."),
        "unknown": ("have a finish reason that evalkit does not know", "They count as ok; check that they are whole."),
    }
    for ending, (what, cure) in meanings.items():
        if these := Counter({reason: count for reason, count in reasons.items() if ending_of(reason) == ending}):
            listed = ", ".join(f"{count:,} {reason}" for reason, count in these.most_common(5))
            sentences.append(f"{these.total():,} of {len(ok):,} replies {what} ({listed}). {cure}")
    return " ".join(sentences) or None


def n_ignored(e: Evidence) -> str | None:
    """Warn that the server gave fewer choices than were asked."""
    if not (fewer := e.ok["n_ignored"] == 1).any():
        return None
    return (
        f"{e.count(fewer)} replies had fewer choices than were asked, so the server ignores n. Leave out --n-choices."
    )


def short_output(e: Evidence) -> str | None:
    """Warn that replies stopped short of the length that was asked. Where that is not forced, a few of them may."""
    ok = e.ok.where(e.ok["filtered"] != 1)
    got, fixed = ok["completion_tokens"], e.run.output_tokens and not e.is_eval
    exact = np.isin(ok["token_source"], ["usage", "token_ids"])
    # A count that we made ourselves may be a little low, and one of events very low.
    slack = np.where(exact, 1.0, np.where(ok["token_source"] == "tokenizer", 0.8, 0.0))
    if (short := got < ok["min_tokens"] * slack).sum() > len(ok) / 100:
        asked = ok["min_tokens"]
        cure = "The server may ignore ignore_eos and min_tokens, or its context may be too short."
    elif (short := got < 0.9 * ok["max_tokens"] * slack).sum() > len(ok) / 10 and fixed:
        asked, cure = ok["max_tokens"], "To hold the length, the server must take --ignore-eos."
    elif (short := got == 0).sum() > len(ok) / 100:
        return f"{short.sum():,} of {len(ok):,} replies had no output. Check the model, its template and --stop."
    else:
        return None
    return (
        f"{short.sum():,} of {len(ok):,} replies stopped at {got[short].mean():,.0f} tokens on average, short of "
        f"the {asked[short].mean():,.0f} asked. {cure}"
    )


def long_output(e: Evidence) -> str | None:
    """Warn that replies ran past their cap."""
    got, cap = e.ok["completion_tokens"], e.ok["max_tokens"]
    over = got > np.where(e.ok["token_source"] == "tokenizer", cap * 1.25 + 2, cap + 1)
    if not over.any():
        return None
    return (
        f"{e.count(over)} replies ran to {got[over].mean():,.0f} tokens on average, past the cap of "
        f"{cap[over].mean():,.0f}. The server ignores the cap; set the field that it reads with --extra-args."
    )


def tokens_estimated(e: Evidence) -> str | None:
    """Warn that token counts are not the server's."""
    sources_of = {"input": e.ok["prompt_token_source"], "output": e.ok["token_source"][np.isnan(e.ok["inputs"])]}
    clauses = [
        f"{side} tokens of {count:,} of {len(e.ok):,} requests are {_COUNTED_BY[source]}"
        for side, sources in sources_of.items()
        for source, count in Counter(sources).items()
        if source in _COUNTED_BY
    ]
    if not clauses:
        return None
    cure = "" if e.run.tokenizer else ", or give --tokenizer-path"
    return f"The server reported no usage, so {' and '.join(clauses)}. Have it report usage{cure}."


def mask_ignored(e: Evidence) -> str | None:
    """Warn that the server ignores `allowed_token_ids`."""
    if (ignored := e.ok["mask_ignored"] == 1).any():
        return (
            f"{e.count(ignored)} replies hold tokens outside allowed_token_ids, so the server ignores "
            "it. Use one that applies it, such as vLLM or evalkit's own."
        )
    return None


def cut_off(e: Evidence) -> str | None:
    """Warn that an eval's replies hit the output cap."""
    capped = e.rows.where(np.isin(e.rows["seq"], [row.seq for row in e.scores if row.cut_off]))
    if not (count := len(capped := capped.where(capped["filtered"] != 1))):
        return None
    cure = "Raise --max-tokens."
    if truncated(e).any():
        cure = "First see prompt_truncated, since a model that was shown part of a prompt tends to ramble."
    elif (loops := int(is_looping(capped).sum())) > count / 2:
        cure = f"{loops:,} of them were in a loop, which more room seldom ends."
    elif (context := e.run.context_length) and (capped["prompt_tokens"] + capped["max_tokens"] > 0.75 * context).any():
        cure = f"The server's context of {context:,} tokens leaves little more room, so give it a longer one."
    return f"{count:,} of {len(e.scores):,} replies hit the output cap, which may lower the score. {cure}"


def unscored(e: Evidence) -> str | None:
    """Warn that the judge's verdicts could not be read."""
    if not (rows := [row for row in e.scores if row.unscored == NO_VERDICT]):
        return None
    ending = " ".join((rows[0].explanation or "").split())[-160:]
    return (
        f"For {len(rows):,} of {len(e.scores):,} replies the judge gave no verdict that could be read, so the score "
        f"is that of the others. It once ended: {ending!r}. --rescore {e.run.id} with --judge-url asks it again, or a "
        "stronger one."
    )


def slow_scoring(e: Evidence) -> str | None:
    """Warn that scoring timed out."""
    if not (count := sum(bool(row.timed_out) for row in e.scores)):
        return None
    return (
        f"Scoring took too long for {count:,} of {len(e.scores):,} replies, which score 0. Look for a pattern that "
        f"repeats a repetition, as (\\w+\\s?)* does, or raise --score-timeout. Then use --rescore {e.run.id}."
    )


def identical_samples(e: Evidence) -> str | None:
    """Warn that all the samples of each question are the same reply."""
    by_prompt = grouped((row for row in e.scores if row.answered), lambda row: prompt_of(row.sample_id))
    several = [draws for draws in by_prompt.values() if len(draws) > 1]
    if not several or any(row.output_hash != draws[0].output_hash for draws in several for row in draws):
        return None
    return (
        "Every question got the same reply each time, so pass@k and the vote tell no more than one sample would. "
        "Raise --temperature, and check that no cache answers for the model."
    )


def no_answer(e: Evidence) -> str | None:
    """Warn that a tenth or more of an eval's replies held no answer to extract."""
    answered = [row for row in e.scores if row.answered]
    lacking = [row for row in answered if not row.extracted]
    if not lacking or (len(lacking) < len(answered) and len(lacking) < max(2, len(answered) / 10)):
        return None
    silent = [row for row in lacking if not (row.cut_off or (row.ending or "").strip())]
    if len(thoughts := [row.reasoning_ending for row in silent if row.reasoning_ending]) > len(lacking) / 2:
        return (
            f"{len(thoughts):,} of {len(answered):,} replies ended with reasoning only, and score 0. One's reasoning "
            f"ends: {' '.join(thoughts[0].split())!r}. If the answer is in it, the server's reasoning parser does not "
            "fit the model or its chat template."
        )
    example = min(lacking, key=lambda row: (row.cut_off, not row.ending))
    if example.ending is None:
        shown = "Their text was not stored."
    elif example.ending.strip():
        shown = f"One ends: {' '.join(example.ending.split())!r}."
    else:
        shown = "One has no text."
    return (
        f"{len(lacking):,} of {len(answered):,} replies had no answer to extract, and score 0. {shown} "
        f"`evalkit show {e.run.id} --wrong` lists them; --prompt-template can ask for another form."
    )
