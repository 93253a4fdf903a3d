"""Finds the answer in words that a reply announces, as in "So the answer is Oslo"."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from .run_on import CORRECTION, latest_markers, read_answer
from .words import BRACED, first_sentence, unwrapped

_MARKER = re.compile(
    rf"(?P<correction>{CORRECTION})|(?P<box>(?=\\boxed\{{))|(?<!#)####(?=[^#\n]+\Z)|^A:(?!.*\n+B:)"
    r"|(?<!this )(?<!that )(?<!wrong )(?<!incorrect )(?<!tempting )(?<!whether the )(?<!why the )\banswer"
    r"(?:(?: (?:to|for) [^\n.]{1,80}?)?[*_]{0,2} (?:is|(?:would|should|must) be)\b|[*_ \"]{0,4}(?:[:：=]|[-–—] ))"
    r"|\b(?:correct|right|best) (?:option|choice) is\b"
    r"|^[#* ]*(?:final )?answer[* ]*$|答案(?:应该|就)?[是为為:：]|答えは"
    r"|\b(?:antwort (?:ist|lautet)|respuesta es|réponse est)\b|\b(?:antwort|respuesta|réponse) ?:",
    re.IGNORECASE | re.MULTILINE,
)
# The words before "answer" that make it a mention: "a common answer", "if my answer", "the source of the answer".
_ONLY_MENTIONS = re.compile(
    r"(?:\b(?:of|for|in|to|on|about|behind|if|unless) (?:(?:the|my|your) )?(?:final )?"
    r"|\b(?!(?:the|my|our|your|so|thus|hence|therefore|and|then|final|correct(?:ed)?|right|true|actual|real|exact|best"
    r"|short|quick|direct|simple|likely|probable|plausible|appropriate|accurate|suitable|only|new|revised|updated) )"
    r"[a-z]+ )\Z",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"(?:\*\*(?=[:\s])|[:：,]?\s+|[:：](?=\w)"
    r"|(?:therefore|thus|actually|clearly|simply|indeed|as follows)\b(?=[,: ]))*",
    re.IGNORECASE,
)
_BOX = re.compile(rf"\\boxed{BRACED}")
# Where a remark on the answer begins, unless it offers a second answer.
_REMARK = re.compile(
    r"(?:,? (?:because|since|although)\b|, (?:as|not|which|so|though)\b|(?i:(?<=^yes)|(?<=^no)),"
    r"| (?:[(–—]|- )(?= ?[^\W\d])|;(?= \w+ \w+ \w)|[，。]|\", ?\"|(?:(?<=^\([A-Z]\))|(?<=^[A-Z]\))) )"
    r"(?! ?(?:or|and|maybe|perhaps|possibly|\(?[A-Z](?=\)))\b|或)"
)
_REASON = re.compile(
    r"\b(?:because|since(?! \d)|although|though|whereas|while|unlike)\b|, (?:as|which|so)\b|[;，。]"
    r"|(?:\(| [-–—] )(?=[^()]{0,80} (?:is|are|was|were|has)\b)"
)
# These may only open the answer, as in "Yes, it ended in 1945".
_INTERJECTION = re.compile(r"yes|no|(?:sure|certainly|of course|\w+ question)!?", re.IGNORECASE)
_REPLACES = re.compile(r"\b(?:meant?|be|make|correction)\b", re.IGNORECASE)
# These say something about the answer, and do not give it.
_COMMENT = re.compile(
    r"(?:(?:not|very|quite|fairly|a bit) )?(?:(?:in)?correct|wrong|based|consistent|supported|derived|found"
    r"|confirmed|simple|clear|obvious|easy|straightforward|complicated|well[ -]known)\b",
    re.IGNORECASE,
)
_PROSE = re.compile(r"\b(?:is|are|was|were|has|have|let['’]s|let me)\b|^(?:I|we|it|that|there)\b.", re.IGNORECASE)
_BRIEF = 6  # words
_REACH = 2000  # characters after a marker


@dataclass(frozen=True)
class Said:
    """What a reply gives as its answer."""

    # The answer with less and more of what follows it, shortest first, since its end is not marked.
    forms: list[str] = field(compare=False)
    scope: str  # the text in which to look for an answer's words
    is_announced: bool = False


def is_brief(text: str) -> bool:
    """Return whether it is a short phrase, and no sentence."""
    return len(text.split()) <= _BRIEF and not _PROSE.search(re.sub(r"(?i)^it(?: is|['’]s) ", "", text))


def _forms(rest: str) -> list[str]:
    """Return the first clause, sentence, line and paragraph."""
    if box := _BOX.match(rest):
        return [unwrapped(box[0])]
    paragraph = rest.partition("\n\n")[0]
    line = unwrapped(paragraph).partition("\n")[0]
    sentence = first_sentence(unwrapped(line))
    if sentence.count("**") == 1:  # the bold began before the marker
        sentence = re.sub(r"(?<=[\w)])\*\*(?= )", "", sentence)
    sentence = re.sub(r"^(?i:option|choice) (?=\**\(?[A-Z]\b)", "", sentence)
    # In an answer of brackets, a bracket opens no remark.
    clause = _REMARK.split(sentence)[0] if re.search(r"\w", sentence) else sentence
    forms = (unwrapped(form.strip().removesuffix(".")) or form for form in (clause, sentence, line, paragraph))
    return [form for form in dict.fromkeys(forms) if form.strip()]


def _scope(forms: list[str], rest: str) -> str:
    """Return what a brief answer covers: its sentence, with any gloss such as "(Au)", but without its reason."""
    if _INTERJECTION.fullmatch(forms[0]):
        return rest
    if _BOX.match(rest):
        return forms[0]
    line = unwrapped(rest.partition("\n\n")[0]).partition("\n")[0]
    return max(forms[0], _REASON.split(first_sentence(line))[0].removesuffix("."), key=len)


def _corrects(marker: str, form: str, sentence: str) -> bool:
    """Whether the words after "Actually," or the like are a new answer, and no remark such as "by a wide margin"."""
    is_named = " " not in form or form != form.lower() or re.search(r"\d|^\W*$", form) or _REPLACES.search(marker)
    return bool(is_named) and is_brief(form) and not (sentence.endswith("?") or _PROSE.search(form))


def _announced(text: str) -> Said | None:
    markers, mention = latest_markers(_MARKER, text), None
    for marker in markers:
        rest = text[marker.end() : marker.end() + _REACH]
        rest = rest[_LEAD_IN.match(rest).end() :]  # type: ignore[union-attr]
        if not (forms := _forms(rest)):
            continue
        sentence = first_sentence(rest.partition("\n")[0]).strip()
        if marker["correction"]:
            is_about_the_answer = any(not earlier["correction"] for earlier in markers if earlier.end() < marker.end())
            if not (_corrects(marker[0], forms[0], sentence) and (is_about_the_answer or sentence == rest)):
                continue
        label, before = marker[0].lower(), text[max(0, marker.start() - 40) : marker.start()]
        is_comment = label.endswith(" is") and _COMMENT.match(forms[0])
        if is_comment or (label.startswith("answer") and _ONLY_MENTIONS.search(before)):
            mention = mention or Said(forms, text)
        elif is_brief(forms[0]) and not re.match(r"(?:[-*•]|\d+[.)]) ", rest) and not forms[0].endswith(":"):
            return Said(forms, _scope(forms, rest), True)
        else:  # the marker may only open the working, or a list
            return Said(forms, text[marker.end() :], True)
    return mention


def _read(text: str, plainly: bool) -> Said | None:
    if announced := _announced(text):
        return announced
    text = unwrapped(text)
    is_plain = is_brief(text) and not text.endswith((".", "!"))  # "Happy to help!" answers nothing
    return Said([text], text) if text and (is_plain or not plainly) else None


@lru_cache(maxsize=8)  # a reply is held against each of its row's answers
def said_in(text: str) -> Said:
    """Return the last answer that a reply announces or corrects itself to, or else all of the reply."""
    return read_answer(text, False, _read) or Said([""], "")
