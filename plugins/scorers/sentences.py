"""Finds the ends of sentences, without a model that would have to be downloaded."""

import re

_ENDING = re.compile(r"""(?<!\S)(?P<word>\S*?)(?P<marks>[.?!]++)(?:["')\]}]*+(?=\s)|(?=[*"')\]}:;(\[{]))""")
_NEXT_WORD = re.compile(r"""["')\]}]*\s*(\S?)""")
_ABBREVIATION = re.compile(
    r"mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp|gen|col|lt|sen|rep|ft|ave"
    r"|jan|feb|aug|sept?|oct|nov|dec|(?:[a-z]\.)+[a-z]|ph\.d"
)
# IFEval's splitter ends a sentence at these, but an answer such as "Mt. Everest" goes on.
_TITLE = re.compile(r"\W*(?:Mt|Pt|Fr|Sgt|Capt|Gov|Rev|Pres)")
_OPENERS = re.compile(r"\s+(?:The|This|These|It|He|She|They|In|But|However|If|When|While)\b")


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
    endings = (ending for ending in _ENDING.finditer(text) if not _TITLE.fullmatch(ending["word"]))
    return next((text[: ending.end()] for ending in endings if _ends_a_sentence(ending)), text)


def count_sentences(text: str) -> int:
    """Count sentences as IFEval's splitter does: a list's "1." is one, and a line break ends none."""
    ends = [ending.end() for ending in _ENDING.finditer(text) if _ends_a_sentence(ending)]
    rest = text[ends[-1] :] if ends else text
    return len(ends) + bool(rest.strip(" \n\t\"')]}"))
