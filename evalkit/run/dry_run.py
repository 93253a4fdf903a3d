"""`--dry-run`: what would be sent, without sending it."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ..analysis.load_names import describe_load, rate_unit
from ..analysis.searches import lengths_name
from ..load.conversation import request_for
from ..load.transports import Destination
from ..redact import MASK, Redactor
from ..report.cells import count, load_cell
from ..report.presentation import Block, Grid, Presentation, Prose, Section
from ..results.runs import Runs
from .planners.search import lengths_of
from .step import Step

_SAMPLE = 200  # prompts, from which the tokens of a whole step are estimated
_FILLING = (
    "At a rate, a warm-up comes on top, for about four times a request's latency and a second. Without --number or "
    "--duration, the run is measured for at least ten times it."
)
_FILLING_FOR_STAGES = "A warm-up at the first stage's rate comes on top, for about four times a request's latency."
_PLAIN_HEADERS = {"host", "user-agent", "accept", "accept-encoding", "content-type", "content-length"}


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_shortened, value[:32]), *([f"... {len(value):,} in all"] if len(value) > 32 else [])]
    return f"{value[:1000]}... ({len(value):,} characters)" if isinstance(value, str) and len(value) > 1000 else value


def _planned(step: Step, repeat: int, choices: int) -> dict[str, Any]:
    load, workload, total = step.load, step.workload, None
    if load.number and not (load.ramp_up and load.rate is None):
        total = load.number + load.warmup + load.cooldown + round((load.rate or 0) * load.ramp_up / 2)
    if load.rate and load.duration and not (load.times or load.stages):
        timed = load.warmup + round(load.rate * (load.duration + load.ramp_up / 2))
        total = min(total or timed, timed)
    prompts = list(islice(workload.prompts(0), min(total or _SAMPLE, _SAMPLE)))
    workload.put_back(prompts)
    inputs: list[int | None] = []
    for prompt in prompts:
        history: Counter[str | None] = Counter()  # by agent, with every reply at its cap
        for turn in prompt.turns:
            tokens = turn.tokens or workload.counter.count(turn)
            before = history[turn.sub_agent] if turn.kept_characters is None else 0
            inputs.append(tokens and before + tokens)
            history[turn.sub_agent] = before + (tokens or 0) + (turn.max_tokens or 0)
    outputs = sum(turn.max_tokens or 0 for prompt in prompts for turn in prompt.turns)
    conversations = workload.has_conversations or any(len(prompt.turns) > 1 for prompt in prompts)
    scale = total and total * repeat / len(prompts)  # from the sampled prompts to the whole step
    return {
        "level": describe_load(load.concurrency, load.rate, rate_unit(conversations), load.stages),
        "concurrency": load.concurrency,
        "rate": load.rate,
        "stages": [stage._asdict() | {"number": stage.arrivals} for stage in load.stages],
        "number": load.number,
        "duration": load.duration,
        "warmup": load.warmup,
        "cooldown": load.cooldown,
        "fills": load.fills,
        "repeat": repeat,
        "input_tokens": round(sum(filter(None, inputs)) * scale) if scale and None not in inputs else None,
        "output_tokens": round(outputs * scale) * choices if scale else None,
    }


def preview(steps: Sequence[Step], repeat: int, redactor: Redactor, open_ended: bool = False, **more: Any) -> "DryRun":
    """Return a dry run's result, with `more` in its plan. With `open_ended`, later steps depend on the results."""
    target = steps[0].target
    network, first = target.network, steps[0].workload.first()
    request = request_for(target.api, first.turns[0], target.api_target(), first.overrides)
    endpoint = Destination(network, network.urls[0])
    try:
        body = _shortened(redactor.fields(json.loads(request.body)))
    except ValueError:
        body = f"({len(request.body):,} bytes)"
    plain = _PLAIN_HEADERS - {name.lower() for name in (first.overrides or network).headers}
    choices = request.choices if request.inputs is None else 0
    planned = [_planned(step, repeat, choices) for step in steps]
    if len(set(lengths := [lengths_name(**lengths_of(step)) for step in steps])) > 1:
        planned = [step | {"lengths": words} for step, words in zip(planned, lengths, strict=True)]
    result = DryRun()
    result.plan = more | {
        "steps": planned,
        "open_ended": open_ended,
        "request": {
            "method": request.method,
            "url": redactor.url(endpoint.origin + endpoint.path(request)),
            "headers": {k: v if k.lower() in plain else MASK for k, v in endpoint.headers(request).items()},
            "body": body,
        },
    }
    return result


def _load_cell(step: dict[str, Any]) -> str:
    """Return a step's load. Its stages have a table of their own."""
    load = load_cell(step["concurrency"], step["rate"], is_staged=True) if step["stages"] else str(step["level"])
    return f"{load}, {step['lengths']}" if "lengths" in step else load


def _stages_table(stages: Sequence[dict[str, Any]]) -> Grid:
    rows = [
        [str(place), count(stage["seconds"]), f"{stage['rate']:g}", count(stage["number"])]
        for place, stage in enumerate(stages, 1)
    ]
    return Grid([["Stage", "Seconds", "Rate", "Number"], *rows], 1)


class DryRun(Runs):
    """The result of a dry run, which has a plan and no runs."""

    plan: dict[str, Any]

    def evidence(self) -> dict[str, Any]:
        return {"runs": [], "plan": self.plan}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        steps, request = self.plan["steps"], self.plan["request"]
        rows = [["Load", "Number", "Seconds", "Warm-up", "Runs", "All tokens in", "Out, at most"]]
        keys = ("number", "duration", "warmup", "repeat", "input_tokens", "output_tokens")
        rows += [[_load_cell(step), *(count(step[key]) for key in keys)] for step in steps]
        if len(steps) > 1:
            totals = [[step[key] for step in steps] for key in keys[-2:]]
            rows.append(["Total", "", "", "", "", *(count(None if None in part else sum(part)) for part in totals)])
        commands = [f"{place}. {setting['command']}" for place, setting in enumerate(self.plan.get("settings", ()), 1)]
        gates = " and ".join(
            f"{name} {most:g}" for name, most in self.plan.get("gates", {}).items() if most is not None
        )
        title = f"Each is held to {gates}, and gets this load:" if gates else "Each gets this load:" if commands else ""
        stages = steps[0]["stages"]
        notes: list[Block] = [_stages_table(stages)] if stages else []
        if any(step["fills"] for step in steps):
            notes.append(Prose(_FILLING_FOR_STAGES if stages else _FILLING))
        if self.plan["open_ended"]:
            notes.append(Prose("That is the first step; the later ones depend on the results."))
        head = [f"{request['method']} {request['url']}", *(f"{k}: {v}" for k, v in request["headers"].items())]
        sent = "\n".join([*head, "", json.dumps(request["body"], indent=2, ensure_ascii=False)])
        opening = Section("", [Prose("Dry run: nothing is sent."), Prose("\n".join(commands), "verbatim")])
        loads = Section(title, [Grid(rows, 1), *notes])
        return Presentation(self.judgement, [opening, loads, Section("", [Prose(sent, "verbatim")])])
