"""The options that say what is asked: a dataset's prompts for `perf`, and a task's samples for `eval`.

The workload's hash has the value of each with the role `workload`. The others count by what they lead to, such as the
lengths, a file's contents or the samples' text; or not at all, if they only say where and how to read.
"""

import re
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from ..errors import EvalkitError
from ..files.text import require_encoding
from ..load.retries import USUAL_RETRIES
from ..plugin.options import Options, flag_of, option, seconds
from .common import COUNT, FRACTION, HEADER_NAME, LENGTH, TIME, refuse_together, require

_prompts = partial(option, group="prompts")
_reading = partial(option, group="prompts", roles=("resumable",))  # where and how to read
_shaping = partial(option, group="prompts", roles=("workload",))  # hashed by its value
_turns = partial(option, group="conversations", roles=("workload",))
_target = partial(option, group="target", roles=("workload",))
_task = partial(option, group="task")
Bounds = tuple[int | None, int | None]


@dataclass(frozen=True)
class Lengths:
    """One step's lengths in tokens. None is the dataset's default."""

    min_input: int | None = None
    max_input: int | None = None
    min_output: int | None = None
    max_output: int | None = None


class FileSettings(Options):
    """The user's own data, and the tokenizer that counts it."""

    dataset_path: str | None = _reading(
        None, "Your own data: text, JSON Lines, JSON, CSV, TSV, Excel or Parquet, or a folder of them.", metavar="FILE"
    )
    prompt_column: str | None = _prompts(None, "The column or key that holds the prompt.", metavar="NAME")
    encoding: str | None = _reading(
        None, "The file's encoding, if it is not UTF-8 and has no byte-order mark.", metavar="NAME"
    )
    skip_bad_rows: bool = _prompts(False, "Leave out rows that cannot be read, instead of refusing the file.")
    data_source: Literal["huggingface", "modelscope", "local"] | None = _reading(
        None, "Where to download from. Default: Hugging Face, then ModelScope if its client is installed."
    )
    tokenizer_path: str | None = _reading(
        None, "The tokenizer: a folder, or a name on a hub. Default: the model's name.", metavar="PATH"
    )
    trust_remote_code: bool = _reading(False, "Let the tokenizer's repository run its own code.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_encoding(self.encoding)


class DataSettings(FileSettings):
    """The options that datasets and tasks both have."""

    output_tokens: tuple[int, ...] = _prompts(
        (), "The most tokens in a reply (default 64; 2048 for files). A list is a sweep.", minimum=1, **LENGTH
    )
    max_tokens: tuple[int, ...] = _prompts(
        (), "The same as --output-tokens, but two values are a range to draw from.", minimum=1, **LENGTH
    )
    tools: str | None = _prompts(None, "Send the tool definitions in this JSON file.", metavar="FILE")
    seed: int | None = _prompts(
        None, "The seed of synthetic text, lengths and arrivals. It is also sent to the server.", metavar="N"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_together(self, "output_tokens", "max_tokens")
        if len(self.max_tokens) > 2 or list(self.max_tokens) != sorted(self.max_tokens):
            raise EvalkitError(
                "--max-tokens takes one cap, or the least and then the greatest. To sweep, use --output-tokens."
            )

    @property
    def lengths(self) -> list[Lengths]:
        caps: Bounds = (self.max_tokens[0], self.max_tokens[-1]) if self.max_tokens else (None, None)
        outputs: list[Bounds] = [(n, n) for n in self.output_tokens]
        return [Lengths(*bounds, *cap) for bounds, cap in product(self._input_bounds(), outputs or [caps])]

    def _input_bounds(self) -> list[Bounds]:
        return [(None, None)]


class DatasetSettings(DataSettings):
    """The prompts and conversations of a load test."""

    model_mix: tuple[str, ...] = _target(
        (), "Draw each request's model from these, by weight, as for LoRA adapters.", metavar="NAME=WEIGHT"
    )

    scenario: tuple[str, ...] = _prompts(
        (),
        "A ready-made workload: chat, agent, rag, summarize, code or reasoning. Flags override it. Several, such as "
        "chat=4 agent=1, are classes of traffic.",
        metavar="NAME[=WEIGHT]",
    )
    classes: dict[str, Any] = _prompts(
        {},
        "Classes of traffic by name, each with a weight and its own options; usually in a config file.",
        metavar="JSON",
        roles=("private",),
    )
    dataset: str | None = _prompts(
        None, "The dataset plugin, or hf:OWNER/NAME. Default: random, or what the --dataset-path holds.", metavar="NAME"
    )
    prompt: str | None = _prompts(
        None,
        "Send this one prompt, or the text of a file, instead of a dataset.",
        metavar="TEXT|@FILE",
        roles=("prompt", "private", "verbatim"),
    )
    input_tokens: tuple[int, ...] = _prompts(
        (),
        "The prompt's length, chat template included (default 128 for synthetic text). A list is a sweep.",
        minimum=1,
        **LENGTH,
    )
    min_prompt_length: int | None = _prompts(
        None, "The shortest prompt, in tokens; shorter ones in a file are dropped.", minimum=0, **LENGTH
    )
    max_prompt_length: int | None = _prompts(
        None, "The longest prompt, in tokens (default for files: 131072).", minimum=1, **LENGTH
    )
    cut_prompts: int | None = _shaping(None, "Cut each prompt's last message to this many tokens.", minimum=1, **LENGTH)
    drop_short_prompts: bool = _shaping(False, "Leave out prompts that are shorter than --cut-prompts.")
    batch_size: int | None = _shaping(None, "Texts in each request, for embeddings.", maximum=10**5, **COUNT)
    tokenize_prompt: bool = _prompts(False, "Send prompts as token ids, to completions. Needs a tokenizer.")

    isolation: bool = _shaping(
        False,
        "End each synthetic prompt with a unique marker. Exit with status 1 if a reply has another request's.",
    )

    multi_turn: bool = _turns(False, "Play conversations turn by turn, with the real replies fed back.")
    min_turns: int | None = _turns(None, "The fewest turns; shorter conversations in a file are dropped.", **COUNT)
    max_turns: int | None = _turns(None, "The most turns (synthetic default: 4).", **COUNT)
    think_time: float = _turns(0.0, "The pause between a reply and the next turn.", minimum=0, **TIME)
    tool_rounds: int | None = _turns(
        None,
        "Answer a reply's tool calls up to this many times in a row. Default: 8 in a conversation.",
        metavar="N",
        minimum=0,
    )
    tool_result_tokens: int | None = _turns(
        None, "The length of a synthetic tool result. Default: 128.", minimum=1, **LENGTH
    )
    tool_delay: float | None = _turns(None, "The time that a tool takes. Default: --think-time.", minimum=0, **TIME)
    session_header: str | None = _turns(
        None, "Send each conversation's id in this header, for a router.", metavar="NAME", roles=()
    )
    abandon: float | None = _turns(None, "Close this fraction of requests early, such as 10%.", **FRACTION, minimum=0)
    abandon_after: float | None = _turns(None, "How long after their start those requests are closed.", above=0, **TIME)

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_together(self, "input_tokens", "min_prompt_length", "max_prompt_length")
        refuse_together(self, "prompt", "input_tokens", "dataset_path")
        refuse_together(self, "batch_size", "multi_turn")
        require(self, "cut_prompts", by=["drop_short_prompts"])
        require(self, "multi_turn", by=["min_turns", "max_turns", "think_time"])
        require(self, "abandon_after", by=["abandon"], example=", such as 2s")
        if self.abandon_after and self.abandon is None:
            raise EvalkitError("--abandon-after needs --abandon, such as 10%.")
        if self.session_header is not None and not re.fullmatch(HEADER_NAME, self.session_header, re.ASCII):
            raise EvalkitError("--session-header takes a header's name, such as X-Session-Id.")
        for least, most in (("min_prompt_length", "max_prompt_length"), ("min_turns", "max_turns")):
            low, high = getattr(self, least), getattr(self, most)
            if low and high and low > high:
                raise EvalkitError(f"{flag_of(least)} {low} is above {flag_of(most)} {high}. Swap them.")
        if self.prompt is not None and not self.prompt.strip():
            raise EvalkitError("--prompt is empty. Give some text, or @FILE.")
        _ = self.model_weights

    @property
    def tool_options(self) -> list[str]:
        """The names of the options for tool loops that were given."""
        return [name for name in ("tool_rounds", "tool_result_tokens", "tool_delay") if getattr(self, name) is not None]

    @property
    def tool_seconds(self) -> float:
        return self.think_time if self.tool_delay is None else self.tool_delay

    @property
    def model_weights(self) -> dict[str, float]:
        weights = {}
        for word in (word.strip() for item in self.model_mix for word in item.split(",")):
            match = re.fullmatch(r"([^=]+)(?:=(\d*\.?\d+)%?)?", word)
            if not match or match[1] in weights or not 0 < float(match[2] or 1) < 1e12:
                raise EvalkitError(f"--model-mix takes each NAME=WEIGHT once, with a weight above 0, not {word!r}.")
            weights[match[1]] = float(match[2] or 1)
        return weights

    def _input_bounds(self) -> list[Bounds]:
        return [(n, n) for n in self.input_tokens] or [(self.min_prompt_length, self.max_prompt_length)]


class TaskSettings(DataSettings):
    """The tasks of an eval, and how their samples are asked."""

    task: tuple[str, ...] = _task(
        (),
        "A task such as gsm8k or qa (see `evalkit plugins`), or a task's TOML or YAML file. Several give one table.",
        metavar="NAME",
    )
    limit: int | None = _task(None, "Ask a seeded sample of this many rows. Default: every row.", minimum=1)
    subset: tuple[str, ...] = _task((), "Ask only these subsets.", metavar="NAME")
    samples: int = _task(
        1,
        "Ask each question this many times, for pass@k and a majority vote.",
        maximum=1024,
        **COUNT,
    )
    few_shot: int = _task(0, "Put this many solved examples before each question.", minimum=0)
    prompt_template: str | None = _task(
        None,
        "The last user message, with {question} and the task's other placeholders.",
        metavar="TEXT|@FILE",
        roles=("prompt", "private", "verbatim"),
    )
    constrain: bool = _task(False, "Ask for one token, with allowed_token_ids set to the labels' ids.")
    retries: int = _task(
        USUAL_RETRIES,
        "How many times to retry after a 429, a server error or a lost connection.",
        minimum=0,
        maximum=1000,
        roles=("resumable",),
    )
    score_timeout: float = _task(
        10.0,
        "The longest that scoring one reply may take, or running its code.",
        metavar="SECONDS",
        parse=seconds,
        minimum=0.1,
        roles=("resumable",),
    )
    min_score: float | None = _task(
        None, "Exit with status 1 below this score, such as 0.8 or 80%.", **FRACTION, minimum=0, roles=("resumable",)
    )
    max_perplexity: float | None = _task(
        None, "Exit with status 1 above this perplexity.", minimum=1, roles=("resumable",)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.max_tokens) > 1:
            raise EvalkitError("--max-tokens takes one cap here. To try several, use --output-tokens.")

    @property
    def task_name(self) -> str:
        """The name of its task. Each of several tasks has settings of its own, which name only it."""
        return task_name(self.task[0])


def is_task_file(word: str) -> bool:
    """Return whether a word of `--task` names a task's file, and not a plugin with a file after its colon."""
    is_for_a_plugin = ":" in word and not Path(word).expanduser().is_file()
    return word.lower().endswith((".toml", ".yaml", ".yml")) and not is_for_a_plugin


def task_name(word: str) -> str:
    """Return the name of a task. A file is the same task wherever it lies."""
    return Path(word).name if is_task_file(word) else word
