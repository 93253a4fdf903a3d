"""IFEval's 25 kinds of instruction (Zhou et al., 2023), and its scores: strict and loose, by prompt and by instruction.

Each check takes a reply and the instruction's arguments, under the data's names for them. It returns what is wrong, or
None. Published scores rest on how the benchmark counts words, bullets and paragraphs, so these count alike.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, get_type_hints

import msgspec

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from ..user_rows import structured
from .words import count_sentences

Relation = Literal["less than", "at least"]
_FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
_LANGUAGE_SAMPLE = 10_000  # characters
_CLITIC = re.compile(r"(?<=\w)(?=n't\b|'(?:s|m|d|ll|re|ve)\b)", re.IGNORECASE)


def _counted(count: int, what: str, relation: Relation, limit: int) -> str | None:
    holds = count < limit if relation == "less than" else count >= limit
    return None if holds else f"{what}: {count}, and there must be {relation} {limit}"


def _exactly(count: int, what: str, wanted: int) -> str | None:
    return None if count == wanted else f"{what}: {count}, and there must be {wanted}"


@cache
def _detectors() -> Any:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)  # it samples the text, and a reply must always get the same score
    return factory


def _response_language(text: str, language: str) -> str | None:
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(text[:_LANGUAGE_SAMPLE])
    try:
        code = detector.detect()
    except LangDetectException:  # it has no letters, and so is in no wrong language
        return None
    return None if language in (code, code.partition("-")[0]) else f"its language is {code}, not {language}"


def _existence(text: str, keywords: list[str]) -> str | None:
    lacking = [word for word in keywords if word.lower() not in text.lower()]
    return f"it lacks {', '.join(lacking)}" if lacking else None


def _frequency(text: str, keyword: str, relation: Relation, frequency: int) -> str | None:
    return _counted(text.lower().count(keyword.strip().lower()), f"uses of {keyword!r}", relation, frequency)


def _forbidden_words(text: str, forbidden_words: list[str]) -> str | None:
    used = [word for word in forbidden_words if re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE)]
    return f"it has {', '.join(used)}" if used else None


def _letter_frequency(text: str, letter: str, let_relation: Relation, let_frequency: int) -> str | None:
    return _frequency(text, letter, let_relation, let_frequency)


def _number_sentences(text: str, relation: Relation, num_sentences: int) -> str | None:
    return _counted(count_sentences(text), "sentences", relation, num_sentences)


def _number_words(text: str, relation: Relation, num_words: int) -> str | None:
    return _counted(len(re.findall(r"\w+", text)), "words", relation, num_words)


def _parts(text: str, divider: str) -> list[str]:
    """Split a text at a divider, which may also open or close it."""
    parts = [part.strip() for part in text.split(divider)]
    return parts[0 if parts[0] else 1 : None if parts[-1] else -1]


def _number_paragraphs(text: str, num_paragraphs: int) -> str | None:
    parts = _parts(text, "***")
    return _exactly(len(parts), "paragraphs between ***", num_paragraphs) if all(parts) else "a paragraph is empty"


def _nth_paragraph_first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> str | None:
    paragraphs = text.split("\n\n")
    if problem := _exactly(sum(bool(part.strip()) for part in paragraphs), "paragraphs", num_paragraphs):
        return problem
    opening = "".join(paragraphs[nth_paragraph - 1 : nth_paragraph]).split()[:1]
    word = re.split(r"""[.,?!'"]""", "".join(opening).lstrip("'").lstrip('"'))[0].lower()
    return None if word == first_word.lower() else f"paragraph {nth_paragraph} opens with {word!r}, not {first_word!r}"


def _number_placeholders(text: str, num_placeholders: int) -> str | None:
    return _counted(len(re.findall(r"\[[^][\n]*\]", text)), "placeholders", "at least", num_placeholders)


def _postscript(text: str, postscript_marker: str) -> str | None:
    pattern = re.escape(postscript_marker.strip().lower()).replace(r"\.", r"\.\s?").removesuffix(r"\s?")
    return None if re.search(pattern, text.lower()) else f"it has no {postscript_marker}"


def _number_bullet_lists(text: str, num_bullets: int) -> str | None:
    bullets = [line for line in text.split("\n") if re.match(r"-|\*(?!\*)", line.lstrip())]
    return _exactly(len(bullets), "bullet points", num_bullets)


def _constrained_response(text: str) -> str | None:
    return None if any(answer in text for answer in _FIXED_ANSWERS) else "it has none of the three answers"


def _number_highlighted_sections(text: str, num_highlights: int) -> str | None:
    marked = [*re.findall(r"\*([^\n*]*)\*", text), *re.findall(r"\*\*([^\n*]*)\*\*", text)]
    return _counted(sum(bool(inside.strip()) for inside in marked), "highlights", "at least", num_highlights)


def _multiple_sections(text: str, section_spliter: str, num_sections: int) -> str | None:
    headings = re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)
    return _counted(len(headings), f"headings like {section_spliter} 1", "at least", num_sections)


def _json_format(text: str) -> str | None:
    try:
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?|```\Z", "", text.strip()))
    except (ValueError, RecursionError):
        return "it is not JSON"
    return None


def _title(text: str) -> str | None:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return None if any(inside.strip("<> \t") for inside in titles) else "it has no <<title>>"


def _two_responses(text: str) -> str | None:
    parts = _parts(text, "******")
    if len(parts) == 2 and all(parts) and parts[0] != parts[1]:
        return None
    return "it is not two different responses with ****** between them"


def _repeat_prompt(text: str, prompt_to_repeat: str) -> str | None:
    repeats = text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    return None if repeats else "it does not open with the request, word for word"


def _end_checker(text: str, end_phrase: str) -> str | None:
    ends = text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    return None if ends else f"it does not end with {end_phrase!r}"


def _quotation(text: str) -> str | None:
    return None if re.fullmatch('".*"', text.strip(), re.DOTALL) else "it is not wrapped in double quotes"


def _capital_word_frequency(text: str, capital_relation: Relation, capital_frequency: int) -> str | None:
    """Check the count of words in capitals. As in the Penn Treebank, a hyphen joins two words and "I'm" is two."""
    pieces = re.split(r"""[\s,;:!?()\[\]{}<>"“”‘’*@#$%&]|--|\.\.\.""", _CLITIC.sub(" ", text))
    return _counted(sum(map(str.isupper, pieces)), "words in capitals", capital_relation, capital_frequency)


def _english_capital(text: str) -> str | None:
    return _response_language(text, "en") if text.isupper() else "it is not all in capitals"


def _english_lowercase(text: str) -> str | None:
    return _response_language(text, "en") if text.islower() else "it is not all in lower case"


def _no_comma(text: str) -> str | None:
    return "it has a comma" if "," in text else None


_BY_GROUP: dict[str, list[Callable[..., str | None]]] = {
    "keywords": [_existence, _frequency, _forbidden_words, _letter_frequency],
    "language": [_response_language],
    "length_constraints": [_number_sentences, _number_paragraphs, _number_words, _nth_paragraph_first_word],
    "detectable_content": [_number_placeholders, _postscript],
    "detectable_format": [
        _number_bullet_lists,
        _constrained_response,
        _number_highlighted_sections,
        _multiple_sections,
        _json_format,
        _title,
    ],
    "combination": [_two_responses, _repeat_prompt],
    "startend": [_end_checker, _quotation],
    "change_case": [_capital_word_frequency, _english_capital, _english_lowercase],
    "punctuation": [_no_comma],
}
CHECKS = {f"{group}:{check.__name__[1:]}": check for group, checks in _BY_GROUP.items() for check in checks}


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
