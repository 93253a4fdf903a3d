"""Texts with one label each."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Row, Sample, Score, option

from ..scorers.announcements import said_in
from ..scorers.run_on import CORRECTION, latest_markers, read_answer
from ..scorers.words import clauses, is_denied, places, words
from ..user_rows import text_of
from . import columns

_TEXTS = ("text", "sentence", "review", *columns.QUESTIONS)
_LABELS = ("label", "class", *columns.ANSWERS, "sentiment", "intent", "category")
_MARKER = re.compile(
    rf"(?P<correction>{CORRECTION})|\b(?:answer|label|class|classification|category|sentiment)[*_ ]{{0,4}}(?::|is\b)",
    re.IGNORECASE,
)
_NAMES = {"c sharp": "c#", "f sharp": "f#", "c plus plus": "c++", "objective c": "objectivec"}
_COMPOUND = re.compile(r"(?<![A-Za-z-])[A-Za-z]++(?>(?:-[A-Za-z]++)+)")
_MOST_LABELS = 1000


def _mentions(text: str, labels: Sequence[str]) -> set[str]:
    """Return the labels that it affirms. A longer one hides those inside it, as "not spam" does "spam"."""
    mentioned = set()
    longest_first = sorted(((words(label), label) for label in labels), key=lambda pair: -len(pair[0]))
    for said in clauses(text):
        for spelled, label in longest_first:
            for at in places(spelled, said):
                said[at : at + len(spelled)] = [""] * len(spelled)
                negates = spelled == ["no"] and said[at + 1 :]  # as in "no idea"
                if not negates and not is_denied(said, at, at + len(spelled)):
                    mentioned.add(label)
    return mentioned


def _with_whole_names(text: str, labels: Sequence[str]) -> str:
    """Make one word of a name that only contains a label, as "C sharp" and "Objective-C" do C."""
    spelled = [words(label) for label in labels]

    def is_in_a_label(name: str) -> bool:
        name_words = words(name)
        return any(places(name_words, label) for label in spelled)

    def joined(compound: re.Match[str]) -> str:
        first = compound[0].partition("-")[0]
        affirms = is_in_a_label(first) and not compound[0].lower().endswith("-free")  # as "sports-related" does
        return compound[0] if affirms or is_in_a_label(compound[0]) else compound[0].replace("-", "")

    for name, written in _NAMES.items():
        if not is_in_a_label(name):
            text = re.sub(rf"\b{name.replace(' ', '[ -]')}\b", written, text, flags=re.IGNORECASE)
    return _COMPOUND.sub(joined, text)


def _key(label: str) -> str:
    """Return a key that is the same for labels that differ only in letter case, surrounding space, or a final mark."""
    return (label.strip().rstrip(".!。！ ") or label.strip()).casefold()


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Return one spelling for each key: without the final mark if any is, and then in lower case if any is."""
    ordered = sorted(names, key=lambda name: (name.casefold() == _key(name), name))
    return {_key(name): name for name in ordered}


def label_in(text: str, labels: Sequence[str], *, cut_off: bool = False) -> str | None:
    """Return the label that a reply is; else the last that it announces; else its first sentence or its only one."""
    return read_answer(text, cut_off, partial(_label, labels))


def _label(labels: Sequence[str], text: str, cut_off: bool) -> str | None:
    if exact := [label for label in labels if _key(label) in (_key(text), _key(text.strip("*\"'` .")))]:
        return exact[0]
    if marks := [label for label in labels if not words(label)]:  # such as + and -, which no search for words finds
        said = said_in(_MARKER.sub(lambda marker: marker["correction"] or "Answer:", text)).forms[0]
        if said in marks:
            return said
    # Labels that differ only in punctuation, as "why" and "why?" do, are told apart only when they stand alone.
    alike = {" ".join(words(label)): label for label in labels}
    named = _label_in_words(_with_whole_names(text, labels), list(alike.values()), cut_off)
    return named if named and sum(words(label) == words(named) for label in labels) == 1 else None


def _label_in_words(text: str, labels: Sequence[str], cut_off: bool) -> str | None:
    for marker in latest_markers(_MARKER, text):
        sentence = re.split(r"\n|[.,;] ", text[marker.end() : marker.end() + 300].strip("*\n "))[0]
        if marker["correction"] and (sentence.endswith("?") or words(sentence) not in map(words, labels)):
            continue  # only a label alone is a new answer
        if len(named := _mentions(sentence, labels)) == 1:
            return next(iter(named))
    opening = words(re.split(r"\n|[.:;!] |(?:(?<=^yes)|(?<=^no)), | [-–—(]", text.lower(), maxsplit=1)[0])
    if leading := [label for label in labels if opening and words(label) == opening]:
        return leading[0]
    return next(iter(named)) if not cut_off and len(named := _mentions(text, labels)) == 1 else None


class Classify(columns.FromRows):
    """Your own texts and their labels."""

    template = "Classify this text as one of: {labels}.\n\n{question}\n\nAnswer with the label alone."
    version = 4

    labels: tuple[str, ...] = option((), "Every possible label. Default: those in the file.", metavar="LABEL")

    def load(self, context: Context) -> Iterator[Sample]:
        samples = list(columns.read(context, self._sample, _TEXTS))
        written = sorted({sample.reference for sample in samples})
        spelled = {_key(name): name for name in reversed(self._given())} or _spellings(written)
        labels = [name for name in self._given() if spelled[_key(name)] == name] or sorted(spelled.values())
        if not 1 < len(labels) <= _MOST_LABELS:
            raise EvalkitError(
                f"There must be 2 to {_MOST_LABELS:,} labels, not {len(labels):,}. Give --labels, or --answer-column."
            )
        if not self.labels:  # so that a misspelt one is seen
            context.note(f"The file has {len(labels)} labels: {', '.join(labels)[:300]}")
        if merged := [f"{name!r} as {spelled[_key(name)]!r}" for name in written if name not in labels]:
            context.note(f"Labels that differ only in case or a final mark are one: {', '.join(merged)[:300]}.")
        for sample in samples:
            yield replace(sample, reference=spelled[_key(sample.reference)], labels=labels, details=labels)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        labels = list(_spellings(details).values())  # version 1 stored each spelling
        label = label_in(answer.text, labels, cut_off=answer.cut_off)
        return Score(label, label is not None and _key(label) == _key(reference))

    def _given(self) -> list[str]:
        given = self.labels[0].split(",") if len(self.labels) == 1 else self.labels
        return list(dict.fromkeys(label.strip() for label in given if label.strip()))

    def _sample(self, row: Row) -> Sample:
        asked = self.asked(row)
        label = re.sub(r"^(-?\d+)\.0$", r"\1", text_of(self.answer(row, _LABELS)))
        if self.labels and _key(label) not in map(_key, self._given()):
            raise BadRowError(f"its label {label[:40]!r} is not among --labels")
        return asked.sample(label, self.subset(row, but=self.answer_key(row, _LABELS)))
