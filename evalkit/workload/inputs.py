"""What all the workloads of a command share: the user's files, the tokenizer, tools and output caps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Literal

from ..config.workload import DataSettings, Lengths
from ..errors import EvalkitError, explain
from ..files.folders import fingerprint
from ..files.reader import FileReader
from ..files.text import read_text
from ..plugin import Files, Turn
from . import output_cap, shaping
from .protocol import WorkloadFacts
from .shaping import Turns
from .token_counter import TokenCounter

SYNTHETIC_OUTPUT, FILE_OUTPUT = 64, 2048
_MAX_TEMPLATE_TOKENS = 64  # without a tokenizer, the most template tokens to believe from the probe


def prompt_text(prompt: str, encoding: str | None, flag: str = "--prompt") -> str:
    if not prompt.startswith("@"):
        return prompt
    if not (text := read_text(Path(prompt[1:]).expanduser(), encoding).removesuffix("\n")).strip():
        raise EvalkitError(f"{flag} {prompt}: the file is empty.")
    return text


@dataclass
class Inputs:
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
            raise EvalkitError(f"The {self.kind} {self.name} failed: {explain(error)}") from error

    def require_file_used(self) -> None:
        settings = self.settings
        if (settings.dataset_path or settings.prompt_column) and "file" not in self.used:
            flag = "--dataset-path" if settings.dataset_path else "--prompt-column"
            raise EvalkitError(f"{self.name} reads no file. Leave out {flag}.")

    def outputs(self, lengths: Lengths) -> tuple[int, int]:
        return lengths.min_output or self.default_output, lengths.max_output or self.default_output

    def finisher(self, lengths: Lengths) -> Callable[[Turns], Turns]:
        """Returns a function, for one run, that gives a conversation the run's tools and its output caps."""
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
        cap = output_cap.fitted(self.default_output, turns, self.counter, context)
        if cap == self.default_output:
            return turns
        self._cap_lowered = True
        self.note(
            f"The server's context is {context:,} tokens, so the default output cap of {self.default_output:,} is "
            "lowered to fit each prompt."
        )
        return tuple(replace(turn, max_tokens=cap) for turn in turns)

    def facts(self, lengths: Lengths, *, fixed: bool, own_caps: bool) -> WorkloadFacts:
        """A workload's facts. `fixed`: replies are meant to reach their cap. `own_caps`: the data sets other caps."""
        counter, (low, high), by_flag = self.counter, self.outputs(lengths), bool(self.settings.output_tokens)
        template = counter.overhead
        if counter.tokenizer is None:
            template = template and min(template, _MAX_TEMPLATE_TOKENS)
        elif self.tools:
            template = (counter.count(Turn("the", tools=self.tools)) or 1) - 1
        one_cap = low == high and (fixed or by_flag) and not (own_caps or self._cap_lowered)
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
