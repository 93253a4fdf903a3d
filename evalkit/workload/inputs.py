"""What all the workloads of a command share, and the `Context` through which datasets and tasks reach it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Literal

from ..config.workload import DataSettings, Lengths
from ..errors import EvalkitError, describe_crash
from ..files.folders import fingerprint
from ..files.reader import FileReader
from ..files.text import read_text
from ..plugin import Files, Tokenizer, Turn
from . import hubs, shaping
from .base import WorkloadFacts
from .random_text import TextMaker
from .shaping import Turns
from .token_counter import TokenCounter, fitted_cap

SYNTHETIC_INPUT, SYNTHETIC_OUTPUT, FILE_OUTPUT = 128, 64, 2048  # the default lengths, in tokens
_MAX_TEMPLATE_TOKENS = 64  # without a tokenizer, the most template tokens to believe from the probe


def prompt_text(prompt: str, encoding: str | None, flag: str = "--prompt") -> str:
    """Return a flag's text, or for `@FILE` that file's."""
    if not prompt.startswith("@"):
        return prompt
    if not (text := read_text(Path(prompt[1:]).expanduser(), encoding).removesuffix("\n")).strip():
        raise EvalkitError(f"{flag} {prompt}: the file is empty.")
    return text


@dataclass
class Inputs:
    """What a dataset or a task draws on: the user's files, the tokenizer, tools and output caps."""

    kind: Literal["dataset", "task"]
    name: str
    settings: DataSettings
    counter: TokenCounter
    note: Callable[[str], None]  # it gives each message only once
    shape_seed: int
    text_seed: int
    default_output: int = FILE_OUTPUT
    context_length: int | None = None  # the server's, if it lists one

    def __post_init__(self) -> None:
        settings = self.settings
        self.reader = FileReader(
            settings.prompt_column, settings.encoding, settings.skip_bad_rows, self.note, scored=self.kind == "task"
        )
        if settings.dataset_path and (path := Path(settings.dataset_path).expanduser()).is_dir():
            self.reader.folder = path
        self.tools = shaping.read_tools(settings.tools, settings.encoding) if settings.tools else []
        self.downloads: dict[str, Files] = {}
        # The settings that the plugin has read, such as "lengths" and "file", to catch flags that have no effect.
        self.used: set[str] = set()
        self._cap_lowered = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn an unexpected exception from the plugin into an error that names the plugin."""
        try:
            yield
        except EvalkitError:
            raise
        except Exception as error:
            raise EvalkitError(f"The {self.kind} {self.name} failed: {describe_crash(error)}") from error

    def require_file_used(self) -> None:
        """Refuse a flag about a file, if the plugin has read none."""
        settings = self.settings
        if (settings.dataset_path or settings.prompt_column) and "file" not in self.used:
            flag = "--dataset-path" if settings.dataset_path else "--prompt-column"
            raise EvalkitError(f"{self.name} reads no file. Leave out {flag}.")

    def outputs(self, lengths: Lengths) -> tuple[int, int]:
        """Return the lowest and the highest output cap."""
        return lengths.min_output or self.default_output, lengths.max_output or self.default_output

    def finisher(self, lengths: Lengths) -> Callable[[Turns], Turns]:
        """Return a function, for one run, that gives a conversation the run's tools and its output caps."""
        (low, high), caps = self.outputs(lengths), Random(f"{self.shape_seed} output")

        def finished(turn: Turn) -> Turn:
            cap = turn.max_tokens or (caps.randint(low, high) if low < high else low)
            if self.tools and not turn.tools:  # servers render tools differently, so the length becomes unknown
                return replace(turn, max_tokens=cap, tools=self.tools, tokens=None)
            return replace(turn, max_tokens=cap)

        def finish(turns: Turns) -> Turns:
            ready = tuple(map(finished, turns))
            if self.context_length and lengths.max_output is None and not any(turn.max_tokens for turn in turns):
                return self._within_context(ready, self.context_length)
            return ready

        return finish

    def _within_context(self, turns: Turns, context: int) -> Turns:
        cap = fitted_cap(self.default_output, turns, self.counter, context)
        if cap == self.default_output:
            return turns
        self._cap_lowered = True
        self.note(
            f"The server's context is {context:,} tokens, so the default output cap of {self.default_output:,} is "
            "lowered to fit each prompt."
        )
        return tuple(replace(turn, max_tokens=cap) for turn in turns)

    def facts(self, lengths: Lengths, *, fixed: bool, has_other_caps: bool) -> WorkloadFacts:
        """Return a workload's facts. `fixed` means that replies are to reach their cap; the data may set other caps."""
        counter, (low, high), by_flag = self.counter, self.outputs(lengths), bool(self.settings.output_tokens)
        template = counter.overhead
        if counter.tokenizer is None:
            template = template and min(template, _MAX_TEMPLATE_TOKENS)
        elif self.tools:
            template = (counter.count(Turn("the", tools=self.tools)) or 1) - 1
        one_cap = low == high and (fixed or by_flag) and not (has_other_caps or self._cap_lowered)
        options = {"output_tokens": low} if by_flag else {}
        output_tokens = low if one_cap else None
        return WorkloadFacts(self.name, self.shape_seed, self.text_seed, template, None, output_tokens, options=options)

    def identity(self, lengths: Lengths) -> dict[str, Any]:
        settings, declared = self.settings, self.settings.declared()
        min_output, max_output = self.outputs(lengths)
        return {
            **asdict(lengths),
            "min_output": min_output,
            "max_output": max_output,
            "shape": {name: value for name, value in settings.changed().items() if "workload" in declared[name].roles},
            "tools": fingerprint(Path(settings.tools).expanduser()) if settings.tools else None,
            "seed": settings.seed,
            "file": None,
            "token_ids": False,
        }


