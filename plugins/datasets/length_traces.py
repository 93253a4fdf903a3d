"""Production logs of arrival times and lengths, replayed with random text in blocks that prompts may share."""

import re
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

from evalkit.plugin import Context, EvalkitError, Trace, TraceSize, Turn, option, seconds, shown_path

from . import timestamps
from .timestamps import PER_SECOND, UNIT_NAMES, duration_text
from .trace_log import TIME_NAMES, Columns, TraceLog, find_columns, has_lengths, listed

_MOST_REMEMBERED = 2**18  # blocks; of 512 tokens each, that is more than any server's cache holds

_MOONCAKE = Columns("timestamp", "input_length", "output_length")
_USUAL_BLOCK = 512  # tokens for each id, as in Mooncake's trace

T = TypeVar("T")
_scale = partial(option, metavar="X", above=0, maximum=1000)


class Scales(NamedTuple):
    """What a trace's recorded lengths are multiplied by."""

    input: float
    output: float

    def prompt(self, tokens: int, template: int) -> int:
        """Return a prompt's scaled length, which has at least one token beside the template's."""
        return max(template + 1, round(tokens * self.input))

    def reply(self, tokens: int) -> int:
        """Return a reply's scaled length, which is at least 1."""
        return max(1, round(tokens * self.output))


def block_sizes(count: int, size: float, template: int, tokens: int) -> Iterator[int]:
    """Yield the words in each block of a prompt. The template's tokens come from the first, so the others stay put."""
    for place in range(count):
        yield max(0, min(round((place + 1) * size), tokens) - max(round(place * size), template))


class SentBlocks:
    """Which prefixes have been sent before, so that a prefix cache may hold them."""

    def __init__(self) -> None:
        self._words: OrderedDict[int, int] = OrderedDict()  # by the hash of a chain of ids, the most of its last block

    def shared(self, ids: Sequence[Any], sizes: Sequence[int]) -> int:
        """Return the words of this prompt that opened an earlier one too. It now counts as sent."""
        shared = chain = 0
        for block, size in zip(ids, sizes, strict=True):
            chain = hash((chain, str(block)))
            before = self._words.pop(chain, 0)
            shared += min(size, before)
            self._words[chain] = max(size, before)
        while len(self._words) > _MOST_REMEMBERED:
            self._words.popitem(last=False)
        return shared


class _Window(NamedTuple):
    """The part of a log that is replayed."""

    log: TraceLog
    first: int
    times: Sequence[float]  # in seconds
    block_size: int


def _block_size(log: TraceLog, context: Context) -> int:
    if log.block_size or log.widest_block >= _USUAL_BLOCK:
        return log.block_size or _USUAL_BLOCK
    size: int = 2 ** (int(log.widest_block).bit_length() - 1)
    context.note(f"Each of hash_ids is taken as {size} tokens, going by their number. --block-size sets another.")
    return size


class ScaledTrace(Trace):
    """The base of the traces that give only lengths, which can therefore be scaled."""

    synthetic = True

    length_scale: float = _scale(1.0, "Multiply every length by this, as to fit a smaller context.")
    input_scale: float | None = _scale(None, "Multiply the prompts' lengths by this. Default: --length-scale.")
    output_scale: float | None = _scale(None, "Multiply the replies' lengths by this. Default: --length-scale.")

    @property
    def scales(self) -> Scales:
        return Scales(self.input_scale or self.length_scale, self.output_scale or self.length_scale)

    def changed(self) -> dict[str, Any]:
        """Return its changed options, with the scales in one form, so that the same lengths have the same hash."""
        scales = {"length_scale": 1.0, "input_scale": self.scales.input, "output_scale": self.scales.output}
        others = {name: value for name, value in super().changed().items() if name not in scales}
        if self.scales.input == self.scales.output:
            scales = {"length_scale": self.scales.input}
        return others | {name: scale for name, scale in scales.items() if scale != 1}

    def read_once(self, read: Callable[[Context], T], context: Context) -> T:
        """Return what `read` makes of the file. A trace may be large, so that is kept for later calls."""
        context.dataset_path()
        if "_trace" not in vars(self):
            vars(self)["_trace"] = read(context)
        return cast(T, vars(self)["_trace"])


