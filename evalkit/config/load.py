"""The options that say how hard to load a server, which SLOs it must meet, and what sends the load."""

import re
from functools import partial
from typing import Literal

from ..analysis.slo import Slo
from ..errors import EvalkitError
from ..load.stages import MOST_STAGES, Stage, edges_of, parse_stages
from ..plugin.options import Options, flag_of, option
from .common import COUNT, FRACTION, TIME, PluginSettings, refuse_together

_load = partial(option, group="load")
_slo = partial(option, group="SLOs")
_client = partial(option, group="client", roles=("resumable",))
DEFAULT_TIME_LIMIT = 600.0  # of a measurement that goes on until it is precise enough
_NOT_WITH_STAGES = {
    "rate": "Each stage has its own rate",
    "duration": "Each stage has its own time",
    "number": "A stage's time and rate give its number of requests",
    "search": "A search chooses the loads by itself",
    "sweep": "A sweep chooses the loads by itself",
    "ramp_up": "Stages of rising rates make a ramp",
    "precision": "The stages say when the run ends",
}


class PaceSettings(PluginSettings):
    """How fast requests are sent, by what, and which SLOs they should meet."""

    parallel: tuple[int, ...] = _load(
        (),
        "The concurrency (default 1). With --rate, the most requests in flight. A list is a sweep.",
        **COUNT,
        roles=("plan", "incidental"),
    )
    rate: tuple[float, ...] = _load(
        (),
        "The request rate per second, in an open loop; with --multi-turn, conversations. A list is a sweep.",
        metavar="R",
        above=0,
        maximum=1e6,
        roles=("plan", "incidental"),
    )
    arrival: Literal["poisson", "constant", "gamma"] | None = _load(
        None, "The arrival process at a --rate. Default: poisson."
    )
    burstiness: float | None = _load(
        None,
        "The shape of gamma arrivals: 1 is Poisson, less is burstier, more is steadier.",
        metavar="K",
        minimum=0.01,
    )
    sleep_interval: float = _load(0.0, "Pause between runs.", minimum=0, **TIME, roles=("plan", "resumable"))
    max_errors: str | None = _load(
        None, "Abort when failures pass a count (10) or a fraction (5%).", metavar="N", roles=("resumable",)
    )

    slo: tuple[str, ...] = _slo(
        (),
        'A limit for each request, such as "ttft<=300ms", or for a statistic, such as "ttft.p99<=2s". '
        "The metric is ttft, tpot, latency, time_to_answer or max_itl.",
        metavar="SLO",
    )
    slo_attainment: float = _slo(0.99, "The fraction of requests that must meet every SLO.", **FRACTION, above=0)

    workers: str = _client("auto", "The number of processes that send the load.", metavar="N|auto")
    ray: str | None = _client(
        None,
        "Run the workers on this Ray cluster: HOST:6379 from one of its nodes, or else ray://HOST:10001.",
        metavar="ADDRESS",
    )
    transport: Literal["direct", "aiohttp"] | None = _client(
        None, "The HTTP client. Default: aiohttp through a proxy, else direct."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.arrival or self.burstiness) and not self.open_loop:
            raise EvalkitError("--arrival and --burstiness apply only at a request rate. Add --rate.")
        if self.burstiness and self.arrival not in (None, "gamma"):
            raise EvalkitError("--burstiness goes with --arrival gamma.")
        if not re.fullmatch(r"auto|[1-9]\d{0,2}", self.workers):
            raise EvalkitError(f"--workers takes a number from 1 to 999, or auto, not {self.workers!r}.")
        if self.max_errors is not None and not re.fullmatch(r"\d+|0?\.\d+|(\d{1,2}(\.\d+)?|100)%", self.max_errors):
            raise EvalkitError(
                f"--max-errors takes a count such as 10, or a fraction such as 5%, not {self.max_errors!r}."
            )
        _ = self.slos

    @property
    def open_loop(self) -> bool:
        return bool(self.rate)

    @property
    def arrival_shape(self) -> float | None:
        """The gamma shape of the gaps between arrivals, or None if they are constant."""
        return None if self.arrival == "constant" else self.burstiness or 1.0

    @property
    def slo_texts(self) -> list[str]:
        return [text for item in self.slo for text in item.split(",")]

    @property
    def slos(self) -> list[Slo]:
        return [Slo.parse(text) for text in self.slo_texts]

    @property
    def error_limit(self) -> float | None:
        """A count, or a fraction if it lies between 0 and 1."""
        if self.max_errors is None:
            return None
        limit = float(self.max_errors.removesuffix("%"))
        return min(limit / 100, 1 - 1e-12) if self.max_errors.endswith("%") else limit


