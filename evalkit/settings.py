"""Every option of `perf` that is not a plugin's own."""

import codecs
import os
import re
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import ClassVar, Literal

from .errors import EvalkitError
from .options import Options, flag_of, option, seconds
from .slo import Slo

DEFAULT_PORT = 8877
DEFAULT_DB = "results/evalkit.db"

_target = partial(option, group="target")
_load = partial(option, group="load")
_prompts = partial(option, group="prompts")
_turns = partial(option, group="conversations")
_targets = partial(option, group="latency targets")
_results = partial(option, group="results")
_network = partial(option, group="network")
_client = partial(option, group="client")
_TIME = {"metavar": "SECONDS", "parse": seconds, "maximum": 1e8}
_COUNT = {"metavar": "N", "minimum": 1}
_LENGTH = {"metavar": "N", "maximum": 10_000_000}


def database_path(given: "str | os.PathLike[str] | None") -> str:
    return os.path.expanduser(given or os.environ.get("EVALKIT_DB") or DEFAULT_DB)


def share(text: str) -> float:
    """Read `0.99` or `99%`."""
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


@dataclass(frozen=True)
class Lengths:
    """One step's lengths in tokens. None is the dataset's default."""

    min_input: int | None = None
    max_input: int | None = None
    min_output: int | None = None
    max_output: int | None = None


