"""The causes of a slow request, and the types in which a run's explanation gives them."""

from typing import Literal

from .json_struct import JsonStruct

CAUSES = ("queue", "prefill", "other_prefill", "batch", "preemption", "stall", "client", "unexplained")


class Limit(JsonStruct, frozen=True):
    """The limit that made requests queue: the most sequences at once, or the tokens of the KV cache."""

    kind: Literal["sequences", "kv_cache"]
    value: int


class SlowWaits(JsonStruct, frozen=True):
    """A run's slow TTFTs, or its slow gaps, with the evidence for their first cause."""

    count: int
    total: int  # slow or not
    slos: list[str]  # that they are beyond; none if they are the slowest 5%
    mean: float
    cause: str  # that made them slow
    with_it: int  # how many of them it took at least a quarter of
    p99_without_it: float | None = None
    prompt_tokens: int | None = None  # uncached: their own if the cause is `prefill`, else the longest in their way
    streaming: int | None = None  # how many requests typically were, as they ended
    by_small_chunks: bool = False  # most of their time went to the many steps in which prompts were read


class Holder(JsonStruct, frozen=True):
    """A part of a run that holds most of its slow TTFTs or gaps."""

    wait: str  # ttft or itl
    column: str  # replica, traffic_class, or prompt_tokens
    value: str | int  # of prompt_tokens, the fewest
    of_slow: float  # the fraction of the slow ones' time that it has
    of_all: float


class Explanation(JsonStruct, frozen=True):
    """Why a run's slow requests were slow."""

    ttft: dict[str, float]  # each cause's fraction of the slow TTFTs' time; empty if the rows have none
    itl: dict[str, float]  # the same of the slow gaps
    limit: Limit | None
    limited_replica: int | None  # set if only one of several stood at the limit
    slow: dict[str, SlowWaits]  # by ttft and itl, the one that matters more first
    holders: list[Holder]
    stalls: list[float]  # the seconds of the longest
    queue_time: float | None  # a request's mean wait to be admitted, for any reason
    source: Literal["server_times", "server_metrics", "inference"]  # of queue and prefill times
    unseen: list[str]  # what the rows cannot show
