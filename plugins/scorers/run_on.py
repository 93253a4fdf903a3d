"""Finds the part of a reply that answers, and the markers in it that announce or correct an answer.

What a reply adds after its answer is left out: a question that it invents, or the answer to another case. Text that
takes the answer back is kept, so that a correction still counts.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from .words import answer_field, without_tags

_CLAUSE_START = r"(?:\b(?:but|oh) |(?<!\w )\b)"  # so that "while they wait, 5 leave" is no correction
_PAUSE = r" ?[,.:!…—–]{1,3} ?"
_CUE = r"(?:wait|actually|sorry|oops|correction|on second thoughts?)"
_RESTATING = r"(?:I think )?(?:it is|it['’]s|(?:it|that) (?:should|must) be|make that)(?: actually)? "
_I_MEAN = r"I meant?,? "

# The words with which a reply takes back its answer, as in "Wait, actually it is D", up to where the new one begins.
# "No" needs more words after it, since it may itself be the answer.
CORRECTION = (
    rf"(?i:{_CLAUSE_START}(?:(?:(?:{_CUE}|no)(?:{_PAUSE}| )){{1,4}}{_RESTATING}"
    rf"|(?:(?:{_CUE}|no)(?:{_PAUSE}| )){{0,3}}(?:actually |{_CUE}{_PAUSE}(?:actually |no{_PAUSE}(?=[^\s.]))?)"
    rf"|it(?: is|['’]s) actually |{_I_MEAN}))"
)

T = TypeVar("T")
# It returns a text's answer. With its second argument, for a text that was cut off, only one that is plainly given.
Read = Callable[[str, bool], T | None]

_FINAL = re.compile(r"\\boxed|(?<!#)####|\bfinal answer\b", re.IGNORECASE)
_ANNOUNCES = re.compile(
    rf"{_FINAL.pattern}|\b(?:answer|option|choice|label|class|category|sentiment)s?[*_ \"]{{0,4}}"
    r"(?:[:：=]|is\b|are\b|(?:would|should|must|might|could) |becomes\b)|^A:|答案|正解|答え",
    re.IGNORECASE | re.MULTILINE,
)
_ADMITS = re.compile(
    r"\bI (?:\w+ )?(?:forgot(?! to (?:say|mention|cite|explain))|missed|mis\w+|overlooked|was wrong|meant?)\b"
    r"|\b(?:my|made an?) (?:mistake|error)|\bwait,? no\b|\b(?:edit|correction):|更正|不对[，,]",
    re.IGNORECASE,
)
_IS_WRONG = r"\b(?:that|this)(?: is|['’]s| was) (?:wrong|incorrect|not (?:right|correct))"
# It is about the answer only in the very next sentence. Later, it may be about another option.
_TAKES_BACK = re.compile(rf"[^\n.]*+[.\s]++(?:\w+, )?(?={_IS_WRONG})", re.IGNORECASE)
_RECONSIDERS = re.compile(
    r"(?:^|[.!?,(] ?|\bbut |\boh )\W{0,3}(?:wait|actually|no,|hmm|oops|sorry|hold on|correction|on second thought)"
    rf"|\bre-?(?:check|comput|calculat|consider|read|think|examin|evaluat)|\bdouble-check|{_IS_WRONG}|等等"
    rf"|{_ADMITS.pattern}",
    re.IGNORECASE | re.MULTILINE,
)
_RESTATES = re.compile(r"\b(?:it|that) should be\b(?! \w+ that\b)|\bthe (?:correct|right) \w+ is\b", re.IGNORECASE)
_CONCLUDES = re.compile(r"\W*(?:(?:so|therefore|thus|hence)\b|所以|因此)", re.IGNORECASE)
# The signs of a reply that has so far only set the problem out.
_PLANS = re.compile(
    r"\b(?:given|known?|let['’]s|let (?:me|us)|we (?:have|need|are)|step|sure|certainly|of course|okay|here"
    r"|question|solution)\b",
    re.IGNORECASE,
)
_SETS_OUT = re.compile(rf"{_PLANS.pattern}|已知|[:：]|^[ \t]*(?:[-*•#]+|\d+[.)]) ", re.IGNORECASE | re.MULTILINE)

_NEW_TURN = re.compile(
    r"(?:^|(?<=[.!。] ))[ \t#*\[]{0,8}(?:(?:next|new|another|follow-up) )?"
    r"(?:(?P<asks>question|q|problem|exercise|user|human|frage|pregunta|问题|問題|题目"
    r"|(?:now )?(?:try|solve) this(?: one)?)"
    r"|text|input|review|sentence|example|task|instruction|passage|context)"
    r"(?: ?#?\d{1,3}[.)]|(?: ?#?\d{1,3})?[* ]{0,3}(?:[:：\]]|$))"
    r"|(?P<token><\|(?:im_start|im_end|endoftext|eot_id|user)\|>|\[INST\]|</s>\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBERED_STEP = re.compile(r"\b(?:question|q) ?1\b", re.IGNORECASE)
_NEXT_PART = re.compile(r"\b(?:part|step) \w\b|^\W*(?:\d|[b-d])[.)]", re.IGNORECASE | re.MULTILINE)
_ENDS_ITS_LINE = re.compile(r"[?？][* ]*(?:\n|A:|Answer\b|答案)")
_OFFER = re.compile(r"(?<=\n)(?:Would|Do|Shall|Should|Want|Can) (?:you|I|me)\b[^\n.]{0,200}\?\Z")
_DOUBTS = re.compile(
    r"\b(?:but|why|check|verify|sure|really|sense|is (?:that|this|it)|(?:did|have|am|are|should) (?:I|we))\b|, right$",
    re.IGNORECASE,
)

_SENTENCE_END = re.compile(r"(?<=\n)|(?<=[。！？])|(?<=[.!?] )(?<!^\d\. )(?<!^\d\d\. )", re.MULTILINE)
_SUPPOSES = re.compile(
    r"^\W*(?:(?:however|but|and|also|of course|note(?: that)?|by the way)\W+)*"
    r"(?:(?:(?:even |only |what )?if|had|were|suppose|supposing|assuming|unless|otherwise|in case"
    r"|for (?:example|instance)|(?:some|many|most|other)s?(?: \w+)? (?:might|may|would|think|say|believe|assume))\b"
    r"|如果|假如|假设|若|もし)"
    r"|\b(?:would|might|could)\b.{0,80}\b(?:if|unless|instead|had)\b|\banswer is\b.{0,40}\b(?:if|unless)\b",
    re.IGNORECASE,
)
_CONDITIONAL = re.compile(r"\b(?:would|might|could|it were)\b|['’]d\b", re.IGNORECASE)
_ANOTHER_CASE = re.compile(r"\b(?:instead|had|were)\b", re.IGNORECASE)
_GOES_ON = re.compile(r"\W*(?:then|in (?:that|this) case)\b", re.IGNORECASE)
_MOST_MARKERS = 100
_MOST_PLACES = 20  # at which the text so far is read; a reply that loops may have thousands
_ENDING = 4000  # characters in which suppositions, and the answer before a new turn, are sought


def _is_settled(head: str, read: Read[T]) -> bool:
    """Return whether it has announced an answer, or is a line that gives one and nothing else."""
    if _ANNOUNCES.search(head := head[-_ENDING:]):
        return read(head, True) is not None
    if "\n" in (head := head.strip()) or _SETS_OUT.search(head):
        return False
    return read(head, len(head.split()) > 2) is not None


def _has_answered(head: str, turn: re.Match[str], cut_off: bool, read: Read[T]) -> bool:
    """Whether the text before a new turn ends as a whole reply does, though it has not plainly given an answer."""
    *_, last = _SENTENCE_END.split(head[-_ENDING:].strip().rstrip("。！"))
    if _ANNOUNCES.search(last):
        return not (last.rstrip("* ").endswith((":", "：")) or _PLANS.search(last))
    is_speaker = turn["token"] or turn["asks"].lower() in ("user", "human")
    # A reply may state the facts and then repeat the question, so its opening never beats an announced answer.
    if not is_speaker and _ANNOUNCES.search(turn.string, turn.end()):
        return False
    has_ended = _CONCLUDES.match(last) or ((is_speaker or cut_off) and not _SETS_OUT.search(head))
    return bool(has_ended) and read(head, False) is not None


def _new_turn(text: str, cut_off: bool, read: Read[T]) -> int:
    """Return where a label such as "Question:" begins another round, or else the text's length."""
    for count, turn in enumerate(_NEW_TURN.finditer(text)):
        head, rest = text[: turn.start()], text[turn.start() :]
        if count == _MOST_PLACES:
            break
        if not head.strip() or _RECONSIDERS.search(rest.strip().partition("\n")[0].partition(":")[2].lstrip()):
            continue
        # A reply may reach its answer by asking itself smaller questions.
        if count and not _FINAL.search(head) and (_FINAL.search(rest) or _NUMBERED_STEP.search(head)):
            continue
        if _is_settled(head, read) or ((turn["asks"] or turn["token"]) and _has_answered(head, turn, cut_off, read)):
            return turn.start()
    return len(text)