class Settings(Options):
    command: ClassVar[str] = "perf"

    url: tuple[str, ...] = _target(
        (), "The server: a base URL, a /v1 URL or a full one. Several are replicas, taken in turn.", metavar="URL"
    )
    model: str | None = _target(None, "The model's name. Default: the first that the server lists.", metavar="NAME")
    model_mix: tuple[str, ...] = _target(
        (), "Draw each request's model from these, by weight, as for LoRA adapters.", metavar="NAME=WEIGHT"
    )
    api: str = _target("openai", "The API plugin; see `evalkit plugins`.", metavar="NAME")
    api_key: str | None = _target(
        None, "Default: the API's variable, such as OPENAI_API_KEY.", metavar="KEY", secret=True
    )
    headers: dict[str, str] = _target({}, "More request headers.", metavar="NAME=VALUE", secret=True)
    port: int | None = _target(
        None,
        f"Without --url, the port on 127.0.0.1. Default: {DEFAULT_PORT}, or a free one if evalkit starts the server.",
        maximum=65535,
        **_COUNT,
    )
    wait: float = _target(
        0.0,
        "Wait this long for a server that is starting. One that evalkit starts has 30 minutes unless this is given.",
        minimum=0,
        **_TIME,
    )
    no_test_connection: bool = _target(False, "Skip the one-token probe before the load.")

    parallel: tuple[int, ...] = _load(
        (), "Streams at once (default 1); with --rate, a cap. A list is a sweep.", **_COUNT
    )
    rate: tuple[float, ...] = _load(
        (),
        "Requests or conversations a second, begun whether or not earlier ones ended. A list is a sweep.",
        metavar="R",
        above=0,
        maximum=1e6,
    )
    number: tuple[int, ...] = _load(
        (),
        "Measured requests or conversations, for all levels or for each. Default: 20, or 4 a stream if that is more.",
        short="-n",
        **_COUNT,
    )
    duration: float | None = _load(None, "Stop sending after this long; requests in flight finish.", above=0, **_TIME)
    warmup_num: float | None = _load(
        None,
        "Unmeasured requests first; below 1, a share of --number. Default: one a stream, or none with --number.",
        metavar="N",
        minimum=0,
    )
    ramp_up: float = _load(0.0, "Rise to the level over this time, which is not measured.", minimum=0, **_TIME)
    arrival: Literal["poisson", "constant", "gamma"] | None = _load(
        None, "The gaps between requests at a --rate. Default: poisson."
    )
    burstiness: float | None = _load(
        None,
        "The shape of gamma arrivals: 1 is Poisson, less is burstier, more is steadier.",
        metavar="K",
        minimum=0.01,
    )
    sweep: bool = _load(False, "Double the streams from one until throughput stops growing.")
    repeat: int = _load(1, "Run each step this many times.", **_COUNT)
    sleep_interval: float = _load(0.0, "Pause between runs.", minimum=0, **_TIME)
    max_errors: str | None = _load(None, "Abort when failures pass a count (10) or a share (5%).", metavar="N")

    scenario: str | None = _prompts(
        None, "A ready-made workload: chat, rag, summarize, code or reasoning. Flags win.", metavar="NAME"
    )
    dataset: str | None = _prompts(
        None, "The dataset plugin, or hf:OWNER/NAME. Default: random, or line_by_line for a file.", metavar="NAME"
    )
    prompt: str | None = _prompts(
        None, "Send this one prompt, or the text of a file, instead of a dataset.", metavar="TEXT|@FILE"
    )
    input_tokens: tuple[int, ...] = _prompts(
        (),
        "The prompt's length as the server counts it (synthetic default: 128). A list is a sweep.",
        minimum=1,
        **_LENGTH,
    )
    output_tokens: tuple[int, ...] = _prompts(
        (), "The output cap (default 64; 2048 for files). A list is a sweep.", minimum=1, **_LENGTH
    )
    min_prompt_length: int | None = _prompts(
        None, "The shortest prompt, in tokens; shorter ones in a file are dropped.", minimum=0, **_LENGTH
    )
    max_prompt_length: int | None = _prompts(
        None, "The longest prompt, in tokens (default for files: 131072).", minimum=1, **_LENGTH
    )
    max_tokens: tuple[int, ...] = _prompts(
        (), "The output cap, or the least and greatest to draw it from.", minimum=1, **_LENGTH
    )
    dataset_path: str | None = _prompts(
        None, "Text, JSON Lines, JSON, CSV, TSV or Parquet; text may be gzipped.", metavar="FILE"
    )
    prompt_column: str | None = _prompts(None, "The column or key that holds the prompt.", metavar="NAME")
    encoding: str | None = _prompts(
        None, "The file's encoding, if it is not UTF-8 and has no byte-order mark.", metavar="NAME"
    )
    skip_bad_rows: bool = _prompts(False, "Leave out rows that cannot be read, instead of refusing the file.")
    cut_prompts: int | None = _prompts(
        None, "Cut each prompt's last message to this many tokens.", minimum=1, **_LENGTH
    )
    drop_short_prompts: bool = _prompts(False, "Leave out those that are shorter than --cut-prompts.")
    batch_size: int | None = _prompts(None, "Texts in each request, for embeddings.", maximum=10**5, **_COUNT)
    tools: str | None = _prompts(None, "Send the tool definitions in this JSON file.", metavar="FILE")
    data_source: Literal["huggingface", "modelscope", "local"] | None = _prompts(
        None, "Where to download from. Default: Hugging Face, then ModelScope if its client is installed."
    )
    tokenizer_path: str | None = _prompts(
        None, "A folder, or a name on a hub. Default: the model's name.", metavar="PATH"
    )
    tokenize_prompt: bool = _prompts(False, "Send prompts as token ids, to completions. Needs a tokenizer.")
    trust_remote_code: bool = _prompts(False, "Let the tokenizer's repository run its own code.")
    seed: int | None = _prompts(
        None, "Makes synthetic text repeatable; also seeds lengths and arrivals, and is sent.", metavar="N"
    )

    multi_turn: bool = _turns(False, "Play conversations turn by turn, with the real replies fed back.")
    min_turns: int | None = _turns(None, "The fewest turns; shorter conversations in a file are dropped.", **_COUNT)
    max_turns: int | None = _turns(None, "The most turns (synthetic default: 4).", **_COUNT)
    think_time: float = _turns(0.0, "The pause between a reply and the next turn.", minimum=0, **_TIME)

    slo: tuple[str, ...] = _targets(
        (),
        'Limits such as "ttft<=300ms", for each request, or "ttft.p99<=2s", for a statistic. '
        "On ttft, tpot, latency, time_to_answer or max_itl.",
        metavar="TARGET",
    )
    slo_attainment: float = _targets(
        0.99, "The share of requests that must meet them all.", metavar="SHARE", parse=share, above=0, maximum=100
    )
    fail_on_slo: bool = _targets(False, "Exit with status 1 if a level does not pass.")
    search: Literal["parallel", "rate"] | None = _targets(
        None, "Find the highest level that passes, from --parallel or --rate, or 1."
    )
    max_level: float = _targets(4096.0, "The highest level that --search or --sweep may try.", metavar="N", above=0)

    db: str | None = _results(None, f"The database. Default: $EVALKIT_DB, or {DEFAULT_DB}.", metavar="PATH")
    name: str | None = _results(None, "A name for these runs.", metavar="NAME")
    tag: dict[str, str] = _results({}, "Labels to store with them.", metavar="KEY=VALUE")
    store_text: Literal["head", "full", "none"] = _results(
        "head", "How much of prompts and outputs to keep; head is 2,000 characters."
    )
    server_metrics: str | None = _results(
        None, "Sample the server's Prometheus page; without a URL, its /metrics.", metavar="URL", bare="auto"
    )
    visualizer: tuple[str, ...] = _results((), "Send the figures to wandb, swanlab or another tracker.", metavar="NAME")
    dry_run: bool = _results(False, "Show the plan, the first request and the tokens to spend. Send nothing.")
    quiet: bool = _results(False, "Show no progress.")

    connect_timeout: float | None = _network(
        None, "For opening a connection. Default: 30, and 2 for the probe.", above=0, **_TIME
    )
    read_timeout: float = _network(
        600.0,
        "The longest silence within a reply. Keep-alives stretch it tenfold, to 10 minutes at most.",
        above=0,
        **_TIME,
    )
    total_timeout: float = _network(21600.0, "The longest request.", above=0, **_TIME)
    ca_cert: str | None = _network(None, "Trust these certificate authorities (PEM).", metavar="FILE")
    client_cert: str | None = _network(
        None, "Present this certificate (PEM), with its key unless --client-key has it.", metavar="FILE"
    )
    client_key: str | None = _network(None, "The key of --client-cert.", metavar="FILE")
    insecure: bool = _network(False, "Do not verify the server's certificate.")

    workers: str = _client("1", "Processes that send and receive.", metavar="N|auto")
    ray: str | None = _client(
        None,
        "Run the workers on this Ray cluster: HOST:6379 from one of its nodes, or else ray://HOST:10001.",
        metavar="ADDRESS",
    )
    transport: Literal["direct", "aiohttp"] | None = _client(
        None, "Default: direct on Linux without a proxy, else aiohttp."
    )
    plugin: tuple[str, ...] = _client((), "Load the plugins in a Python file.", metavar="FILE.py")

    def __post_init__(self) -> None:
        self._check_conflicts()
        self._check_values()

    @property
    def workload_name(self) -> str:
        return self.dataset or "prompt"

    @property
    def slo_texts(self) -> list[str]:
        return [text for item in self.slo for text in item.split(",")]

    @property
    def slos(self) -> list[Slo]:
        return [Slo.parse(text) for text in self.slo_texts]

    @property
    def attainment(self) -> float:
        return self.slo_attainment / 100 if self.slo_attainment > 1 else self.slo_attainment

    @property
    def error_limit(self) -> float | None:
        """A count, or a share if it lies between 0 and 1."""
        if self.max_errors is None:
            return None
        return min(share(self.max_errors), 1 - 1e-12) if self.max_errors.endswith("%") else float(self.max_errors)

    @property
    def model_weights(self) -> dict[str, float]:
        weights = {}
        for word in (word.strip() for item in self.model_mix for word in item.split(",")):
            match = re.fullmatch(r"([^=]+)(?:=(\d*\.?\d+)%?)?", word)
            if not match or match[1] in weights or not 0 < float(match[2] or 1) < 1e12:
                raise EvalkitError(f"--model-mix takes each NAME=WEIGHT once, with a weight above 0, not {word!r}.")
            weights[match[1]] = float(match[2] or 1)
        return weights

    @property
    def lengths(self) -> list[Lengths]:
        inputs: list[tuple[int | None, int | None]]
        outputs: list[tuple[int | None, int | None]]
        inputs = [(n, n) for n in self.input_tokens] or [(self.min_prompt_length, self.max_prompt_length)]
        caps = (self.max_tokens[0], self.max_tokens[-1]) if self.max_tokens else (None, None)
        outputs = [(n, n) for n in self.output_tokens] or [caps]
        return [Lengths(*bounds, *cap) for bounds, cap in product(inputs, outputs)]

    def _check_conflicts(self) -> None:
        for one, other in [
            ("input_tokens", "min_prompt_length"),
            ("input_tokens", "max_prompt_length"),
            ("output_tokens", "max_tokens"),
            ("prompt", "input_tokens"),
            ("prompt", "dataset_path"),
            ("batch_size", "multi_turn"),
            ("sweep", "parallel"),
            ("sweep", "rate"),
            ("sweep", "search"),
        ]:
            if getattr(self, one) and getattr(self, other):
                raise EvalkitError(f"{flag_of(one)} and {flag_of(other)} do not go together. Leave one out.")
        for one, other in [
            ("search", "slo"),
            ("fail_on_slo", "slo"),
            ("client_key", "client_cert"),
            ("drop_short_prompts", "cut_prompts"),
            *((name, "multi_turn") for name in ("min_turns", "max_turns", "think_time")),
        ]:
            if getattr(self, one) and not getattr(self, other):
                example = ', such as --slo "ttft<=300ms"' if other == "slo" else ""
                raise EvalkitError(f"{flag_of(one)} needs {flag_of(other)}{example}.")
        if (self.arrival or self.burstiness) and not (self.rate or self.search == "rate"):
            raise EvalkitError("--arrival and --burstiness shape an open loop. Add --rate.")
        if self.burstiness and self.arrival not in (None, "gamma"):
            raise EvalkitError("--burstiness goes with --arrival gamma.")
        if self.search == "parallel" and self.rate:
            raise EvalkitError("--search parallel is a closed loop. Leave out --rate, or use --search rate.")
        levels = max(1, len(self.parallel)) * max(1, len(self.rate))
        if len(self.number) not in (0, 1, levels):
            raise EvalkitError(
                f"--number has {len(self.number)} values for {levels} load levels. Give one, or one each."
            )
        if (self.search or self.sweep) and (levels > 1 or len(self.lengths) > 1):
            raise EvalkitError("--search and --sweep choose the levels. Give one value for each of the other options.")
        if self.search and self.repeat > 1:
            raise EvalkitError("--search confirms its answer by itself. Leave out --repeat.")

    def _check_values(self) -> None:
        low, high = self.min_prompt_length, self.max_prompt_length
        if low is not None and high is not None and low > high:
            raise EvalkitError(f"--min-prompt-length {low} is above --max-prompt-length {high}. Swap them.")
        if self.min_turns and self.max_turns and self.min_turns > self.max_turns:
            raise EvalkitError(f"--min-turns {self.min_turns} is above --max-turns {self.max_turns}. Swap them.")
        if len(self.max_tokens) > 2 or list(self.max_tokens) != sorted(self.max_tokens):
            raise EvalkitError(
                "--max-tokens takes one cap, or the least and then the greatest. To sweep, use --output-tokens."
            )
        if 1 < self.slo_attainment < 50:
            raise EvalkitError("--slo-attainment takes a share such as 0.99 or 99%, of 100% at most.")
        if self.warmup_num and self.warmup_num > 1 and self.warmup_num % 1:
            raise EvalkitError("--warmup-num takes a whole number, or a share below 1.")
        if not re.fullmatch(r"auto|[1-9]\d{0,2}", self.workers):
            raise EvalkitError(f"--workers takes a number from 1 to 999, or auto, not {self.workers!r}.")
        if self.max_errors is not None and not re.fullmatch(r"\d+|0?\.\d+|(\d{1,2}(\.\d+)?|100)%", self.max_errors):
            raise EvalkitError(
                f"--max-errors takes a count such as 10, or a share such as 5%, not {self.max_errors!r}."
            )
        if self.name is not None and re.fullmatch(r"\d*|latest", self.name):
            raise EvalkitError(f"--name {self.name!r} would be read as a run's id. Choose a name with a letter in it.")
        if self.prompt is not None and not self.prompt.strip():
            raise EvalkitError("--prompt is empty. Give some text, or @FILE.")
        if self.encoding:
            try:
                codecs.lookup(self.encoding)
                "".encode(self.encoding)
            except LookupError:
                raise EvalkitError(f"--encoding {self.encoding} is unknown. Try cp1252, gbk or utf-16-le.") from None
        for name, value in [*self.headers.items(), ("Authorization", (self.api_key or "").strip())]:
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise EvalkitError("A name in --headers has a character that HTTP forbids. Write each as NAME=VALUE.")
            if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
                raise EvalkitError(f"The value for the header {name} has a line break or a control code. Remove it.")
        _ = self.slos, self.model_weights
