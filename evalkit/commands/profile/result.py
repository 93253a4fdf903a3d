"""The result of `profile`: whether the model fits, and the engine as people think of it."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from evalkit_server.engine_model import Profile
from evalkit_server.prefixes import BLOCK_SIZE

from ...analysis.run import Run, server_of
from ...analysis.verdict import Reason, Verdict, as_doubts, decide, run_faults
from ...prediction.server_profile import LABELS, HeldOut, Provenance, ServerProfile
from ...report.cells import about, clip, listed, load_cell, number, table_of
from ...report.presentation import Facts, Grid, Presentation, Prose, Section
from ...results.runs import Runs
from .plan import PARTS, Budget

_USUAL_PROMPT = 1024
_MOST_ROWS = 5
_IN_BRIEF = {name: label for name, label in LABELS.items() if name != "ttft_p90"}


class Profiled(Runs):
    """A profile's runs, with the model that was fitted to them. It passes if that predicts the held-out loads."""

    def __init__(self, runs: Sequence[Run], profile: ServerProfile | None, obstacle: str | None) -> None:
        self._profile, self.profile = profile, profile and profile.to_dict()
        super().__init__(runs, _judge(runs, profile, obstacle))

    def evidence(self) -> dict[str, Any]:
        return {"profile": self.profile} | super().evidence()

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        held_back = [str(run.id) for run in self if run.warns("client_bound")]
        warnings = [f"The client held back run {', '.join(held_back)}. Give it an idle machine."] if held_back else []
        if not (self._profile and (measured := self._profile.measured)):
            return super().presentation()._replace(warnings=warnings)
        sections = [_held_out(measured.held_out)] if measured.held_out else []
        engine, numbers = self._profile.engine, []
        if self.verdict == "pass":  # the costs of a model that does not fit mean nothing
            numbers = [(number(_speed(engine, 1, 0)), "tokens/s for one user")]
            title = f"{clip(measured.model, 200)} at {measured.url}"
            described = [Section(title, [Facts([*_speeds(engine, measured), *_limits(engine, measured)])])]
            hint = f"`evalkit predict {shlex.quote(self._profile.name)}` takes the workloads and loads of perf."
            sections = [*described, _decoding(engine, measured), *sections, Section("", [Prose(hint, "note")])]
        if measured.stops_early:
            warnings.append("The server ended replies before their cap, so its limits may have stayed hidden.")
        if measured.speculates:
            warnings.append("The server speculates, and gains more or less by that on real text than on random words.")
        return Presentation(self.judgement, sections, warnings, numbers=numbers)


def _judge(runs: Sequence[Run], profile: ServerProfile | None, obstacle: str | None) -> Verdict:
    subject = server_of(runs[0]) if runs else ""
    if not (profile and profile.measured):
        faults = [] if obstacle else as_doubts(run_faults(runs[-1:]))
        text = f"There is no profile. {obstacle or 'Its loads did not all run.'}"
        return decide(subject, {}, [Reason("profiled", "inconclusive", text), *faults])
    measured = profile.measured
    reasons = list(measured.reasons())
    if any(reason.is_problem for reason in reasons):
        unfit = Reason("fits", "fail", "The profile does not match this server, so nothing is predicted from it.")
        return decide(subject, {}, [unfit, *reasons] if any(r.verdict == "fail" for r in reasons) else reasons)
    errors = listed([f"{measured.error(name):.1%} in {label}" for name, label in _IN_BRIEF.items()])
    passed = f"On loads that it was not fitted to, the model is off by {errors} (root mean square)."
    return decide(subject, {}, reasons, if_passed=passed)


def _speed(engine: Profile, batch: int, context: int) -> float:
    return 1 / float(engine.step_seconds(batch, batch * context, 0))


