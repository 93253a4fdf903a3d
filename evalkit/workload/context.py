"""The `Context` that datasets and tasks are handed."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import TypeVar

from ..errors import EvalkitError
from ..files.reader import FileReader
from ..plugin import Files, Row, Tokenizer
from ..settings import Lengths, Settings
from . import hubs
from .lengths import Ruler, TextMaker

T = TypeVar("T")
SYNTHETIC_INPUT = 128
_SYNTHETIC_TURNS = 4


class Shared:
    """What every context of an invocation has in common."""

    def __init__(self, name: str, settings: Settings, ruler: Ruler, note: Callable[[str], None]) -> None:
        self.name, self.settings, self.ruler, self.note = name, settings, ruler, note
        self.reader = FileReader(settings.prompt_column, settings.encoding, settings.skip_bad_rows, note)
        self.downloads: dict[str, Files] = {}
        self.used: set[str] = set()  # of "lengths", "outputs" and "file": a flag for any other would be ignored


class RunContext:
    def __init__(
        self, shared: Shared, lengths: Lengths, outputs: tuple[int, int], seeds: tuple[object, object]
    ) -> None:
        self.name, self.template_tokens = shared.name, shared.ruler.overhead or 0
        self.chat = shared.ruler.chat
        self.tokenizer: Tokenizer | None = shared.ruler.tokenizer
        self.shape_random, self.text_random = Random(f"{seeds[0]} input"), Random(str(seeds[1]))
        self._shared, self._lengths, self._outputs = shared, lengths, outputs
        self._maker = TextMaker(shared.ruler, self.text_random)

    def length_range(self) -> tuple[int, int]:
        self._shared.used.add("lengths")
        low, high = self._lengths.min_input, self._lengths.max_input
        high = high or low or SYNTHETIC_INPUT
        least = self.template_tokens + 1 if self.tokenizer else 1
        low = high if low is None else low or min(least, high)
        least -= max(0, self._shared.ruler.correction)  # what only the server adds is warned of, and not refused
        if min(low, high) < least:
            raise EvalkitError(
                f"A prompt of {min(low, high)} tokens is too short: the chat template and special tokens take "
                f"{least - 1}. The least possible length is {least}."
            )
        return low, high

    def output_range(self) -> tuple[int, int]:
        self._shared.used.add("outputs")
        return self._outputs

    def turn_range(self) -> tuple[int, int]:
        settings = self._shared.settings
        if not settings.multi_turn:
            return 1, 1
        most = settings.max_turns or settings.min_turns or _SYNTHETIC_TURNS
        return settings.min_turns or (1 if settings.max_turns else most), most

    def words(self, count: int, key: str | None = None) -> str:
        return self._maker.words(count, key)

    def prompt_of_length(self, tokens: int, prefix: str = "") -> str:
        if self.tokenizer is None:
            self.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        return self._maker.prompt(tokens, prefix)

    def dataset_path(self) -> Path:
        self._shared.used.add("file")
        if not (path := self._shared.settings.dataset_path):
            raise EvalkitError(f"{self.name} reads your own data: name it with --dataset-path.")
        return Path(path).expanduser()

    def files(self, huggingface: str, modelscope: str | None = None) -> Files:
        shared = self._shared
        shared.used.add("file")
        if shared.settings.dataset_path:
            return hubs.LocalFiles(self.dataset_path())
        if huggingface not in shared.downloads:
            found = hubs.HubFiles(huggingface, modelscope or huggingface, shared.settings.data_source)
            shared.downloads[huggingface] = found
        return shared.downloads[huggingface]

    def read(
        self,
        path: Path | Sequence[Path],
        parse: Callable[[Row], T],
        column: str | Sequence[str] = "prompt",
        *,
        recognise: bool = False,
    ) -> Iterator[T]:
        return self._shared.reader.read(path, parse, column, recognise)

    def note(self, message: str) -> None:
        self._shared.note(message)
