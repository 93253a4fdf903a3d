"""Finds the option that a reply chose."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count, islice, product
from string import ascii_uppercase

from .run_on import CORRECTION, latest_markers, read_answer
from .words import affirmed, is_formula, places, tokens, words

_ASIAN_ANSWER = (
    "答案|正解|正答|解答|答え|정답|答(?=:)"
    "|(?:正[确確]|最佳|最合[适適]|正しい|適切な)的?(?:选项|選項|選択肢|一[项項]|の|もの|(?=[是为為]))"
)
_OPEN = r"(?:[\s*_`$(\[{:\"'“【「『、…]|\.\.\.|选项|選項|選択肢|\\text\w*|\\[(\[]|(?i:option|choice|letter|is|be)\b)*"
_MARKER = re.compile(
    rf"(?P<correction>{CORRECTION})|"
    r"\\boxed|(?i:\b(?<!wrong )(?<!incorrect )(?<!tempting )(?:answer|(?:correct|best|right) (?:option|choice|one))\b"
    r"[*_ ]{0,4}(?:(?:to|for) [^\n.]{1,80}? )?(?:[\":：=>\n-]|is\b|(?:would|must|should) be\b)"
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b)"
    rf"|(?<!错误)(?<!錯誤)(?<!错误的)(?<!不)(?:{_ASIAN_ANSWER})[】\]」*]*\s*(?:应该|應該|应当|應當|应|應|就)?(?:[是为為は은는]|选择?|選擇?)?"
    r"|(?<![不别別勿])(?<!不能)(?<!不应)(?<!不應)(?:选择?|選擇?)(?![项項択択肢择擇])"
)
_ANNOUNCED = re.compile(rf"{_OPEN}([A-Z]{{1,3}}(?![A-Za-z\d'’+°♯♭]|#(?!#))|[a-z](?=[.)\]}}*]*[ \t]*(?:\n|$)|\)))")
# After a correction the letter must end its clause, or "Actually, A is wrong" would choose A.
_CORRECTED = re.compile(
    r"[*(]{0,3}(?i:option |choice )?[*(]{0,3}[A-Z]{1,3}[*)]{0,3}"
    r"(?:[.!]|$|,? (?:because|since|not|instead|after all|or)\b)"
)
# A choice that is warned against, supposed, or put in other people's mouths.
_CHOOSING = r"[选選][择擇]?了?[\s*(【「]{0,4}(?:选项|選項)?[A-Z](?![A-Za-z])[)】」*]{0,4}(?>(?:[、和或][A-Z])*)"
_NOT_CHOSEN = re.compile(
    r"(?:(?<!不得)(?:[不别別勿没沒]|避免)[应應该該当當能要可以会會宜有建议議]{0,2}|(?<![错錯A-Z])[误誤错錯]|易"
    rf"|(?:如果|假如|要是|若|人|同学|[学考]生)[你我们都会可能常往]{{0,4}}){_CHOOSING}"
    rf"|{_CHOOSING}(?:项|的话)?[就是则]?(?:[错錯]|不[对對]|不正[确確])"
)
# A letter that is ruled out. The words around it stay, since they may deny the option's text too.
_RULED_OUT = re.compile(
    r"((?i:\bnot|n['’]t|\bcannot|\brule[sd]? out|\beliminate[sd]?)(?: be)? (?i:option |choice )?)"
    r"[*(]{0,3}[A-Z](?![\w'’])[*)]{0,3}|\([A-Z]\)\**(?= is (?:wrong|incorrect)\b)"
)
_CONCLUDED = re.compile(
    r"(?:(?i:\b(?:therefore|thus|so|hence|that leaves|which is|that is)\b,?(?: it is| it's| it must be)?)"
    r"|(?:所以|因此|よって|したがって)[,、]?是?)"
    r"[\s*(「]{0,4}(?i:option |choice )?[*(]{0,3}([A-Z])(?:[\s*)」.。!]|です){0,8}$"
)
_PRAISED = re.compile(r"\b([A-Z]{1,3})[)*]* is (?:the )?(?:correct|right|best|answer)\b")
_PRAISED_IN_ASIA = re.compile(
    r"(?<![A-Za-z])([A-Z])[)】」*]*\s*(?:选项|選項|项|項)?(?:(?:才?是|为|為)?最?(?:正[确確]|[对對]的)|(?:が|は)(?:正解|正しい|正答)(?!では|じゃ)|を選び)"
)
_LEADING = re.compile(r"[\s*_`(\[\"']*([A-Za-z]{1,3})(?:[*_`\"']*[ \t]*(?:\n|$)|[*_]*[.):\]](?![A-Za-z]))")
_ALONE = re.compile(
    r"(?<![A-Za-z\d'’°.-])(?<!not )(?<!n't )([A-Z]{1,3})(?![A-Za-z\d'’+#°♯♭-])(?!\)? is (?:wrong|incorrect|not))"
    r"(?<!不是.)(?<!不选.)(?<!不選.)(?!\)?(?:选项|選項)?(?:不对|不對|不正[确確]|是?[错錯]|は(?:誤り|間違|不正解)|ではな|ではあり))"
)
_HEDGE = re.compile(r"[)*]*(?:\s*[,/]\s*|,? (?:or|and) )[(*]*([A-Z])\b(?!['’]| (?!or\b|and\b)[a-z])")
_HEDGE_IN_ASIA = re.compile(
    r"[)】」*]*\s*(?:[、和与與及或とかや]|或者|或是|还是|または)\s*[(【「*]*([A-Z])(?![A-Za-z])"
)
_PRONOUN = re.compile(r"I (?!is\b|because\b|since\b|as\b|and\b|or\b)[a-z]")
# "A" is an article only where a sentence begins.
_A_WORD = re.compile(rf"{_PRONOUN.pattern}|(?<![a-z,] )A (?!(?:is|and|or|because|since|as|seems|fits|would)\b)[a-z]")
# After a marker "A" is the letter, unless a noun or an adjective seems to follow it.
_ARTICLE = re.compile(
    r"[\s*:]*A (?!(?:is|and|or|but|not|as|since|because|due|given|based|for|in|by|with|which|here|best|would|should"
    r"|[a-z]+ly|[a-z]*[^\Wsu]s)\b)[a-z]{2}"
)


def letters(number: int) -> list[str]:
    """Return the labels of this many options: A to Z, then AA and on."""
    every = ("".join(parts) for size in count(1) for parts in product(ascii_uppercase, repeat=size))
    return list(islice(every, number))


def _one(labels: set[str]) -> str | None:
    return labels.pop() if len(labels) == 1 else None


def _lone_letters(text: str) -> set[str]:
    return {match[1] for match in _ALONE.finditer(text) if not _A_WORD.match(text, match.start(1))}


def _concluded(text: str, labels: Sequence[str]) -> str | None:
    """Return the letter at its very end, as in "Therefore, B."."""
    ending = _CONCLUDED.search(text.rstrip()[-60:])
    return ending[1] if ending and ending[1] in labels else None


def _is_final_correction(rest: str, spelled: Mapping[str, list[str]]) -> bool:
    """Whether the text after a correction names an option, by letter or by text, and comes to no later conclusion."""
    line = rest.partition("\n")[0][:300].strip()
    if line.endswith("?") or _PRAISED.search(rest) or _concluded(rest, list(spelled)):
        return False
    said = words(line)
    return bool(_CORRECTED.match(line)) or any(
        said in (option, [label.lower(), *option]) for label, option in spelled.items()
    )


def chosen(text: str, options: Sequence[str], *, cut_off: bool = False) -> str | None:
    """Return the letter that a reply last announces; else one that opens it; else the only option that it names."""
    return read_answer(text, cut_off, partial(_chosen, options))


def _chosen(options: Sequence[str], text: str, cut_off: bool) -> str | None:
    text, labels = unicodedata.normalize("NFKC", text), letters(len(options))
    text = _NOT_CHOSEN.sub(" ", text.replace("\\#", "#").replace("\\+", "+"))
    spelled = {label: words(option) for label, option in zip(labels, options, strict=True)}
    # Options such as [0, 1) and [0, 1] have the same words.
    formulas = {label: tokens(option) for label, option in zip(labels, options, strict=True) if is_formula(option)}

    def by_text(said: str) -> str | None:
        exact = {label for label, formula in formulas.items() if formula and formula == tokens(said)}
        said_words = words(said)
        return _one(exact or {label for label in labels if spelled[label] and spelled[label] == said_words})

    for marker in latest_markers(_MARKER, text):
        rest = text[marker.end() : marker.end() + 300]
        line = rest.strip().partition("\n")[0]
        if marker["correction"] and not _is_final_correction(text[marker.end() :], spelled):
            continue
        letter, quoted = _ANNOUNCED.match(rest), by_text(line)
        if quoted and " ".join(spelled[quoted]).upper() not in labels:  # it may open with a letter, as "A dog" does
            return quoted
        if _ARTICLE.match(rest) and not places(spelled["A"], words(line)):
            if pick := _concluded(line, labels):
                return pick
            continue
        if letter and letter[1].upper() in labels and not _PRONOUN.match(rest, letter.start(1)):
            other = _HEDGE.match(rest, letter.end()) or _HEDGE_IN_ASIA.match(rest, letter.end())
            return None if other and other[1] in labels else letter[1].upper()
        if quoted:
            return quoted
    text = _RULED_OUT.sub(r"\1", text)
    if pick := _one({*_PRAISED.findall(text), *_PRAISED_IN_ASIA.findall(text)} & {*labels}):
        return pick
    if not cut_off and (pick := _concluded(text, labels)):
        return pick
    opening = [match and match[1].upper() for match in map(_LEADING.match, filter(str.strip, text.splitlines()))]
    if opening and opening[0] in labels and not (opening[1:] and opening[1] in labels):  # or it lists the options
        return opening[0]
    if cut_off:
        return None
    if pick := by_text(text):
        return pick
    reply = text
    for option in options:  # a letter within an option, as in "vitamin C", is no choice
        text = re.sub(re.escape(option), " ", text, flags=re.IGNORECASE) if " " in option else text
    named, quoted_options = _lone_letters(text) & {*labels}, affirmed(reply, spelled)
    names = {label: _lone_letters(option) for label, option in zip(labels, options, strict=True) if " " in option}
    # A reply that quotes "moves to C" speaks of points, so its B may be a point or a choice.
    if any(names.get(label) for label in quoted_options) and named <= set().union(*names.values()):
        return _one(named | quoted_options)
    return _one(named or quoted_options)