class _LengthTrace(ScaledTrace):
    trace_start: str | None = option(
        None, "Begin this far into the trace, or at this date. --duration ends it.", metavar="SECONDS|DATE"
    )

    def open_log(self, first_row: dict[str, Any], where: str) -> TraceLog:
        raise NotImplementedError

    def unit_of(self, log: TraceLog, fields: Collection[str]) -> str:
        """Return the unit of times that are plain numbers, counted from the trace's start. Mooncake's is ms."""
        return "ms"

    def time_names(self) -> Sequence[str]:
        return TIME_NAMES

    def times(self, context: Context) -> Sequence[float]:
        return self.read_once(self._read, context).times

    def size(self, context: Context) -> TraceSize:
        window = self.read_once(self._read, context)
        log, template, scales = window.log, context.template_tokens, self.scales
        longest = short = 0
        for row in log.rows_from(window.first):
            longest = max(longest, scales.prompt(log.inputs[row], template) + scales.reply(log.outputs[row]))
            short += log.inputs[row] * scales.input < template + 0.5
        if short and template:
            context.note(
                f"{short:,} of {len(window.times):,} prompts are no longer than the chat template, so they get "
                f"{template + 1} tokens. A --url that ends in /v1/completions has no template."
            )
        return TraceSize(len(window.times), longest)

    def load(self, context: Context) -> Iterator[Turn]:
        window, template, sent = self.read_once(self._read, context), context.template_tokens, SentBlocks()
        scales = self.scales
        for given, made, ids in window.log.requests(window.first):
            tokens = scales.prompt(given, template)
            sizes = list(block_sizes(len(ids), window.block_size * scales.input, template, tokens))
            blocks = [context.words(size, key=str(block)) for block, size in zip(ids, sizes, strict=True) if size]
            prompt = context.prompt_of_length(tokens, " ".join(blocks))
            yield Turn(prompt, scales.reply(made), tokens, sent.shared(ids, sizes))

    def _read(self, context: Context) -> _Window:
        path = context.dataset_path()
        fields = next(context.table(path, dict, self.time_names()))
        log = self.open_log(fields, name := shown_path(path))
        for _ in context.table(path, log.add, self.time_names()):
            pass
        log.finish()
        if not log.times:
            raise EvalkitError(f"No row of {name} has tokens both in {log.columns.input!r} and {log.columns.output!r}.")
        unit = log.time_column.unit or self.unit_of(log, fields)
        size = PER_SECOND.get(unit, 1)
        first = self._first_row(log, unit)
        origin = log.times[first]
        times = array("d", ((log.times[row] - origin) / size for row in range(first, len(log.times))))
        window = _Window(log, first, times, _block_size(log, context))
        self._describe(context, window, unit, fields)
        return window

    def _first_row(self, log: TraceLog, unit: str) -> int:
        if self.trace_start is None:
            return 0
        size = PER_SECOND.get(unit, 1)
        if date := timestamps.as_date(self.trace_start):
            if unit != "dates" and not log.time_column.is_unix:
                raise EvalkitError("The trace's times are not dates, so give --trace-start as a time, such as 10m.")
            start = timestamps.seconds_since_1970(date) * size
        else:
            try:
                start = log.times[0] + seconds(self.trace_start) * size
            except ValueError:
                raise EvalkitError(
                    "--trace-start takes a time such as 10m, or a date such as 2024-02-03T09:00."
                ) from None
        if (first := bisect_left(log.times, start)) == len(log.times):
            length = duration_text((log.times[-1] - log.times[0]) / size)
            raise EvalkitError(f"--trace-start {self.trace_start} is after the end of the trace, which takes {length}.")
        return first

    def _describe(self, context: Context, window: _Window, unit: str, fields: Collection[str]) -> None:
        log, length = window.log, window.times[-1]
        kind = f"Unix time in {UNIT_NAMES[unit]}" if log.time_column.is_unix else UNIT_NAMES[unit]
        message = f"The trace has {len(window.times):,} requests in {duration_text(length)}"
        message += f", with {log.columns.time!r} as {kind}."
        if self.trace_start is not None:
            first = log.times[window.first] / PER_SECOND.get(unit, 1)
            skipped = duration_text(first - log.times[0] / PER_SECOND.get(unit, 1))
            dated = unit == "dates" or log.time_column.is_unix
            date = f", at {datetime.fromtimestamp(first, UTC):%Y-%m-%d %H:%M:%S} UTC" if dated else ""
            message += f" They begin {skipped} into the file{date}."
        opening = window.times[:1000]
        if opening[-1] and len(opening) > 2 * len(set(opening)) and all(at % 60 == 0 for at in opening):
            message += " Its times are whole minutes, so each minute's requests go at once. Save them with seconds."
        if length / max(self.speed) >= timestamps.LONG_REPLAY:
            message += " --trace-start and --duration pick a part of it, and --speed shortens it."
        context.note(message)
        timestamps.warn_of_sheet_days(context, log.times[0], log.times[-1], unit)
        if log.without_tokens:
            total = log.without_tokens + len(log.times)
            context.note(f"Skipped {log.without_tokens:,} of {total:,} rows, which have no tokens in or none out.")
        if unread := [name for name in fields if name and name not in (*log.columns, "hash_ids")]:
            context.note(f"These columns are not replayed: {listed(unread)}.")