class RunContext:
    """The `Context` that datasets and tasks are handed."""

    def __init__(
        self,
        inputs: Inputs,
        lengths: Lengths,
        draw: int | str,
        turns: tuple[int, int] = (1, 1),
        tool_delay: float = 0.0,
    ) -> None:
        """Contexts with the same `draw` make the same text."""
        self.name, self.template_tokens = inputs.name, inputs.counter.overhead or 0
        self.chat = inputs.counter.chat
        self.tokenizer: Tokenizer | None = inputs.counter.tokenizer
        self.shape_random = Random(f"{inputs.shape_seed} input")
        self.text_random = Random(f"{inputs.text_seed} {draw}")
        self._inputs, self._lengths, self._turns, self._tool_delay = inputs, lengths, turns, tool_delay
        self._maker = TextMaker(inputs.counter, self.text_random)
        self.read, self.table = inputs.reader.read, inputs.reader.table
        self.words = self._maker.words

    def length_range(self) -> tuple[int, int]:
        self._inputs.used.add("lengths")
        low, high = self._lengths.min_input, self._lengths.max_input
        high = high or low or SYNTHETIC_INPUT
        least = self.template_tokens + 1 if self.tokenizer else 1
        low = high if low is None else low or min(least, high)
        # Tokens that only the server's template adds cause a warning, not an error.
        least -= max(0, self._inputs.counter.correction)
        if min(low, high) < least:
            raise EvalkitError(
                f"A prompt of {min(low, high)} tokens is too short: the chat template and special tokens take "
                f"{least - 1}. The minimum length is {least}."
            )
        return low, high

    def context_length(self) -> int | None:
        return self._inputs.context_length

    def output_range(self) -> tuple[int, int]:
        self._inputs.used.add("outputs")
        return self._inputs.outputs(self._lengths)

    def turn_range(self) -> tuple[int, int]:
        return self._turns

    def tool_delay(self) -> float:
        self._inputs.used.add("tool_delay")
        return self._tool_delay

    def prompt_of_length(self, tokens: int, prefix: str = "") -> str:
        counter = self._inputs.counter
        # A server that counted the probe counts these too, and the run warns if they are off.
        if self.tokenizer is None and counter.is_sent and counter.overhead is None:
            self.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        return self._maker.prompt(tokens, prefix)

    def dataset_path(self) -> Path:
        self._inputs.used.add("file")
        if not (path := self._inputs.settings.dataset_path):
            raise EvalkitError(f"{self.name} reads your own data: name it with --dataset-path.")
        return Path(path).expanduser()

    def files(self, huggingface: str, modelscope: str | None = None) -> Files:
        inputs = self._inputs
        inputs.used.add("file")
        if inputs.settings.dataset_path:
            return hubs.LocalFiles(self.dataset_path())
        if huggingface not in inputs.downloads:
            inputs.downloads[huggingface] = hubs.HubFiles(
                huggingface, modelscope or huggingface, inputs.settings.data_source, inputs.reader.downloaded
            )
        return inputs.downloads[huggingface]

    def text(self, path: Path) -> str:
        return read_text(path, self._inputs.settings.encoding)

    def note(self, message: str) -> None:
        self._inputs.note(message)
