"""Reads users' data files, and reports bad rows before any load is sent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BadRowError, EvalkitError, shown_path
from ..plugin import Row
from . import folders, images, json_rows, layouts, left_out, tables, text
from .fields import Column, Fields, missing
from .left_out import OtherRow, is_other_step, total_label, with_totals_marked

T = TypeVar("T")
_LeftOut = BadRowError | OtherRow
_LOOK_AHEAD = 1000  # rows to search for a good one, to decide whether to suggest --skip-bad-rows
_FEW_ROWS, _FEW_FRACTION = 3, 0.05  # a downloaded set with more bad rows than both is not in the expected layout


@dataclass(frozen=True)
class _Table:
    """The rows of one file, or of one sheet of a workbook."""

    name: str  # for messages
    rows: Callable[[], text.NumberedRows]  # each call starts from the first row
    unit: str = "line"  # what messages call a row's number: "line" or "row"
    has_header: bool = True
    sheet: str | None = None
    has_lower_names: bool = False  # whether the rows' keys are already in lower case


def _tables_in(path: Path, column: Column, encoding: str | None, note: Callable[[str], None]) -> Iterator[_Table]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    may_be_delimited = suffix in (".csv", ".tsv", ".tab") or column.named is not None
    if path.is_dir():
        for file in folders.data_files(path, note):
            yield from _tables_in(file, column, encoding, note)
    elif not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise EvalkitError(f"{path} {problem}. Give --dataset-path the file that holds the prompts.")
    elif suffix in (".xlsx", ".xlsm"):
        for name in tables.sheet_names(path):
            rows = partial(tables.sheet_rows, path, name, column, note)
            yield _Table(f"{path}, sheet {name}", rows, "row", sheet=name)
    elif suffix in (".parquet", ".pq"):
        yield _Table(str(path), partial(tables.parquet_rows, path), "row")
    elif may_be_delimited and not json_rows.looks_like_json(text.opening(path, encoding)):
        rows = partial(tables.delimited_rows, path, suffix, encoding, column, note)
        yield _Table(str(path), rows, has_lower_names=True)
    else:
        yield _Table(shown_path(path), partial(json_rows.text_rows, path, suffix, encoding), has_header=False)


@dataclass(frozen=True)
class _Part:
    """A table with its layout."""

    table: _Table
    layout: layouts.Layout
    column: Column  # as the file has it, before the layout converts a row
    subset: str | None
    folders: Sequence[Path]  # in which its images may lie: its file's, and the one that the user gave
    finder: images.Images

    def parsed(self, parse: Callable[[Row], T]) -> Iterator[tuple[str, "_Row", T | _LeftOut]]:
        """Yield each row with its place, and with what `parse` makes of it or else why it is left out."""
        table = self.table
        for number, record in with_totals_marked(table.rows(), self.column) if table.has_header else table.rows():
            inner_rows = [layouts.Inner("", record)] if isinstance(record, _LeftOut) else self.layout.unwrap(record)
            for inner_place, value, subset in inner_rows:
                stray = isinstance(value, json_rows.Stray)
                fields = Fields(value) if isinstance(value, dict) else str(value) if stray else value
                row = _Row(fields, stray, table.has_header, _joined("/", self.subset, subset) or None, self)
                yield _joined(", ", f"{table.unit} {number}", inner_place), row, self._item(row, parse)

    def _item(self, row: "_Row", parse: Callable[[Row], T]) -> T | _LeftOut:
        if isinstance(row.value, _LeftOut):
            return row.value
        try:
            if isinstance(row.value, Fields):
                if is_other_step(row.value):
                    return OtherRow.STEP
                self.layout.convert(row.value)
            return parse(row)
        except BadRowError as error:
            return error


@dataclass(frozen=True)
class _Row:
    """The `Row` that plugins are handed."""

    value: Any
    stray: bool
    in_table: bool
    subset: str | None
    part: _Part

    def image_fields(self) -> list[str]:
        return images.image_fields(self.value) if isinstance(self.value, Fields) else []

    def images(self, names: Sequence[str], folder: str | None = None) -> list[images.Read]:
        allowed = [*self.part.folders, *([Path(folder).expanduser()] if folder else [])]
        reads = {name: self.part.finder.of(self.value[name], name, allowed) for name in names}
        numbered = images.numbered(reads, self.value.image_numbers)
        self.value.image_numbers |= {image.number for image in numbered}
        return list(numbered)

    def prompt(self) -> Any:
        if not isinstance(self.value, Fields):
            return self.value
        key = self.part.layout.column.choose(self.value)
        value = self.value[key]
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            raise BadRowError(f"its {key!r} is empty")
        return str(value) if type(value) in (int, float) else value

    def missing(self, name: str, flag: str | None = None) -> BadRowError:
        return missing(self.value if isinstance(self.value, Fields) else {}, name, flag)


class _Tally:
    """The rows that one pass over some data has read, refused and left out."""

    def __init__(self) -> None:
        self.good = 0
        self.counts: Counter[OtherRow | None] = Counter()  # the bad rows are under None
        self.first: dict[OtherRow | None, str] = {}

    def add(self, place: str, reason: _LeftOut) -> None:
        kind = reason if isinstance(reason, OtherRow) else None
        self.counts[kind] += 1
        self.first.setdefault(kind, place if kind else f"{place}: {reason}")

    def refusal(self, has_good_rows: bool) -> EvalkitError:
        """Return the error for the first bad row."""
        fix = "\nFix the row, or leave such rows out with --skip-bad-rows." if has_good_rows else ""
        return EvalkitError(f"{self.first[None]}.{fix}")

    def conclude(self, name: str, skip_bad: bool, note: Callable[[str], None]) -> None:
        """Refuse data with no good row or too many bad ones, and otherwise tell what was left out."""
        bad, first, others = self.counts[None], self.first.get(None), list(filter(None, self.counts))
        if not self.good:
            cause = first or (f"Each is {others[0].value}" if others else "It is empty")
            raise EvalkitError(f"{name} has no usable rows. {cause}.")
        total = self.good + bad
        if bad > max(_FEW_ROWS, _FEW_FRACTION * total) and not skip_bad:
            raise EvalkitError(
                f"{bad:,} of {total:,} downloaded rows are bad. The first is {first}.\n"
                "To use only the others, give --skip-bad-rows."
            )
        for kind in others:
            more = f", and {self.counts[kind] - 1:,} more like it" if self.counts[kind] > 1 else ""
            note(f"Left out {self.first[kind]}, which is {kind.value}{more}.")
        if bad:
            note(f"Skipped {bad:,} bad {'row' if bad == 1 else 'rows'} of {total:,}. The first is {first}.")


class FileReader:
    """Reads a command's data. If its rows are `scored`, one with an image or a sound that is not sent is bad."""

    def __init__(
        self, column: str | None, encoding: str | None, skip_bad: bool, note: Callable[[str], None], scored: bool
    ) -> None:
        self._column, self._encoding, self._skip_bad, self._note = column, encoding, skip_bad, note
        self._scored = scored
        self._images = images.Images()
        self._checked: dict[tuple[Path, ...], list[_Part]] = {}
        self.folder: Path | None = None  # of the data, if the user gave a folder
        self.downloaded: set[Path] = set()  # the user cannot fix these files, so their few bad rows are skipped
        self.added_to_prompts: set[str] = set()  # other fields, such as `context`, that became part of a prompt

    def read(
        self,
        path: Path | Sequence[Path],
        parse: Callable[[Row], T],
        column: str | Sequence[str] = "prompt",
        *,
        recognise: bool = False,
    ) -> Iterator[T]:
        """Check every row, the first time, and then yield them: see `Context.read`."""
        paths = (path,) if isinstance(path, Path) else tuple(path)
        if self._scored and recognise:
            parse = partial(_with_all_media, parse)
        if paths not in self._checked:
            parts = self._parts(paths, Column(self._column, [column] if isinstance(column, str) else column), recognise)
            self._check(paths, parts, parse, recognise)
            self._checked[paths] = parts
        items = (item for part in self._checked[paths] for _, _, item in part.parsed(parse))
        return (item for item in items if not isinstance(item, _LeftOut))

    def table(self, path: Path, parse: Callable[[dict[str, Any]], T], columns: Sequence[str]) -> Iterator[T]:
        """Read rows that have no prompt, in one pass, without recognising layouts."""
        tally, column = _Tally(), Column(None, columns)
        for table in _tables_in(path, column, self._encoding, self._note):
            for number, value in table.rows():
                item: T | _LeftOut
                try:
                    row = value if table.has_lower_names and type(value) is dict else _by_names(value)
                    item = OtherRow.STEP if is_other_step(row) else parse(row)
                except BadRowError as error:
                    # A log may have millions of rows, so only one that fails is tested for being a total.
                    item = OtherRow.TOTAL if isinstance(value, dict) and total_label(value, column) else error
                if not isinstance(item, (BadRowError, OtherRow)):
                    tally.good += 1
                    yield item
                    continue
                tally.add(f"{table.name}, {table.unit} {number}", item)
                if isinstance(item, BadRowError) and not (self._skip_bad or path in self.downloaded):
                    raise tally.refusal(tally.good > 0)
        tally.conclude(shown_path(path), self._skip_bad, self._note)

    def _parts(self, paths: Sequence[Path], column: Column, recognise: bool) -> list[_Part]:
        is_folder = len(paths) == 1 and paths[0].is_dir()
        if is_folder:
            paths = folders.data_files(paths[0], self._note)
        names = folders.subset_names(paths)
        parts, refusals = [], []
        for path, name in zip(paths, names, strict=True):
            subset, places = name if is_folder or len(set(names)) > 1 else None, [path.parent, self.folder]
            for table in _tables_in(path, column, self._encoding, self._note):
                first_rows = islice(table.rows(), layouts.HEAD_ROWS)
                head = [value for _, value in first_rows if not isinstance(value, BadRowError)]
                layout = layouts.recognise(head, column) if recognise else layouts.Layout(column)
                problem = _without_prompts(layout, head)
                # A workbook may have a sheet of notes, and a folder a file of settings.
                if problem and (table.sheet or (is_folder and len(head) == 1 and not table.has_header)):
                    refusals.append(f"{table.name}: {problem}")
                elif problem and table.has_header:
                    fix = "\nIf it has no header, add one that names its columns." if table.unit == "line" else ""
                    raise EvalkitError(f"{table.name}: {problem}.{fix}") from problem
                elif head or not table.sheet:
                    parts.append(_Part(table, layout, column, subset, list(filter(None, places)), self._images))
        if refusals and not parts:
            raise EvalkitError(f"{refusals[0]}.")
        for refusal in refusals:
            self._note(f"Left out {refusal}.")
        sharing = Counter(part.subset for part in parts)
        for at, part in enumerate(parts):
            if part.table.sheet and sharing[part.subset] > 1:  # each of a workbook's sheets is a subset
                parts[at] = replace(part, subset=_joined("/", part.subset, part.table.sheet))
        return parts

    def _check(
        self, paths: Sequence[Path], parts: Sequence[_Part], parse: Callable[[Row], Any], recognise: bool
    ) -> None:
        name, tally, unused = ", ".join(map(shown_path, paths[:3])), _Tally(), dict[str, Any]()
        rows = chain.from_iterable(part.parsed(parse) for part in parts)
        told_of_stray = False
        for place, row, item in rows:
            if isinstance(item, _LeftOut):
                tally.add(f"{row.part.table.name}, {place}", item)
                if isinstance(item, OtherRow) or self._skip_bad or self.downloaded.issuperset(paths):
                    continue
                are_good = (not isinstance(later, _LeftOut) for _, _, later in islice(rows, _LOOK_AHEAD))
                raise tally.refusal(tally.good > 0 or any(are_good))
            tally.good += 1
            if row.stray and not told_of_stray:
                told_of_stray = True
                self._note(f"{row.part.table.name}, {place}, is not JSON. All such lines are sent as plain text.")
            if recognise and isinstance(row.value, Fields):
                self.added_to_prompts.update(left_out.added_to_prompt(row.prompt(), row.value))
                if len(unused) < 20:
                    unused.update(left_out.unused_fields(row.value))
        tally.conclude(name, self._skip_bad, self._note)
        for part in parts:
            if part.layout.note:
                self._note(f"{part.table.name}: {part.layout.note}")
        if unused:
            self._note(left_out.unused_fields_note(name, unused))


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


