"""IFEval's four scores: strict and loose, by prompt and by instruction."""

from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

import msgspec

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from .cells import structured
from .instructions import CHECKS


def _arguments(kind: Any, given: Any) -> dict[str, Any]:
    """Return an instruction's checked arguments. The hub's copy gives each those of all kinds, as nulls."""
    if not (isinstance(kind, str) and kind in CHECKS and isinstance(given, dict)):
        raise BadRowError(f"its instruction {str(kind)[:60]!r} is not one of IFEval's {len(CHECKS)} kinds")
    arguments = {}
    for name, wanted in get_type_hints(CHECKS[kind]).items():
        if name not in ("text", "return"):
            try:
                arguments[name] = msgspec.convert(given.get(name), wanted, strict=False)
            except msgspec.ValidationError as error:
                raise BadRowError(f"the {name!r} of its instruction {kind} is missing or wrong ({error})") from None
    return arguments


def _loose_forms(text: str) -> list[str]:
    """Return the reply without a line of greeting or of farewell, and without Markdown's asterisks."""
    lines = text.split("\n")
    trimmed = ["\n".join(kept).strip() for kept in (lines, lines[1:], lines[:-1], lines[1:-1])]
    return list(dict.fromkeys([*trimmed, *(form.replace("*", "") for form in trimmed)]))


def problems(text: str, instructions: Sequence[Any], *, loose: bool) -> list[str | None]:
    """Return what is wrong with a reply, for each instruction. None where it is followed."""
    forms = [form for form in (_loose_forms(text) if loose else [text]) if form.strip()]
    faults: list[str | None] = []
    for kind, arguments in instructions:
        if any(CHECKS[kind](form, **arguments) is None for form in forms):
            faults.append(None)
        else:
            faults.append(f"{kind}: {CHECKS[kind](text, **arguments) if forms else 'it is empty'}")
    return faults


class IfEval(Scorer):
    """The reply follows the instructions that a row lists in instruction_id_list and kwargs."""

    needs_reference = False

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[list[Any]]:
        kinds, given = structured(fields.get("instruction_id_list")), structured(fields.get("kwargs"))
        if not (kinds and isinstance(kinds, list) and isinstance(given, list) and len(kinds) == len(given)):
            raise BadRowError('it needs an "instruction_id_list", and "kwargs" with an object for each instruction')
        return [[kind, _arguments(kind, kwargs)] for kind, kwargs in zip(kinds, given, strict=True)]

    def score(self, answer: Answer, reference: str, details: Any) -> dict[str, Score]:
        scores, count, prediction = {}, len(details), answer.text or None
        for way in ("strict", "loose"):
            broken = list(filter(None, problems(answer.text, details, loose=way == "loose")))
            scores[f"{way} by prompt"] = Score(prediction, not broken, explanation="\n".join(broken) or None)
            scores[f"{way} by instruction"] = Score(prediction, 1 - len(broken) / count, weight=count)
        return scores