class LoadSettings(PaceSettings):
    """The pace of loads that each get whole runs."""

    repeat: int = _load(1, "Measure each load this many times.", **COUNT, roles=("plan",))


class SloGateSettings(Options):
    """Whether a missed SLO fails the command."""

    fail_on_slo: bool | None = _slo(
        None,
        "Exit with status 1 if any run misses its SLO, or never. Default: if no load passes.",
        roles=("resumable",),
    )


class SizeSettings(Options):
    """How much of a workload is sent."""

    number: tuple[int, ...] = _load(
        (),
        "How many requests or conversations to measure: one value, or one for each load. "
        "Default: enough for the load, and at least 20.",
        short="-n",
        roles=("plan",),
        **COUNT,
    )
    duration: float | None = _load(None, "Stop sending after this long; requests in flight finish.", above=0, **TIME)
    warmup_num: float | None = _load(
        None,
        "Warm-up requests, which are not measured. Below 1, a fraction of --number. "
        "Default: as many as fill the server.",
        metavar="N",
        minimum=0,
    )


class SteadyLoadSettings(SizeSettings, LoadSettings):
    """Loads that each stay the same for a run, which a command may also choose by itself."""

    ramp_up: float = _load(0.0, "Raise the load gradually over this time, which is not measured.", minimum=0, **TIME)
    precision: float | None = _load(
        None,
        "Run until the main metrics' 95% intervals are this narrow, such as 2%, or for --duration (default 10m).",
        **FRACTION | {"maximum": 0.5},
        above=0,
    )
    sweep: bool = _load(False, "Double the concurrency, from 1, until throughput stops growing.", roles=("plan",))

    search: Literal["parallel", "rate", "speed"] | None = _slo(
        None,
        "Find the highest concurrency, request rate or trace speed that meets the SLO. "
        "It starts at --parallel, --rate or --speed, or else at 1.",
        roles=("plan",),
    )
    max_level: float = _slo(
        4096.0, "The highest load that --search or --sweep may try.", metavar="N", above=0, roles=("plan",)
    )

    def __post_init__(self) -> None:
        refuse_together(self, "sweep", "parallel", "rate", "search")
        refuse_together(self, "precision", "search")
        super().__post_init__()
        if self.search == "parallel" and self.rate:
            raise EvalkitError("--search parallel is a closed loop. Leave out --rate, or use --search rate.")
        if len(self.number) not in (0, 1, self.load_count):
            raise EvalkitError(
                f"--number has {len(self.number)} values for {self.load_count} loads. Give one, or one each."
            )
        if self.search and self.repeat > 1:
            raise EvalkitError("--search confirms its answer by itself. Leave out --repeat.")
        if self.warmup_num and self.warmup_num > 1 and self.warmup_num % 1:
            raise EvalkitError("--warmup-num takes a whole number, or a fraction below 1.")

    @property
    def open_loop(self) -> bool:
        return bool(self.rate) or self.search == "rate"

    @property
    def longest(self) -> float | None:
        """The seconds after which a run stops sending."""
        if self.duration is None and self.precision is not None:
            return DEFAULT_TIME_LIMIT
        return self.duration

    @property
    def load_count(self) -> int:
        return max(1, len(self.parallel)) * max(1, len(self.rate))


class PerfLoadSettings(SteadyLoadSettings):
    """The loads of a load test, whose rate may also change within a run."""

    stages: tuple[str, ...] = _load(
        (),
        f"A schedule of up to {MOST_STAGES} request rates in one run, such as 60s:5 20s:15 120s:5. A rate of 0 is a "
        "pause. With --slo, it gives the time to recover from each surge.",
        metavar="TIME:RATE",
    )

    def __post_init__(self) -> None:
        for name, why in _NOT_WITH_STAGES.items() if self.rate_stages else ():
            if getattr(self, name):
                flag = flag_of(name)
                raise EvalkitError(f"--stages and {flag} do not go together. {why}, so leave out {flag}.")
        super().__post_init__()

    @property
    def rate_stages(self) -> tuple[Stage, ...]:
        return parse_stages(self.stages)

    @property
    def open_loop(self) -> bool:
        return bool(self.stages) or super().open_loop

    @property
    def longest(self) -> float | None:
        return edges_of(self.rate_stages)[-1] if self.stages else super().longest
