"""MMMU and ChartQA, whose questions are about images."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, Row, Sample, Score

from ..scorers.approximate import Relaxed, score_open_answer
from ..scorers.choice import Letter
from ..scorers.letters import letters
from ..user_rows import is_blank, structured, text_of
from . import columns
from .choices import as_lines

_BRIEFLY = "Answer with a single word, number or phrase."
_BY_LETTER = "Answer with the letter of the right option."
_WRITTEN_BY = {"0": "human", "1": "augmented", "human": "human", "machine": "augmented"}


class _Seeing(columns.FromRows):
    has_data = True

    def _asked_about_images(self, row: Row) -> columns.Asked:
        if not (asked := self.asked(row)).images:
            raise row.missing("image", "--image-column")
        return asked

    def _accepted(self, row: Row) -> list[str]:
        """Return a row's answers. A table may hold their list as text."""
        listed = structured(given := self.answer(row))
        is_list = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
        if not (accepted := [text_of(each) for each in (listed if is_list else [given]) if not is_blank(each)]):
            raise BadRowError("it has no answer")
        return accepted


class Mmmu(_Seeing):
    """MMMU's 900 college questions about images, in 30 subjects: the chosen letter, or the open answer."""

    template = "{question}\n\n{choices}"

    def load(self, context: Context) -> Iterator[Sample]:
        files = context.files("MMMU/MMMU", "AI-ModelScope/MMMU")
        return columns.split(context, files, self._sample, "*/validation*", "validation*")

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        if "options" in details:
            return Letter().score(answer, reference, details["options"])
        return score_open_answer(answer, details["accepted"])

    def _sample(self, row: Row) -> Sample:
        fields = columns.fields(row)
        # An image that only the explanation names could give the answer away.
        named = {f"image_{number}" for number in re.findall(r"<image (\d)>", f"{row.prompt()} {fields.get('options')}")}
        unnamed = [name for name in fields if named and re.fullmatch(r"image_\d", name) and name not in named]
        fields.update(dict.fromkeys(unnamed))
        asked, accepted = self._asked_about_images(row), self._accepted(row)
        for name in ("img_type", "subfield"):  # they only describe the question
            fields.get(name)
        if not isinstance(options := structured(fields.get("options") or []), list):
            raise BadRowError('its options are not a list; write them as ["one", "two"]')
        sample = asked.sample(" | ".join(accepted), self.subset(row))
        if not options:
            question = f"{sample.question}\n\n{_BRIEFLY}"
            return replace(sample, question=question, values={"choices": ""}, details={"accepted": accepted})
        labels, texts = letters(len(options)), list(map(text_of, options))
        if sample.reference not in labels:
            raise BadRowError(f"its answer {sample.reference[:40]!r} names none of its {len(labels)} options")
        values, details = {"choices": as_lines(texts)}, {"options": texts}
        return replace(sample, values=values, labels=labels, details=details, instruction=_BY_LETTER)


class ChartQa(_Seeing):
    """ChartQA's 2,500 questions about charts: the answer, or a number within 5% of it."""

    template = f"{{question}}\n\n{_BRIEFLY}"
    metric = Relaxed.metric

    def load(self, context: Context) -> Iterator[Sample]:
        files = context.files("HuggingFaceM4/ChartQA", "lmms-lab/ChartQA")
        return columns.split(context, files, self._sample, "data/test*", "test_*.json", "*/test_*.json", "test*")

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        return Relaxed().score(answer, reference, details)

    def _sample(self, row: Row) -> Sample:
        fields = columns.fields(row)
        if isinstance(name := dict.get(fields, "imgname"), str) and "/" not in name and not self.image_folder:
            fields["imgname"] = f"png/{name}"  # as in its authors' repository
        asked, accepted = self._asked_about_images(row), self._accepted(row)
        origin = columns.cell(row, "human_or_machine") or columns.cell(row, "type") or self.subset(row) or ""
        writer = _WRITTEN_BY.get(origin) or origin.removeprefix("test_").removesuffix("_test")
        subset = self.subset(row) if self.subset_column else writer
        return asked.sample(" | ".join(accepted), subset or None, details=accepted)
