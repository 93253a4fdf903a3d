"""Perplexity and bits per byte, over any text."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.plugin import (
    PER_BYTE,
    PER_TOKEN,
    Answer,
    BadRowError,
    Context,
    EvalkitError,
    Row,
    Sample,
    Score,
    Scores,
    Task,
    Tokenizer,
    Window,
    option,
)

from ..user_rows import is_blank
from . import columns

_USUAL_WINDOW = 2048  # not the whole context, so that servers with different contexts can be compared
_AROUND = 2  # tokens: the one before a window, and the one that the server generates
_LONGEST = 16_000_000  # characters in one document, each of which takes the tokenizer about 130 bytes
_TEXTS = ("text", "page", "content", "document", "article", "code")
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm")
_ABOUT_THE_DATA = re.compile("readme|licen[cs]e", re.IGNORECASE)
_Document = tuple[str, str | None]  # its text and its subset


class Perplexity(Task):
    """WikiText-2, or your own text: its perplexity and its bits per byte. The server must score prompts."""

    has_data = True
    scores_prompts = True
    metric = PER_TOKEN

    window: int | None = option(
        None,
        f"The tokens that one request scores. Default: {_USUAL_WINDOW:,}, or what fits the server's context.",
        minimum=2,
        maximum=2**17 - 1,
        roles=("workload",),
    )

    def load(self, context: Context) -> Iterator[Sample]:
        tokenizer, size = context.tokenizer, self._size(context)
        if tokenizer is None:
            raise EvalkitError("Perplexity needs the model's tokenizer, and none was found. Give --tokenizer-path.")
        if (start := tokenizer.start_token) is None:
            raise EvalkitError(
                "The tokenizer names no BOS or EOS token. Give --tokenizer-path the model's whole folder."
            )
        for text, subset in _documents(context):
            windows = list(_windows(start, tokenizer.encode(text), size, tokenizer))
            # A window may end inside a character, so it is the document whose bytes are exact.
            sizes = [max(1, _bytes(window.text)) for window in windows]
            scale = _bytes(text) / max(1, sum(sizes))
            for window, its_size in zip(windows, sizes, strict=True):
                yield Sample("", "", subset, details={"bytes": its_size * scale}, continuations=[window])

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        if not answer.likelihoods:
            return dict.fromkeys([PER_TOKEN, PER_BYTE], Score(None, 0))
        (window,), size = answer.likelihoods, details["bytes"]
        mean = window.logprob / len(window.tokens)
        return {
            PER_TOKEN: Score(f"{math.exp(min(-mean, 700)):.4g}", mean, len(window.tokens)),
            PER_BYTE: Score(None, window.logprob / size, size),
        }

    def _size(self, context: Context) -> int:
        room = (length := context.context_length()) and length - _AROUND
        if self.window and room and self.window > room:
            raise EvalkitError(
                f"The server's context of {length:,} tokens holds a --window of {room} at most. Lower it."
            )
        if not self.window and room and room < _USUAL_WINDOW:
            context.note(f"The windows have {room:,} tokens, to fit the server's context. Compare only like windows.")
        return self.window or min(_USUAL_WINDOW, room or _USUAL_WINDOW)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _windows(start: int, tokens: Sequence[int], size: int, tokenizer: Tokenizer) -> Iterator[Window]:
    """Yield windows that score each token once, as lm-evaluation-harness's do. The last is filled up with context."""
    ids = [start, *tokens]
    for begin in range(1, len(ids), size):
        end = min(begin + size, len(ids))
        yield Window(ids[max(0, end - size - 1) : end], end - begin, tokenizer.decode(ids[begin:end]))


def _is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_TABLES)


def _documents(context: Context) -> list[_Document]:
    """Return the rows of tables, or else each text file whole."""
    files = context.files("EleutherAI/wikitext_document_level")
    names = files.find("wikitext-2-raw-v1/*test*", "*")
    if tables := [files.get(name) for name in names if _is_table(name)]:
        if others := [name for name in names if not (_is_table(name) or _ABOUT_THE_DATA.match(name))]:
            raise EvalkitError(
                f"The folder has both rows, as in {tables[0].name}, and other files, such as {others[0]}. Give "
                "--dataset-path one file, or a folder with only one kind."
            )
        documents = list(context.read(tables, _document, _TEXTS))
    else:
        subsets = [Path(name).parts[0] if len(names) > 1 else None for name in names]
        documents = [(context.text(files.get(name)), subset) for name, subset in zip(names, subsets, strict=True)]
    if not (documents := [(text, subset) for text, subset in documents if text.strip()]):
        raise EvalkitError(f"{', '.join(names[:3])} holds no text. Give --dataset-path a file that does.")
    if (longest := max(len(text) for text, _ in documents)) > _LONGEST:
        raise EvalkitError(
            f"A document has {longest:,} characters, and the limit is {_LONGEST:,}. Split it into files."
        )
    return documents


def _document(row: Row) -> _Document:
    has_fields = isinstance(row.value, dict)
    if has_fields and all(map(is_blank, row.value.values())):  # as the blank lines of a text that has a row for each
        return "", None
    if not isinstance(text := row.prompt(), str):
        raise BadRowError("its text is not a string; name the field that holds it with --prompt-column")
    return text, columns.usual_subset(row) if has_fields else row.subset