def _prefill_speed(engine: Profile, tokens: int) -> str:
    steps = -(-tokens // engine.prefill_chunk)
    seconds = steps * engine.step_seconds(1, tokens, tokens // steps) + engine.attention_seconds(tokens, 0, tokens)
    return number(tokens / (seconds + engine.ms_per_prompt / 1e3))


def _speeds(engine: Profile, measured: Provenance) -> Iterator[tuple[str, str]]:
    longest = measured.covered.request_tokens
    usual = min(_USUAL_PROMPT, longest)
    prefill = f"{_prefill_speed(engine, usual)} tokens/s for a prompt of {usual:,} tokens"
    yield "Prefill", prefill + (f", and {_prefill_speed(engine, longest)} for {longest:,}" if longest > usual else "")
    yield "One user", f"{number(_speed(engine, 1, 0))} tokens/s, with a short context"
    if delay := engine.delay_seconds(usual):
        yield "Delay", f"{number(delay, 1e3)} ms before a prompt of {usual:,} tokens reaches the engine"


def _limits(engine: Profile, measured: Provenance) -> Iterator[tuple[str, str]]:
    def limit(name: str, covered: int) -> str:
        return f"at least {covered:,}" if name in measured.unreached else f"{getattr(engine, name):,}"

    covered = measured.covered
    if engine.prefill_first:  # then a chunk moves no token's time by much
        yield "Prefill chunk", "unknown, since no stream gets a token while prompts are read"
    elif "prefill_chunk" in measured.unreached and measured.least_chunk == 1:
        yield "Prefill chunk", "unknown"
    else:
        yield "Prefill chunk", f"{limit('prefill_chunk', measured.least_chunk)} tokens"
    yield "Sequences", f"{limit('max_sequences', covered.sequences)} at once"
    policy = f", with room kept for {engine.reserves_output:.0%} of each reply" if engine.reserves_output else ""
    yield "KV cache", f"{'about ' * bool(engine.kv_tokens)}{limit('kv_tokens', covered.kv_tokens)} tokens{policy}"
    context = f"{engine.max_model_len:,}" if engine.max_model_len else f"at least {covered.request_tokens:,}"
    refused = f"; it refused {measured.refused_tokens:,}" if measured.refused_tokens else ""
    yield "Context", f"{context} tokens{refused}"
    blocks = f", in blocks of about {engine.cache_block:,} tokens" * (engine.cache_block > BLOCK_SIZE)
    yield "Prefix cache", f"yes{blocks}" if engine.prefix_cache else "none was seen"


def _steps_up_to(least: int, most: int) -> list[int]:
    """Return a few sizes up to `most`, which lie apart by a factor of four or more."""
    factor = 4 if least * 4**_MOST_ROWS > most else 8
    return [*(size for power in range(_MOST_ROWS) if 1.5 * (size := least * factor**power) <= most), most]


def _decoding(engine: Profile, measured: Provenance) -> Section:
    covered = measured.covered
    contexts = _steps_up_to(128, covered.request_tokens)
    rows = [["Batch", *(f"{tokens:,}" for tokens in contexts)]]
    for batch in _steps_up_to(1, covered.sequences):
        fits = [batch * tokens <= max(covered.kv_tokens, covered.request_tokens) for tokens in contexts]
        speeds = [number(_speed(engine, batch, tokens)) for tokens in contexts]
        rows.append([f"{batch:,}", *(speed if fit else "-" for speed, fit in zip(speeds, fits, strict=True))])
    return Section("Tokens/s for each user, by the tokens of context that each holds", [Grid(rows, 1, ())])


def _held_out(loads: Sequence[HeldOut]) -> Section:
    def cells(load: HeldOut) -> dict[tuple[str, str], str]:
        rate = load.rate and float(f"{load.rate:.3g}")
        row = {("Load", ""): load_cell(load.concurrency, rate, "/s"), ("Requests", ""): f"{load.requests:,}"}
        row["In/out", "mean"] = f"{load.prompt_tokens:.0f}/{load.output_tokens:.0f}"
        for name, label in _IN_BRIEF.items():
            heading, scale = (("Out", "tok/s"), 1.0) if name == "throughput" else ((label, "p50 ms"), 1e3)
            row[heading] = f"{number(load.measured[name], scale)} ({load.error(name):+.1%})"
        return row

    return Section(
        "Held-out loads, as measured, with the model's error", [Grid(table_of(list(map(cells, loads))), 2, ())]
    )


class Planned(Runs):
    """The result of a dry run: the most that each part spends."""

    plan: dict[str, Any]

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        parts = [
            {"part": name, "sends": title, "seconds": of_time * budget.seconds, "tokens": round(of_all * budget.tokens)}
            for name, (title, of_time, of_all) in PARTS.items()
        ]
        self.plan = {"parts": parts} | budget._asdict()

    def evidence(self) -> dict[str, Any]:
        return {"runs": [], "plan": self.plan}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        plan, rows = self.plan, [["Part", "Time", "Tokens"]]
        rows += [[part["sends"], about(part["seconds"]), f"{part['tokens']:,}"] for part in plan["parts"]]
        text = (
            f"It spends at most {plan['tokens']:,} tokens, with at most {plan['concurrency']:,} requests at once, and "
            f"sizes its loads to end within {about(plan['seconds'])}. A part may use what the earlier ones left."
        )
        sections = [Section("", [Prose("Dry run: nothing is sent.")]), Section("", [Grid(rows, 1), Prose(text)])]
        return Presentation(self.judgement, sections)
