"""Public sets of text: one that comes with evalkit, and those that are downloaded unless --dataset-path has a copy."""

import re
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from evalkit.plugin import BadRowError, Context, Conversation, Dataset, EvalkitError, Files, Row, Turn, option

from ..user_rows import whole_prompt
from .line_by_line import turns_of

_SUFFIXES = ("parquet", "jsonl", "json", "csv", "tsv", "jsonl.gz", "json.gz", "csv.gz", "txt")
_NOT_DATA = re.compile(r"(^|/)(dataset_infos?|dataset_dict|state|configuration)\.json$")


class Varied(Dataset):
    """Forty prompts of prose, code and maths, in several languages. A few are long."""

    def load(self, context: Context) -> list[str]:
        file = Path(__file__).with_name("varied.toml")
        return list(tomllib.loads(file.read_text("utf-8"))["prompts"])


def _question(row: Row, chat: bool) -> Turn:
    if row.stray:
        raise BadRowError("it is not JSON, as the file's other rows are")
    if not isinstance(text := row.prompt(), str):
        raise BadRowError("its prompt is not text")
    return Turn(whole_prompt(row, text, chat=chat))


class OpenQA(Dataset):
    """The questions in --dataset-path, or else the Chinese ones of HC3."""

    def load(self, context: Context) -> Iterator[Turn]:
        files = context.files("Hello-SimpleAI/HC3-Chinese", "AI-ModelScope/HC3-Chinese")
        path = files.get(files.find("open_qa.jsonl")[0])
        return context.read(path, partial(_question, chat=context.chat), column="question", recognise=True)


class LongAlpaca(Dataset):
    """The long instructions of LongAlpaca-12k (CC BY-NC 4.0)."""

    def load(self, context: Context) -> Iterator[Turn]:
        files = context.files("Yukang/LongAlpaca-12k", "AI-ModelScope/LongAlpaca-12k")
        path = files.get(files.find(*(f"*LongAlpaca*.{suffix}" for suffix in _SUFFIXES), "*.parquet")[0])
        return context.read(path, partial(_question, chat=context.chat), column="instruction", recognise=True)


def _conversation(row: Row) -> Turn | None:
    if not isinstance(messages := row.prompt(), list):
        raise BadRowError('its list "conversation" or "conversations" is missing')
    return Turn(whole_prompt(row, messages)) if messages else None


class ShareGptEnglish(Dataset):
    """ShareGPT's English conversations, up to the last question, or turn by turn with --multi-turn."""

    file = "*common_en_70k.jsonl"

    def load(self, context: Context) -> Iterator[Turn]:
        files = context.files("shareAI/ShareGPT-Chinese-English-90k", "swift/sharegpt")
        return filter(None, context.read(files.get(files.find(self.file)[0]), _conversation, recognise=True))


class ShareGptChinese(ShareGptEnglish):
    """The same in Chinese."""

    file = "*common_zh_70k.jsonl"


class Hub(Dataset):
    """Any other set, as hf:OWNER/NAME, with --prompt-column."""

    hf_files: str | None = option(
        None, "Its files to read, such as 'main/test-*'. Default: the first for training.", metavar="PATTERN"
    )

    def load(self, context: Context) -> Iterator[Turn | Conversation]:
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name := context.name.partition(":")[2]):
            raise EvalkitError("Name the set as --dataset hf:OWNER/NAME.")
        files = context.files(name)
        for path in [files.get(file) for file in self._chosen(files, context)]:  # none is fetched in mid-run
            yield from context.read(path, partial(turns_of, context=context), recognise=True)

    def _chosen(self, files: Files, context: Context) -> list[str]:
        if self.hf_files:
            return files.find(self.hf_files)
        data = [name for name in files.find("*") if name.endswith(_SUFFIXES) and not _NOT_DATA.search(name)]
        if not data:
            raise EvalkitError(f"{context.name} has no file of Parquet, JSON, CSV or text. Name one with --hf-files.")
        first = min(data, key=lambda name: ("train" not in name, name.endswith("txt"), name))
        if len(data) > 1:
            context.note(f"Reading {first}, one of {len(data):,} files. --hf-files chooses others.")
        return [first]