def _new_question(text: str, read: Read[T]) -> int:
    """Return where the first question stands, if it is a new problem after an announced answer. Else the end."""
    if not ((mark := re.search(r"[?？]", text)) and _ENDS_ITS_LINE.match(text, mark.start())):
        return len(text)
    *sentences, question = _SENTENCE_END.split(text[: mark.start()])
    head, rest = "".join(sentences), text[mark.start() :]
    since = _ANNOUNCES.split(head)[-1] + question
    later_lines = since.strip().partition("\n")[2]
    if not later_lines or _NEXT_PART.search(later_lines) or _DOUBTS.search(since) or _RECONSIDERS.search(since + rest):
        return len(text)
    if not _ANNOUNCES.search(rest) or (_FINAL.search(rest) and not _FINAL.search(head)):
        return len(text)
    return len(head) if _ANNOUNCES.search(head) and _is_settled(head, read) else len(text)


def _supposes(sentence: str) -> bool:
    if _FINAL.search(sentence) and not _CONDITIONAL.search(sentence):  # as in "If x > 0, the final answer is 6"
        return False
    if _SUPPOSES.search(sentence):
        return True
    # As in "At night the answer would be C", but not in "So the correct answer would be C".
    is_conclusion = _CONCLUDES.match(sentence) or re.search(r"\b(?:final|correct|best|so)\b", sentence, re.IGNORECASE)
    return bool(_ANNOUNCES.search(sentence) and _CONDITIONAL.search(sentence) and not is_conclusion)


