"""An eval's default output cap, which grows for the replies that need it.

Asking for the most at once would be simpler. But hosted APIs count the cap against a minute's tokens or refuse it, and
a small model's loop would run to its end.
"""

import math
import re
import zlib
from typing import NamedTuple

from ..plugin import Request
from .endings import all_output, ending_of, is_loop, used_its_cap
from .record import Choice, Record
from .retries import is_rate_limit

MOST_TOKENS = 32_768
_FEWEST_TOKENS = 16
_GROWTH = 4  # for each step of an answer that was cut off; reasoning gets all the room at once
_REGULAR = 6  # the factor by which a list compresses without its digits, and prose does not
_TIMES_THE_RUN = 8  # the most that one regular answer may take, by the tokens of the others
_REFUSALS = (400, 402, 413, 422)
_CAP_TOO_LARGE = re.compile(r"max\w*[ _]tokens|too large|context.(length|window|size)", re.IGNORECASE)


class _Limits(NamedTuple):
    """What a server allows, as far as its refusals have shown."""

    output: int = MOST_TOKENS
    context: float = math.inf

    def cap(self, prompt_tokens: int) -> int:
        return int(min(self.output, self.context - prompt_tokens))


class Room:
    """What a run has learnt of the room that its replies need, and that its server allows."""

    def __init__(self) -> None:
        self.needed = 0  # the highest cap under which a long reply has come to its end
        self.limits = _Limits()
        self.on_trial: GrowingCap | None = None  # the doubtful reply that is showing whether all the room pays
        self.used = self.wasted = 0  # tokens; the wasted ones went into doubtful replies that never ended

    @property
    def pays(self) -> bool:
        """Whether doubtful replies may have more room. They stop getting it once they have doubled the run's tokens."""
        return self.wasted <= self.used


class GrowingCap:
    """One question's output cap, from attempt to attempt."""

    def __init__(self, room: Room, request: Request, most: int, *, is_sampled: bool) -> None:
        """`request` has the usual cap, and `most` is how far that may grow."""
        self._room, self._usual, self._most = room, request.max_tokens or 0, most
        self._prompt_tokens = len(request.body) // 2 + 64  # on the safe side
        self._tried: _Limits | None = None  # after a refusal
        # A reply that is asked for again is drawn again, which favours short ones. So a sampled one begins with all the
        # room. A server may sample though it was given no temperature, so the others begin with what any has needed.
        self.tokens = self._within_limits(most if is_sampled else max(self._usual, room.needed if room.pays else 0))

    def _within_limits(self, tokens: int) -> int:
        limits = self._tried or self._room.limits
        allowed, usual = limits.cap(self._prompt_tokens), min(self._usual, limits.output)
        if not self._tried and allowed < usual / 2:  # a long prompt's size is too rough a guess, so the server decides
            allowed = usual
        return min(tokens, self._most, allowed)

    def must_wait(self, record: Record) -> bool:
        """Return whether the next cap depends on another question's trial. Many trials at once could waste far more."""
        return self._room.on_trial not in (None, self) and not record.failure and self._is_a_trial(record)

    def changes(self, record: Record) -> bool:
        """Take in an attempt, and return whether the question is to be asked again, with the new `tokens`."""
        before = self.tokens
        if self._room.on_trial is self:
            self._room.on_trial = None
        self.tokens = self._after_a_failure(record) if record.failure else self._after_a_reply(record)
        return self.tokens != before

    def _after_a_failure(self, record: Record) -> int:
        assert record.failure
        complaint, cap = record.failure.message[:2000], self.tokens
        is_raised, names_it = cap > self._usual, bool(_CAP_TOO_LARGE.search(complaint))
        if is_rate_limit(record.http_status, complaint):  # its advice may name the cap, though waiting is enough
            names_it = "too large" in complaint
        if not (names_it or (is_raised and record.http_status in _REFUSALS)):
            return cap
        # A refusal often names a round limit, on the output or on the whole context.
        numbers = {int(digits.replace(",", "")) for digits in re.findall(r"\b\d[\d,]{2,8}\b", complaint)}
        known, named = self._tried or self._room.limits, [n for n in numbers if n % 256 == 0 or n % 500 == 0]
        guesses = [known._replace(**{kind: limit}) for limit in named for kind in _Limits._fields]
        guesses = [guess for guess in guesses if max(_FEWEST_TOKENS, cap / 16) <= guess.cap(self._prompt_tokens) < cap]
        if not (guesses or is_raised):
            return cap
        halved = known._replace(output=max(cap // 2, self._usual))
        self._tried = max(guesses, key=lambda guess: guess.cap(self._prompt_tokens), default=halved)
        return self._within_limits(cap)

    def _after_a_reply(self, record: Record) -> int:
        room, cap = self._room, self.tokens
        room.limits = self._tried or room.limits  # only now is it plain that the cap was at fault, and not the prompt
        if not (choice := _cut_off(record, cap)):
            tokens = _tokens(record, cap)
            room.used += tokens
            room.needed = max(room.needed, cap if tokens > self._usual else 0)
            return cap
        if (grown := self._grown(choice)) > cap:
            room.on_trial = self if self._is_a_trial(record) else room.on_trial
            return grown
        wasted = max(0, cap - self._usual) if _is_doubtful(choice) else 0
        room.used, room.wasted = room.used + cap - wasted, room.wasted + wasted
        return cap

    def _grown(self, choice: Choice) -> int:
        """Return the cap that a cut-off reply gets next, which is the same if it gets no more."""
        if _is_thinking(choice):  # it may yet find its way out of a loop
            return self._within_limits(MOST_TOKENS if self._room.pays or not is_loop(choice) else self.tokens)
        is_first_step = self.tokens <= self._usual
        grows = not is_loop(choice) and (is_first_step or (self._room.pays and not self._is_too_costly(choice)))
        return self._within_limits(_GROWTH * self.tokens if grows else self.tokens)

    def _is_a_trial(self, record: Record) -> bool:
        """Return whether a doubtful reply is to get more than one step of room, and more than any has needed."""
        choice = _cut_off(record, self.tokens)
        proven = max(_GROWTH * self._usual, self._room.needed, self.tokens)
        return bool(choice and _is_doubtful(choice) and self._grown(choice) > proven)

    def _is_too_costly(self, choice: Choice) -> bool:
        """Return whether an answer that may count on for ever would dwarf the run, if it grew again."""
        if _GROWTH * self.tokens <= _TIMES_THE_RUN * self._room.used:
            return False
        text = re.sub(r"\d+", "", all_output(choice)).encode()
        return len(text) >= _REGULAR * len(zlib.compress(text))


def _is_thinking(choice: Choice) -> bool:
    return bool(choice.reasoning) or not (choice.text.strip() or choice.tool_calls)


def _is_doubtful(choice: Choice) -> bool:
    """Return whether a cut-off reply may never end: it loops, or it is an answer and not reasoning."""
    return is_loop(choice) or not _is_thinking(choice)


def _tokens(record: Record, cap: int) -> int:
    """Return a reply's tokens by the server's count, or else the most that its text could have."""
    return record.usage.get("completion") or min(cap, sum(len(all_output(choice)) for choice in record.choices))


def _cut_off(record: Record, cap: int) -> Choice | None:
    """Return the reply if the cap ended it. One that the server's context ended sooner gains nothing from more."""
    choice, tokens = next(iter(record.choices), None), _tokens(record, cap)
    if choice and ending_of(choice.finish_reason or "") == "length":
        return choice if tokens >= 0.9 * cap or not tokens else None
    return choice if used_its_cap(record.usage.get("completion"), None, cap) else None
