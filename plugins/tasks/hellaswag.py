"""HellaSwag, whose rows become sentences with four endings each, in lm-evaluation-harness's wording."""

import re
from collections.abc import Iterator

from evalkit.plugin import BadRowError, Context, Row, Sample

from ..scorers.letters import letters
from ..user_rows import structured, text_of
from . import columns
from .choices import Choices
from .multiple_choice import MultipleChoice, Question

_HUBS = ("Rowan/hellaswag", "evalscope/hellaswag")
_OPENINGS = ("ctx_a", "ctx")
_WIKIHOW_TAG = re.compile(r"\[[^\]\n]*\]")


def _untagged(text: str) -> str:
    """Return a text without WikiHow's tags, such as [step]. Published scores depend on each space that this leaves."""
    return _WIKIHOW_TAG.sub("", text.strip().replace(" [title]", ". ")).replace("  ", " ")


class HellaSwag(MultipleChoice):
    """HellaSwag's 10,042 scenes: the likeliest of four endings. The server must score prompts."""

    template = "{question}\n\nHow does this go on?\n\n{choices}\n\nAnswer with the letter of the likeliest ending."
    likelihood_template = "{question}"
    has_data = True
    defaults = {"likelihood": True}

    def load(self, context: Context) -> Iterator[Sample]:
        scenes = columns.split(context, context.files(*_HUBS), self._scene, "data/val*", "*val*", column=_OPENINGS)
        return self.as_samples(list(scenes), context)

    def examples(self, context: Context) -> Iterator[Sample]:
        files = context.files(*_HUBS)
        scenes = columns.other_split(context, files, self._scene, "data/train*", "*train*", column=_OPENINGS)
        return self.as_samples(list(scenes), context)

    def _scene(self, row: Row) -> Question:
        fields, activity = columns.fields(row), columns.cell(row, "activity_label")
        endings = structured(fields[columns.key(row, self.choices_column, ["endings"], "--choices-column")])
        if not (isinstance(endings, list) and len(endings) > 1 and all(isinstance(text, str) for text in endings)):
            raise BadRowError("its endings are not a list of texts")
        if (label := text_of(self.answer(row, ["label"]))) not in map(str, range(len(endings))):
            raise BadRowError(f"its label {label[:40]!r} is not the number of an ending, from 0")
        fields.get("ctx")  # which is the two parts together
        opening = f"{row.prompt()} {(columns.cell(row, 'ctx_b') or '').capitalize()}"
        asked = columns.Asked(_untagged(f"{activity}: {opening}" if activity else opening), "", [])
        choices = Choices(list(map(_untagged, endings)), letters(len(endings)), ())
        return Question(asked, choices, self.subset(row), {"letter": (int(label),)})