def _is_aside(sentence: str, head: str, read: Read[T]) -> bool:
    """Return whether a supposition comes after the answer. Before it, one is a step of the working."""
    if _ANNOUNCES.search(head):
        return _is_settled(head, read)
    if not (head.strip() and _CONDITIONAL.search(sentence)):
        return False
    *_, last = _SENTENCE_END.split(head.strip())
    if _CONCLUDES.match(last) and _ANOTHER_CASE.search(sentence):
        return read(head, False) is not None
    return _is_settled(head, read)


def _without_asides(text: str, read: Read[T]) -> str:
    kept, stated = [text[:-_ENDING]], ""  # what it has said outright since it last reconsidered
    was_aside = has_reconsidered = False
    for sentence in _SENTENCE_END.split(text[-_ENDING:]):
        if _RECONSIDERS.search(sentence):
            stated, was_aside, has_reconsidered = sentence, False, True
        elif _supposes(sentence) or (was_aside and _GOES_ON.match(sentence)):
            if was_aside := was_aside or _is_aside(sentence, stated, read):
                kept.append("\n" if sentence.endswith("\n") else "")
                continue
            if has_reconsidered:  # as in "Wait. If we count Bo, the answer is 7"
                stated += sentence
        elif sentence.strip():
            stated, was_aside = stated + sentence, False
        else:
            stated += sentence
        kept.append(sentence)
    return "".join(kept).strip()


def _without_retracted(text: str, read: Read[T]) -> str:
    """Return only the closing sentence, if the reply admits a mistake after announcing and then concludes anew."""
    *before, since = _ANNOUNCES.split(text[-_ENDING:])
    admission, denial = _ADMITS.search(since), _TAKES_BACK.match(since)
    retraction = since[admission.start() :] if admission else since[denial.end() :] if denial else ""
    if not (before and retraction):
        return text
    *_, last = _SENTENCE_END.split(retraction)
    if restating := _RESTATES.search(last):
        last = f"Answer:{last[restating.end() :]}"
    if not (restating or _CONCLUDES.match(last)) or read(last, False) is None:
        return text
    is_overlooked = read(text, False) == read(text.removesuffix(retraction), False)
    return last if restating or is_overlooked else text


def answer_part(text: str, cut_off: bool, read: Read[T]) -> tuple[str, bool]:
    """Return the part of a reply that answers the question that was asked, and whether that part was cut off."""
    text = f"Answer: {field}" if (field := answer_field(text)) else without_tags(text)
    head = text[: _new_turn(text, cut_off, read)]
    head = head[: _new_question(head, read)]
    cut_off = cut_off and head == text
    head = _without_asides(_OFFER.sub("", head), read)
    return head if cut_off else _without_retracted(head, read), cut_off


def read_answer(text: str, cut_off: bool, read: Read[T]) -> T | None:
    """Return the answer that `read` finds in the part of a reply that answers the question."""
    return read(*answer_part(text, cut_off, read))


def latest_markers(marker: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the places where a reply announces an answer, the last first. One that loops may have thousands."""
    return list(marker.finditer(text))[-_MOST_MARKERS:][::-1]
