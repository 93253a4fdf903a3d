"""The wording with which a reply takes back its answer and gives another, as in "Wait, actually it is D"."""

_CLAUSE_START = r"(?:\b(?:but|oh) |(?<!\w )\b)"  # so that "while they wait, 5 leave" is no correction
_PAUSE = r" ?[,.:!…—–]{1,3} ?"
_CUE = r"(?:wait|actually|sorry|oops|correction|on second thoughts?)"
_RESTATING = r"(?:I think )?(?:it is|it['’]s|(?:it|that) (?:should|must) be|make that)(?: actually)? "
_I_MEAN = r"I meant?,? "

# A pattern that ends where the new answer begins. "No" needs more words after it, since it may itself be the answer.
CORRECTION = (
    rf"(?i:{_CLAUSE_START}(?:(?:(?:{_CUE}|no)(?:{_PAUSE}| )){{1,4}}{_RESTATING}"
    rf"|(?:(?:{_CUE}|no)(?:{_PAUSE}| )){{0,3}}(?:actually |{_CUE}{_PAUSE}(?:actually |no{_PAUSE}(?=[^\s.]))?)"
    rf"|it(?: is|['’]s) actually |{_I_MEAN}))"
)