def _with_all_media(parse: Callable[[Row], T], row: Row) -> T:
    item = parse(row)
    if isinstance(row.value, Fields):
        left_out.require_media_sent(row.value)
    return item


def _by_names(value: Any) -> dict[str, Any]:
    if isinstance(value, BadRowError):
        raise value
    if not isinstance(value, dict):
        raise BadRowError("it is neither a JSON object nor a row of a table; a table's name must end in .csv or .tsv")
    return {name.strip().lower(): cell for name, cell in value.items()}


def first_names(path: Path, encoding: str | None) -> list[str]:
    """Return the first row's field names; none if it has a prompt, or an error that a later read reports."""
    with suppress(EvalkitError, StopIteration):
        table = next(_tables_in(path, Column(None, ("timestamp",)), encoding, lambda _: None))
        names = list(_by_names(next(table.rows())[1]))
        return [] if Column(None, ("prompt",)).candidates(names) else names
    return []


def _without_prompts(layout: layouts.Layout, head: Sequence[Any]) -> BadRowError | None:
    """Return the error for the first row if it has no prompt field, or else None."""
    values = (inner.value for value in head for inner in layout.unwrap(value))
    first = next((value for value in values if not (isinstance(value, dict) and is_other_step(Fields(value)))), None)
    if isinstance(first, dict) and not layout.finds_prompt:
        try:
            layout.column.choose(Fields(first))
        except BadRowError as error:
            return error
    return None