class LengthTrace(_LengthTrace):
    """Any table or JSON Lines of arrival times and lengths, such as Azure's, BurstGPT's or Mooncake's."""

    holds_output_lengths = True

    time_column: str | None = option(None, "The column of arrival times. Default: by its name.", metavar="NAME")
    input_column: str | None = option(None, "That of prompt tokens. Default: likewise.", metavar="NAME")
    output_column: str | None = option(None, "That of output tokens. Default: likewise.", metavar="NAME")
    time_unit: Literal["s", "ms", "us", "ns"] | None = option(
        None, "Of times that are numbers. Default: a Unix time's by its size, Mooncake's ms, and otherwise s."
    )
    block_size: int | None = option(
        None, "Tokens for each of hash_ids. Default: 512, or less if they need it.", minimum=1, maximum=10**6
    )

    @classmethod
    def recognises(cls, fields: Collection[str]) -> bool:
        return has_lengths(fields)

    def time_names(self) -> Sequence[str]:
        return [self.time_column.strip().lower()] if self.time_column else TIME_NAMES

    def open_log(self, first_row: dict[str, Any], where: str) -> TraceLog:
        columns = find_columns(first_row, (self.time_column, self.input_column, self.output_column), where)
        return TraceLog(columns, self.time_unit, self.block_size, keep_empty_output=False)

    def unit_of(self, log: TraceLog, fields: Collection[str]) -> str:
        if named := re.search(r"(?:[\W_]|time|stamp|arrival)(ms|us|ns)\W?$", log.columns.time):
            return named[1]
        # Other logs have taken over Mooncake's names, with seconds and their fractions.
        is_whole = sum(map(float.is_integer, log.times)) > 0.9 * len(log.times)
        is_mooncakes = log.columns == _MOONCAKE and "chat_id" not in fields and is_whole
        return "ms" if is_mooncakes else "s"


class Mooncake(_LengthTrace):
    """Mooncake's rows in --dataset-path: lengths, and ids for the blocks that prompts share."""

    block_size: int = option(_USUAL_BLOCK, "Tokens for each of hash_ids.", minimum=1, maximum=10**6)

    def open_log(self, first_row: dict[str, Any], where: str) -> TraceLog:
        if not set(_MOONCAKE) <= first_row.keys() and has_lengths(first_row):
            raise EvalkitError(f"{where} has other columns than Mooncake's: {listed(first_row)}. Use --dataset trace.")
        return TraceLog(_MOONCAKE, None, self.block_size, keep_empty_output=True)
