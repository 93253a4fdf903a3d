"""Takes text apart: removes the markup around it, and splits it into sentences, words or marks to compare.

It also finds the phrases that a text affirms. None of this needs a model, which would have to be downloaded.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

BRACED = r"\{(?>(?:[^{}]|\{(?>(?:[^{}]|\{[^{}]*+\})*)\})*)\}"  # LaTeX's braces, nested up to three deep
_TAG_NAME = r"(?:final[_ -]?)?answer|final|result"
_OPENS = rf"<(?:{_TAG_NAME})>|\[(?:{_TAG_NAME})\]|<\|begin_of_box\|>"
_CLOSES = rf"</(?:{_TAG_NAME})>|\[/(?:{_TAG_NAME})\]|<\|end_of_box\|>"
# A stop string may have taken the closing tag.
_TAGGED = re.compile(
    rf"(?:{_OPENS})(?!`? tags?\b)((?>(?:(?!{_OPENS}|{_CLOSES}).)*))(?:{_CLOSES}|\Z)", re.IGNORECASE | re.DOTALL
)
_TAGS = [
    r"<(?P<tag>[A-Za-z][\w:-]*)(?: [^<>]*)?>(?P<inside>(?>(?:(?!</(?P=tag)>).)*))</(?P=tag)>\.?",
    r"\[(?P<tag>\w+)\](?P<inside>.*)\[/(?P=tag)\]\.?",
    r"<\|\w+\|>(?P<inside>.*)<\|\w+\|>\.?",
]
_MARKUP = [
    r"```(?:\w*[ \t]*\n)?(?P<inside>(?>(?:(?!```).)*))```",
    r"(?P<mark>\*\*|`|\$\$?)(?P<inside>(?>(?:(?!(?P=mark)).)+))(?P=mark)\.?",
    r"\\[(\[](?P<inside>(?>(?:(?!\\[)\]]).)*))\\[)\]]\.?",
    r"\\(?:boxed|text[a-z]*|mathrm)\{(?P<inside>(?>(?:[^{}]|\{[^{}]*+\})*))\}\.?",
]
_DEEPEST = 6

_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]")  # each character counts as a word
# A number keeps its sign and its inner marks, so that -5 is not 5 and 3.14 is not 314. So do C#, AB- and -x.
_PIECE = re.compile(
    r"(?<!\w)-(?=\d)|(?<![\w-])-(?=[a-z]\b(?!-))|(?<=\d)[.:/](?=\d)|(?<=\de)-(?=\d)|(?<=\w)#"
    r"|(?:(?<=\b[a-z])|(?<=\bab))-(?!\w)|(?P<mark>[^\w\s]|_)"
)

_CLAUSE_END = re.compile(r"\n|[.,;:!] | but |[，。；：！]|(?<=[\u3040-\u9fff])[,;:!]|(?<!不)但|而是")
_NEGATIONS = {"not", "no", "non", "nor", "neither", "never", "than", "isnt", "wasnt", "dont", "doesnt", "wouldnt"}
_REJECTIONS = (["is", "wrong"], ["is", "incorrect"], ["is", "not"])
# These look like negations, and affirm: 非常 is "very", and 間違いない "without doubt".
_IDIOMS = re.compile("非常|不[错錯过過仅僅但]|不得不|[无無][疑论論]|違い(?:な|ありません)|かもしれ")
# Chinese negates before the word. A 的 or a kana in between shows that the negation belongs to another word.
_NEGATED_BEFORE = re.compile(r"(?:[不非无無没沒未][^的\u3040-\u309f]{0,6}|(?:不是|[并並]非|不[属屬][于於]).{0,8})$")
# Japanese negates after it, unless the statement has ended by then.
_NEGATED_AFTER = re.compile(r"(?:(?!です|だが|ので|から).){0,10}?(?:ない|なく|なかっ|ません)")

_TELLING = re.compile(
    r"[][{}*\\]|[&|!:]{2}|!=|[\w']\(|\d ?- ?\d|\([^()]*,[^()]*\)|\d!$|(?<!\S)[-.@#]+[a-z]|__"
    r"|\b[a-z] ?[-/%] ?(?:[a-z]|\d+)\b(?!\w|/)",
    re.IGNORECASE,
)
_PHRASE = re.compile(r"[^\W\d]{2}[,.]? [^\W\d]{2}|^\[[\w ]*\]$|^n/a$", re.IGNORECASE)
_TOKEN = re.compile(r"\d+\.\d+|[^\W_]+|\S")
_RUN_OF_MARKS = re.compile(r"[^\w\s](?:[^\w\n]*[^\w\s])?")
_QUOTES = "\"'“”‘’`"

_SENTENCE_ENDING = re.compile(r"""(?<!\S)(?P<word>\S*?)(?P<marks>[.?!]++)(?:["')\]}]*+(?=\s)|(?=[*"')\]}:;(\[{]))""")
_NEXT_WORD = re.compile(r"""["')\]}]*\s*(\S?)""")
_ABBREVIATION = re.compile(
    r"mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp|gen|col|lt|sen|rep|ft|ave"
    r"|jan|feb|aug|sept?|oct|nov|dec|(?:[a-z]\.)+[a-z]|ph\.d"
)
# IFEval's splitter ends a sentence at these, but an answer such as "Mt. Everest" goes on.
_TITLE = re.compile(r"\W*(?:Mt|Pt|Fr|Sgt|Capt|Gov|Rev|Pres)")
_OPENERS = re.compile(r"\s+(?:The|This|These|It|He|She|They|In|But|However|If|When|While)\b")


def without_tags(text: str) -> str:
    """Return the text with a line `Answer: x` for each `<answer>x</answer>`, and with no other tags around it."""
    text = _TAGGED.sub(lambda tag: f"\nAnswer: {tag[1].strip()}\n\n" if tag[1].strip() else "", text)
    return _stripped(text, _TAGS)


def answer_field(text: str) -> str | None:
    """Return the answer of a reply that is one JSON object, so that its other fields are not read."""
    try:
        fields = json.loads(unwrapped(text), parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None
    names = [name for name in fields if re.fullmatch(r"(?i)(final.?)?answer", name)] if isinstance(fields, dict) else []
    value = fields[max(names, key=len)] if names else None
    items = value if isinstance(value, list) else [value]
    return ", ".join(map(str, items)) if all(isinstance(item, str | bool) for item in items) else None


def unwrapped(text: str) -> str:
    """Return the text without the tags, code fences, bold marks and LaTeX that enclose all of it."""
    return _stripped(text, _TAGS + _MARKUP)


def _stripped(text: str, wrappers: list[str]) -> str:
    for _ in range(_DEEPEST):
        text = text.strip()
        if not (wrapper := next(filter(None, (re.fullmatch(pattern, text, re.DOTALL) for pattern in wrappers)), None)):
            break
        text = wrapper["inside"]
    return text.strip()


def _kept(match: re.Match[str]) -> str:
    mark = match["mark"]
    if mark is None or unicodedata.category(mark)[0] == "M" or mark == "+":
        return match[0]
    return " " if unicodedata.category(mark)[0] == "P" or mark == "`" else f" {mark} "


def words(text: str) -> list[str]:
    """Return the text's words, without letter case or punctuation."""
    text = re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3}\b)", "", text)  # as a spreadsheet groups thousands
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    text = re.sub(r"\\(?=[#+])", "", text)  # Markdown escapes the marks of C# and C++
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\w)['’](?=\w)", "", text)
    text = re.sub(r"(?<!\w)-([$€£¥₹])(?=\d)", r"\1-", re.sub(r"(?<![\w.])\.(?=\d)", "0.", text))
    text = re.sub(r"(?<![\w.])(\d+)\.0+(?!\.?\d)", r"\1", text)
    return _UNSPACED.sub(r" \g<0> ", _PIECE.sub(_kept, text)).split()


def places(part: list[str], whole: list[str]) -> list[int]:
    """Return where `part` stands in `whole`, word for word."""
    return [at for at, word in enumerate(whole) if part and word == part[0] and whole[at : at + len(part)] == part]


def clauses(text: str) -> Iterator[list[str]]:
    """Yield the words of each clause, since a negation reaches no further. One that is repeated comes once."""
    return map(words, dict.fromkeys(_CLAUSE_END.split(text)))


def is_denied(clause: Sequence[str], start: int, end: int) -> bool:
    """Return whether a clause negates its words from `start` to `end`. A Chinese or Japanese character is a word."""
    if not _NEGATIONS.isdisjoint(clause[max(0, start - 3) : start]) or clause[end : end + 2] in _REJECTIONS:
        return True
    before, after = "".join(clause[max(0, start - 12) : start]), "".join(clause[end : end + 16])
    return bool(_NEGATED_BEFORE.search(_IDIOMS.sub("", before)) or _NEGATED_AFTER.match(_IDIOMS.sub("", after)))


def affirmed(text: str, phrases: Mapping[str, list[str]]) -> set[str]:
    """Return the keys of the phrases whose words the text has together, at least once without denying them."""
    said = words(text)
    counts = {key: count for key, phrase in phrases.items() if (count := len(places(phrase, said)))}
    for clause_text, repeats in Counter(_CLAUSE_END.split(text) if counts else ()).items():
        clause = words(clause_text)
        for key in counts:
            size = len(phrases[key])
            counts[key] -= repeats * sum(is_denied(clause, at, at + size) for at in places(phrases[key], clause))
    return {key for key, count in counts.items() if count > 0}


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def is_formula(reference: str) -> bool:
    """Return whether an answer has only marks, or has brackets or operators and is no phrase."""
    text = unwrapped(reference)
    return not _has_words(text) or bool(_TELLING.search(text) and not _PHRASE.search(text))


def tokens(text: str) -> list[str]:
    """Return its words and its marks, without letter case, quotes, markup around it, or a closing full stop."""
    text = unwrapped(unicodedata.normalize("NFKC", text).casefold().replace("−", "-").replace("–", "-"))
    text = re.sub(r"(?<=\w)'(?='*\()", "′", text)  # a derivative's mark is no quote
    every = _TOKEN.findall(re.sub(r"(?<=[^.])\.$", "", text))
    return [token for token in every if token not in _QUOTES] or every


def has_formula(text: str, reference: str) -> bool:
    """Return whether the formula stands in the text. One of marks alone must not be a part of a longer one."""
    if _has_words(reference):
        return bool(places(tokens(reference), tokens(text)))
    return tokens(reference) in map(tokens, _RUN_OF_MARKS.findall(re.sub(r"(?<=\w)[.,:;]", "", text)))


def _ends_a_sentence(ending: re.Match[str]) -> bool:
    text, marks = ending.string, ending["marks"]
    if marks.strip("."):
        return True
    word = re.split(r"[^\w.]", ending["word"])[-1].lower()
    if len(marks) > 1 or _ABBREVIATION.fullmatch(word):
        return bool(_OPENERS.match(text, ending.end()))
    following = _NEXT_WORD.match(text, ending.end())
    letter = following[1] if following else ""
    if len(word) == 1 and word.isalpha():  # an initial
        return bool(_OPENERS.match(text, ending.end())) or not letter.isalpha()
    return not (word.replace(".", "").isdigit() and letter.islower())


def first_sentence(text: str) -> str:
    """Return the text up to the end of its first sentence. An abbreviation or an initial ends none."""
    endings = (ending for ending in _SENTENCE_ENDING.finditer(text) if not _TITLE.fullmatch(ending["word"]))
    return next((text[: ending.end()] for ending in endings if _ends_a_sentence(ending)), text)


def count_sentences(text: str) -> int:
    """Count sentences as IFEval's splitter does: a list's "1." is one, and a line break ends none."""
    ends = [ending.end() for ending in _SENTENCE_ENDING.finditer(text) if _ends_a_sentence(ending)]
    rest = text[ends[-1] :] if ends else text
    return len(ends) + bool(rest.strip(" \n\t\"')]}"))
