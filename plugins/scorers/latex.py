"""Evaluates and compares formulas with math-verify, in a process of its own with limits on time and memory."""

import atexit
import json
import re
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from subprocess import DEVNULL, PIPE, Popen

from evalkit.plugin import EvalkitError

from . import amounts

LONGEST, LONGEST_ANSWER = 200, 1000  # characters of a number's formula, and of any other
_LETTERS = "abcfghjkmnpqrsuvwxyz"  # that mean nothing to the parser, unlike d, e and i; so 20 numbers at most
_AMOUNT = re.compile(amounts.AMOUNT)
_COMMAND = re.compile(r"\\log_|\\[A-Za-z]+")
_NOT_ARITHMETIC = re.compile(r"[^\W\de]|[=<>$]")  # a variable, or a relation


class _Worker:
    def __init__(self) -> None:
        self._process: Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, line: str) -> str:
        """Return the worker's answer to a line, which is empty if it has none or a limit ended it."""
        with self._lock:
            try:
                process = self._process if self._process and self._process.poll() is None else self._start()
                assert process.stdin
                assert process.stdout
                print(line, file=process.stdin, flush=True)
                if answer := process.stdout.readline():
                    return str(answer).strip()
            except BaseException:  # after a Ctrl-C, its late answer would be taken for the next formula's
                self._stop()
                raise
            self._stop()
            return ""

    def _start(self) -> Popen[str]:
        self._stop()
        command = [sys.executable, "-P", "-m", f"{__package__}.latex_worker"]
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, start_new_session=True)
        self._process = process
        if not process.stdout or process.stdout.readline() != "2/1\n":
            raise EvalkitError(f"math-verify does not work here. To see why, run: {' '.join(command)}")
        return process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_WORKER = _Worker()


@lru_cache(maxsize=4096)
def value(formula: str) -> Fraction | None:
    """Return a formula's value, or None if it is no real number or is past a limit.

    Each number is replaced by a letter. The parser would pass its digits to `sympify`, and read 2(3) as 2 + 3.
    """
    if len(formula) > LONGEST or _NOT_ARITHMETIC.search(_COMMAND.sub("", _AMOUNT.sub("", formula))):
        return None
    spellings = list(dict.fromkeys(_AMOUNT.findall(formula)))
    numbers = {letter: amounts.value(text) for letter, text in zip(_LETTERS, spellings, strict=False)}
    ratios = {letter: number.as_integer_ratio() for letter, number in numbers.items() if number is not None}
    if len(ratios) < len(spellings):
        return None
    lettered = _AMOUNT.sub(lambda match: f"\0{_LETTERS[spellings.index(match[0])]}\1", formula)
    if re.search("\1\\s*\0", lettered):  # two numbers side by side are no product
        return None
    answer = _WORKER.ask(json.dumps([lettered.replace("\0", "{").replace("\1", "}"), ratios]))
    return Fraction(answer) if answer else None


@lru_cache(maxsize=4096)
def is_equivalent(right: str, given: str) -> bool | None:
    """Return whether two formulas mean the same, or None if either cannot be read or is past a limit."""
    if len(given) > LONGEST_ANSWER:
        return None
    answer = _WORKER.ask(json.dumps({"right": right, "given": given}))
    return answer == "same" if answer else None
