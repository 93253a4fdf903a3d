"""From a capacity to GPUs and money."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .capacity import Capacity, capacity, has_one_workload, may_take_more, why_none_passed
from .json_struct import JsonStruct
from .load_names import load_name
from .run import Run
from .slo_result import Search

_HOUR = 3600


class Assumed(NamedTuple):
    """What the sizing options say of a replica, its price and its traffic."""

    gpus: int | None = None
    gpu_hour_cost: float | None = None
    expected_rate: float | None = None


class Sizing(JsonStruct, frozen=True, kw_only=True):
    """The GPUs and the money that a capacity comes to, with what that assumes."""

    message: str
    tokens_per_gpu: float | None = None  # output tokens a second
    cost_per_million_output_tokens: float | None = None
    cost_per_thousand_requests: float | None = None
    gpus_needed: int | None = None
    replicas_needed: int | None = None
    cost_per_hour: float | None = None  # of the GPUs needed
    capacity: float | None = None  # of one replica, in `rate_unit` a second
    rate_unit: str
    runs: list[int] = []
    gpus: int
    gpu_hour_cost: float | None
    expected_rate: float | None
    assumptions: list[str] = []
    command: str | None = None  # that would find the number of GPUs, if these runs cannot


def _gpus(count: int) -> str:
    return f"{count:,} GPU{'s' if count > 1 else ''}"


def _assumptions(best: Capacity, tried: Sequence[Run], assumed: Assumed) -> Iterator[str]:
    run = best.runs[0]
    unless_given = "" if assumed.gpus else ", since --gpus is not given"
    pool = f"the run's {best.replicas} URLs are one each"
    if run.is_predicted:
        pool = f"{best.replicas} take requests in turn"
    yield f"A replica has {_gpus(assumed.gpus or 1)}{unless_given}{f', and {pool}' * (best.replicas > 1)}."
    if run.prompt_tokens and run.completion_tokens:
        lengths = f"{run.prompt_tokens.mean:,.0f} tokens in and {run.completion_tokens.mean:,.0f} out"
        yield f"Traffic is like the run's, with {lengths} on average."
    if assumed.gpu_hour_cost:
        yield f"A GPU costs {assumed.gpu_hour_cost:g} an hour and is always at this load. Output bears all the cost."
    if assumed.expected_rate and run.rate and not run.warns("queue_growing"):
        yield "Replicas share the load evenly, and there is no headroom for peaks or failures."
    if not run.slo:
        yield "There is no --slo, so this is the highest throughput, whatever the latency."
    if run.requests.abandoned:
        yield f"Users leave {run.requests.abandoned / run.requests.sent:.0%} of the requests, and those count too."
    if run.rate and best.basis == "offered" and run.slo and not best.is_searched:
        yield "This rate passed one short run, and misses come in bursts. --search rate finds a rate that holds."
    if run.rate and best.basis != "offered":
        yield f"The rate was set to {run.rate:g}, but only what was completed counts. --search rate finds the limit."
    if best.basis == "overall":
        yield "The run was too short for a steady stretch, so the capacity may be too low."
    if any(repeat.warns("client_bound") for repeat in best.runs):
        yield "The client held the run back, so the capacity may be too low."
    elif may_take_more(best, tried):
        yield "No higher load was seen to fail, so the server may take more."


def sizing_at(best: Capacity, tried: Sequence[Run], assumed: Assumed, rate_search: str) -> Sizing:
    """Return the sizing at a capacity. `rate_search` is the command that searches for a rate on the same workload."""
    gpus, price, unit = assumed.gpus or 1, assumed.gpu_hour_cost, best.runs[0].rate_unit
    tokens = best.output_tokens and best.output_tokens / gpus
    message = f"One replica serves {best.arrivals:.3g} {unit}/s"
    message += "." if best.runs[0].rate else f", at {load_name(best.runs[0])}{' in all' * (best.replicas > 1)}."
    replicas = command = None
    if assumed.expected_rate and not best.runs[0].rate:
        message += " That gives no number of GPUs, since users who arrive at random queue more. --search rate does."
        command = rate_search if best.runs[0].kind == "perf" else None
    elif assumed.expected_rate and any(run.warns("queue_growing") for run in best.runs):
        message += " That gives no number of GPUs, since its queue grew without end at this load. --search rate does."
        command = rate_search
    elif assumed.expected_rate:
        replicas = max(1, math.ceil(assumed.expected_rate / best.arrivals - 1e-9))
        parts = f", as {replicas:,} replicas of {gpus}" if gpus > 1 and replicas > 1 else ""
        message += f" {assumed.expected_rate:g} {unit}/s need {_gpus(replicas * gpus)}{parts}."
    return Sizing(
        message=message,
        tokens_per_gpu=tokens,
        cost_per_million_output_tokens=price / (tokens * _HOUR) * 1e6 if price and tokens else None,
        cost_per_thousand_requests=price * gpus / (best.requests * _HOUR) * 1e3 if price else None,
        gpus_needed=replicas and replicas * gpus,
        replicas_needed=replicas,
        cost_per_hour=replicas * gpus * price if replicas and price else None,
        capacity=best.arrivals,
        rate_unit=unit,
        runs=[run.id for run in best.runs],
        gpus=gpus,
        gpu_hour_cost=price,
        expected_rate=assumed.expected_rate,
        assumptions=list(_assumptions(best, tried, assumed)),
        command=command,
    )


def unsized(why: str, unit: str, assumed: Assumed) -> Sizing:
    """Return a sizing that has no numbers, and says why."""
    return Sizing(
        message=f"There is no sizing, since {why}",
        rate_unit=unit,
        gpus=assumed.gpus or 1,
        gpu_hour_cost=assumed.gpu_hour_cost,
        expected_rate=assumed.expected_rate,
    )


def sizing(
    runs: Sequence[Run], search: Search | None, assumed: Assumed, rate_search: str, *, are_probes: bool = False
) -> Sizing | None:
    """Return the sizing at the capacity of some runs, or None if none was asked for.

    Runs that `are_probes` may lack their `search`, as while it is running, after it was killed, or under another SLO.
    """
    if not (runs and any(assumed)):
        return None
    if not has_one_workload(runs):
        cure = "Use --search, or one workload" if runs[0].is_predicted else "Give the same flags to `evalkit show RUN`"
        why = f"the runs differ in their workload or their server. {cure}."
        return unsized(why, runs[0].rate_unit, assumed)
    if not search.limit if search else are_probes:
        return unsized("the search has no answer.", runs[0].rate_unit, assumed)
    if best := capacity(runs, search):
        return sizing_at(best, runs, assumed, rate_search)
    return unsized(why_none_passed(runs), runs[0].rate_unit, assumed)
